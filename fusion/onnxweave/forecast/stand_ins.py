"""Takes the nodes that ORT must not see out of a model, and puts them back into the optimised one.

What such a node makes becomes an input of the model. What it reads goes to a reader that no rewrite
removes or crosses, and which tells afterwards what the value is now called.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field

import onnx
from onnx import helper

from onnxweave.model import protos
from onnxweave.runtime.format import DOMAIN

MARK = "onnxweave_stand_in"  # How the names of all that is added here begin.
# It takes any tensor in any opset. With an input as its axis, ORT can neither fold nor share it.
_READER, _READER_DOMAIN = "ExpandDims", "com.microsoft"


@dataclass(frozen=True)
class Call:
    """A node of its name is left in the graph, beside those of its function's body."""

    node: onnx.NodeProto
    body: list[str] = field(default_factory=list)  # Their names.


class StandIns:
    def __init__(self, model: onnx.ModelProto, is_cut: Callable[[onnx.NodeProto], bool]) -> None:
        graphs = protos.innermost_first(model)
        self._nodes: list[onnx.NodeProto] = []
        self._functions = {f.name: f for f in model.functions if f.domain == DOMAIN}
        self._weights = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
        self._fixed = {"", *self._weights, *(v.name for graph in graphs for v in graph.input)}
        self._inputs: dict[str, onnx.ValueInfoProto] = {}
        for graph in graphs:
            if any(map(is_cut, graph.node)):
                declared = {v.name: v.type for v in (*graph.value_info, *graph.output)}
                parts = [self._cut(n, declared) if is_cut(n) else [n] for n in graph.node]
                protos.assign(graph.node, (node for nodes in parts for node in nodes))
        model.graph.input.extend(self._inputs.values())
        if all(opset.domain != _READER_DOMAIN for opset in model.opset_import):
            model.opset_import.append(helper.make_opsetid(_READER_DOMAIN, 1))

    def restore(self, model: onnx.ModelProto) -> dict[str, Call]:
        """Leaves the nodes unsorted. Returns the fused calls by name."""
        calls: dict[str, Call] = {}
        if not self._nodes:
            return calls
        graphs = protos.innermost_first(model)
        present = {tensor.name for graph in graphs for tensor in graph.initializer}
        for graph in graphs:
            kept, returning = [], []
            for node in graph.node:
                if node.op_type != _READER or not node.doc_string.startswith(MARK):
                    kept.append(node)
                    continue
                number, position = map(int, node.doc_string.split()[1:])
                if position < 0:
                    returning.append(self._nodes[number])
                else:
                    inputs = self._nodes[number].input
                    inputs[:] = [node.input[0] if n == inputs[position] else n for n in inputs]
            graph.value_info.extend(self._inputs[name] for n in returning for name in n.output)
            kept += (part for node in returning for part in self._put(node, calls))
            protos.assign(graph.node, kept)
        missing = {name for node in self._nodes for name in node.input} - present
        model.graph.initializer.extend(t for name, t in self._weights.items() if name in missing)
        protos.assign(
            model.graph.input, (v for v in model.graph.input if v.name not in self._inputs)
        )
        return calls

    def _cut(
        self, node: onnx.NodeProto, declared: Mapping[str, onnx.TypeProto]
    ) -> list[onnx.NodeProto]:
        number = len(self._nodes)
        outputs = [f"{MARK}_{number}_{place}" for place in range(max(len(node.output), 1))]
        held = helper.make_node(node.op_type, node.input, outputs, node.name, domain=node.domain)
        held.attribute.extend(a for a in node.attribute if not (a.HasField("g") or a.graphs))
        self._nodes.append(held)
        parts = []
        for new, old in zip(outputs, node.output or [""], strict=True):
            value = helper.make_tensor_value_info(new, onnx.TensorProto.FLOAT, None)
            if old in declared and declared[old].WhichOneof("value"):
                value.type.CopyFrom(declared[old])
            self._inputs[new] = value
            parts += [helper.make_node("Identity", [new], [old], new)] if old else []
        axis = f"{MARK}_{number}"
        self._inputs[axis] = helper.make_tensor_value_info(axis, onnx.TensorProto.INT32, [])
        read = {name: n for n, name in enumerate(node.input) if name not in self._fixed}
        for name, position in {axis: -1, **read}.items():  # The first marks the node's graph.
            note = f"{MARK} {number} {position}"
            parts.append(
                helper.make_node(_READER, [name, axis], [note], note, note, _READER_DOMAIN)
            )
        return parts

    def _put(self, node: onnx.NodeProto, calls: dict[str, Call]) -> Iterator[onnx.NodeProto]:
        """A call's body gives the shapes of its results, for any size of its inputs."""
        if node.domain != DOMAIN or node.op_type not in self._functions:
            yield node
            return
        function, call = self._functions[node.op_type], calls.setdefault(node.name, Call(node))
        formal, actual = (*function.input, *function.output), (*node.input, *node.output)
        names, prefix = {"": "", **dict(zip(formal, actual, strict=False))}, node.output[0]
        for position, original in enumerate(function.node):
            inner = onnx.NodeProto()
            inner.CopyFrom(original)
            inner.name = f"{prefix}/{position}"
            for values in (inner.input, inner.output):
                values[:] = [names.get(name, f"{prefix}/{name}") for name in values]
            call.body.append(inner.name)
            yield inner
        yield helper.make_node(
            node.op_type, node.input[2:], [f"{prefix}/"], node.name, None, DOMAIN
        )
