"""The types that pass into and out of the bodies of If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxweave.analysis.contrib_shapes import Partial
from onnxweave.analysis.dependences import operator_name, subgraphs
from onnxweave.analysis.host_values import Array, is_symbolic
from onnxweave.analysis.opaque_shapes import declared
from onnxweave.kernels.loops import TensorType

Types = Mapping[ir.Value, TensorType]


def first_inputs(node: ir.Node, body: ir.Graph, types: Types) -> list[TensorType | None]:
    """The type of each of the body's inputs when it first runs."""
    kinds = [None if value is None else types.get(value) for value in node.inputs]
    if len(kinds) != len(body.inputs) or operator_name(node) not in ("Loop", "Scan"):
        return [None] * len(body.inputs)
    count = node.attributes.get_int("num_scan_inputs")
    axes = scanned_axes(len(kinds), count, node.attributes.get_ints("scan_input_axes"))
    for position, axis in axes.items():
        if kind := kinds[position]:
            rest = (size for n, size in enumerate(kind.shape) if n != axis % len(kind.shape))
            kinds[position] = TensorType(kind.dtype, tuple(rest))
    return kinds


def scanned_axes(inputs: int, scanned: int | None, axes: Sequence[int] | None) -> dict[int, int]:
    """By position, the inputs that a Scan feeds to its body a slice at a time."""
    return dict(enumerate(axes or [0] * scanned, inputs - scanned)) if scanned else {}


def lasting_type(node: ir.Node, value: ir.Value, first: TensorType | None) -> Partial | None:
    """What holds for a body's input on every pass. Only a Loop lets its shape change."""
    return (first.dtype, first.shape) if first and node.op_type == "Scan" else declared(value)


def joined_outputs(node: ir.Node, types: Types, condition: Array | None) -> list[Partial | None]:
    """What the branches of an If agree on, or what that gives which a known `condition` takes."""
    if operator_name(node) != "If":
        return [None] * len(node.outputs)

    def joined(a: TensorType | None = None, b: TensorType | None = None) -> Partial | None:
        if a is None or b is None or (a.dtype, len(a.shape)) != (b.dtype, len(b.shape)):
            return None
        return a.dtype, [x if x == y else None for x, y in zip(a.shape, b.shape, strict=True)]

    branches = list(subgraphs(node))
    if condition is not None and condition.size == 1 and not is_symbolic(condition):
        taken = node.attributes.get("then_branch" if condition.item() else "else_branch")
        branches = [taken.as_graph()] * 2 if taken else branches
    results = [dict(enumerate(map(types.get, body.outputs))) for body in branches]
    return [joined(*(kinds.get(n) for kinds in results)) for n in range(len(node.outputs))]


def likely_shape(node: ir.Node, place: int, types: Types) -> list[object] | ir.Shape | None:
    """An output's shape as it is declared, but with the larger of an If's two fixed sizes."""
    declared, bodies = node.outputs[place].shape, subgraphs(node)
    kinds = [types.get(body.outputs[place]) for body in bodies if operator_name(node) == "If"]
    shapes = [kind.shape for kind in kinds if kind]
    if len(shapes) != 2 or len(shapes[0]) != len(shapes[1]):
        return declared
    given = declared if declared and len(declared) == len(shapes[0]) else [None] * len(shapes[0])
    return [
        max(a, b) if isinstance(a, int) and isinstance(b, int) else other
        for a, b, other in zip(shapes[0], shapes[1], given, strict=True)
    ]
