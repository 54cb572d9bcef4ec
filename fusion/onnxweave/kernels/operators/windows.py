"""Operators whose elements each reduce a small window of the input, within one thread."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.indexing import clamped, fresh_index, replaced
from onnxweave.kernels.loops import Index, Literal, Reduce, SizeValue, TensorType, Value, compute
from onnxweave.kernels.operators.base import Operator, Read, normal_axis
from onnxweave.kernels.operators.reductions import p_norm
from onnxweave.sizes import Expr, Size, ceil_div, less, maximum, minimum, promised


@dataclass(frozen=True)
class _Window:
    """Along one axis: `taps` elements `dilation` apart, from `stride * position - before`."""

    axis: int
    extent: Size
    taps: int
    stride: int = 1
    dilation: int = 1
    before: Size = 0
    after: Size = 0

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def taps_within(self, position: Size, low: Size, high: Size) -> Size:
        start = position * self.stride - self.before
        skipped = ceil_div(maximum(low - start, 0), self.dilation)
        return maximum(
            minimum(ceil_div(maximum(high - start, 0), self.dilation), self.taps) - skipped, 0
        )


class _Sweep:
    """The taps of `windows` at one output index. Those outside read the nearest element instead of
    branching, and `fold` leaves them out."""

    def __init__(self, windows: Sequence[_Window], index: Index, overhang: bool = False) -> None:
        self._taps: list[tuple[Expr, int]] = []
        self._inside: Size = 1
        for window in windows:
            tap = fresh_index((*index, *(variable for variable, _ in self._taps)), window.taps)
            at = index[window.axis] * window.stride + tap * window.dilation - window.before
            if overhang or (window.before, window.after) != (0, 0):
                self._inside *= (1 - less(at, 0)) * less(at, window.extent)
                at = clamped(at, window.extent)
            index = replaced(index, window.axis, at)
            self._taps.append((tap, window.taps))
        self.index = index

    def fold(self, combine: str, identity: float, body: Value, may_repeat: bool = False) -> Value:
        if self._inside != 1 and not may_repeat:
            inside = SizeValue(DataType.BOOL, self._inside)
            body = compute("{1} ? {0} : {2}", body, inside, Literal(body.dtype, identity))
        for variable, count in reversed(self._taps):
            body = Reduce(body.dtype, combine, identity, variable, count, body)
        return body

    def total(self, body: Value) -> Value:
        return self.fold("add", 0, body)


class Pool(Operator):
    """MaxPool, AveragePool and LpPool."""

    types = dtypes.FLOATS | {DataType.INT8, DataType.UINT8}

    def _windows(self) -> Iterator[_Window]:
        kernel, mode = (
            self.attributes.get("kernel_shape", ()),
            self.attributes.get("auto_pad", "NOTSET"),
        )
        rank = len(kernel)
        strides, dilations = (
            self.attributes.get(name) or [1] * rank for name in ("strides", "dilations")
        )
        pads = (mode == "NOTSET" and self.attributes.get("pads")) or [0] * 2 * rank
        if {len(self.x.shape) - 2, len(strides), len(dilations), len(pads) / 2} != {
            rank
        } or not rank:
            raise Unsupported("its attributes do not fit its input")
        for n, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
            extent, before, after = self.x.shape[n + 2], pads[n], pads[n + rank]
            if mode.startswith("SAME"):
                if dilation != 1 or taps < stride:
                    raise Unsupported("ORT and ONNX differ on its automatic padding")
                needed = (ceil_div(extent, stride) - 1) * stride + taps - extent
                before = (needed + (mode == "SAME_LOWER")) // 2
                after = needed - before
            yield _Window(n + 2, extent, taps, stride, dilation, before, after)

    def _count(self, window: _Window) -> Size:
        room = window.extent + window.before + window.after - window.span
        if self.attributes.get("auto_pad", "NOTSET").startswith("SAME"):
            return ceil_div(window.extent, window.stride)
        if not self.attributes.get("ceil_mode"):
            # ORT rounds towards zero, so an input a little shorter than the window has one.
            return maximum(room, 0) // window.stride + 1 - less(room, 1 - window.stride)
        # The last window must start inside the input or its first padding.
        count = maximum(room + 2 * window.stride - 1, 0) // window.stride
        return minimum(count, ceil_div(window.extent + window.before, window.stride))

    def infer(self) -> Sequence[TensorType]:
        if any(self.used[1:]):
            raise Unsupported("its indices are used")
        overhangs = self.attributes.get("count_include_pad") and self.attributes.get("ceil_mode")
        if overhangs and any(window.dilation > 1 for window in self._windows()):
            raise Unsupported("ORT and ONNX differ on the size of its last window")
        shape = (*self.x.shape[:2], *map(self._count, self._windows()))
        return [TensorType(self.x.dtype, shape), TensorType(DataType.INT64, shape)][
            : len(self.used)
        ]

    def requirements(self) -> Iterator[tuple[Size, str]]:
        for window in self._windows():
            yield less(0, window.extent), "its input is empty"

    def reads(self) -> Size:
        return math.prod(self.attributes["kernel_shape"])

    def element(self, read: Read, index: Index, output: int) -> Value:
        windows = list(self._windows())
        reaches = (
            ((self.shape[w.axis] - 1) * w.stride + w.span - w.before, w.extent) for w in windows
        )
        sweep = _Sweep(
            windows, index, overhang=any(less(extent, end) != 0 for end, extent in reaches)
        )
        x = read(0, sweep.index)
        if self.name == "MaxPool":
            # The nearest element to a tap outside is then another tap of the same window.
            may_repeat = all(
                w.dilation == 1 and less(maximum(w.before, w.after), w.taps) == 1 for w in windows
            )
            return sweep.fold("larger", dtypes.lowest(x.dtype), x, may_repeat)
        if self.name == "LpPool":
            return p_norm(self.attributes.get("p", 2), x, sweep.total)
        padded = self.attributes.get("count_include_pad", 0)
        if padded and self.opset < 19 and not self.attributes.get("ceil_mode"):
            # Here ORT divides by the whole window, even one that is longer than the input.
            return compute(f"{{0}} / {self.reads()}", sweep.total(x))
        counts = (
            SizeValue(
                x.dtype,
                w.taps_within(index[w.axis], -w.before * padded, w.extent + w.after * padded),
            )
            for w in windows
        )
        divisor = " * ".join(f"{{{n + 1}}}" for n in range(len(windows)))
        return compute(f"{{0}} / ({divisor})", sweep.total(x), *counts)


class LRN(Operator):
    types = dtypes.FLOATS

    def infer(self) -> Sequence[TensorType]:
        if len(self.x.shape) < 2 or "size" not in self.attributes:
            raise Unsupported("it has no size, or its input has no channel axis")
        return self.like_input(self.x.shape)

    def cost(self) -> Size:
        return 60

    def reads(self) -> Size:
        return int(self.attributes["size"])

    def element(self, read: Read, index: Index, output: int) -> Value:
        size = self.attributes["size"]
        sweep = _Sweep(
            [_Window(1, self.x.shape[1], size, before=(size - 1) // 2, after=size // 2)], index
        )
        squares = sweep.total(compute("{0} * {0}", read(0, sweep.index)))
        get = self.attributes.get
        settings = (
            Literal(self.dtype, n)
            for n in (get("bias", 1), get("alpha", 1e-4) / size, -get("beta", 0.75))
        )
        return compute("{0} * pow({2} + {3} * {1}, {4})", read(0, index), squares, *settings)


class CumSum(Operator):
    """Each element adds up its own prefix, so the planner takes only short axes."""

    types = dtypes.NUMBERS
    settings = (1,)

    def _axis(self) -> int:
        (axis,) = self.integers("axis", 1) or [0]
        return normal_axis(axis, len(self.x.shape))

    def infer(self) -> Sequence[TensorType]:
        self._axis()
        return self.like_input(self.x.shape)

    def reads(self) -> Size:
        return self.x.shape[self._axis()]

    def summands(self, index: Index) -> Size:
        extent, position = self.x.shape[self._axis()], index[self._axis()]
        count = extent - position if self.attributes.get("reverse") else position + 1
        return count - int(self.attributes.get("exclusive", 0))

    def element(self, read: Read, index: Index, output: int) -> Value:
        axis = self._axis()
        step = fresh_index(index, extent := self.x.shape[axis])
        at = promised(extent - 1 - step) if self.attributes.get("reverse") else step
        term = read(0, replaced(index, axis, at))
        start = 0 if self.attributes.get("exclusive") else -0.0  # So that -0 stays -0.
        return Reduce(self.dtype, "add", start, step, self.summands(index), term)
