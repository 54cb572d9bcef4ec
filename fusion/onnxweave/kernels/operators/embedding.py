"""ORT's EmbedLayerNormalization: the norm of a word's, a position's and a segment's row."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.indexing import broadcast_index, column_index
from onnxweave.kernels.loops import (
    Index,
    Literal,
    Reduce,
    Rows,
    Shape,
    SizeValue,
    TensorType,
    Value,
    compute,
)
from onnxweave.kernels.operators.base import IndexRange, Read
from onnxweave.kernels.operators.gather import look_up
from onnxweave.kernels.operators.norms import Normalisation, vector_requirements
from onnxweave.sizes import Size, equal, less, maximum, product

WORDS, POSITIONS, SEGMENTS, _SCALE, _SHIFT, MASK, _POSITION_IDS = range(2, 9)
TABLES = {0: WORDS, _POSITION_IDS: POSITIONS, 1: SEGMENTS}  # By the input with their indices.
_LENGTHS, _SUM = 1, 2  # Its other outputs.


class EmbedLayerNorm(Normalisation):
    """A length ends at the mask's first 0, as on the CUDA provider. The CPU's counts the ones."""

    types = frozenset({DataType.INT32})
    default_epsilon = 1e-12

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.shape, [2])

    @property
    def reduced_input_shape(self) -> Shape:
        return self.shape

    def rows_of(self, output: int, usual: Rows | None) -> Rows | None:
        if output != _LENGTHS:
            return usual
        along = Rows.of(self.x.shape, [1])
        return along if self.has(MASK) and along.length != 1 else None

    def aligned(self, position: int) -> bool:
        return False

    def infer(self) -> Sequence[TensorType]:
        matrices = [p for p in self.data_positions() if p not in (_SCALE, _SHIFT)]
        if any(len(self.operand(position).shape) != 2 for position in matrices):
            raise Unsupported("its indices, its mask or its tables are no matrices")
        if self.has(1) != self.has(SEGMENTS):
            raise Unsupported("it has segments without their table, or the table alone")
        words = self.operand(WORDS)
        rows = TensorType(words.dtype, (*self.x.shape, words.shape[1]))
        return [rows, TensorType(DataType.INT32, self.x.shape[:1]), rows][: len(self.used)]

    def requirements(self) -> Iterator[tuple[Size, str]]:
        batch, length, width = self.shape
        yield from vector_requirements(self, (_SCALE, _SHIFT), width)
        for table in (self.operand(p).shape for p in TABLES.values() if self.has(p)):
            has_rows = maximum(less(0, table[0]), equal(product(self.shape), 0))
            yield equal(table[1], width) * has_rows, "its tables differ in width, or one is empty"
        for position in filter(self.has, (1, MASK, _POSITION_IDS)):
            rows, columns = self.operand(position).shape
            fits = maximum(equal(rows, batch), equal(rows, 1) * (position == _POSITION_IDS))
            yield fits * equal(columns, length), "its indices and its mask differ in shape"
        if not self.has(_POSITION_IDS):
            rows = self.operand(POSITIONS).shape[0]
            yield less(length, rows + 1), "its input is longer than its table of positions"

    def index_ranges(self) -> Iterator[IndexRange]:
        for position in filter(self.has, TABLES):
            rows = self.operand(TABLES[position]).shape[0]
            yield IndexRange(position, rows, 0, rows)

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        if self.has(_POSITION_IDS):
            yield self.operand(_POSITION_IDS).shape, self.x.shape

    def element(self, read: Read, index: Index, output: int) -> Value:
        if output == _LENGTHS:
            return self._length(read, index[0])
        own = self._summed(read, index)
        if output == _SUM:
            return own
        row = self._summed(read, self.across(index))
        return self.normalised(own, row, read(_SCALE, index[2:]), read(_SHIFT, index[2:]))

    def _summed(self, read: Read, index: Index) -> Value:
        def embedded(position: int) -> Value:
            table, (batch, token, column) = TABLES[position], index
            if not self.has(position):
                return read(table, (token, column))
            own = self.operand(position).shape if position == _POSITION_IDS else self.x.shape
            row = read(position, broadcast_index((batch, token), self.x.shape, own))
            return look_up(read, table, self.operand(table).shape, (0, column), {0: row})

        terms = [embedded(position) for position, table in TABLES.items() if self.has(table)]
        return compute(" + ".join(f"{{{n}}}" for n in range(len(terms))), *terms)

    def _length(self, read: Read, row: Size) -> Value:
        if not self.has(MASK):
            return Literal(DataType.INT32, 0)
        tokens = self.x.shape[1]
        column = column_index(tokens)
        here, whole = (SizeValue(DataType.INT32, size) for size in (column, tokens))
        end = compute("{2} ? {1} : {0}", here, whole, read(MASK, (row, column)))
        if isinstance(column, int):
            return end
        first = Reduce(DataType.INT32, "smaller", 2**31 - 1, column, tokens, end)
        return compute("smaller({0}, {1})", first, whole)  # Of no tokens, it is 0.
