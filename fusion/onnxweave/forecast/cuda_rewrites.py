"""The rewrites that ORT makes only for the CUDA provider, and so leaves out of our run.

Like ORT, they go by the shapes that it inferred: two sizes are equal if their names are.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.forecast.stand_ins import MARK

_Dims = Sequence[int | ir.SymbolicDim]


def rewrite_for_cuda(graph: ir.Graph) -> None:
    for node in list(all_nodes(graph)):
        if operator_name(node) == "Mul":
            _join_gate(node)
        elif operator_name(node) == "Softmax":
            _join_bias(node, graph.opset_imports.get("", 1))


def _join_gate(product: ir.Node) -> None:
    for gate, other in (product.inputs, product.inputs[::-1]):
        first = _private_maker(gate, product, "com.microsoft.QuickGelu")
        if first and _are_equal(_dims(first.inputs[0]), _dims(other)):
            return _join(first, product, "SwiGLU", (first.inputs[0], other))
    return None


def _join_bias(softmax: ir.Node, opset: int) -> None:
    """The bias must repeat along the first axes of the rows, or else along the last."""
    if (add := _private_maker(softmax.inputs[0], softmax, "Add")) is None:
        return
    axis = softmax.attributes.get_int("axis", -1 if opset >= 13 else 1)
    for scores, bias in (add.inputs, add.inputs[::-1]):
        whole, part = _dims(scores), _dims(bias)
        if not whole or not 0 < len(part) <= len(whole):
            continue
        padded, rows = [*[1] * (len(whole) - len(part)), *part], axis % len(whole)
        forms = (
            form
            for n in range(rows + 1)
            for form in ([*[1] * n, *whole[n:]], [*whole[:n], *[1] * (rows - n), *whole[rows:]])
        )
        if (opset < 13 or rows == len(whole) - 1) and any(_are_equal(padded, f) for f in forms):
            softmax.attributes["axis"] = ir.AttrInt64("axis", rows)
            _join(add, softmax, "BiasSoftmax", (scores, bias))
            return


def _private_maker(value: ir.Value | None, user: ir.Node, operator: str) -> ir.Node | None:
    """The node that makes `value` for `user` alone, if it is that operator and in no fused call."""
    if value is None or value.is_graph_output() or len(value.uses()) > 1:
        return None
    maker = value.producer()
    if maker is None or maker.graph is not user.graph or operator_name(maker) != operator:
        return None
    return None if any(str(node.name).startswith(MARK) for node in (maker, user)) else maker


def _dims(value: ir.Value | None) -> _Dims:
    return value.shape.dims if value is not None and value.shape is not None else ()


def _are_equal(a: _Dims, b: _Dims) -> bool:
    return bool(a) and list(a) == list(b) and all(isinstance(n, int) or n.value for n in a)


def _join(first: ir.Node, last: ir.Node, op_type: str, inputs: Sequence[ir.Value | None]) -> None:
    last.domain, last.op_type = "com.microsoft", op_type
    last.resize_inputs(len(inputs))
    for position, value in enumerate(inputs):
        last.replace_input_with(position, value)
    assert first.graph is not None
    first.graph.remove(first, safe=True)
