"""One set of sizes at which a model may run."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from onnxweave.kernels.loops import TensorType
from onnxweave.sizes import Evaluator, Expr, Size

Shapes = Mapping[str, Sequence[int]]  # By input name.

# The typical value of a size that depends on the data, which only the cost model uses.
UNKNOWN_SIZE = 64


class Case:
    """`values` has a number for each symbol of the facts that made it."""

    def __init__(
        self, shapes: Shapes, values: Mapping[Expr, int] | None = None, unknown: int = UNKNOWN_SIZE
    ) -> None:
        self.shapes, self.values, self.unknown = shapes, dict(values or {}), unknown
        self._evaluate = Evaluator(self.values)

    def size(self, size: Size) -> int:
        return self._evaluate(size)

    def shape(self, kind: TensorType) -> tuple[int, ...]:
        return tuple(map(self._evaluate, kind.shape))
