"""Lets the CPU provider run a model that has foreign nodes, or at least the part before them.

A foreign node's substitute computes something else, with results of the same types and shapes. Its
floats are made of its inputs, so that a fault before it still shows after it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx
import onnx_ir as ir
from onnx import TensorProto, helper

from onnxweave.errors import InvalidInput
from onnxweave.model import protos
from onnxweave.model.foreign import Extent, Result, foreign_nodes, signature_of, values_after
from onnxweave.verification.spelling import Spelling

_STRIDE = 7919  # A prime: a few results then come from all over a large input.
_CONTRIB = "com.microsoft"  # Its Range is in every opset.


def can_substitute(model: onnx.ModelProto) -> bool:
    return all(found.results for found in map(signature_of, foreign_nodes(model)) if found)


def substitute(model: onnx.ModelProto) -> None:
    def spelled(node: onnx.NodeProto, graph: onnx.GraphProto) -> list[onnx.NodeProto]:
        if not (signature := signature_of(node)) or not signature.results:
            return [node]
        at = Spelling(node, graph, model)
        at.give(*(_result(at, signature.floats, result) for result in signature.results))
        return at.nodes

    if not foreign_nodes(model):
        return
    for graph in protos.innermost_first(model):
        protos.assign(graph.node, [part for node in graph.node for part in spelled(node, graph)])
    missing = {"", _CONTRIB} - {opset.domain for opset in model.opset_import}
    model.opset_import.extend(helper.make_opsetid(name, 1 if name else 13) for name in missing)


def front_of(model: onnx.ModelProto) -> onnx.ModelProto:
    """The nodes that depend on no foreign one. What the others read of them become outputs."""
    if not foreign_nodes(model):
        return model
    graph = (model := protos.copy(model)).graph
    holders = (node for node in graph.node if _holds_foreign(node))
    behind = values_after(graph.node, [name for node in holders for name in node.output if name])
    rest = [node for node in graph.node if not behind.isdisjoint(node.output)]
    front = [node for node in graph.node if behind.isdisjoint(node.output)]
    wanted = {*(v.name for v in graph.output), *(n for r in rest for n in protos.names_read(r))}
    made = [name for node in front for name in node.output if name in wanted]
    protos.assign(graph.output, map(helper.make_empty_tensor_value_info, made))
    protos.set_nodes(graph, front)
    return model


def comparable(
    first: onnx.ModelProto, second: onnx.ModelProto
) -> tuple[onnx.ModelProto, onnx.ModelProto]:
    """Two marked models with the same substitutes, whose inputs are compared as outputs too."""
    if not foreign_nodes(first):
        return first, second
    first, second = protos.copy(first), protos.copy(second)
    twins = {tuple(node.output): node for node in foreign_nodes(second)}
    outermost = {tuple(node.output) for node in first.graph.node}
    outermost &= {tuple(node.output) for node in second.graph.node}
    for node in foreign_nodes(first):
        if (twin := twins.get(key := tuple(node.output))) is None:
            continue  # If its results matter, the outputs will differ.
        if _call_of(node) != _call_of(twin):
            raise InvalidInput(f"the models differ in {_named(node)}, which cannot be run here")
        protos.assign(twin.metadata_props, node.metadata_props)
        for model, one in ((first, node), (second, twin)) if key in outermost else ():
            for position, source in ((n, name) for n, name in enumerate(one.input) if name):
                name = f"input {position} of {_named(node)}"
                model.graph.node.append(helper.make_node("Identity", [source], [name]))
                model.graph.output.append(helper.make_empty_tensor_value_info(name))
    return first, second


def unchecked(model: onnx.ModelProto, has_run: bool) -> str:
    if has_run:
        return (
            f"{obstacle(model)}. The whole model was run with other operators in their place, so"
            " no check saw their results, or any later value as the model really computes it"
        )
    return f"the whole model was not run, only each group on its own: {obstacle(model)}"


def obstacle(model: onnx.ModelProto) -> str:
    nodes = foreign_nodes(model)
    kinds = {node.op_type: _named(node) for node in nodes[::-1]}
    more = len(nodes) - len(kinds)
    names = ", ".join(sorted(kinds.values())) + f" and {more} more" * bool(more)
    return f"ONNX Runtime's CPU provider cannot run {names}"


def _named(node: onnx.NodeProto) -> str:
    return f"{node.domain}.{node.op_type} {node.name!r}".lstrip(".")


def _call_of(node: onnx.NodeProto) -> object:
    attributes = {a.name: a for a in node.attribute if not (a.HasField("g") or a.graphs)}
    return node.domain, node.op_type, list(map(bool, node.input)), attributes


def _holds_foreign(node: onnx.NodeProto) -> bool:
    inner = (child for graph in protos.subgraphs(node) for child in graph.node)
    return bool(signature_of(node)) or any(map(_holds_foreign, inner))


def _result(at: Spelling, floats: Sequence[int], result: Result) -> str:
    """Integers are zeros, which any table has a row for."""
    add, dtype = at.add, ir.DataType(result.dtype)
    if result.shape is None:
        shape = add("Shape", at.input(0))
    else:
        shape = add("Concat", np.zeros(0, np.int64), *(_size(at, e) for e in result.shape), axis=0)
    count = add("ReduceProd", add("Concat", [1], shape, axis=0), keepdims=0)
    places = add("Mul", add(f"{_CONTRIB}.Range", 0, count, 1), _STRIDE)
    if not dtype.is_floating_point():
        return add("Cast", add("Reshape", add("Sub", places, places), shape), to=dtype)
    parts = [_taken(at, at.input(position), places) for position in floats]
    parts = parts or [add("Sin", add("Cast", places, to=TensorProto.FLOAT))]
    total = add("Mul", add("Sum", *parts), np.array(1 / math.sqrt(len(parts)), np.float32))
    return add("Cast", add("Reshape", total, shape), to=dtype)


def _size(at: Spelling, extent: Extent) -> str | list[int]:
    if isinstance(extent, int):
        return [extent]
    return at.add("Gather", at.add("Shape", at.input(extent[0])), [extent[1]])


def _taken(at: Spelling, source: str, places: str) -> str:
    """The elements at those places, counted round and round. One more keeps it from being empty."""
    add = at.add
    flat = add("Reshape", add("Cast", source, to=TensorProto.FLOAT), [-1])
    flat = add("Concat", flat, np.ones(1, np.float32), axis=0)
    size = add("Size", flat)
    return add("Gather", flat, add("Sub", places, add("Mul", add("Div", places, size), size)))
