"""What a node depends on, including what its inputs do not show."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

RANDOM_OPERATORS = frozenset(
    {"Bernoulli", "Dropout", "Multinomial"}
    | {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")}
)
FOREIGN = "onnxweave.foreign"  # In a node's metadata: see model/foreign.py.


def is_foreign(node: ir.Node) -> bool:
    return FOREIGN in node.metadata_props


def operator_name(node: ir.Node) -> str:
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for attribute in node.attributes.values():
        if attribute.type == ir.AttributeType.GRAPH:
            yield attribute.as_graph()
        elif attribute.type == ir.AttributeType.GRAPHS:
            yield from attribute.as_graphs()


def has_body(node: ir.Node) -> bool:
    return any(True for _ in subgraphs(node))


def all_graphs(graph: ir.Graph) -> Iterator[ir.Graph]:
    """With the bodies of its nodes, at any depth, each before the graph that holds it."""
    for body in [body for node in graph for body in subgraphs(node)]:
        yield from all_graphs(body)
    yield graph


def all_nodes(graph: ir.Graph) -> Iterator[ir.Node]:
    """Sorted, with the nodes of a body before the node that holds it."""
    for node in graph:
        for body in subgraphs(node):
            yield from all_nodes(body)
        yield node


def values_read(node: ir.Node) -> Iterator[ir.Value]:
    """Its inputs, and what its subgraphs capture from outside."""
    yield from (value for value in node.inputs if value is not None)
    for graph in subgraphs(node):
        inner = [*graph.outputs, *(value for child in graph for value in values_read(child))]
        yield from (value for value in inner if value.graph is not graph)


def is_pure(node: ir.Node) -> bool:
    """Whether the node is known to give the same outputs for the same inputs."""
    is_standard = not (node.domain or is_foreign(node))
    return is_standard and node.op_type not in RANDOM_OPERATORS and not has_body(node)
