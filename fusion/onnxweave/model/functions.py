"""The calls of a model's own functions: how large they make it, and writing them out.

onnx_ir's inliner takes time with the square of the calls, and also expands what nothing calls.
"""

from __future__ import annotations

import graphlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import onnx
from onnx import helper

from onnxweave.errors import InvalidInput
from onnxweave.model import protos
from onnxweave.model.workspace import data_bytes

_Key = tuple[str, str, str]
_Fresh = Callable[[str], str]
# A sum of nodes, of bytes, and of the function's own attributes, which count by their names.
_Sum = Counter[str | int]
_NODES, _BYTES = 0, 1
_COUNTLESS = 2**63
_MOST_DEPTH = 100
CALL = "onnxweave.inlined"


class Inlined(NamedTuple):
    """A call that was written out."""

    name: str
    domain: str
    op_type: str
    outer: int | None  # The place of the call whose function made this one.


class Extent(NamedTuple):
    nodes: int
    bytes: int


def stored_extent(model: onnx.ModelProto) -> Extent:
    total = _sum_of([*model.graph.node, *(n for f in model.functions for n in f.node)], {})
    return Extent(total[_NODES], total[_BYTES])


def inlined_extent(model: onnx.ModelProto) -> Extent:
    """Without writing anything out. A call counts as a node too."""
    functions = {_key_of(function): function for function in model.functions}
    callees = {key: functions.keys() & map(_called, _nodes_in(f)) for key, f in functions.items()}
    try:
        order = list(graphlib.TopologicalSorter(callees).static_order())
    except graphlib.CycleError as error:
        circle = " -> ".join(name for _, name, _ in reversed(error.args[1][-8:]))
        raise InvalidInput(f"a function of the model calls itself: {circle}") from None
    known: dict[_Key, tuple[onnx.FunctionProto, _Sum]] = {}
    depths: dict[_Key, int] = {}
    for key in order:
        depths[key] = 1 + max(map(depths.__getitem__, callees[key]), default=0)
        known[key] = functions[key], _sum_of(functions[key].node, known)
    called = (_called(node) for graph in protos.graphs_in(model.graph) for node in graph.node)
    if (depth := max((depths.get(key, 0) for key in called), default=0)) > _MOST_DEPTH:
        raise InvalidInput(
            f"the model nests calls of functions {depth} deep, over ONNX Runtime's limit of"
            f" {_MOST_DEPTH}"
        )
    total = _sum_of(model.graph.node, known)
    return Extent(total[_NODES], total[_BYTES])


def inline_functions(
    model: onnx.ModelProto, value_name: _Fresh, node_name: _Fresh
) -> list[Inlined]:
    """The definitions stay. The last two arguments give names that are not taken.

    A node that was written out has its call's place in the result as its metadata `CALL`.
    """
    calls: list[Inlined] = []
    functions = {_key_of(function): function for function in model.functions}
    used: dict[_Key, onnx.FunctionProto] = {}
    for node in protos.all_nodes(model):  # The key is ours alone.
        if any(entry.key == CALL for entry in node.metadata_props):
            protos.assign(node.metadata_props, (e for e in node.metadata_props if e.key != CALL))

    def written_out(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
        pending = list(reversed(graph.node))
        while pending:
            if (key := _called(node := pending.pop())) not in functions:
                yield node
                continue
            call = _Call(node, used.setdefault(key, functions[key]), value_name, node_name)
            for inner in call.nodes:
                inner.metadata_props.add(key=CALL, value=str(len(calls)))
            outer = (int(entry.value) for entry in node.metadata_props if entry.key == CALL)
            calls.append(Inlined(node.name, node.domain, node.op_type, next(outer, None)))
            pending += reversed(call.nodes)
            graph.value_info.extend(call.value_info)

    for graph in protos.graphs_in(model.graph):  # It looks for bodies once a graph has its nodes.
        if any(_called(node) in functions for node in graph.node):
            protos.assign(graph.node, written_out(graph))
    imported = {opset.domain for opset in model.opset_import}
    needed = {opset.domain: opset for f in used.values() for opset in f.opset_import}
    model.opset_import.extend(opset for name, opset in needed.items() if name not in imported)
    return calls


class _Call:
    """The nodes of a function, with the values and the attributes of one call."""

    def __init__(
        self,
        call: onnx.NodeProto,
        function: onnx.FunctionProto,
        value_name: _Fresh,
        node_name: _Fresh,
    ) -> None:
        if len(call.input) > len(function.input) or len(call.output) > len(function.output):
            raise ValueError(f"a call of {function.name!r} has more inputs or outputs than it")
        self._value_name, self._node_name = value_name, node_name
        self._attributes = _attributes_of(call, function)
        outer = dict.fromkeys(["", *function.input], "")
        outer.update(zip(function.input, call.input, strict=False))
        results = [pair for pair in zip(function.output, call.output, strict=False) if pair[1]]
        outer = {**dict(results), **outer}
        body = onnx.GraphProto(node=function.node, value_info=function.value_info)
        protos.assign(body.value_info, (v for v in body.value_info if v.name not in outer))
        self._bind(body, outer, [n for node in body.node for n in node.output if n not in outer])
        # A function may return an input, or one value twice.
        again = (helper.make_node("Identity", [outer[n]], [o]) for n, o in results if outer[n] != o)
        self.nodes, self.value_info = [*body.node, *again], body.value_info

    def _bind(self, graph: onnx.GraphProto, outer: Mapping[str, str], own: Iterable[str]) -> None:
        names = {**outer, **{name: self._value_name(name) for name in dict.fromkeys(own) if name}}

        def renamed(name: str) -> str:
            if name not in names:
                raise ValueError(f"nothing produces the value {name!r}")
            return names[name]

        protos.assign(graph.value_info, (v for v in graph.value_info if v.name in names))
        for part in (graph.input, graph.output, graph.value_info, graph.initializer):
            for value in part:
                value.name = renamed(value.name)
        for node in graph.node:
            node.name = node.name and self._node_name(node.name)
            for values in (node.input, node.output):
                values[:] = [*map(renamed, values)]
            for body in protos.subgraphs(node):
                self._bind(body, names, protos.names_defined(body))
            if any(attribute.ref_attr_name for attribute in node.attribute):
                protos.assign(node.attribute, filter(None, map(self._resolved, node.attribute)))

    def _resolved(self, attribute: onnx.AttributeProto) -> onnx.AttributeProto | None:
        if attribute.ref_attr_name:
            if (given := self._attributes.get(attribute.ref_attr_name)) is None:
                return None
            name = attribute.name
            attribute.CopyFrom(given)
            attribute.name = name
        return attribute


def _sum_of(
    nodes: Iterable[onnx.NodeProto], functions: Mapping[_Key, tuple[onnx.FunctionProto, _Sum]]
) -> _Sum:
    total = _Sum()
    for node in nodes:
        total[_NODES] += 1
        total[_BYTES] += sum(map(len, (node.name, node.doc_string, *node.input, *node.output)))
        times: Mapping[str | int, int] = {attribute.name: 1 for attribute in node.attribute}
        attributes = {attribute.name: attribute for attribute in node.attribute}
        if called := functions.get(_called(node)):
            attributes, times = _attributes_of(node, called[0]), called[1]
            total.update({unit: times[unit] for unit in (_NODES, _BYTES)})
        for name, attribute in attributes.items():
            for term, count in _sum_in(attribute, functions).items():
                total[term] += times[name] * count
    return _Sum({term: min(count, _COUNTLESS) for term, count in total.items()})


def _sum_in(
    attribute: onnx.AttributeProto, functions: Mapping[_Key, tuple[onnx.FunctionProto, _Sum]]
) -> _Sum:
    if attribute.ref_attr_name:
        return _Sum([attribute.ref_attr_name])
    graphs = protos.graphs_of(attribute)
    tensors = [attribute.t] if attribute.HasField("t") else [*attribute.tensors]
    tensors += (tensor for graph in graphs for tensor in graph.initializer)
    total = _sum_of((node for graph in graphs for node in graph.node), functions)
    total[_BYTES] += sum(map(data_bytes, tensors)) if tensors or graphs else attribute.ByteSize()
    return total


def _attributes_of(
    call: onnx.NodeProto, function: onnx.FunctionProto
) -> dict[str, onnx.AttributeProto]:
    return {attribute.name: attribute for attribute in (*function.attribute_proto, *call.attribute)}


def _nodes_in(function: onnx.FunctionProto) -> Iterator[onnx.NodeProto]:
    attributes = (*function.attribute_proto, *(a for n in function.node for a in n.attribute))
    bodies = protos.graphs_in(*(body for a in attributes for body in protos.graphs_of(a)))
    yield from function.node
    yield from (node for body in bodies for node in body.node)


def _key_of(function: onnx.FunctionProto) -> _Key:
    return _domain(function.domain), function.name, function.overload


def _called(node: onnx.NodeProto) -> _Key:
    return _domain(node.domain), node.op_type, node.overload


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name
