"""RotaryEmbedding, in ONNX's form and in com.microsoft's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.indexing import reshape_index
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
from onnxweave.kernels.operators.base import IndexRange, Operator, Read
from onnxweave.kernels.operators.gather import look_up
from onnxweave.sizes import Size, equal, exact_quotient, less, product, promised


class RotaryEmbedding(Operator):
    types = FLOATS

    @property
    def _roles(self) -> tuple[int, int, int]:
        """The positions among the inputs of the cosines, the sines and the position ids."""
        return (1, 2, 3) if self.name == "RotaryEmbedding" else (2, 3, 1)

    def _heads(self) -> Shape:
        """The input as [batch, heads, sequence, size] or as [batch, sequence, heads, size]."""
        shape, table = self.x.shape, self.operand(self._roles[0]).shape
        if len(shape) == 4:
            return shape
        if len(shape) == 3 and table:
            by_count = self.name == "RotaryEmbedding" or self.attributes.get("rotary_embedding_dim")
            size = (
                exact_quotient(shape[2], self.attributes.get("num_heads", 0))
                if by_count
                else 2 * table[-1]
            )
            if size is not None and (heads := exact_quotient(shape[2], size)) is not None:
                return (*shape[:2], heads, size)
        raise Unsupported("its heads are not known before it runs")

    def _tokens(self, heads: Sequence[Size]) -> tuple[Size, Size]:
        return heads[0], heads[2 if len(self.x.shape) == 4 else 1]

    def _width(self) -> int:
        width = self.attributes.get("rotary_embedding_dim") or self._heads()[3]
        if not isinstance(width, int) or width % 2:
            raise Unsupported("the width that it rotates is not an even constant")
        return width

    def _has_offset(self) -> bool:
        """com.microsoft's form takes a single id for the first position."""
        return self.name != "RotaryEmbedding" and self.operand(1).shape in ((), (1,))

    def infer(self) -> Sequence[TensorType]:
        self._width()
        cosines, sines, ids = self._roles
        ranks = {len(self.operand(position).shape) for position in (cosines, sines)}
        unusual_ids = self.has(ids) and not self._has_offset() and len(self.operand(ids).shape) != 2
        if (
            ranks != {2 if self.has(ids) else 3}
            or unusual_ids
            or self.attributes.get("is_packed_batching")
        ):
            raise Unsupported("its tables or its position ids have an unusual form")
        return self.like_input(self.x.shape)

    def requirements(self) -> Iterator[tuple[Size, str]]:
        cosines, sines, ids = self._roles
        table, tokens = self.operand(cosines).shape, self._tokens(self._heads())
        pairs = list(zip(table, self.operand(sines).shape, strict=True))
        if not self._has_offset():
            pairs += zip(self.operand(ids).shape if self.has(ids) else table, tokens, strict=False)
        fits = product(equal(*pair) for pair in pairs) * less(self._width() - 1, self._heads()[3])
        yield fits * less(self._width() // 2 - 1, table[-1]), "its tables do not fit its input"
        if self.has(ids):
            yield less(0, table[0]), "its tables are empty"
            yield 1 - less(table[0], tokens[1]), "its input has more positions than its tables"

    def index_ranges(self) -> Iterator[IndexRange]:
        cosines, _, ids = self._roles
        if self.has(ids):
            rows, length = self.operand(cosines).shape[0], self._tokens(self._heads())[1]
            yield IndexRange(ids, rows, 0, rows - length + 1 if self._has_offset() else rows)

    def cost(self) -> Size:
        return 8

    def reads(self) -> Size:
        return 2

    def element(self, read: Read, index: Index, output: int) -> Value:
        heads, half = self._heads(), self._width() // 2
        *head, feature = at = reshape_index(index, self.shape, heads)

        def rotated(pair: Size, partner: Size, sign: str) -> Value:
            other = read(0, reshape_index((*head, promised(partner)), heads, self.shape))
            cosine, sine = (
                self._angle(read, table, self._tokens(at), pair) for table in self._roles[:2]
            )
            return compute(
                f"{{0}} * {{1}} {sign} {{2}} * {{3}}", read(0, index), cosine, other, sine
            )

        if self.attributes.get("interleaved"):
            pair, is_first = feature // 2, less(feature % 2, 1)
            sides = rotated(pair, feature + 1, "-"), rotated(pair, feature - 1, "+")
        else:
            is_first = less(feature, half)
            sides = (
                rotated(feature, feature + half, "-"),
                rotated(promised(feature - half), feature - half, "+"),
            )
        value = Choose(self.dtype, is_first, *sides)
        if heads[3] == 2 * half:
            return value
        return Choose(self.dtype, less(feature, 2 * half), value, read(0, index))

    def _angle(self, read: Read, table: int, token: tuple[Size, Size], pair: Size) -> Value:
        ids = self._roles[2]
        if not self.has(ids):
            return read(table, (*token, pair))
        if self._has_offset():
            position = compute(
                "{0} + {1}", SizeValue(DataType.INT64, token[1]), self.read_scalar(read, ids)
            )
        else:
            position = read(ids, token)
        # As on ORT's CUDA provider, a position outside the tables leaves the input unturned.
        shape, unturned = self.operand(table).shape, Literal(self.dtype, table == self._roles[0])
        rows = SizeValue(DataType.INT64, shape[0])
        found = look_up(read, table, shape, (0, pair), {0: position})
        return compute("u64({1}) < u64({2}) ? {0} : {3}", found, position, rows, unturned)
