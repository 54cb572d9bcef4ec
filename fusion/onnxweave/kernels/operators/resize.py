"""Resize, by the nearest element or linearly. Coordinates round at each step as in ORT."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.indexing import fresh_index, replaced
from onnxweave.kernels.loops import Index, Literal, Lookup, SizeValue, TensorType, Value, compute
from onnxweave.kernels.operators.base import Operator, Read, normal_axis
from onnxweave.sizes import Size, equal, less, maximum, product

# From {0} the output's position, {1} the scale, {2} the input's size and {3} the output's.
_COORDINATES = {
    "half_pixel": "({0} + 0.5f) / {1} - 0.5f",
    # ORT finishes this one in fp64.
    "half_pixel_symmetric": "float({2} / 2 * (1 - {3} / ({1} * {2})) + ({0} + 0.5) / {1} - 0.5)",
    "pytorch_half_pixel": "{3} > 1 ? ({0} + 0.5f) / {1} - 0.5f : 0.f",
    "align_corners": "{3} == 1 ? 0.f : {0} * ({2} - 1) / ({3} - 1)",
    "asymmetric": "{0} / {1}",
    "tf_half_pixel_for_nn": "({0} + 0.5f) / {1}",
}
# ORT takes a fraction within 1e-6 of a half for a tie.
_ROUNDINGS = {
    "round_prefer_floor": "floor({0}) + ({0} - floor({0}) - 0.5f > 1e-6f)",
    "round_prefer_ceil": "floor({0}) + ({0} - floor({0}) - 0.5f >= -1e-6f)",
    "floor": "floor({0})",
    "ceil": "ceil({0})",
}
_EXACT_IN_FLOAT = 2**24


class Resize(Operator):
    settings = (1, 2, 3)

    def _setting(self, name: str, default: str) -> str:
        return str(self.attributes.get(name, default))

    def _targets(self) -> dict[int, tuple[Size, float | None]]:
        """For each axis that changes, its new size and the scale if that is what was given."""
        rank = len(self.x.shape)
        axes = [normal_axis(axis, rank) for axis in self.attributes.get("axes", range(rank))]
        by_size = self.has(3) and self.operand(3).shape != (0,)
        given: Sequence[Any] = self.extents(3) if by_size else self.contents(2)
        if len(given) != len(axes):
            raise Unsupported("it has not a size or a scale for each axis")
        extents = [self.x.shape[axis] for axis in axes]
        return {
            axis: (number, None) if by_size else (scaled_size(extent, number), number)
            for axis, extent, number in zip(axes, extents, given, strict=True)
            if number != (extent if by_size else 1)
        }

    def infer(self) -> Sequence[TensorType]:
        mode = self._setting("mode", "nearest")
        if (
            self.opset < 11
            or not (mode == "nearest" or (mode == "linear" and self.x.dtype in FLOATS))
            or self.attributes.get("antialias")
            or self._setting("coordinate_transformation_mode", "half_pixel") not in _COORDINATES
            or self._setting("nearest_mode", "floor") not in _ROUNDINGS
            or self._setting("keep_aspect_ratio_policy", "stretch") != "stretch"
        ):
            raise Unsupported("only plain nearest and linear resizing has a kernel")
        if any(self.operand(p).contents is None for p in self.settings if self.has(p)):
            raise Unsupported("its region, scales or sizes are computed at run time")
        targets = self._targets()
        return self.like_input([targets.get(a, (e,))[0] for a, e in enumerate(self.x.shape)])

    def requirements(self) -> Iterator[tuple[Size, str]]:
        for axis, (size, scale) in self._targets().items():
            extent = self.x.shape[axis]
            yield maximum(less(0, extent), equal(size, 0)), "its input is empty"
            if scale is not None and not isinstance(extent, int):
                numerator, _ = scale.as_integer_ratio()
                odd = numerator // (numerator & -numerator)
                is_exact = less(extent * odd, _EXACT_IN_FLOAT + 1)
                yield is_exact, "its input is so long that the size of its result would be rounded"

    def reads(self) -> Size:
        return 1 << len(self._targets()) if self._setting("mode", "") == "linear" else 1

    def cost(self) -> Size:
        return 16 * len(self._targets())

    def element(self, read: Read, index: Index, output: int) -> Value:
        return self._along(list(self._targets().items()), read, index)

    def _along(
        self, axes: Sequence[tuple[int, tuple[Size, float | None]]], read: Read, index: Index
    ) -> Value:
        if not axes:
            return read(0, index)
        axis, (_, given) = axes[0]
        position, old, new = (
            SizeValue(DataType.FLOAT, n)
            for n in (index[axis], self.x.shape[axis], self.shape[axis])
        )
        scale = compute("{0} / {1}", new, old) if given is None else Literal(DataType.FLOAT, given)
        formula = _COORDINATES[self._setting("coordinate_transformation_mode", "half_pixel")]
        exact = compute(f"{{1}} == 1 ? {{0}} : {formula}", position, scale, old, new)
        # ORT copies an input whose shape stays the same, whatever the scales.
        stays = product(equal(*pair) for pair in zip(self.x.shape, self.shape, strict=True))
        if given is not None and stays != 0:
            exact = compute("{2} ? {0} : {1}", position, exact, SizeValue(DataType.BOOL, stays))
        variable = fresh_index(index, self.x.shape[axis])
        body = self._along(axes[1:], read, replaced(index, axis, variable))
        last = SizeValue(DataType.INT64, self.x.shape[axis] - 1)

        def at(template: str, coordinate: Value) -> Value:
            rounded = compute(template, coordinate)
            return Lookup(
                self.dtype, variable, compute("min(max(i64({1}), 0ll), {0})", last, rounded), body
            )

        if self._setting("mode", "nearest") == "nearest":
            return at(_ROUNDINGS[self._setting("nearest_mode", "round_prefer_floor")], exact)
        inside = compute("min(max({0}, 0.f), {1} - 1)", exact, old)
        # The last element is both neighbours. A weight of 0 would make NaN of an infinity there.
        weight = compute("{0} == {1} - 1 ? 0.5f : {0} - floor({0})", inside, old)
        return compute(
            "{0} * (1 - {2}) + {1} * {2}", at("{0}", inside), at("floor({0}) + 1", inside), weight
        )


def scaled_size(extent: Size, scale: float) -> Size:
    """ORT multiplies in fp32, so 10 times 0.7 is 7. In ONNX's shape inference it is 6."""
    if isinstance(extent, int):
        return int(np.float32(scale) * np.float32(extent))
    numerator, denominator = float(scale).as_integer_ratio()
    if not (0 < numerator <= 1024 and denominator <= 1024):  # Otherwise fp32 would round.
        raise Unsupported("the size of its result depends on how its scale rounds")
    return extent * numerator // denominator
