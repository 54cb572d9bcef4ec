"""The rank of an input that declares none, from the operators that read it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.kernels.operators.elementwise import FORMULAS

_MOST_STEPS = 64
# Their first output has the rank of their first input.
_KEEP_RANK = frozenset(
    """BatchNormalization Cast Clip CumSum DequantizeLinear Dropout DynamicQuantizeLinear Gelu
    GlobalAveragePool GlobalMaxPool Identity InstanceNormalization LayerNormalization LogSoftmax LRN
    Pad QuantizeLinear Resize Sign Slice Softmax Split Tile Transpose""".split()  # noqa: SIM905
)

_Rule = Callable[[ir.Node, int], "int | None"]  # Of the input at that position.


def implied_rank(value: ir.Value) -> int | None:
    """The only rank with which ORT runs the graph. A body may never run, so it implies nothing."""
    for reached, more in _followers(value, through_broadcasts=False):
        for node, position in reached.uses():
            rule = _RULES.get(operator_name(node))
            if rule and node.graph is value.graph and (rank := rule(node, position)) is not None:
                return rank - more if rank >= more else None
    return None


def likely_rank(value: ir.Value) -> int | None:
    """One to try first: that which a later reader is meant for, or a later value declares."""
    for reached, more in _followers(value, through_broadcasts=True):
        rules = ((_HINTS.get(operator_name(node)), node, place) for node, place in reached.uses())
        ranks = [*(rule(node, place) for rule, node, place in rules if rule), _rank(reached)]
        if known := [rank - more for rank in ranks if rank is not None and rank >= more]:
            return known[0]
    return None


def _followers(value: ir.Value, through_broadcasts: bool) -> Iterator[tuple[ir.Value, int]]:
    """It and the values whose rank follows from its own, each with how many axes it has more."""
    found = [(value, 0)]
    for reached, more in found:
        yield reached, more
        for node, position in reached.uses() if len(found) < _MOST_STEPS else ():
            name, others = operator_name(node), (v for v in node.inputs if v is not reached)
            is_alone = through_broadcasts or all(_rank(other) == 0 for other in others)
            if (name in _KEEP_RANK and position == 0) or (name in FORMULAS and is_alone):
                found.append((node.outputs[0], more))
            elif name == "Unsqueeze" and position == 0 and (added := _count_of_axes(node)):
                found.append((node.outputs[0], more + added))


def _count_of_axes(node: ir.Node) -> int:
    shape = _shape(node.inputs[-1]) if len(node.inputs) > 1 else None
    count = shape[0] if shape else len(node.attributes.get_ints("axes", ()))
    return count if isinstance(count, int) else 0


def _shape(value: ir.Value | None) -> ir.Shape | None:
    """Only one that ORT enforces."""
    if value is not None and (tensor := ir.convenience.get_const_tensor(value)) is not None:
        return ir.Shape(tensor.shape.numpy())
    return value.shape if value is not None and value.graph and value.is_graph_input() else None


def _rank(value: ir.Value | None) -> int | None:
    shape = _shape(value)
    shape = value.shape if value is not None and shape is None else shape
    return None if shape is None else len(shape)


def _fixed(rank: int) -> _Rule:
    return lambda _, position: None if position else rank


def _as_long_as(attribute: str, more: int = 0) -> _Rule:
    def rule(node: ir.Node, position: int) -> int | None:
        items = node.attributes.get_ints(attribute)
        return len(items) + more if items and not position else None

    return rule


def _of_list(place: int, per_axis: int = 1, axes_place: int | None = None) -> _Rule:
    """The operand at `place` has numbers for every axis, unless the node names some."""

    def rule(node: ir.Node, position: int) -> int | None:
        has_axes = "axes" in node.attributes or (axes_place and any(node.inputs[axes_place:]))
        shape = _shape(node.inputs[place]) if len(node.inputs) > 1 else None
        length = shape[0] if shape and not (position or has_axes) else None
        return length // per_axis if isinstance(length, int) and length else None

    return rule


def _like_weights(place: int) -> _Rule:
    return lambda node, position: None if position else _rank(node.inputs[place])


def _like_others(node: ir.Node, position: int) -> int | None:
    return next((rank for rank in map(_rank, node.inputs) if rank is not None), None)


def _of_einsum(node: ir.Node, position: int) -> int | None:
    terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0].split(",")
    return len(terms[position]) if position < len(terms) and "." not in terms[position] else None


_RULES: Mapping[str, _Rule] = {
    **dict.fromkeys(["Conv", "ConvInteger", "ConvTranspose"], _like_weights(1)),
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], _as_long_as("kernel_shape", 2)),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _fixed(3)),
    **dict.fromkeys(["DepthToSpace", "RoiAlign", "SpaceToDepth"], _fixed(4)),
    "Einsum": _of_einsum,
    "Pad": _of_list(1, per_axis=2, axes_place=3),
    "QLinearConv": _like_weights(3),
    "Resize": _of_list(-1),
    "Tile": _of_list(1),
    "Transpose": _as_long_as("perm"),
}
# ORT also takes a vector for Gemm, and an empty tensor of any rank for Concat.
_HINTS: Mapping[str, _Rule] = {**_RULES, "Concat": _like_others, "Gemm": _fixed(2)}
