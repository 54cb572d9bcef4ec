"""Spreads long rows over many blocks: one launch reduces chunks, and the next joins their results.

A reduction that depends on another, such as a softmax's sum on its maximum, takes a further launch
unless it has a `Merge`. Atomics would need one launch less, but their sums would change from run to
run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.indexing import offset_of
from onnxweave.kernels.loops import (
    Apply,
    Axis,
    Choose,
    Chunks,
    Count,
    Load,
    Nest,
    Reduce,
    SizeValue,
    Store,
    Value,
    compute,
    walk,
    with_operands,
)
from onnxweave.kernels.region import Spread
from onnxweave.sizes import Size, less, loop_index, minimum, product

MOST_CHUNKS = 512  # Every block of the last launch reads the results of all its row's chunks.


class Regrouped(Unsupported):
    """Simpler indices have changed the reductions, so its launches fit no other variant's."""


def stages(nest: Nest) -> dict[Reduce, int]:
    """For each reduction of the rows, the launch that can reduce its chunks."""
    assert nest.column is not None
    found: dict[Reduce, int] = {}
    for value in nest.values():
        if isinstance(value, Reduce) and value.variable == nest.column.variable:
            anchor = value.merge and value.merge.anchor
            needed = (v for v in walk([value.body]) if isinstance(v, Reduce) and v in found)
            found[value] = max((found[v] + (v is not anchor) for v in needed), default=0)
    return found


def spread(nest: Nest, how: Spread, scratch: Sequence[int]) -> list[Nest]:
    """A nest for each launch. `scratch` has a tensor for each reduction.

    When a row is one chunk, only the last has any blocks, and it does all the work.
    """
    spreader = _Spreader(nest, how, scratch)
    return [*map(spreader.reducing, range(max(how.stages) + 1)), spreader.finishing()]


class _Spreader:
    def __init__(self, nest: Nest, how: Spread, scratch: Sequence[int]) -> None:
        assert nest.column is not None
        self._nest, self._how, self._length = nest, how, nest.column.extent
        self._stages = stages(nest)
        if tuple(self._stages.values()) != how.stages:
            raise Regrouped("its reductions differ from one size to another")
        self._scratch = dict(zip(self._stages, scratch, strict=True))
        self._is_spread = less(1, how.chunks)
        self._each = Axis(loop_index("each", how.chunks), how.chunks)

    def reducing(self, stage: int) -> Nest:
        """Reduces each chunk as if it were the whole row."""
        count = self._how.chunks * self._is_spread
        chunk = Axis(loop_index("chunk", count), count)
        earlier = _Rewriter(lambda value: self._joined(value, earlier), self._stages)

        def own(value: Reduce) -> Value:
            if self._stages[value] < stage:
                return earlier(value)
            return replace(value, body=local(value.body))

        local = _Rewriter(own, self._stages, self._counts(stage, chunk))
        stores = tuple(
            Store(self._scratch[value], self._offset(chunk), _widened(local(value)))
            for value in self._stages
            if self._stages[value] == stage
        )
        chunks = self._chunks(chunk.variable, self._how.size, is_certain=True)
        axes = self._axes(chunk)
        return replace(
            self._nest, axes=axes, stores=(), row_stores=stores, setting={}, chunks=chunks
        )

    def finishing(self) -> Nest:
        def either(value: Reduce) -> Value:
            joined = replace(self._joined(value, whole), only_if=self._is_spread)
            if self._is_spread == 1:
                return joined
            alone = replace(value, body=whole(value.body), only_if=1 - self._is_spread)
            return Choose(value.dtype, self._is_spread, joined, alone)

        whole, nest, is_certain = _Rewriter(either, self._stages), self._nest, self._is_spread == 1
        stores, row_stores = (
            tuple(replace(store, value=whole(store.value)) for store in some)
            for some in (nest.stores, nest.row_stores)
        )
        if not stores:
            chunks = self._chunks(0, self._length, is_certain)
            return replace(nest, row_stores=row_stores, chunks=chunks)
        chunk = Axis(loop_index("chunk", self._how.chunks), self._how.chunks)
        return replace(
            nest,
            axes=self._axes(chunk),
            stores=stores,
            row_stores=tuple(replace(s, condition=less(chunk.variable, 1)) for s in row_stores),
            chunks=self._chunks(chunk.variable, self._how.size, is_certain),
        )

    def _joined(self, value: Reduce, whole: _Rewriter) -> Reduce:
        """The reduction of the whole row, from those of its chunks."""
        stage, merge = self._stages[value], value.merge

        def stored(other: Reduce) -> Value:
            return self._partial(other) if self._stages[other] == stage else whole(other)

        term = self._partial(value)
        if merge and self._stages[merge.anchor] == stage:
            local = _Rewriter(stored, self._stages, self._counts(stage, self._each))
            arguments = (*map(local, merge.own), *map(whole, merge.whole))
            term = Apply(term.dtype, merge.template, (term, *arguments))
        each = self._each
        return Reduce(value.dtype, value.combine, value.identity, each.variable, each.extent, term)

    def _partial(self, value: Reduce) -> Value:
        count = product(a.extent for a in self._axes(self._each)) * self._is_spread
        return Load(_wide(value.dtype), self._scratch[value], self._offset(self._each), count)

    def _counts(self, stage: int, chunk: Axis) -> dict[Value, Size]:
        size = self._how.size
        elements = minimum(self._length - chunk.variable * size, size)
        return {value: elements for value in self._stages if self._stages[value] == stage}

    def _chunks(self, own: Size, size: Size, is_certain: bool) -> Chunks:
        most = self._how.chunks if isinstance(self._how.chunks, int) else MOST_CHUNKS
        return Chunks(self._each, most, own, size, is_certain)

    def _axes(self, chunk: Axis) -> tuple[Axis, ...]:
        return (chunk, *self._nest.axes) if self._nest.strided else (*self._nest.axes, chunk)

    def _offset(self, chunk: Axis) -> Size:
        axes = self._axes(chunk)
        return offset_of([axis.variable for axis in axes], [axis.extent for axis in axes])


class _Rewriter:
    """Copies values with each of `reductions` changed. `counts` has the elements of some."""

    def __init__(
        self,
        change: Callable[[Reduce], Value],
        reductions: Mapping[Reduce, int],
        counts: Mapping[Value, Size] | None = None,
    ) -> None:
        self._change, self._reductions, self._counts = change, reductions, counts or {}
        self._done: dict[Value, Value] = {}

    def __call__(self, value: Value) -> Value:
        if value not in self._done:
            if isinstance(value, Reduce) and value in self._reductions:
                self._done[value] = self._change(value)
            elif isinstance(value, Count) and value.of in self._counts:
                self._done[value] = SizeValue(value.dtype, self._counts[value.of])
            else:
                self._done[value] = with_operands(value, [*map(self, value.operands)])
        return self._done[value]


def _wide(dtype: DataType) -> DataType:
    return DataType.FLOAT if dtype in HALVES else dtype


def _widened(value: Value) -> Value:
    return compute("{0}", value, dtype=_wide(value.dtype))
