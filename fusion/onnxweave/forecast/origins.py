"""Which of a model's nodes each node of its optimised form stands for."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import subgraphs
from onnxweave.model import protos
from onnxweave.model.normalise import Names


class Given(NamedTuple):
    name: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


def name_nodes(graph: onnx.GraphProto) -> list[Given]:
    """A node without a name of its own gets its operator and position, as in `analyze`."""
    nodes = list(_all_nodes(graph))
    names, seen = Names(node.name for node in nodes), {""}
    for position, node in enumerate(nodes):
        if node.name in seen:
            node.name = names.fresh(f"{node.op_type}_{position}")
        seen.add(node.name)
    return [
        Given(n.name, tuple(n.input), tuple(n.output)) for n in nodes if n.op_type != "Constant"
    ]


def origins(given: Sequence[Given], nodes: Sequence[ir.Node]) -> dict[ir.Node, tuple[str, ...]]:
    """ORT's rewrites keep the name of a node, or else those of the last results."""
    named = {node.name: node for node in given}
    makers = {name: node for node in given for name in node.outputs if name}
    order = {name: position for position, name in enumerate(named)}
    alive = {value.name for node in nodes for value in (*node.inputs, *node.outputs) if value}
    claimed = {node.name for node in nodes}
    holders: dict[object, ir.Node] = {body: node for node in nodes for body in subgraphs(node)}
    found: dict[ir.Node, tuple[str, ...]] = {}
    for node in reversed(nodes):
        last = [makers[value.name] for value in node.outputs if value.name in makers]
        members = [named[node.name]] if node.name in named else []
        pending = [*last, *(makers.get(n) for m in members for n in m.inputs if n not in alive)]
        while pending:
            if (member := pending.pop()) and member.name not in claimed:
                claimed.add(member.name)
                members.append(member)
                pending += (makers.get(name) for name in member.inputs if name not in alive)
        members.sort(key=lambda member: (member in last, order[member.name]))
        # One that a rewrite put in between belongs to the node that it leads to, or is inside.
        leads = (*node.successors(), holders.get(node.graph))
        later = (found[other] for other in leads if other in found)
        names = tuple(member.name for member in members or last[:1])
        found[node] = names or next(later, (node.name or node.op_type,))
    return found


def _all_nodes(graph: onnx.GraphProto) -> Iterator[onnx.NodeProto]:
    for node in graph.node:
        for body in protos.subgraphs(node):
            yield from _all_nodes(body)
        yield node
