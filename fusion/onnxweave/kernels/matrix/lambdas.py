"""Loop IR values as the C++ lambdas that the fixed matrix kernels call. See operands.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels.dtypes import item_bytes, memory_type
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter, Lanes
from onnxweave.kernels.loops import (
    Axis,
    Choose,
    Dequantised,
    Literal,
    Load,
    SizeValue,
    Store,
    Value,
    walk,
)
from onnxweave.kernels.matrix.nests import LANE, SUMS, MatrixNest
from onnxweave.sizes import Atom, Expr, Size

_PATCH = 4  # The most rows and columns that a thread finishes at once.
_STRIDE_SAMPLE = 7  # Steps. One step would not tell a convolution's taps from its pixels.


@dataclass(frozen=True)
class Access:
    """How an operand is read: in vectors of `width` elements of the type `element`."""

    value: Value
    element: DataType
    outer: Axis
    depth: Axis
    along_depth: bool
    width: int
    is_copy: bool  # Whether vectors lie in memory as they are, or are zeros.
    packed_bits: int = 0  # If they are quantised codes, which only the thin kernel unpacks itself.


@dataclass(frozen=True)
class _Place:
    """Where a vector is if each of `conditions` has the truth that goes with it."""

    conditions: tuple[tuple[Size, bool], ...]
    tensor: int
    offset: Size


class Lambdas:
    """`fixed` has the axes that are the same for a whole block. Others count as 0 in a lambda that
    does not take them: a value that does not change with an axis may still mention it."""

    def __init__(
        self, emitter: Emitter, nest: MatrixNest, at_typical: Callable[[Size], int]
    ) -> None:
        axes = (axis for axis in vars(nest).values() if isinstance(axis, Axis))
        self.fixed: dict[Expr, Size] = {axis.variable: 0 for axis in axes}
        self.copies: list[bool] = []  # Whether each loader is one.
        self.instructions: dict[str, int] = {}  # Of each lambda, for one element.
        self._emitter, self._writer, self._at_typical = emitter, emitter.writer, at_typical

    def access(
        self,
        value: Value,
        element: DataType,
        outer: Axis,
        depth: Axis,
        along_depth: bool,
        widest: int = WIDEST_ACCESS,
    ) -> Access:
        along, other = (depth, outer) if along_depth else (outer, depth)
        widest = self._width(along, min(widest, WIDEST_ACCESS // item_bytes(element)))
        for width in (widest >> halvings for halvings in range(widest.bit_length())):
            first = sizes.loop_index("vector", along.extent // width) * width
            point = {other.variable: other.position}
            lanes = Lanes([{**point, along.variable: first + n} for n in range(width)])
            if value.dtype == element and _places(value, lanes):
                return Access(value, element, outer, depth, along_depth, width, True)
        return Access(value, element, outer, depth, along_depth, widest, False)

    def packed_access(self, value: Value, outer: Axis, depth: Axis) -> Access | None:
        """For quantised weights that lie in memory, in whole words along the depth."""
        if not isinstance(value, Dequantised):
            return None
        codes, shift, zero, _, scale = value.arguments
        width = self._width(depth, min(8 * WIDEST_ACCESS // value.bits, value.block))
        first = sizes.loop_index("vector", depth.extent // width) * width
        places = (first + n for n in range(0, width, 8 // value.bits))
        lanes = Lanes([{outer.variable: outer.position, depth.variable: at} for at in places])
        is_plain = (
            isinstance(codes, Load)
            and isinstance(scale, Load)
            and isinstance(zero, Load | Literal)
            and isinstance(shift, SizeValue)
            and not any(lanes.at(shift.size))
        )
        if not is_plain or width * value.bits < 32 or not _places(codes, lanes):
            return None
        return Access(value, value.dtype, outer, depth, True, width, False, value.bits)

    def loader(self, name: str, access: Access, block: tuple[int, int] = (0, 0)) -> None:
        """It is asked only within whole blocks of that many outer and depth indices, if not 0."""
        writer, vector = self._writer, f"<{memory_type(access.element)}, {access.width}>"
        width = access.width
        self.copies.append(access.is_copy)
        shape = (1, width) if access.along_depth else (width, 1)
        with self._lambda(name, "", width):
            axes = access.outer, access.depth
            inside = self._bounds(axes, block)
            if access.packed_bits:
                writer.line(f"return {self._codes(access, self._patch(axes, shape, inside))};")
                return
            if access.is_copy and (places := _places(access.value, self._patch(axes, shape))):
                pointer, valid = self._pointer(places, list(inside.values()), access.element)
                writer.line(f"return Copy{vector}{{{pointer}, {valid}}};")
                return
            # A clamp keeps the loads in bounds without a branch, so that they can overlap.
            lanes = self._patch(axes, shape, clamped=inside)
            valid, kind = " && ".join(inside.values()) or "true", memory_type(access.element)
            names = self._emitter.value(access.value, lanes)
            elements = ", ".join(f"{kind}({valid} ? {name} : 0.0f)" for name in names)
            writer.line(f"return Pack{vector}{{{{{elements}}}}};")

    def patch_shape(self, stores: Sequence[Store], row: Axis, column: Axis) -> tuple[int, int]:
        """Several rows only if some tensor is stored transposed."""
        strides = ([_stride(s.offset, a, self._at_typical) for a in (row, column)] for s in stores)
        is_transposed = any(down == 1 < across for down, across in strides)
        return self._width(row, _PATCH if is_transposed else 1), self._width(column, _PATCH)

    def finisher(
        self,
        stores: Sequence[Store],
        axes: tuple[Axis, Axis],
        shape: tuple[int, int] = (1, 1),
        block: tuple[int, int] = (0, 0),
    ) -> None:
        writer = self._writer
        with self._lambda("finish", f", const float* {SUMS}", math.prod(shape)):
            if inside := self._bounds(axes, block):
                writer.line(f"if (!({' && '.join(inside.values())})) return;")
            self._emitter.stores(stores, self._patch(axes, shape))

    @contextmanager
    def _lambda(self, name: str, parameters: str, elements: int) -> Iterator[None]:
        writer, before = self._writer, self._writer.instructions
        with writer.scope(f"auto {name} = [&](Index x, Index y{parameters}) LAMBDA", closing="};"):
            yield
        self.instructions[name] = self._at_typical(writer.instructions - before) // elements

    def _width(self, axis: Axis, widest: int) -> int:
        """A vector lies wholly inside its axis or wholly outside."""
        is_aligned = self._emitter.alignment >= WIDEST_ACCESS
        return math.gcd(widest, sizes.common_factor(axis.extent)) if is_aligned else 1

    def _bounds(self, axes: Sequence[Axis], block: Sequence[int]) -> dict[str, str]:
        return {
            name: f"{name} < {self._writer.size(axis.extent)}"
            for name, axis, multiple in zip("xy", axes, block, strict=True)
            if not multiple or sizes.exact_quotient(axis.extent, multiple) is None
        }

    def _patch(
        self, axes: Sequence[Axis], shape: Sequence[int], clamped: Container[str] = ()
    ) -> Lanes:
        """The points from (x, y) on, row by row."""
        corner = []
        for name, axis, step in zip("xy", axes, shape, strict=True):
            count, number = axis.extent // step, f"{name} / {step}"
            if name in clamped:
                number = f"min({number}, {self._writer.size(count - 1)})"
            corner.append(0 if count == 1 else self._writer.index(number, count) * step)
        (top, left), (down, across), (height, width) = corner, axes, shape
        return Lanes(
            [
                {**self.fixed, down.variable: top + y, across.variable: left + x, LANE: n}
                for n, (y, x) in enumerate((y, x) for y in range(height) for x in range(width))
            ]
        )

    def _codes(self, access: Access, lanes: Lanes) -> str:
        codes, _, zero, shift, scale = access.value.operands
        first = Lanes(lanes.points[:1])

        def address(value: Value) -> str:
            assert isinstance(value, Load)
            self._emitter.loaded[value.tensor] = value.dtype
            return f"t{value.tensor} + {self._writer.size(first.at(value.offset)[0])}"

        def scalar(value: Value) -> str:
            if isinstance(value, Load):
                return f"requested<{memory_type(value.dtype)}>({address(value)})"
            (name,) = self._emitter.value(value, first)
            return f"{memory_type(value.dtype)}({name})"

        bits, width = access.packed_bits, access.width
        words = f"requested<Pack<u32, {width * bits // 32}>>({address(codes)})"
        kind = f"Codes<{bits}, {width}, {memory_type(scale.dtype)}, {memory_type(zero.dtype)}>"
        return f"{kind}{{{', '.join([words, *map(scalar, (scale, zero, shift))])}}}"

    def _pointer(
        self, places: Sequence[_Place], bounds: Sequence[str], element: DataType
    ) -> tuple[str, str]:
        writer, pointer, tests = self._writer, f"t{places[0].tensor}", []
        for place in places:
            self._emitter.loaded[place.tensor] = element
            truths = (f"{'' if true else '!'}{writer.size(c)}" for c, true in place.conditions)
            tests.append(
                writer.let("bool", " & ".join(f"bool({t})" for t in (*bounds, *truths, 1)))
            )
            address = f"t{place.tensor} + {writer.size(place.offset)}"
            pointer = f"{tests[-1]} ? {address} : {pointer}"
        return pointer, " || ".join(tests)


def runs_along(value: Value, outer: Axis, depth: Axis, at_typical: Callable[[Size], int]) -> bool:
    """Whether the operand's memory runs along `depth` rather than along `outer`."""
    offsets = (load.offset for load in walk([value]) if isinstance(load, Load))
    strides = [[_stride(at, axis, at_typical) for axis in (outer, depth)] for at in offsets]
    across, along = min(strides, key=lambda pair: pair.count(math.inf), default=(1, 0))
    return along < across or across == math.inf


def _stride(offset: Size, axis: Axis, at_typical: Callable[[Size], int]) -> float:
    """The mean distance between neighbours at the typical sizes. Infinite if there are none."""
    steps = min(at_typical(axis.extent) - 1, _STRIDE_SAMPLE)
    if steps < 1:
        return math.inf
    first, last = (at_typical(_at(offset, axis.variable, n)) for n in (0, steps))
    return abs(last - first) / steps or math.inf


def _at(size: Size, variable: Expr, position: int) -> Size:
    """With every other index at 0."""

    def replace(atom: Atom) -> Size:
        if atom.op == "index":
            return position if sizes.of_atom(atom) == variable else 0
        if not atom.indices:
            return sizes.of_atom(atom)
        return sizes.apply(atom.op, *(sizes.map_atoms(argument, replace) for argument in atom.args))

    return sizes.map_atoms(size, replace)


def _places(value: Value, lanes: Lanes) -> list[_Place]:
    """The places of an aligned vector that is zero elsewhere. There are none if it is not one."""
    found = list(_each_place(value, lanes, ()))
    return [place for place in found if place] if all(found) else []


def _each_place(
    value: Value, lanes: Lanes, conditions: tuple[tuple[Size, bool], ...]
) -> Iterator[_Place | None]:
    match value:
        case Literal(number=0):
            pass
        case Load():
            first, *rest = map(sizes.expand_remainders, lanes.at(value.offset))
            follows = all(offset == first + n for n, offset in enumerate(rest, 1))
            is_aligned = sizes.common_factor(first) % len(lanes.points) == 0
            yield _Place(conditions, value.tensor, first) if follows and is_aligned else None
        case Choose() if len(agreed := set(lanes.at(value.condition))) == 1:
            (condition,) = agreed
            for side, truth in ((value.then, True), (value.otherwise, False)):
                if not isinstance(condition, int):
                    yield from _each_place(side, lanes, (*conditions, (condition, truth)))
                elif bool(condition) == truth:
                    yield from _each_place(side, lanes, conditions)
        case _:
            yield None
