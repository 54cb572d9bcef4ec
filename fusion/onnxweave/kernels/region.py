"""A set of operators that share a launch, apart from the graph that they came from."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from onnxweave.kernels.loops import Rows, TensorType
from onnxweave.kernels.matrix.band import Band
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import Norm
from onnxweave.kernels.operators.base import Operator
from onnxweave.sizes import Expr, Size, evaluate


@dataclass(frozen=True)
class Step:
    """Tensors go by number. An input is None if it is omitted, a setting, or a known scalar."""

    operator: Operator
    inputs: tuple[int | None, ...]
    outputs: tuple[int, ...]

    def conditions(self) -> Iterator[tuple[Size, str]]:
        for condition, complaint in self.operator.conditions():
            if condition != 1:
                yield condition, f"{self.operator.name}: {complaint}"


@dataclass(frozen=True)
class Move:
    """Through a layout operator, from one of its inputs to one of its outputs."""

    step: int
    position: int
    output: int


@dataclass(frozen=True)
class Route:
    """A way that elements take to a stored tensor."""

    tensor: int
    moves: tuple[Move, ...]


@dataclass(frozen=True)
class Attention:
    """The steps that make a product's left operand: another product, and later a softmax."""

    product: int
    softmax: int
    zeroes_nan: bool
    band: Band | None


@dataclass(frozen=True)
class FoldedNorm:
    """A product's left operand is that norm of the tensor `source`."""

    form: Norm
    source: int


@dataclass(frozen=True)
class Spread:
    """Rows in chunks of `size` elements. Where `chunks` comes to 1, a single launch does it all."""

    chunks: Size
    size: Size
    stages: tuple[int, ...]  # For each reduction, the launch that reduces its chunks.


@dataclass(frozen=True)
class Part:
    """Outputs that one kernel computes together, along `rows` if they come from reductions.

    With `routes`, it stores only what arrives by those: from the step `product`, or else from the
    input of their first move. Other parts store the rest of such an output.
    """

    outputs: tuple[int, ...]
    rows: Rows | None = None
    routes: tuple[Route, ...] = ()
    product: int | None = None
    partner: int | None = None  # A second product of the same left operand, as in a gate.
    attention: Attention | None = None
    norm: FoldedNorm | None = None
    setting: Mapping[str, int] = field(default_factory=dict)  # See settings.py.
    spread: Spread | None = None  # Set by lower.py, not by the planner.


@dataclass(frozen=True)
class Region:
    """The first `input_count` tensors are the inputs. No part reads what another stores."""

    tensors: tuple[TensorType, ...]
    input_count: int
    steps: tuple[Step, ...]
    parts: tuple[Part, ...]
    typical: Mapping[Expr, int]  # The value of each symbol that kernels should be best at.
    target: MatrixOptions = field(default_factory=MatrixOptions)

    @property
    def outputs(self) -> tuple[int, ...]:
        return tuple({tensor: None for part in self.parts for tensor in part.outputs})

    @property
    def has_products(self) -> bool:
        return any(part.product is not None for part in self.parts)

    def at_typical(self, size: Size) -> int:
        return evaluate(size, self.typical)

    def conditions(self) -> Iterator[tuple[Size, str]]:
        return (condition for step in self.steps for condition in step.conditions())

    def map_sizes(self, change: Callable[[Size], Size]) -> Region:
        def respread(spread: Spread) -> Spread:
            return Spread(change(spread.chunks), change(spread.size), spread.stages)

        return replace(
            self,
            tensors=tuple(TensorType(t.dtype, tuple(map(change, t.shape))) for t in self.tensors),
            steps=tuple(replace(s, operator=s.operator.map_sizes(change)) for s in self.steps),
            parts=tuple(
                replace(
                    p,
                    rows=p.rows and p.rows.map_sizes(change),
                    spread=p.spread and respread(p.spread),
                )
                for p in self.parts
            ),
        )
