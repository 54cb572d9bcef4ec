"""The loop IR of matrix kernels: operands, scores and stores as values over the kernel's axes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnx_ir import DataType

from onnxweave.kernels.indexing import column_index
from onnxweave.kernels.loops import Axis, Reduce, Register, Store, Value, walk
from onnxweave.kernels.matrix.band import Band
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import Norm, Problem
from onnxweave.sizes import loop_index

SUMS = "sums"
LANE = loop_index("lane", 1 << 8)


def accumulator(dtype: DataType, number: int = 0) -> Value:
    """The finished sum at the current row and column, which stays a float whatever `dtype` is."""
    return Register(dtype, SUMS, LANE + number)


@dataclass(frozen=True)
class ProductNest:
    """`stores` happen at each batch, row and column, after `left * right` is summed over `depth`.

    `left` does not change with the column, nor `right` with the row.
    """

    batch: Axis
    row: Axis
    column: Axis
    depth: Axis
    left: Value
    right: Value
    stores: tuple[Store, ...]
    target: MatrixOptions
    setting: Mapping[str, int]
    weights: Value | None  # The operand that the libraries' model of time takes for the weights.
    partner: Value | None = None  # A further right operand, whose sum is the second accumulator.
    norm: Norm | None = None  # That the tiled kernel applies to `left`.
    products: int = 1  # In its launch.
    is_alone: bool = True

    @property
    def rights(self) -> tuple[Value, ...]:
        return (self.right,) if self.partner is None else (self.right, self.partner)

    @property
    def statistics(self) -> list[Reduce]:
        """Those of the norms in the left operand, each after those that it needs."""
        column = column_index(self.depth.extent)
        return [v for v in walk([self.left]) if isinstance(v, Reduce) and v.variable == column]

    @property
    def is_only_thin(self) -> bool:
        """A tiled kernel takes neither reductions in an operand nor a second product."""
        return self.partner is not None or bool(self.statistics)

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those of the stores."""
        return self.batch, self.row, self.column

    @property
    def problem(self) -> Problem:
        return Problem(*(axis.extent for axis in (*self.axes, self.depth)))

    def transposed(self) -> ProductNest:
        return replace(self, row=self.column, column=self.row, left=self.right, right=self.left)


@dataclass(frozen=True)
class AttentionNest:
    """A product whose left operand is the softmax, along `key`, of `score`.

    In `score`, the accumulator is `queries * keys` summed over `feature`.
    """

    batch: Axis
    row: Axis
    column: Axis
    key: Axis
    feature: Axis
    queries: Value
    keys: Value
    score: Value
    values: Value
    zeroes_nan: bool  # Whether a row with every key hidden gives zeros.
    band: Band | None
    stores: tuple[Store, ...]
    target: MatrixOptions
    setting: Mapping[str, int]

    @property
    def axes(self) -> tuple[Axis, ...]:
        """Those of the stores."""
        return self.batch, self.row, self.column

    @property
    def problem(self) -> Problem:
        """The second product."""
        return Problem(*(axis.extent for axis in (*self.axes, self.key)))


MatrixNest = ProductNest | AttentionNest
