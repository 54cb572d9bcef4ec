"""Finds softmax(Q K) V, with whatever the model does to the scores on the way."""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.attention.operators import read_operator
from onnxweave.kernels.dtypes import FLOATS, HALVES
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.operators.products import MatMul, StackedMatMul
from onnxweave.kernels.operators.reductions import Softmax

_MOST_STEPS = 12  # Between the first product and the softmax.


def find_attention(graph: ir.Graph, facts: Facts) -> Iterator[Attention]:
    """No two have a node in common."""
    taken: set[ir.Node] = set()
    for node in list(all_nodes(graph)):
        found = read_operator(node, facts) or _around(node, facts)
        if found and taken.isdisjoint(found.nodes):
            taken.update(found.nodes)
            yield found


def gather_chains(graph: ir.Graph, facts: Facts) -> dict[ir.Node, Attention]:
    """By node, the plain operators that our kernel can take as they are. It moves them together."""
    chains = [a for a in find_attention(graph, facts) if a.fits_our_kernel and not a.is_operator]
    for *rest, last in (chain.nodes for chain in chains):
        assert last.graph is not None
        last.graph.insert_before(last, rest)
    return {node: chain for chain in chains for node in chain.nodes}


def _around(softmax: ir.Node, facts: Facts) -> Attention | None:
    operator = facts.operators.get(softmax)
    if not isinstance(operator, Softmax) or operator.name != "Softmax":
        return None
    if list(operator.reduced_axes()) != [len(operator.shape) - 1] or operator.shape[-1] == 1:
        return None
    before, after = _from_product(softmax.inputs[0], facts), _to_product(softmax, facts)
    if before is None or after is None:
        return None
    nodes = (*before, softmax, *after)
    first, last = (StackedMatMul.of(facts.operators[nodes[end]]) for end in (0, -1))
    casts = (node for node in after if operator_name(node) == "Cast")
    fits = (
        all(len(product.operand(p).shape) > 1 for product in (first, last) for p in (0, 1))
        and first.dtype == last.dtype
        # A fused kernel never holds finished weights, so it cannot round them to another half type.
        and all(facts.operators[n].dtype not in HALVES - {last.dtype} for n in casts)
        and not any(last.attributes.get(name) for name in ("transA", "transBatchA"))
        and all(n.graph is softmax.graph and n.outputs[0] not in facts.constant for n in nodes)
        and all(facts.types[value].count != 0 for n in nodes for value in n.outputs)
    )
    operands = filter(None, (*nodes[0].inputs, nodes[-1].inputs[1]))
    inputs = dict(zip(("query", "key", "value"), operands, strict=True))
    return Attention(nodes, inputs, (first.problem.depth, last.problem.columns)) if fits else None


def _from_product(
    value: ir.Value | None, facts: Facts, room: int = _MOST_STEPS
) -> list[ir.Node] | None:
    node = None if value is None or _readers(value) != 1 else value.producer()
    if node is None or node not in facts.operators or not room:
        return None
    if type(facts.operators[node]) is MatMul:
        return [node]
    if facts.operators[node].kind is Kind.POINTWISE or _keeps_matrices(node, facts):
        for source in node.inputs:
            is_whole = source and _count(source, facts) == _count(node.outputs[0], facts)
            if is_whole and (path := _from_product(source, facts, room - 1)):
                return [*path, node]
    return None


def _to_product(softmax: ir.Node, facts: Facts) -> list[ir.Node] | None:
    nodes, value = [], softmax.outputs[0]
    while not value.is_graph_output() and facts.operators.keys() >= set(value.consumers()):
        if pair := _nan_to_zero(value, facts):
            nodes += pair
        elif _readers(value) != 1 or (node := value.consumers()[0]).inputs[0] is not value:
            return None
        elif type(facts.operators[node]) is MatMul:
            return [*nodes, node]
        elif _keeps_matrices(node, facts) or (
            operator_name(node) == "Cast" and facts.operators[node].dtype in FLOATS
        ):
            nodes.append(node)
        else:
            return None
        value = nodes[-1].outputs[0]
    return None


def _nan_to_zero(value: ir.Value, facts: Facts) -> list[ir.Node]:
    users = {operator_name(node): node for node in value.consumers()}
    if _readers(value) != 2 or set(users) != {"IsNaN", "Where"}:
        return []
    test, choice = users["IsNaN"], users["Where"]
    operator = facts.operators[choice]
    is_plain = operator.operand(1).contents == (0,) and operator.shape == operator.x.shape
    is_wired = choice.inputs[0] is test.outputs[0] and _readers(test.outputs[0]) == 1
    return [test, choice] if is_plain and is_wired else []


def _keeps_matrices(node: ir.Node, facts: Facts) -> bool:
    operator = facts.operators[node]
    return operator.kind is Kind.VIEW and operator.x.shape[-2:] == operator.shape[-2:]


def _count(value: ir.Value, facts: Facts) -> int:
    return facts.at_typical(facts.types[value].count)


def _readers(value: ir.Value) -> int:
    return len(value.uses()) + value.is_graph_output()
