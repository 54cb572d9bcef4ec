"""The nodes of the output, and what became of each node of the model as it was given."""

from __future__ import annotations

from onnxweave.analysis.dependences import all_nodes, operator_name, subgraphs, values_read
from onnxweave.model.lineage import Outline, after_removal, chained
from onnxweave.report.result import Result
from onnxweave.report.schema import Graph, Node, OriginalNode, Skipped

_CONSTANT = "folded to a constant: ONNX Runtime computes it once, on loading the model"


def graph_report(result: Result) -> Graph:
    homes = {node: call.name for call in result.calls for node in call.nodes}
    prepared = result.prepared
    nodes = [n for n in all_nodes(prepared.graph) if n.outputs[0] not in prepared.facts.constant]
    makers = {value: number for number, node in enumerate(nodes) for value in node.outputs}
    edges = {
        (makers[v], number)
        for number, node in enumerate(nodes)
        for v in (*values_read(node), *(v for body in subgraphs(node) for v in body.outputs))
        if v in makers
    }
    return Graph(
        nodes=[
            Node(name=str(n.name), operator=operator_name(n), group=homes.get(n)) for n in nodes
        ],
        edges=[list(edge) for edge in sorted(edges)],
    )


def original_report(result: Result, graph: Graph) -> list[OriginalNode]:
    shown = {node["name"] for node in graph["nodes"]}
    hidden = after_removal(Outline(result.prepared.graph), shown, {}, _CONSTANT)
    fates = chained(result.inlined, result.lineage, hidden)
    return [
        OriginalNode(
            name=name, operator=f.operator, fate=f.kind, into=list(f.into), reason=f.reason
        )
        for name, f in fates.items()
    ]


def skipped_report(result: Result) -> list[Skipped]:
    reasons = result.plan.skipped
    left = (
        Skipped(node=str(node.name), operator=operator_name(node), reason=reasons[node])
        for node in all_nodes(result.prepared.graph)
        if node in reasons
    )
    gone = (
        Skipped(node=name, operator=fate.operator, reason=fate.reason)
        for name, fate in result.lineage.items()
        if fate.kind != "kept"
    )
    return [*left, *gone]
