"""Operators that move elements, or make them up, without computing on them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import ALL, INTEGERS
from onnxweave.kernels.indexing import broadcast_index, clamped, replaced
from onnxweave.kernels.loops import (
    Choose,
    Index,
    Literal,
    Shape,
    SizeValue,
    TensorType,
    Value,
    compute,
)
from onnxweave.kernels.operators.base import Operand, Operator, Read, broadcast_shapes, normal_axis
from onnxweave.sizes import (
    Size,
    ceil_div,
    equal,
    is_nonnegative,
    less,
    maximum,
    minimum,
    product,
    promised,
)

_FINEST_STEP = 256  # In 1, of a Range of floats.
_ENDLESS = 2**31 - 1  # ORT reads this, and anything larger that it can meet, as "to the end".


class Transpose(Operator):
    def permutation(self) -> list[int]:
        axes = list(range(len(self.x.shape)))
        order = list(self.attributes.get("perm", axes[::-1]))
        if sorted(order) != axes:
            raise Unsupported("its perm is no permutation of its input's axes")
        return order

    def infer(self) -> Sequence[TensorType]:
        return self.like_input([self.x.shape[axis] for axis in self.permutation()])

    def element(self, read: Read, index: Index, output: int) -> Value:
        source = dict(zip(self.permutation(), index, strict=True))
        return read(0, tuple(source[axis] for axis in range(len(index))))


class Concat(Operator):
    def _shapes(self) -> list[Shape]:
        shapes = [self.operand(position).shape for position in range(len(self.inputs))]
        if len(set(map(len, shapes))) > 1:
            raise Unsupported("its inputs differ in rank")
        return shapes

    def infer(self) -> Sequence[TensorType]:
        columns = list(zip(*self._shapes(), strict=True))
        # The last input speaks for the others: a cache, which may be empty, comes first.
        shape = [
            next((e for e in reversed(extents) if isinstance(e, int)), extents[-1])
            for extents in columns
        ]
        return self.like_input(replaced(shape, self.axis(), sum(columns[self.axis()])))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        for shape in self._shapes():
            for extents in zip(
                replaced(shape, self.axis(), self.shape[self.axis()]), self.shape, strict=True
            ):
                # ORT skips an empty input, whatever its other sizes.
                fits = maximum(equal(*extents), equal(shape[self.axis()], 0))
                yield 1 if equal(*extents) == 1 else fits, "its inputs differ along another axis"

    def element(self, read: Read, index: Index, output: int) -> Value:
        axis = self.axis()
        extents = [shape[axis] for shape in self._shapes()]
        starts = list(itertools.accumulate(extents, initial=0))

        def among(positions: Sequence[int]) -> Value:
            if len(positions) == 1:
                at = promised(index[axis] - starts[positions[0]])
                return read(positions[0], replaced(index, axis, at))
            half = len(positions) // 2
            before = less(index[axis], starts[positions[half]])
            return Choose(self.dtype, before, among(positions[:half]), among(positions[half:]))

        return among([position for position, extent in enumerate(extents) if extent != 0])


class Split(Operator):
    settings = (1,)

    def _extents(self) -> list[Size]:
        whole, count = self.x.shape[self.axis()], len(self.used)
        if given := self.sizes("split", 1):
            if len(given) != count:
                raise Unsupported("it has not as many sizes as outputs")
            return given
        share = ceil_div(whole, count) if "num_outputs" in self.attributes else whole // count
        last = whole - share * (count - 1) if "num_outputs" in self.attributes else share
        return [*[share] * (count - 1), last]

    def infer(self) -> Sequence[TensorType]:
        return [self.like_input(replaced(self.x.shape, self.axis(), n))[0] for n in self._extents()]

    def requirements(self) -> Iterator[tuple[Size, str]]:
        extents = self._extents()
        fits = equal(sum(extents), self.x.shape[self.axis()]) * product(
            less(-1, n) for n in extents
        )
        yield fits, "its sizes do not add up to the axis"

    def element(self, read: Read, index: Index, output: int) -> Value:
        axis = self.axis()
        return read(0, replaced(index, axis, promised(index[axis] + sum(self._extents()[:output]))))


class Slice(Operator):
    settings = (1, 2, 3, 4)

    def ranges(self) -> dict[int, tuple[Size, int, Size]]:
        """The first index, the step and the count along each sliced axis."""
        starts, ends = self.sizes("starts", 1) or [], self.sizes("ends", 2) or []
        axes = self.integers("axes", 3) or range(len(starts))
        steps = self.integers("steps", 4) or [1] * len(starts)
        if not len(starts) == len(ends) == len(axes) == len(steps) or 0 in steps:
            raise Unsupported("its starts, ends, axes and steps do not belong together")
        found = {}
        for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
            extent = self.x.shape[axis := normal_axis(axis, len(self.x.shape))]
            if step > 0:
                first = _bound(start, extent, 0, extent)
                distance = _bound(end, extent, 0, extent) - first
            else:
                first = _bound(start, extent, 0, extent - 1)
                endless = end in (_ENDLESS, 2**63 - 1)  # ORT takes these for "to the beginning".
                distance = first - (-1 if endless else _bound(end, extent, -1, extent - 1))
            found[axis] = first, step, ceil_div(maximum(distance, 0), min(abs(step), 2**62))
        return found

    def infer(self) -> Sequence[TensorType]:
        ranges = self.ranges()
        return self.like_input(
            [ranges[a][2] if a in ranges else e for a, e in enumerate(self.x.shape)]
        )

    def element(self, read: Read, index: Index, output: int) -> Value:
        for axis, (first, step, _) in self.ranges().items():
            index = replaced(index, axis, promised(first + step * index[axis]))
        return read(0, index)


def _bound(position: Size, extent: Size, lowest: Size, highest: Size) -> Size:
    if isinstance(position, int) and (position == _ENDLESS or abs(position) >= 2**62):
        return highest if position > 0 else minimum(lowest, highest)
    return minimum(maximum(position + extent * less(position, 0), lowest), highest)


class Expand(Operator):
    settings = (1,)

    def infer(self) -> Sequence[TensorType]:
        return self.like_input(broadcast_shapes(self.x.shape, self.extents(1)))

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        yield from ((self.x.shape, self.shape), (self.extents(1), self.shape))

    def aligned(self, position: int) -> bool:
        return True

    def element(self, read: Read, index: Index, output: int) -> Value:
        return read(0, broadcast_index(index, self.shape, self.x.shape))


class Tile(Operator):
    settings = (1,)

    def infer(self) -> Sequence[TensorType]:
        if len(self.extents(1)) != len(self.x.shape):
            raise Unsupported("it has not as many repeats as axes")
        return self.like_input([a * b for a, b in zip(self.x.shape, self.extents(1), strict=True)])

    def element(self, read: Read, index: Index, output: int) -> Value:
        axes = zip(index, self.x.shape, self.shape, strict=True)
        return read(0, tuple(i if extent == full else i % extent for i, extent, full in axes))


class Pad(Operator):
    settings = (1, 3)

    def _pads(self) -> list[tuple[Size, Size]]:
        rank, given = len(self.x.shape), self.sizes("pads", 1) or []
        axes = [normal_axis(axis, rank) for axis in self.integers("axes", 3) or range(rank)]
        if len(given) != 2 * len(axes):
            raise Unsupported("it has not two pads for each axis")
        if self._mode() != "constant" and not all(map(is_nonnegative, given)):
            raise Unsupported("it may crop as well as mirror or repeat")
        pads = dict(zip(axes, zip(given, given[len(axes) :], strict=False), strict=True))
        return [pads.get(axis, (0, 0)) for axis in range(rank)]

    def _mode(self) -> str:
        return str(self.attributes.get("mode", "constant"))

    def infer(self) -> Sequence[TensorType]:
        return self.like_input(
            [e + sum(pads) for e, pads in zip(self.x.shape, self._pads(), strict=True)]
        )

    def requirements(self) -> Iterator[tuple[Size, str]]:
        for extent, pads in zip(self.x.shape, self._pads(), strict=True):
            if self._mode() != "constant" and pads != (0, 0):
                needed = maximum(*pads) if self._mode() == "reflect" else 0
                fits = maximum(less(needed, extent), equal(product(self.shape), 0))
                yield fits, "its input is too short for its pads"

    def element(self, read: Read, index: Index, output: int) -> Value:
        source, inside = [], []
        for position, extent, (before, after) in zip(
            index, self.x.shape, self._pads(), strict=True
        ):
            at = position - before
            if (before, after) == (0, 0) or self._mode() == "constant":
                inside += [
                    1 if before == 0 else 1 - less(at, 0),
                    1 if after == 0 else less(at, extent),
                ]
            elif self._mode() == "edge":
                at = clamped(at, extent)
            elif self._mode() == "reflect":
                at = minimum(maximum(at, -at), 2 * (extent - 1) - at)
            else:
                at = promised(position + ceil_div(before, extent) * extent - before) % extent
            source.append(promised(at))
        value = read(0, tuple(source))
        filler = (
            self.read_scalar(read, 2)
            if self.has(2)
            else Literal(self.dtype, self.attributes.get("value", 0))
        )
        for condition in inside:
            value = value if condition == 1 else Choose(self.dtype, condition, value, filler)
        return value


class Trilu(Operator):
    settings = (1,)

    def _diagonal(self) -> Size:
        diagonal: Size = self.contents(1)[0] if self.has(1) else 0
        return minimum(maximum(diagonal, -self.x.shape[-2]), self.x.shape[-1])

    def infer(self) -> Sequence[TensorType]:
        if len(self.x.shape) < 2:
            raise Unsupported("its input is no matrix")
        self._diagonal()
        return self.like_input(self.x.shape)

    def aligned(self, position: int) -> bool:
        return True

    def element(self, read: Read, index: Index, output: int) -> Value:
        above = index[-1] - index[-2] - self._diagonal()
        dropped = less(above, 0) if self.attributes.get("upper", 1) else less(0, above)
        return compute("{1} ? {T}(0) : {0}", read(0, index), SizeValue(DataType.BOOL, dropped))


class ConstantOfShape(Operator):
    settings = (0,)

    def _filler(self) -> Operand:
        filler: Operand = self.attributes.get("value", Operand(DataType.FLOAT, (1,), (0.0,)))
        if filler.dtype not in ALL:
            raise Unsupported("no kernel handles the type of its value")
        return filler

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(self._filler().dtype, self.extents(0))]

    def element(self, read: Read, index: Index, output: int) -> Value:
        return Literal(self.dtype, (self._filler().contents or (0,))[0])


class Range(Operator):
    """Of floats, only where no step rounds: ORT's CPU provider adds them up, and its CUDA provider
    multiplies. A bound may be a size that is cast to a float."""

    types = INTEGERS | {DataType.FLOAT, DataType.DOUBLE}
    settings = (0, 1, 2)

    def _in_units(self) -> tuple[Size, Size, Size, int]:
        """The start, the limit and the step as whole numbers, and how many of those make 1."""
        given = [self.contents(position)[0] for position in range(3)]
        floats = [item for item in given if isinstance(item, float)]
        if any(not math.isfinite(item) or item * _FINEST_STEP % 1 for item in floats):
            raise Unsupported("ORT's providers round its steps in different ways")
        if isinstance(given[0], float) and given[0] == 0 and math.copysign(1, given[0]) < 0:
            raise Unsupported("it starts at -0, which only ORT's CPU provider keeps")
        unit = max((item.as_integer_ratio()[1] for item in floats), default=1)
        start, limit, step = (int(n * unit) if isinstance(n, float) else n * unit for n in given)
        return start, limit, step, unit

    def _is_exact(self) -> Size:
        if self.x.dtype in INTEGERS:
            return 1
        start, limit, *_ = self._in_units()
        most = 2 ** (np.finfo(self.x.dtype.numpy()).nmant + 1)
        return product(less(maximum(n, -n), most + 1) for n in (start, limit, limit - start))

    def infer(self) -> Sequence[TensorType]:
        start, limit, delta, _ = self._in_units()
        if not isinstance(delta, int) or not delta:
            raise Unsupported("its step is not a constant")
        if self._is_exact() == 0:
            raise Unsupported("ORT's providers round its steps in different ways")
        distance = limit - start if delta > 0 else start - limit
        return self.like_input([ceil_div(maximum(distance, 0), abs(delta))])

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield self._is_exact(), "its bounds are so large that its steps would be rounded"

    def element(self, read: Read, index: Index, output: int) -> Value:
        start, _, delta, unit = self._in_units()
        terms = (SizeValue(self.dtype, size) for size in (start, delta, index[0]))
        value = compute("add({0}, multiply({1}, {2}))", *terms)
        return value if unit == 1 else compute("{0} * {1}", value, Literal(self.dtype, 1 / unit))
