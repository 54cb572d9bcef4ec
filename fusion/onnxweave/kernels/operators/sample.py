"""GridSample. Coordinates round at each step as in ORT."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import NamedTuple

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.indexing import fresh_index, index_of
from onnxweave.kernels.loops import Index, Lookup, SizeValue, TensorType, Value, compute
from onnxweave.kernels.operators.base import Operator, Read
from onnxweave.sizes import Size, equal, less, maximum, product

# Cubic convolution (Keys) with a = -0.75, from a pixel's distance.
_NEAR = "((1.25f * ({0}) - 2.25f) * ({0})) * ({0}) + 1"
_FAR = "((-0.75f * ({0}) + 3.75f) * ({0}) - 6) * ({0}) + 3"
# Each pixel, counted from the one below the coordinate, with its weight from {0}, the fraction.
_TAPS = {
    "nearest": {0: ""},
    "linear": {0: "1 - {0}", 1: "{0}"},
    "cubic": {
        -1: _FAR.format("1 + {0}"),
        0: _NEAR,
        1: _NEAR.format("1 - {0}"),
        2: _FAR.format("2 - {0}"),
    },
}
_PADDINGS = ("zeros", "border", "reflection")


class _Tap(NamedTuple):
    position: Value  # Within the axis, even if the pixel is padding.
    is_inside: Value
    weight: Value | None


class GridSample(Operator):
    types = FLOATS

    @property
    def _mode(self) -> str:
        return str(self.attributes.get("mode", "linear")).removeprefix("bi")  # Until opset 20.

    @property
    def _padding(self) -> str:
        return str(self.attributes.get("padding_mode", "zeros"))

    def infer(self) -> Sequence[TensorType]:
        rank, grid = len(self.x.shape), self.operand(1)
        if rank != len(grid.shape) or rank not in ((4,) if self._mode == "cubic" else (4, 5)):
            raise Unsupported("ORT samples only images, and volumes in modes other than cubic")
        if self._mode not in _TAPS or self._padding not in _PADDINGS or grid.dtype not in FLOATS:
            raise Unsupported("its mode or its padding is not known, or its grid is no float")
        return self.like_input([*self.x.shape[:2], *grid.shape[1:-1]])

    def requirements(self) -> Iterator[tuple[Size, str]]:
        (batch, *_, axes), pixels = self.operand(1).shape, self.x.shape[2:]
        yield equal(batch, self.shape[0]) * equal(axes, len(pixels)), "its grid does not fit"
        yield maximum(less(0, product(pixels)), equal(product(self.shape), 0)), "its input is empty"

    def reads(self) -> Size:
        return int(len(_TAPS[self._mode]) ** (len(self.x.shape) - 2))

    def cost(self) -> Size:
        return 6 * self.reads() + (len(self.x.shape) - 2) * (16 + 8 * len(_TAPS[self._mode]))

    def element(self, read: Read, index: Index, output: int) -> Value:
        extents = self.x.shape[2:]
        pixel = fresh_index(index, product(extents))
        body = read(0, (*index[:2], *index_of(pixel, extents)))
        # The grid has the last axis first.
        places = (read(1, (index[0], *index[2:], n)) for n in reversed(range(len(extents))))
        axes = [list(self._taps(*pair)) for pair in zip(places, extents, strict=True)]

        def term(taps: Sequence[_Tap]) -> Value:
            offset = taps[0].position
            for tap, extent in zip(taps[1:], extents[1:], strict=True):
                stride = SizeValue(DataType.INT64, extent)
                offset = compute("{0} * {1} + {2}", offset, stride, tap.position)
            value: Value = Lookup(self.dtype, pixel, offset, body)
            for tap in taps if self._padding == "zeros" else ():
                value = compute("{1} ? {0} : {T}(0)", value, tap.is_inside)
            if weights := [tap.weight for tap in taps if tap.weight]:
                return compute("{0} * {1}", value, _folded("{0} * {1}", weights))
            return value

        return _folded("{0} + {1}", [term(taps) for taps in itertools.product(*axes)])

    def _taps(self, place: Value, extent: Size) -> Iterator[_Tap]:
        """Along one axis, around a `place` that is -1 at its start and 1 at its end."""
        is_aligned = bool(self.attributes.get("align_corners"))
        length, count = SizeValue(place.dtype, extent), SizeValue(DataType.INT64, extent)
        scaled = "({0} + 1) * 0.5f * ({1} - 1)" if is_aligned else "(({0} + 1) * {1} - 1) * 0.5f"
        # ORT takes the axis's start for NaN, and for what might not fit an int64.
        start = "0" if is_aligned else "-0.5f"
        exact = compute(f"fabs({{0}}) <= 0x1p62f ? {{0}} : {start}", compute(scaled, place, length))
        below = compute("rint({0})" if self._mode == "nearest" else "floor({0})", exact)
        fraction = compute("{0} - {1}", exact, below)
        period = maximum(2 * (extent - is_aligned), 1)
        if self._padding == "reflection":
            below = compute("fmod({0}, {1})", below, SizeValue(place.dtype, period))
        whole = compute("i64({0})", below, dtype=DataType.INT64)
        for step, weight in _TAPS[self._mode].items():
            at = compute(f"{{0}} + {step}", whole) if step else whole
            if self._padding == "reflection":
                at = _reflected(at, count, SizeValue(DataType.INT64, period), is_aligned)
            yield _Tap(
                compute("min(max({0}, 0ll), {1} - 1)", at, count),
                compute("u64({0}) < u64({1})", at, count, dtype=DataType.BOOL),
                compute(weight, fraction) if weight else None,
            )


def _reflected(at: Value, count: Value, period: Value, is_aligned: bool) -> Value:
    """`at` is within a period of 0, or a tap more. A mirror between pixels repeats the last."""
    repeated = int(not is_aligned)
    at = compute(f"{{0}} < 0 ? -{{0}} - {repeated} : {{0}}", at)
    at = compute("{0} < {1} ? {0} : {0} - {1}", at, period)
    return compute(f"{{0}} < {{1}} ? {{0}} : {{2}} - {{0}} - {repeated}", at, count, period)


def _folded(template: str, values: Sequence[Value]) -> Value:
    return reduce(lambda a, b: compute(template, a, b), values)
