"""Writes attention operators as plain ones, which our kernel can take.

Where ORT's providers differ, this follows the CPU's, which results are verified against.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.kernels.matrix.attention import LARGEST_HEAD
from onnxweave.kernels.operators.products import Product
from onnxweave.passes.contrib_attention import read_contrib
from onnxweave.passes.editor import Editor
from onnxweave.passes.heads import Folded
from onnxweave.passes.standard_attention import read_standard
from onnxweave.wording import counted

# The reader of each, and the inputs that it covers.
_OPERATORS = {
    "Attention": (read_standard, "x key value mask past_key past_value"),
    "com.microsoft.Attention": (read_contrib, "x weights bias mask past score_bias"),
    "com.microsoft.MultiHeadAttention": (
        read_contrib,
        "x key value bias mask score_bias past_key past_value",
    ),
}


def find_folded(graph: ir.Graph, facts: Facts) -> list[Folded]:
    """Those in a form that we cover."""
    nodes = (node for node in all_nodes(graph) if operator_name(node) in _OPERATORS)
    return [found for node in nodes if (found := _read(node, facts))]


def unfold(found: Sequence[Folded], facts: Facts, editor: Editor) -> str:
    for folded in reversed(found):  # `facts` knows nothing of a result that has been replaced.
        editor.move_before(folded.node)
        editor.replace(folded.node, *folded.builder(folded, facts, editor).build())
    return f"{counted(len(found), 'attention operator')} as plain operators"


def _read(node: ir.Node, facts: Facts) -> Folded | None:
    read, listed = _OPERATORS[operator_name(node)]
    names = listed.split()
    inputs = {name: value for name, value in zip(names, node.inputs, strict=False) if value}
    if (
        any(node.inputs[len(names) :])
        or any(value.name for value in node.outputs[3:])
        or ("past_key" in inputs) != ("past_value" in inputs)
        or not all(value in facts.types for value in inputs.values())
        or facts.types[inputs["x"]].dtype not in Product.types
        or (folded := read(node, inputs, facts)) is None
    ):
        return None
    fits = all(0 < width <= LARGEST_HEAD * folded.heads for width in folded.widths)
    return folded if fits else None
