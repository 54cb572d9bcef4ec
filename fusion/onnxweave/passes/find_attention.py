"""Finds softmax(scale * Q K + mask) V, however an exporter spelled it.

A Where that replaces scores is no such mask: whatever number were added in its place, a hidden
score would still count if it were large or NaN, or if its whole row were hidden.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts

_MOST_STEPS = 6  # Between the first product and the softmax.


@dataclass(frozen=True)
class Step:
    """A node that changes the scores, which are its input number `position`."""

    node: ir.Node
    position: int

    @property
    def operands(self) -> list[ir.Value]:
        return [v for p, v in enumerate(self.node.inputs) if p != self.position and v is not None]


@dataclass(frozen=True)
class Attention:
    """`key` is transposed, as the first product takes it."""

    query: ir.Value
    key: ir.Value
    scale: float
    mask: ir.Value | None
    mask_scale: float  # Of the scalings that follow the mask.
    last: ir.Node  # The product with the values.
    zeroes_nan: bool  # Whether weights that are NaN become zero.

    @property
    def value(self) -> ir.Value:
        assert self.last.inputs[1] is not None
        return self.last.inputs[1]


def find_attention(graph: ir.Graph, facts: Facts) -> list[Attention]:
    found = (_around(node, facts) for node in all_nodes(graph) if operator_name(node) == "Softmax")
    return [attention for attention in found if attention]


def scalar(value: ir.Value | None, facts: Facts) -> float | None:
    """The number in a constant that broadcasts nothing."""
    kind = facts.types.get(value) if value in facts.constant else None
    contents = facts.contents(value) if kind and kind.count == 1 and len(kind.shape) < 4 else None
    return None if contents is None else float(contents.item())


def _around(softmax: ir.Node, facts: Facts) -> Attention | None:
    kind = facts.types.get(softmax.outputs[0])
    axis = softmax.attributes.get_int("axis", -1 if facts.opsets[""] >= 13 else 1)
    if kind is None or len(kind.shape) not in (3, 4) or axis not in (-1, len(kind.shape) - 1):
        return None
    before = _path_to(softmax.inputs[0], facts)
    if before is None or (product := facts.types.get(before[0].node.outputs[0])) is None:
        return None
    first, *steps = before
    casts = (step.node for step in steps if step.node.op_type == "Cast")
    after = _last_product(softmax.outputs[0], product.dtype, facts)
    if after is None or not all(_is_cast(node, product.dtype) for node in casts):
        return None
    (query, of_query), (key, of_key) = (_unscaled(value, facts) for value in first.node.inputs)
    adds = [place for place, step in enumerate(steps) if step.node.op_type == "Add"]
    if len(adds) > 1:  # Their sum could overflow, or absorb one of them.
        return None
    factors = [_factor(step, facts) or 1.0 for step in steps]
    scale = math.prod(factors, start=of_query * of_key)
    mask, later = (steps[adds[0]].operands[0], factors[adds[0] :]) if adds else (None, [])
    attention = Attention(query, key, scale, mask, math.prod(later), *after)
    return attention if _is_typed_alike(attention, len(kind.shape), facts) else None


def _path_to(value: ir.Value | None, facts: Facts, depth: int = _MOST_STEPS) -> list[Step] | None:
    """From the first product to `value`, through nodes whose results nothing else reads."""
    node = None if value is None or value in facts.constant else value.producer()
    if node is None or node.domain or _readers(node.outputs[0]) != 1 or depth < 0:
        return None
    if node.op_type == "MatMul":
        return [Step(node, 0)]
    for step in (Step(node, position) for position in range(len(node.inputs))):
        is_known = node.op_type in ("Add", "Cast")
        if (is_known or _factor(step, facts)) and (
            path := _path_to(node.inputs[step.position], facts, depth - 1)
        ):
            return [*path, step]
    return None


def _last_product(value: ir.Value, dtype: ir.DataType, facts: Facts) -> tuple[ir.Node, bool] | None:
    zeroes_nan = False
    while not value.is_graph_output():
        users = {operator_name(node): node for node in value.consumers()}
        if _readers(value) == 2 and set(users) == {"IsNaN", "Where"}:
            test, node = users["IsNaN"].outputs[0], users["Where"]
            if node.inputs[0] is not test or _readers(test) != 1 or node.inputs[2] is not value:
                return None
            if scalar(node.inputs[1], facts) != 0:
                return None
            zeroes_nan = True
        elif _readers(value) != 1 or (node := value.consumers()[0]).inputs[0] is not value:
            return None
        elif operator_name(node) == "MatMul":
            return node, zeroes_nan
        elif not _is_cast(node, dtype):
            return None
        value = node.outputs[0]
    return None


def _unscaled(value: ir.Value | None, facts: Facts) -> tuple[ir.Value, float]:
    assert value is not None
    if node := value.producer():
        for position, source in enumerate(node.inputs):
            if source is not None and (factor := _factor(Step(node, position), facts)):
                return source, factor
    return value, 1.0


def _factor(step: Step, facts: Facts) -> float | None:
    """The positive constant that the step multiplies by."""
    name = operator_name(step.node)
    if name == "Mul" or (name == "Div" and step.position == 0):
        number = scalar(step.operands[0], facts)
        if number is not None and 0 < number < math.inf:
            return number if name == "Mul" else 1 / number
    return None


def _is_typed_alike(attention: Attention, rank: int, facts: Facts) -> bool:
    tensors = attention.query, attention.key, attention.value
    values = [*tensors, *filter(None, [attention.mask])]
    if any(value not in facts.types for value in values):
        return False
    types = {facts.types[value].dtype for value in values}
    return len(types) == 1 and all(len(facts.types[value].shape) == rank for value in tensors)


def _is_cast(node: ir.Node, dtype: ir.DataType) -> bool:
    """To fp32 or to the type of the products. Any other would round more than they do."""
    to = node.attributes.get_int("to")
    return operator_name(node) == "Cast" and to in (ir.DataType.FLOAT, dtype)


def _readers(value: ir.Value) -> int:
    return len(value.uses()) + value.is_graph_output()
