"""What a graph demands of its sizes: the conditions without which one of its nodes fails."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.index_bounds import index_checks
from onnxweave.analysis.solver import leaves
from onnxweave.kernels.loops import Shape
from onnxweave.sizes import Expr, Size, equal, evaluate, less, product

_Shapes = Sequence["Shape | None"]  # Of a node's inputs, and None past the last.
_Rule = Callable[[ir.Node, _Shapes, Facts], Iterator[Size]]
_MOST_INPUTS = 8
_LONG = 1 << 20


@dataclass(frozen=True)
class Demand:
    """The model runs without a wish, but not as it was meant to."""

    condition: Size
    node: ir.Node
    is_wish: bool = False


def demands(graph: ir.Graph, facts: Facts) -> Iterator[Demand]:
    """In the order of the nodes. A size that can grow is not meant to be broadcast from 1."""
    for node in all_nodes(graph):
        if operator := facts.operators.get(node):
            found = (*operator.conditions(), *index_checks(node, facts))
            yield from (Demand(condition, node) for condition, _ in found)
            for source, target in operator.broadcasts():
                pairs = zip(reversed(source), reversed(target), strict=False)
                yield from (Demand(equal(*p), node, True) for p in pairs if _can_grow(p[0]))
        elif rule := _RULES.get(operator_name(node)):
            kinds = (value and facts.types.get(value) for value in node.inputs)
            shapes = [*(kind.shape if kind else None for kind in kinds), *[None] * _MOST_INPUTS]
            yield from (Demand(condition, node) for condition in rule(node, shapes, facts))
        for value in node.outputs:
            if (value.is_graph_output() or node.op_type.endswith("Pool")) and value in facts.types:
                yield from (Demand(less(0, size), node, True) for size in facts.types[value].shape)


def _can_grow(size: Size) -> bool:
    """The last token of a text, x[:, -1:], has a length that cannot."""
    return isinstance(size, Expr) and evaluate(size, dict.fromkeys(leaves(size), _LONG)) > 1


def _same(shape: Shape | None, wanted: Sequence[Size | None]) -> Iterator[Size]:
    if shape is not None and len(shape) == len(wanted):
        yield from (equal(a, b) for a, b in zip(shape, wanted, strict=True) if b is not None)


def _of_recurrence(node: ir.Node, shapes: _Shapes, _: Facts) -> Iterator[Size]:
    x, weights, recurrent, _bias, lengths, *states = shapes[:7]
    if not (x and weights and recurrent and len(x) == len(weights) == len(recurrent) == 3):
        return
    is_batch_first = node.attributes.get_int("layout", 0)
    batch = x[0 if is_batch_first else 1]
    leading = (batch, weights[0]) if is_batch_first else (weights[0], batch)
    yield equal(x[2], weights[2])
    yield from _same(lengths, [batch])
    for state in states:
        yield from _same(state, [*leading, recurrent[2]])


def _of_channels(place: int, is_transposed: bool = False) -> _Rule:
    def rule(node: ir.Node, shapes: _Shapes, _: Facts) -> Iterator[Size]:
        x, weights, groups = shapes[0], shapes[place], node.attributes.get_int("group", 1)
        if x and weights and len(x) == len(weights) > 2:
            yield equal(x[1], weights[0] if is_transposed else weights[1] * groups)

    return rule


def _of_depth(place: int) -> _Rule:
    def rule(_: ir.Node, shapes: _Shapes, __: Facts) -> Iterator[Size]:
        if (a := shapes[0]) and (b := shapes[place]):
            yield equal(a[-1], b[-2:][0])

    return rule


def _of_einsum(node: ir.Node, shapes: _Shapes, _: Facts) -> Iterator[Size]:
    terms = node.attributes.get_string("equation", "").replace(" ", "").split("->")[0].split(",")
    known: dict[str, Size] = {}
    for term, shape in zip(terms, shapes, strict=False):
        first, _dots, last = term.partition("...")
        named = (
            *zip(first, shape or (), strict=False),
            *zip(reversed(last), reversed(shape or ()), strict=False),
        )
        yield from (equal(known.setdefault(c, size), size) for c, size in named if size != 1)


def _of_top(node: ir.Node, shapes: _Shapes, facts: Facts) -> Iterator[Size]:
    count = facts.length(node.inputs[1]) if node.inputs[1:] else node.attributes.get_int("k")
    axis = node.attributes.get_int("axis", -1)
    if (x := shapes[0]) and count is not None and -len(x) <= axis < len(x):
        yield less(count - 1, x[axis])


def _of_frames(node: ir.Node, shapes: _Shapes, facts: Facts) -> Iterator[Size]:
    given = facts.length(node.inputs[3]) if node.inputs[3:] else None
    for frame in filter(None, [given, *(shapes[2] or ())]):
        yield from (less(frame - 1, length) for length in (shapes[0] or ())[1:2])


def _of_parts(node: ir.Node, shapes: _Shapes, facts: Facts) -> Iterator[Size]:
    parts, axis = facts.contents(node.inputs[-1]), node.attributes.get_int("axis", 0)
    if (x := shapes[0]) and shapes[1] and parts is not None and -len(x) <= axis < len(x):
        yield equal(sum(parts.tolist()), x[axis])


def _of_heads(node: ir.Node, shapes: _Shapes, _: Facts) -> Iterator[Size]:
    heads = node.attributes.get_int("num_heads") or node.attributes.get_int("q_num_heads")
    if heads and (query := shapes[0]) and len(query) == 3:
        yield equal(query[2] % heads, 0)


def _of_blocks(node: ir.Node, shapes: _Shapes, _: Facts) -> Iterator[Size]:
    block, x = node.attributes.get_int("blocksize", 1), shapes[0] or ()
    extents, step = (x[1:2], block**2) if node.op_type == "DepthToSpace" else (x[2:], block)
    yield from (equal(extent % step, 0) for extent in extents)


def _of_columns(node: ir.Node, shapes: _Shapes, facts: Facts) -> Iterator[Size]:
    image, block, x = facts.contents(node.inputs[1]), facts.contents(node.inputs[2]), shapes[0]
    if image is None or block is None or not x or len(x) != 3 or image.shape != block.shape:
        return
    rank, get = image.size, node.attributes.get_ints
    strides, dilations = (get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, image, block = get("pads") or [0] * 2 * rank, image.astype(object), block.astype(object)
    room = [
        image[a] + pads[a] + pads[a + rank] - dilations[a] * (block[a] - 1) - 1 for a in range(rank)
    ]
    yield from (less(0, size) for size in (*image, *block, *(size + 1 for size in room)))
    yield equal(x[1] % product(block), 0)
    yield equal(x[2], product(size // step + 1 for size, step in zip(room, strides, strict=True)))


# For the operators that have no kernel of ours to tell, or none for their type.
_RULES: Mapping[str, _Rule] = {
    **dict.fromkeys(["GRU", "LSTM", "RNN"], _of_recurrence),
    **dict.fromkeys(["DepthToSpace", "SpaceToDepth"], _of_blocks),
    **dict.fromkeys(["Attention", "com.microsoft.MultiHeadAttention"], _of_heads),
    "Col2Im": _of_columns,
    **dict.fromkeys(["Conv", "ConvInteger"], _of_channels(1)),
    "ConvTranspose": _of_channels(1, is_transposed=True),
    "Einsum": _of_einsum,
    **dict.fromkeys(["MatMul", "MatMulInteger"], _of_depth(1)),
    "QLinearConv": _of_channels(3),
    "QLinearMatMul": _of_depth(3),
    "SplitToSequence": _of_parts,
    "STFT": _of_frames,
    "TopK": _of_top,
}
