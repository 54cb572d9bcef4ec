"""com.microsoft's operators on weights that are quantised in blocks and packed into bytes."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.indexing import index_of, offset_of
from onnxweave.kernels.loops import (
    Dequantised,
    Index,
    Literal,
    SizeValue,
    TensorType,
    Value,
    compute,
)
from onnxweave.kernels.matrix.tiles import Problem
from onnxweave.kernels.operators.base import IndexRange, Operator, Read, normal_axis
from onnxweave.kernels.operators.gather import look_up
from onnxweave.kernels.operators.products import Product
from onnxweave.sizes import Size, ceil_div, equal, product

_SCALES, _ZERO_POINTS, _GROUPS, _BIAS = 2, 3, 4, 5
_LEAST_BLOCK = 16


class _Packed(Operator):
    """Each line of weights starts on a byte, and so do its zero points."""

    codes_position: int

    @property
    def bits(self) -> int:
        return int(self.attributes.get("bits", 4))

    @property
    def block(self) -> int:
        return int(self.attributes.get("block_size", 128))

    def check_layout(self, lines: Size, length: Size) -> None:
        if self.bits not in (4, 8):
            raise Unsupported(f"there is no kernel for weights of {self.bits} bits")
        if self.block < _LEAST_BLOCK or self.block.bit_count() != 1:
            raise Unsupported("its block size is no power of two from 16 on")
        wanted = {self.codes_position: self._bytes(length), _SCALES: ceil_div(length, self.block)}
        if self.has(_ZERO_POINTS):
            is_packed = self.operand(_ZERO_POINTS).dtype == DataType.UINT8
            wanted[_ZERO_POINTS] = self._bytes(wanted[_SCALES]) if is_packed else wanted[_SCALES]
        counts = ((product(self.operand(p).shape), lines * each) for p, each in wanted.items())
        if not all(isinstance(count, int) and 0 < count == right for count, right in counts):
            raise Unsupported("its weights are empty, or not known to have the sizes that it needs")

    def weight(self, read: Read, line: Size, place: Size, length: Size) -> Value:
        def flat(position: int, offset: Size) -> Value:
            return read(position, index_of(offset, self.operand(position).shape))

        def packed(position: int, number: Size, count: Size) -> tuple[Value, Value]:
            in_byte = 8 // self.bits
            byte = flat(position, line * self._bytes(count) + number // in_byte)
            return byte, SizeValue(DataType.UINT32, number % in_byte * self.bits)

        block, blocks = place // self.block, ceil_div(length, self.block)
        zero: tuple[Value, Value]
        zero = Literal(DataType.UINT8, 1 << self.bits - 1), SizeValue(DataType.UINT32, 0)
        if self.has(_ZERO_POINTS) and self.operand(_ZERO_POINTS).dtype == DataType.UINT8:
            zero = packed(_ZERO_POINTS, block, blocks)
        elif self.has(_ZERO_POINTS):
            zero = flat(_ZERO_POINTS, line * blocks + block), zero[1]
        scale, field = flat(_SCALES, line * blocks + block), f"bit_field<{self.bits}>"
        template = f"({field}({{0}}, {{1}}) - {field}({{2}}, {{3}})) * {{4}}"
        arguments = *packed(self.codes_position, place, length), *zero, scale
        return Dequantised(scale.dtype, template, arguments, self.bits, self.block)

    def _bytes(self, count: Size) -> Size:
        return ceil_div(count, 8 // self.bits)


class MatMulNBits(_Packed, Product):
    """`accuracy_level` only allows a coarser input, and the CUDA provider ignores it too."""

    codes_position = 1

    @property
    def problem(self) -> Problem:
        return Problem(1, product(self.x.shape[:-1]), self.attributes["N"], self.attributes["K"])

    @property
    def _padded_depth(self) -> Size:
        return ceil_div(self.problem.depth, self.block) * self.block

    def infer(self) -> Sequence[TensorType]:
        if self.has(_GROUPS) or self.attributes.get("weight_prepacked"):
            raise Unsupported("its weights are reordered by g_idx, or packed for ORT's own kernels")
        if not self.x.shape:
            raise Unsupported("it multiplies a scalar")
        self.check_layout(self.problem.columns, self._padded_depth)
        if self.has_bias and self.operand(_BIAS).shape != (self.problem.columns,):
            raise Unsupported("its bias is not known to have a number for each column")
        return self.like_input((*self.x.shape[:-1], self.problem.columns))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield equal(self.x.shape[-1], self.problem.depth), "its input is not as long as K"

    @property
    def sums_rows(self) -> bool:
        return True

    @property
    def has_bias(self) -> bool:
        return self.has(_BIAS)

    @property
    def streams_columns(self) -> bool:
        return True

    def output_index(self, batch: Size, row: Size, column: Size) -> Index:
        return *index_of(row, self.x.shape[:-1]), column

    def factors(self, read: Read, index: Index, k: Size) -> tuple[Value, Value]:
        return read(0, (*index[:-1], k)), self.weight(read, index[-1], k, self._padded_depth)

    def finish(self, read: Read, index: Index, total: Value) -> Value:
        return compute("{0} + {1}", total, read(_BIAS, index[-1:])) if self.has_bias else total


class GatherBlockQuantized(_Packed):
    """Of bytes. passes/repack.py turns data of the 4-bit types into those."""

    codes_position = 0
    types = frozenset({DataType.UINT8})

    @property
    def _table(self) -> tuple[Size, ...]:
        return *self.x.shape[:-1], self.x.shape[-1] * (8 // self.bits)

    def infer(self) -> Sequence[TensorType]:
        rank, given = len(self.x.shape), self.attributes
        axes = given.get("gather_axis", 0), given.get("quantize_axis", 1)
        if rank < 2 or [normal_axis(axis, rank) for axis in axes] != [0, rank - 1]:
            raise Unsupported("it does not gather along the first axis from blocks along the last")
        self.check_layout(product(self._table[:-1]), self._table[-1])
        return [TensorType(self.operand(_SCALES).dtype, (*self.operand(1).shape, *self._table[1:]))]

    def index_ranges(self) -> Iterator[IndexRange]:
        yield IndexRange(1, self._table[0], -self._table[0], self._table[0])

    def cost(self) -> Size:
        return 12

    def element(self, read: Read, index: Index, output: int) -> Value:
        def weight(_: int, at: Index) -> Value:
            return self.weight(read, offset_of(at[:-1], table[:-1]), at[-1], table[-1])

        table, end = self._table, len(self.operand(1).shape)
        return look_up(weight, 0, table, (0, *index[end:]), {0: read(1, index[:end])})
