"""Conv as a product of the filters with the input's windows, which are never written out."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import Attr, DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.indexing import clamped, index_of
from onnxweave.kernels.loops import Choose, Index, Literal, SizeValue, TensorType, Value, compute
from onnxweave.kernels.matrix.tiles import Problem
from onnxweave.kernels.operators.base import Kind, Operand, Read
from onnxweave.kernels.operators.products import Product
from onnxweave.sizes import Size, ceil_div, equal, less, maximum, product, promised


@dataclass(frozen=True)
class _Axis:
    """Output `n` reads `taps` elements `dilation` apart, from `stride * n - before`."""

    extent: Size
    taps: int
    stride: int
    dilation: int
    before: Size
    after: Size

    @property
    def starts(self) -> Size:
        """The places where a window fits."""
        return self.extent + self.before + self.after - (self.taps - 1) * self.dilation


class Conv(Product):
    """A batch is a group. The columns are what lies side by side in the result: the pixels of all
    images, or with the channels last the filters. Then both operands run along the depth.

    Its own shapes and indices have the channels second, wherever they are stored.
    """

    @property
    def is_last(self) -> bool:
        """Whether the channels are the last axis of its input, its weights and its result."""
        return self.name != "Conv"

    @property
    def streams_columns(self) -> bool:
        return self.is_last

    def _seen(self, stored: Sequence[Size]) -> Index:
        return (stored[0], stored[-1], *stored[1:-1]) if self.is_last else tuple(stored)

    def _stored(self, *seen: Size) -> Index:
        return (seen[0], *seen[2:], seen[1]) if self.is_last else seen

    @property
    def groups(self) -> int:
        return int(self.attributes.get("group", 1))

    @property
    def is_depthwise(self) -> bool:
        return self.groups > 1 and self._filters()[1] == 1

    def _filters(self) -> list[int]:
        shape = self.operand(1).shape
        if not all(isinstance(extent, int) and extent > 0 for extent in shape):
            raise Unsupported("the shape of its weights is not fixed")
        if len(shape) < 3 or len(shape) != len(self.x.shape) or self.groups < 1:
            raise Unsupported("its weights do not fit its input")
        return [extent for extent in self._seen(shape) if isinstance(extent, int)]

    def _axes(self) -> Iterator[_Axis]:
        count, _, *window = self._filters()
        rank, mode = len(window), self.attributes.get("auto_pad", "NOTSET")
        strides, dilations = (
            self.attributes.get(n) or [1] * rank for n in ("strides", "dilations")
        )
        pads = (mode == "NOTSET" and self.attributes.get("pads")) or [0] * 2 * rank
        if (
            {len(strides), len(dilations), len(pads) / 2} != {rank}
            or list(self.attributes.get("kernel_shape", window)) != window
            or count % self.groups
            or min(pads) < 0
        ):
            raise Unsupported("its attributes do not fit its input")
        for n, (taps, stride, dilation) in enumerate(zip(window, strides, dilations, strict=True)):
            extent, before, after = self._seen(self.x.shape)[n + 2], pads[n], pads[n + rank]
            if mode.startswith("SAME"):
                if dilation != 1 or taps < stride - 1:
                    raise Unsupported("ORT and ONNX differ on its automatic padding")
                needed = maximum((ceil_div(extent, stride) - 1) * stride + taps - extent, 0)
                before = (needed + (mode == "SAME_LOWER")) // 2
                after = needed - before
            yield _Axis(extent, taps, stride, dilation, before, after)

    def infer(self) -> Sequence[TensorType]:
        if self.has(2) and self.operand(2).shape != (self._filters()[0],):
            raise Unsupported("its bias does not fit its weights")
        extents = (ceil_div(maximum(axis.starts, 0), axis.stride) for axis in self._axes())
        return self.like_input(self._stored(self.x.shape[0], self._filters()[0], *extents))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        channels = self._filters()[1] * self.groups
        given = self._seen(self.x.shape)[1]
        yield equal(given, channels), "its weights do not fit its input's channels"
        for axis in self._axes():
            yield less(0, axis.starts), "its input is smaller than its window"

    def side(self, position: int) -> int | None:
        return None if position > 1 else position if self.is_last else 1 - position

    @property
    def problem(self) -> Problem:
        count, *window = self._filters()
        pixels, filters = product(self._pixels()), count // self.groups
        rows, columns = (pixels, filters) if self.is_last else (filters, pixels)
        return Problem(self.groups, rows, columns, product(window))

    def _pixels(self) -> Index:
        images, _, *extents = self._seen(self.shape)
        return images, *extents

    def output_index(self, batch: Size, row: Size, column: Size) -> Index:
        place, own = (row, column) if self.is_last else (column, row)
        image, *pixel = index_of(place, self._pixels())
        return self._stored(image, batch * (self._filters()[0] // self.groups) + own, *pixel)

    def factors(self, read: Read, index: Index, k: Size) -> tuple[Value, Value]:
        (image, row, *pixel), (count, channels, *_) = self._seen(index), self._filters()
        _, channel, *taps = self._seen((0, *index_of(k, self.operand(1).shape[1:])))
        group = row // (count // self.groups) if self.groups > 1 else 0
        positions = [
            (axis, position * axis.stride + tap * axis.dilation - axis.before)
            for axis, position, tap in zip(self._axes(), pixel, taps, strict=True)
        ]
        seen = self._padded(read, (image, group * channels + channel), positions)
        weight = read(1, self._stored(row, channel, *taps))
        return (seen, weight) if self.is_last else (weight, seen)

    def _padded(self, read: Read, plane: Index, positions: Sequence[tuple[_Axis, Size]]) -> Value:
        zero = Literal(self.dtype, 0)
        value = read(0, self._stored(*plane, *(promised(at) for _, at in positions)))
        for axis, at in positions:
            if axis.before != 0:
                value = Choose(self.dtype, less(at, 0), zero, value)
            if axis.after != 0:
                value = Choose(self.dtype, less(at, axis.extent), value, zero)
        return value

    def finish(self, read: Read, index: Index, total: Value) -> Value:
        return (
            compute("{0} + {1}", total, read(2, self._seen(index)[1:2])) if self.has(2) else total
        )


class DepthwiseConv(Conv):
    """Each thread sums its own window, as in a pool, so it fuses as the layout operators do."""

    kind = Kind.LAYOUT

    def reads(self) -> Size:
        return self.problem.depth

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield from super().requirements()
        for axis in self._axes():
            yield less(0, axis.extent), "its input is empty"

    def _padded(self, read: Read, plane: Index, positions: Sequence[tuple[_Axis, Size]]) -> Value:
        """A tap outside reads the nearest element instead, so that no load waits for a branch."""
        index, inside = [], []
        for axis, at in positions:
            is_padded = (axis.before, axis.after) != (0, 0)
            index.append(clamped(at, axis.extent) if is_padded else at)
            inside += [1 - less(at, 0), less(at, axis.extent)] if is_padded else []
        value = read(0, self._stored(*plane, *index))
        for condition in inside:
            value = compute("{1} ? {0} : {T}(0)", value, SizeValue(DataType.BOOL, condition))
        return value


@dataclass(frozen=True)
class _Spreading:
    """Input `n` adds to `taps` results `dilation` apart, from `stride * n - before`."""

    extent: Size
    taps: int
    stride: int
    dilation: int
    before: int
    excess: int  # Of the results, over `stride` for each input.

    @property
    def results(self) -> Size:
        return self.extent * self.stride + self.excess

    @property
    def phases(self) -> int:
        """Results that are this far apart use the same taps, so the others are not multiplied."""
        return self.stride if self.dilation == 1 and self.excess % self.stride == 0 else 1


class ConvTranspose(Product):
    """With the channels last. A batch is a phase of a group, a row a pixel, a column a filter."""

    def _axes(self) -> list[_Spreading]:
        get, shape = self.attributes.get, self.operand(1).shape
        window = [taps for taps in shape[1:-1] if isinstance(taps, int)]
        rank = len(self.x.shape) - 2
        strides, dilations = (get(name) or [1] * rank for name in ("strides", "dilations"))
        pads, added = get("pads") or [0] * 2 * rank, get("output_padding") or [0] * rank
        if (
            {len(window), len(strides), len(dilations), len(added), len(pads) / 2} != {rank}
            or list(get("kernel_shape", window)) != window
            or not all(isinstance(extent, int) and extent > 0 for extent in shape)
            or shape[0] % get("group", 1)
            or get("auto_pad", "NOTSET") != "NOTSET"
            or "output_shape" in self.attributes
            or min(pads) < 0
            or any(extra >= stride for extra, stride in zip(added, strides, strict=True))
        ):
            raise Unsupported("its padding is automatic, or its attributes do not fit its input")
        axes = zip(self.x.shape[1:-1], window, strides, dilations, pads, strict=False)
        return [
            _Spreading(extent, taps, stride, step, before, (taps - 1) * step + 1 - stride - cut)
            for n, (extent, taps, stride, step, before) in enumerate(axes)
            for cut in [before + pads[n + rank] - added[n]]
        ]

    def _widths(self) -> tuple[int, Size, Size]:
        """The groups, and the channels and filters of each."""
        groups, shape = self.attributes.get("group", 1), self.operand(1).shape
        return groups, shape[0] // groups, shape[-1]

    def infer(self) -> Sequence[TensorType]:
        extents = [axis.results for axis in self._axes()]
        groups, _, filters = self._widths()
        return self.like_input([self.x.shape[0], *extents, groups * filters])

    def requirements(self) -> Iterator[tuple[Size, str]]:
        fits = equal(self.x.shape[-1], self.operand(1).shape[0])
        yield fits, "its weights do not fit its input's channels"
        for axis in self._axes():
            yield less(0, axis.extent) * less(0, axis.results), "its input is too small"

    def _shapes(self) -> tuple[Index, Index, Index]:
        """What the batch, the rows and the depth count through."""
        axes, (groups, channels, _) = self._axes(), self._widths()
        return (
            (groups, *(axis.phases for axis in axes)),
            (self.x.shape[0], *(maximum(axis.results, 0) // axis.phases for axis in axes)),
            (*(ceil_div(axis.taps, axis.phases) for axis in axes), channels),
        )

    @property
    def problem(self) -> Problem:
        batch, rows, depth = map(product, self._shapes())
        return Problem(batch, rows, self._widths()[2], depth)

    def output_index(self, batch: Size, row: Size, column: Size) -> Index:
        batches, rows, _ = self._shapes()
        (group, *phases), (image, *places) = index_of(batch, batches), index_of(row, rows)
        pixel = (p * n + phase for p, n, phase in zip(places, batches[1:], phases, strict=True))
        return image, *pixel, group * self._widths()[2] + column

    def factors(self, read: Read, index: Index, k: Size) -> tuple[Value, Value]:
        (image, *pixel, own), (*steps, channel) = index, index_of(k, self._shapes()[2])
        groups, channels, filters = self._widths()
        channel += own // filters * channels if groups > 1 else 0
        sources, taps, is_tap, inside = [], [], list[Size](), list[Size]()
        for axis, position, step in zip(self._axes(), pixel, steps, strict=True):
            start, stride = position + axis.before, axis.stride
            taps.append(start % axis.phases + step * axis.phases)
            is_tap.append(less(taps[-1], axis.taps) if axis.taps % axis.phases else 1)
            if axis.phases == stride and axis.dilation == 1:
                sources.append(start // stride - step)
            else:  # The margin keeps what is divided from being negative.
                margin = (axis.taps - 1) * axis.dilation
                shifted = promised(start - step * axis.dilation + margin * stride)
                sources.append(shifted // stride - margin)
                inside.append(less(shifted % stride, 1))
            inside += [less(-1, sources[-1]), less(sources[-1], axis.extent)]
        seen = read(0, (image, *map(promised, sources), channel))
        weight = read(1, (channel, *taps, own % filters if groups > 1 else own))
        return self._where([*inside, *is_tap], seen), self._where(is_tap, weight)

    def _where(self, conditions: Sequence[Size], value: Value) -> Value:
        for condition in (condition for condition in conditions if condition != 1):
            value = Choose(self.dtype, condition, value, Literal(self.dtype, 0))
        return value


def transposed_fits(
    attributes: Mapping[str, Attr],
    x: TensorType,
    weights: TensorType | None,
    bias: TensorType | None = None,
) -> bool:
    """Whether a ConvTranspose that has its channels second could have them last."""
    if weights is None or len(weights.shape) != len(x.shape) or len(x.shape) < 3:
        return False
    operands = (Operand(t.dtype, (t.shape[0], *t.shape[2:], t.shape[1])) for t in (x, weights))
    settings = {name: attribute.value for name, attribute in attributes.items()}
    try:
        (result,) = ConvTranspose("", 1, settings, tuple(operands)).infer()
    except Unsupported:
        return False
    pads = list(settings.get("pads", ()))
    is_even = pads[: len(pads) // 2] == pads[len(pads) // 2 :]  # Else ORT does not ask cuDNN.
    return is_even and (bias is None or bias.shape == result.shape[-1:])
