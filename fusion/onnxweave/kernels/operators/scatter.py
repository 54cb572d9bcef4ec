"""ScatterND with a few updates, among which each element of the result looks for its own.

So they apply in their order, with no atomics. An index out of range is clamped, as on ORT's CUDA
provider. Assignments to slices, of any size, are rewritten by passes/assign_slices.py.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.indexing import fresh_index, index_of
from onnxweave.kernels.loops import (
    Index,
    Literal,
    Lookup,
    Reduce,
    SizeValue,
    TensorType,
    Value,
    compute,
)
from onnxweave.kernels.operators.base import IndexRange, Operator, Read
from onnxweave.sizes import Size, equal, less, maximum, product

_MOST_UPDATES = 32
_COMBINE = {"add": "add", "mul": "multiply", "max": "larger", "min": "smaller"}
_WRAPPED = "min(max({0} < 0 ? {0} + {1} : {0}, 0ll), {1} - 1)"


class ScatterND(Operator):
    @property
    def _reduction(self) -> str:
        return str(self.attributes.get("reduction", "none"))

    @property
    def _depth(self) -> int:
        (depth,) = self.operand(1).shape[-1:] or (0,)
        if not isinstance(depth, int) or not 0 < depth <= len(self.x.shape):
            raise Unsupported("the length of its index tuples is not a constant that fits its data")
        return depth

    @property
    def _updates(self) -> Size:
        return product(self.operand(1).shape[:-1])

    def infer(self) -> Sequence[TensorType]:
        if len(self.operand(2).shape) != len(self._shape_of_updates()):
            raise Unsupported("its updates have the wrong rank")
        if not isinstance(self._updates, int) or not 0 < self._updates <= _MOST_UPDATES:
            raise Unsupported(f"it has not a fixed number of updates, from 1 to {_MOST_UPDATES}")
        if self._reduction not in ("none", *(_COMBINE if self.x.dtype in dtypes.NUMBERS else ())):
            raise Unsupported("no kernel has its reduction for this type")
        return self.like_input(self.x.shape)

    def _shape_of_updates(self) -> tuple[Size, ...]:
        return (*self.operand(1).shape[:-1], *self.x.shape[self._depth :])

    def requirements(self) -> Iterator[tuple[Size, str]]:
        for extents in zip(self.operand(2).shape, self._shape_of_updates(), strict=True):
            yield equal(*extents), "its updates do not fit its indices and its data"
        cells = product(self.x.shape[: self._depth])
        is_idle = equal(product(self.operand(2).shape), 0)
        yield maximum(less(0, cells), is_idle), "it indexes an empty axis"

    def index_ranges(self) -> Iterator[IndexRange]:
        for axis, rows in enumerate(self.x.shape[: self._depth]):
            yield IndexRange(1, rows, -rows, rows, axis)

    def aligned(self, position: int) -> bool:
        return position == 0

    def cost(self) -> Size:
        return self._updates * (6 * self._depth + 2)

    def reads(self) -> Size:
        return self._updates

    def element(self, read: Read, index: Index, output: int) -> Value:
        update = fresh_index(index, count := self._updates)
        place = index_of(update, self.operand(1).shape[:-1])
        hits: Value = Literal(DataType.BOOL, True)
        for axis, extent in enumerate(self.x.shape[: self._depth]):
            at = compute(_WRAPPED, read(1, (*place, axis)), SizeValue(DataType.INT64, extent))
            hits = compute("{0} & ({1} == {2})", hits, at, SizeValue(DataType.INT64, index[axis]))
        old, new = read(0, index), read(2, (*place, *index[self._depth :]))
        if self._reduction == "none":
            number = compute("{1} ? {0} : -1", SizeValue(DataType.INT32, update), hits)
            last = Reduce(DataType.INT32, "larger", -1, update, count, number)
            chosen = Lookup(self.dtype, update, compute("max({0}, 0)", last), new)
            return compute("{2} < 0 ? {0} : {1}", old, chosen, last)
        combine, neutral = _COMBINE[self._reduction], self._neutral()
        term = compute("{1} ? {0} : {2}", new, hits, Literal(self.dtype, neutral))
        total = Reduce(self.dtype, combine, neutral, update, count, term)
        return compute(f"{combine}({{0}}, {{1}})", old, total)

    def _neutral(self) -> float:
        extremes = {"max": dtypes.lowest(self.dtype), "min": dtypes.highest(self.dtype)}
        return {"add": -0.0, "mul": 1, **extremes}[self._reduction]
