"""Operators that reduce rows, with the threads of a row sharing the work."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.indexing import column_index, index_in_row, reshape_index, row_of
from onnxweave.kernels.loops import (
    Count,
    Index,
    Merge,
    Reduce,
    Rows,
    Shape,
    SizeValue,
    TensorType,
    Value,
    compute,
)
from onnxweave.kernels.operators import merges
from onnxweave.kernels.operators.base import Kind, Operator, Read, normal_axis
from onnxweave.sizes import Expr, Size, equal, indices, less, substitute


class RowOperator(Operator):
    kind = Kind.ROW
    types = dtypes.FLOATS

    def reduced_axes(self) -> Sequence[int]:
        raise NotImplementedError

    @cached_property
    def rows(self) -> Rows:
        return Rows.of(self.x.shape, self.reduced_axes())

    def aligned(self, position: int) -> bool:
        return position == 0

    @property
    def column(self) -> Size:
        return column_index(self.rows.length)

    def across(self, index: Index, output: int = 0) -> Index:
        """The index in the input of the current column, in the row of an output's `index`."""
        rows, shape = self.rows, self.outputs[output].shape
        if self.outputs[output].count == self.x_count:
            outer, inner = row_of(rows, index, shape)
        else:
            outer, inner = reshape_index(index, shape, (rows.outer, rows.inner))
        if rows.scattered and isinstance(self.column, Expr):  # A view may hide that it cancels.
            outer, inner = (substitute(side, {self.column: 0}) for side in (outer, inner))
        if indices(self.column) & (indices(outer) | indices(inner)):
            raise Unsupported("its rows do not line up with those of the kernel")
        return index_in_row(rows, (outer, self.column, inner), self.reduced_input_shape)

    @property
    def reduced_input_shape(self) -> Shape:
        """Of what the rows are in. An operator may first make that from its inputs."""
        return self.x.shape

    @property
    def x_count(self) -> Size:
        return self.rows.outer * self.rows.length * self.rows.inner

    def fold(self, combine: str, identity: float, body: Value, merge: Merge | None = None) -> Value:
        if isinstance(self.column, int):
            return body
        merge = merge or (merges.of_sum(body) if combine == "add" else None)
        return Reduce(body.dtype, combine, identity, self.column, self.rows.length, body, merge)

    def total(self, body: Value, merge: Merge | None = None) -> Value:
        return self.fold("add", 0, body, merge)

    def largest(self, body: Value) -> Value:
        return self.fold("larger", dtypes.lowest(body.dtype), body)

    def mean(self, body: Value, zero: float = 0) -> Value:
        """ORT's mean of nothing is 0."""
        total = self.fold("add", zero, body)
        return compute(
            "{1} == 0 ? {T}(0) : {0} / {1}", total, Count(total.dtype, self.rows.length, total)
        )


@dataclass(frozen=True)
class _Reduction:
    apply: Callable[[RowOperator, Value], Value]
    types: frozenset[DataType] = dtypes.NUMBERS


def _log_sum_exp(operator: RowOperator, x: Value) -> Value:
    peak = operator.largest(x)
    return compute(
        "isinf({1}) ? {1} : log({0}) + {1}", operator.total(merges.exponential(x, peak)), peak
    )


def _zero(operator: RowOperator) -> float:
    """In ORT, a row of -0 sums to -0 along the last axes, and to +0 along others."""
    return 0 if operator.rows.inner != 1 or operator.rows.scattered else -0.0


def _sum(operator: RowOperator, x: Value) -> Value:
    is_empty = SizeValue(DataType.BOOL, equal(operator.rows.length, 0))
    return compute("{1} ? {T}(0) : {0}", operator.fold("add", _zero(operator), x), is_empty)


def _squares(operator: RowOperator, x: Value) -> Value:
    return operator.total(compute("multiply({0}, {0})", x))


REDUCTIONS: Mapping[str, _Reduction] = {
    "ReduceSum": _Reduction(_sum),
    "ReduceMean": _Reduction(lambda op, x: op.mean(x, _zero(op))),
    "ReduceMax": _Reduction(RowOperator.largest, dtypes.ALL),
    "ReduceMin": _Reduction(
        lambda op, x: op.fold("smaller", dtypes.highest(x.dtype), x), dtypes.ALL
    ),
    "ReduceProd": _Reduction(lambda op, x: op.fold("multiply", 1, x)),
    "ReduceL1": _Reduction(lambda op, x: op.total(compute("magnitude({0})", x))),
    "ReduceL2": _Reduction(lambda op, x: compute("sqrt({0})", _squares(op, x)), dtypes.FLOATS),
    "ReduceSumSquare": _Reduction(_squares),
    "ReduceLogSum": _Reduction(lambda op, x: compute("log({0})", op.total(x)), dtypes.FLOATS),
    "ReduceLogSumExp": _Reduction(_log_sum_exp, dtypes.FLOATS),
    "GlobalAveragePool": _Reduction(RowOperator.mean, dtypes.FLOATS),
    "GlobalMaxPool": _Reduction(RowOperator.largest, dtypes.FLOATS),
}


class _Reducing(RowOperator):
    def reduced_shape(self) -> list[Size]:
        axes, keep = self.reduced_axes(), self.attributes.get("keepdims", 1)
        return [1 if a in axes else e for a, e in enumerate(self.x.shape) if keep or a not in axes]


class Reduction(_Reducing):
    """Any operator of `REDUCTIONS`."""

    settings = (1,)

    @classmethod
    def input_types(cls, name: str) -> frozenset[DataType]:
        return REDUCTIONS[name].types

    def reduced_axes(self) -> Sequence[int]:
        rank = len(self.x.shape)
        if self.name.startswith("Global"):
            return range(2, rank)
        if axes := self.integers("axes", 1):
            return sorted({normal_axis(axis, rank) for axis in axes})
        return () if self.attributes.get("noop_with_empty_axes") else range(rank)

    def infer(self) -> Sequence[TensorType]:
        return self.like_input(self.reduced_shape())

    def element(self, read: Read, index: Index, output: int) -> Value:
        apply, x = REDUCTIONS[self.name].apply, read(0, self.across(index))
        if self.dtype not in dtypes.INTEGERS or self.name in ("ReduceMax", "ReduceMin"):
            return apply(self, x)
        # As in ORT, integers are gathered in fp64: a mean cannot overflow, and a sum saturates.
        wide = apply(self, compute("double({0})", x, dtype=DataType.DOUBLE))
        return compute("convert<{T}>({0})", wide, dtype=self.dtype)


class GlobalLpPool(_Reducing):
    def reduced_axes(self) -> Sequence[int]:
        return range(2, len(self.x.shape))

    def infer(self) -> Sequence[TensorType]:
        return self.like_input(self.reduced_shape())

    def element(self, read: Read, index: Index, output: int) -> Value:
        return p_norm(self.attributes.get("p", 2), read(0, self.across(index)), self.total)


def p_norm(p: int, x: Value, total: Callable[[Value], Value]) -> Value:
    if p == 2:
        return compute("sqrt({0})", total(compute("{0} * {0}", x)))
    powers = compute(f"pow(fabs({{0}}), {{T}}({int(p)}))", x)
    return compute(f"pow({{0}}, {{T}}(1) / {int(p)})", total(powers))


class ArgExtreme(_Reducing):
    """ArgMax and ArgMin. As in ORT, a NaN wins only if it comes first."""

    types = dtypes.NUMBERS

    def reduced_axes(self) -> Sequence[int]:
        return [self.axis()]

    def infer(self) -> Sequence[TensorType]:
        return [TensorType(DataType.INT64, tuple(self.reduced_shape()))]

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield less(0, self.rows.length), "its axis is empty"

    def element(self, read: Read, index: Index, output: int) -> Value:
        x = read(0, self.across(index))
        if self.name == "ArgMax":
            best = self.fold("larger_number", dtypes.lowest(x.dtype), x)
        else:
            best = self.fold("smaller_number", dtypes.highest(x.dtype), x)
        column, length = (SizeValue(DataType.INT64, n) for n in (self.column, self.rows.length))
        # The smallest rank wins: -1 for a leading NaN, then the order of preference.
        last = self.attributes.get("select_last_index")
        rank = "{0} == 0 && {2} != {2} ? -1 : {2} != {3} ? {1} : " + (
            "{1} - 1 - {0}" if last else "{0}"
        )
        merge = merges.around(best, "{0} < 0 || {1} == {2} ? {0} : {3}", whole=[length])
        winner = self.fold("smaller", 2**63 - 1, compute(rank, column, length, x, best), merge)
        return compute("{0} < 0 ? 0 : " + ("{1} - 1 - {0}" if last else "{0}"), winner, length)


class Softmax(RowOperator):
    """Also LogSoftmax."""

    def reduced_axes(self) -> Sequence[int]:
        if self.opset < 13:
            return range(self.axis(default=1), len(self.x.shape))
        return [self.axis(default=-1)]

    def infer(self) -> Sequence[TensorType]:
        self.reduced_axes()
        return self.like_input(self.x.shape)

    def cost(self) -> Size:
        return 16

    def element(self, read: Read, index: Index, output: int) -> Value:
        row = read(0, self.across(index))
        peak = self.largest(row)
        if self.name == "LogSoftmax":
            # The peak's own term is 1, which would swallow the rest: add it inside log1p.
            peaks = self.total(
                compute("{0} == {1}", row, peak), merges.around(peak, "{1} == {2} ? {0} : 0")
            )
            rest = self.total(
                compute("{0} - {1} == 0 ? 0 : exp({0} - {1})", row, peak),
                merges.around(peak, merges.BELOW_THE_PEAK, own=[peaks]),
            )
            logarithm = compute("log1p({0} + ({1} - 1))", rest, peaks)
            return compute("{0} - {1} - {2}", read(0, index), peak, logarithm)
        is_half = self.dtype in dtypes.HALVES
        total = self.total(merges.exponential(row, peak, is_half))
        exponential = merges.exponential(read(0, index), peak, is_half)
        return compute("{0} * {1}", exponential, compute("1 / {0}", total))
