"""Matrix products. Each says which two elements a term multiplies; kernels/matrix does the rest."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Self, TypeVar

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.indexing import broadcast_index, fresh_index, index_of
from onnxweave.kernels.loops import Index, Literal, Reduce, Shape, TensorType, Value, compute
from onnxweave.kernels.matrix.tiles import Problem
from onnxweave.kernels.operators.base import Kind, Operator, Read, broadcast_shapes
from onnxweave.sizes import Size, equal, product

_Item = TypeVar("_Item")


class Product(Operator):
    kind = Kind.MATRIX
    types = HALVES | {DataType.FLOAT}

    @classmethod
    def of(cls, operator: Operator) -> Self:
        """The same node, computed in this class's way."""
        return cls(*(getattr(operator, field.name) for field in fields(operator)))

    @property
    @abstractmethod
    def problem(self) -> Problem: ...

    @abstractmethod
    def output_index(self, batch: Size, row: Size, column: Size) -> Index: ...

    @abstractmethod
    def factors(self, read: Read, index: Index, k: Size) -> tuple[Value, Value]:
        """Term `k` of that element. The first is the same along a row, the second down a column."""

    def finish(self, read: Read, index: Index, total: Value) -> Value:
        """The element, from the sum of its terms."""
        alpha = self.attributes.get("alpha", 1)
        return total if alpha == 1 else compute("{0} * {1}", total, Literal(self.dtype, alpha))

    def side(self, position: int) -> int | None:
        """0 for the input that is the left operand, 1 for the right one."""
        return position if position < 2 else None

    @property
    def sums_rows(self) -> bool:
        """Whether its rows are those of its first input, and it sums along that one's last axis."""
        return False

    @property
    def has_bias(self) -> bool:
        return self.has(2)

    @property
    def streams_columns(self) -> bool:
        """Whether all the weights of a column lie side by side."""
        return bool(self.attributes.get("transB"))

    def aligned(self, position: int) -> bool:
        return False

    def element(self, read: Read, index: Index, output: int) -> Value:
        """Summed by one thread, which suits only a short depth."""
        k = fresh_index(index, depth := self.problem.depth)
        term = compute("{0} * {1}", *self.factors(read, index, k))
        return self.finish(read, index, Reduce(self.dtype, "add", 0, k, depth, term))


class MatMul(Product):
    """Also com.microsoft's FusedMatMul, which scales and transposes."""

    def _order(self, position: int) -> list[int]:
        """The input's axes as the product sees them."""
        order, side = list(range(len(self.operand(position).shape))), "AB"[position]
        if not order:
            raise Unsupported("it multiplies a scalar")
        if self.attributes.get(f"transBatch{side}"):
            if len(order) < 3 or len(self.x.shape) != len(self.operand(1).shape):
                raise Unsupported("it transposes batches that it does not have")
            order = [*order[1:-1], order[0], order[-1]]
        if self.attributes.get(f"trans{side}") and len(order) > 1:
            order[-2:] = order[-1], order[-2]
        return order

    def _shapes(self) -> tuple[Shape, Shape]:
        """Both as stacks of matrices."""
        a, b = (tuple(self.operand(p).shape[axis] for axis in self._order(p)) for p in (0, 1))
        return a if len(a) > 1 else (1, *a), b if len(b) > 1 else (*b, 1)

    def _stack(self) -> Shape:
        a, b = self._shapes()
        return broadcast_shapes(a[:-2], b[:-2])

    def _kept(self, stack: Sequence[_Item], row: _Item, column: _Item) -> tuple[_Item, ...]:
        """A vector leaves no axis in the result."""
        sides = zip((row, column), (self.x, self.operand(1)), strict=True)
        return (*stack, *(item for item, operand in sides if len(operand.shape) > 1))

    def _shares_right(self) -> bool:
        """Then the stack is just more rows."""
        return product(self._shapes()[1][:-2]) == 1

    def infer(self) -> Sequence[TensorType]:
        a, b = self._shapes()
        return self.like_input(self._kept(self._stack(), a[-2], b[-1]))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        a, b = self._shapes()
        yield equal(a[-1], b[-2]), "its inputs differ in the size that is summed over"

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        return ((shape[:-2], self._stack()) for shape in self._shapes())

    @property
    def problem(self) -> Problem:
        (a, b), count = self._shapes(), product(self._stack())
        depth = b[-2] if isinstance(b[-2], int) else a[-1]
        if self._shares_right():
            return Problem(1, count * a[-2], b[-1], depth)
        return Problem(count, a[-2], b[-1], depth)

    @property
    def sums_rows(self) -> bool:
        return self._shares_right() and self._order(0) == sorted(self._order(0))

    def output_index(self, batch: Size, row: Size, column: Size) -> Index:
        if self._shares_right():
            *stack, row = index_of(row, (*self._stack(), self._shapes()[0][-2]))
            return self._kept(stack, row, column)
        return self._kept(index_of(batch, self._stack()), row, column)

    def factors(self, read: Read, index: Index, k: Size) -> tuple[Value, Value]:
        stack, shapes = self._stack(), self._shapes()

        def factor(position: int) -> Value:
            order = self._order(position)
            if len(order) == 1:
                return read(position, (k,))
            lead = broadcast_index(index[: len(stack)], stack, shapes[position][:-2])
            seen = (*lead, k, index[-1]) if position else (*lead, index[len(stack)], k)
            return read(position, tuple(seen[order.index(axis)] for axis in range(len(order))))

        return factor(0), factor(1)


class StackedMatMul(MatMul):
    """Each matrix stays a batch. Attention's last product needs that: its keys may be per batch."""

    def _shares_right(self) -> bool:
        return False


class Gemm(MatMul):
    def _adds(self) -> bool:
        """With a beta of 0, not even a NaN gets through."""
        return self.has(2) and self.attributes.get("beta", 1) != 0

    def infer(self) -> Sequence[TensorType]:
        ranks = [len(self.operand(position).shape) for position in self.data_positions()]
        if ranks[:2] != [2, 2] or max(ranks) > 2:
            raise Unsupported("its inputs are no matrices")
        return super().infer()

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        if self.has(2):
            yield self.operand(2).shape, self.shape

    def finish(self, read: Read, index: Index, total: Value) -> Value:
        result = super().finish(read, index, total)
        if not self._adds():
            return result
        beta = Literal(self.dtype, self.attributes.get("beta", 1))
        return compute("{0} + {1} * {2}", result, beta, self.read_broadcast(read, 2, index))
