"""How close each output must be, by the precision of the arithmetic that leads to it."""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, subgraphs
from onnxweave.model.normalise import normalise
from onnxweave.model.precision import uses_types
from onnxweave.model.workspace import Workspace
from onnxweave.verification.compare import FLOAT_TOLERANCE, HALF_TOLERANCE

HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_EXACT = frozenset(
    """Concat Constant ConstantOfShape Expand Flatten Gather GatherElements GatherND Identity
    Reshape Slice Split Squeeze Tile Transpose Unsqueeze Where""".split()  # noqa: SIM905
)
_DISCRETE = frozenset(
    """ArgMax ArgMin Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual NonZero Shape
    Size""".split()  # noqa: SIM905
)


def tolerances(model: onnx.ModelProto, workspace: Workspace) -> list[float]:
    """Weights that are only stored in a half type, and other outputs, do not count."""
    if not uses_types(model, HALVES):
        return [FLOAT_TOLERANCE] * len(model.graph.output)
    graph = normalise(model, workspace).graph
    rounded = rounded_values(graph)
    return [HALF_TOLERANCE if value in rounded else FLOAT_TOLERANCE for value in graph.outputs]


def rounded_values(graph: ir.Graph) -> dict[ir.Value, bool]:
    """Those that depend on a result in a half type, and whether each has that type itself."""
    halves: set[ir.Value | None] = set()
    rounded: set[ir.Value | None] = set()

    def is_half(value: ir.Value | None) -> bool:
        return value in halves or (value is not None and not value.producer() and _is_half(value))

    for node in all_nodes(graph):
        if node.op_type in _DISCRETE:
            continue
        sources = [*node.inputs, *(value for body in subgraphs(node) for value in body.outputs)]
        reads_half, named = any(map(is_half, sources)), list(_named_types(node))
        if node.op_type == "CastLike":
            makes_half = rounds = is_half(sources.pop())
        elif node.op_type == "Cast":
            makes_half = rounds = any(dtype in HALVES for dtype in named)
        else:
            makes_half = reads_half or any(dtype in HALVES for dtype in named)
            rounds = makes_half and node.op_type not in _EXACT
        if makes_half:
            halves.update(node.outputs)
        if rounds or not rounded.isdisjoint(sources):
            rounded.update(node.outputs)
    return {value: value in halves for value in rounded if value is not None}


def _is_half(value: ir.Value) -> bool:
    return (value.const_value.dtype if value.const_value is not None else value.dtype) in HALVES


def _named_types(node: ir.Node) -> Iterator[int]:
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR:
            yield attribute.as_tensor().dtype
        elif name in ("to", "dtype", "output_dtype"):
            yield attribute.value
