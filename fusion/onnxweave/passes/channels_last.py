"""Moves convolutions, and all that lies between them, to tensors whose channels are the last axis.

Tensor cores want that layout, in cuDNN as in our kernels. The Transposes at the ends of such a
stretch join a kernel of ours. The old weights go, so none is held twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_graphs, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.operators.channels_last import to_first
from onnxweave.kernels.operators.convolution import Conv, transposed_fits
from onnxweave.kernels.operators.products import Product
from onnxweave.model.editor import Editor
from onnxweave.passes.turning import Turner, data_of, grouped_norm, is_turnable
from onnxweave.planner.policy import Policy
from onnxweave.runtime.operators import CUDNN, can_invoke
from onnxweave.wording import counted

_MOST_TAPS = 49  # Of a depthwise window that is ours at any size. Its time is that of its bytes.


@dataclass(frozen=True)
class Stretch:
    """Of one graph."""

    convolutions: frozenset[ir.Node]
    depthwise: frozenset[ir.Node]  # Those of them that cuDNN will never get.
    leading: frozenset[ir.Node]  # The nodes whose results can reach one, channels last.
    graph: ir.Graph


def find_stretches(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Stretch]:
    stretches = []
    for scope in all_graphs(graph):
        if moved := _convolutions(scope, facts, policy):
            ours = {node for node in moved if _stays_ours(node, facts, policy)}
            # All that share weights must agree on their order.
            ours = {node for node in ours if ours.issuperset(_sharers(node))}
            stretches.append(
                Stretch(frozenset(moved), frozenset(ours), _leading(scope, moved, facts), scope)
            )
    return stretches


def move_stretches(stretches: Sequence[Stretch], facts: Facts, editor: Editor) -> str:
    turner = Turner(facts, editor)
    for stretch in stretches:
        turner.forget_values()
        for node in list(stretch.graph):
            if node in stretch.convolutions:
                turner.convolve(node, node in stretch.depthwise, node in stretch.leading)
            elif not turner.has_turned(node) and _follows(node, stretch, turner, facts):
                turner.turn(node, node in stretch.leading)
    turner.finish()
    count = sum(len(stretch.convolutions) for stretch in stretches)
    return f"{counted(count, 'convolution')} with the channels as the last axis"


def _follows(node: ir.Node, stretch: Stretch, turner: Turner, facts: Facts) -> bool:
    """Away from the convolutions, a node moves only if that takes no Transpose of its own."""
    if operator_name(node) == "Shape":
        return turner.has_last(node.inputs[0])
    if operator_name(node) == "Transpose":
        return turner.has_last(node.inputs[0]) or node in stretch.leading
    if not is_turnable(node, facts):
        return False
    data = data_of(node, facts)
    if node in stretch.leading:
        return any(turner.has_last(value) or _is_convolved(value) for value in data)
    operator, result = facts.operators[node], facts.types[node.outputs[0]]
    if operator.kind is Kind.VIEW:
        ends_well = all(operator_name(user) == "Transpose" for user in node.successors())
    else:  # No Transpose joins a kernel of rows.
        ends_well = operator.kind is not Kind.ROW or set(result.shape[2:]) <= {1}
    return ends_well and bool(data) and all(map(turner.has_last, data))


def _is_convolved(value: ir.Value) -> bool:
    return (source := value.producer()) is not None and operator_name(source) == "Conv"


def _convolutions(graph: ir.Graph, facts: Facts, policy: Policy) -> set[ir.Node]:
    """cuDNN keeps the old layout where no kernel of ours could change it on the way."""
    moved = set[ir.Node]()
    for node in graph:
        if _can_move(node, facts) and (
            policy.matmul == "own"
            or node.op_type == "ConvTranspose"
            or (_arrives(node.inputs[0], moved, facts) and _leaves(node, facts))
        ):
            moved.add(node)
    while stuck := {node for node in moved if not moved.issuperset(_sharers(node))}:
        moved -= stuck
    return moved


def _can_move(node: ir.Node, facts: Facts) -> bool:
    name = operator_name(node)
    if name not in ("Conv", "ConvTranspose") or node.outputs[0] in facts.constant:
        return False
    x, *kinds = (facts.types.get(value) if value else None for value in node.inputs)
    if x is None:
        return False
    if name == "Conv":
        is_known = isinstance(facts.operators.get(node), Conv)
    else:
        is_known = x.dtype in Product.types and transposed_fits(node.attributes, x, *kinds)
    return (
        is_known
        and 3 <= len(x.shape) <= 5
        and can_invoke(name, CUDNN, 1, [x.dtype] * 2)
        and _stored(node, facts) is not None
    )


def _stored(node: ir.Node, facts: Facts) -> ir.Value | None:
    """The constant behind its weights."""
    weights = node.inputs[1]
    source = weights.producer() if weights else None
    if source and operator_name(source) == "DequantizeLinear" and source in facts.operators:
        is_plain = not source.attributes.get_int("block_size") and is_weight(source.inputs[0])
        is_own = weights and not weights.is_graph_output() and source.inputs[0]
        return source.inputs[0] if is_plain and is_own else None
    return weights if weights in facts.constant and not weights.is_graph_output() else None


def _sharers(node: ir.Node) -> Iterator[ir.Node | None]:
    """All that read its weights. None stands for one that reads them as something else."""
    weights = node.inputs[1]
    assert weights is not None
    source = weights.producer()
    is_quantised = source is not None and source.op_type == "DequantizeLinear"
    stored = source.inputs[0] if source and is_quantised else None
    for value in [reader.outputs[0] for reader in stored.consumers()] if stored else [weights]:
        yield from (user if position == 1 else None for user, position in value.uses())


def _arrives(value: ir.Value | None, moved: set[ir.Node], facts: Facts) -> bool:
    """Whether the value can be had channels last without a launch for that alone."""
    if value is None or (source := value.producer()) is None:
        kind = facts.types.get(value) if value else None
        return kind is not None and (kind.shape[1] == 1 or set(kind.shape[2:]) == {1})
    operator = facts.operators.get(source)
    if operator is None or isinstance(operator, Product):
        return source in moved
    # ORT folds a Pad into the convolution after it.
    if operator.kind is Kind.VIEW or operator.name == "Pad":
        earlier = source.inputs[0]
        return bool(earlier and earlier.producer()) and _arrives(earlier, moved, facts)
    return value not in facts.constant


def _leaves(node: ir.Node, facts: Facts) -> bool:
    """Whether a kernel follows it: for its bias, or for any other operator."""
    pending = [node.outputs[0]]
    while pending and not any(node.inputs[2:]):
        value = pending.pop()
        operators = {user: facts.operators.get(user) for user in value.consumers()}
        if any(one and one.kind is not Kind.VIEW for one in operators.values()):
            return True
        pending += (user.outputs[0] for user, one in operators.items() if one)
    return any(node.inputs[2:])


def _stays_ours(node: ir.Node, facts: Facts, policy: Policy) -> bool:
    """With a bias or an activation, cuDNN's way takes a second pass over the result."""
    operator = facts.operators.get(node)
    if not (isinstance(operator, Conv) and operator.is_depthwise) or policy.matmul == "library":
        return False
    users = (facts.operators.get(user) for user in node.successors())
    saves_pass = operator.has_bias or any(one and one.aligned(0) for one in users)
    is_small = facts.at_typical(operator.problem.depth) <= _MOST_TAPS
    is_plain = node.inputs[1] in facts.constant
    return is_small and is_plain and (saves_pass or policy.matmul == "own")


def _leading(graph: ir.Graph, moved: set[ir.Node], facts: Facts) -> frozenset[ir.Node]:
    wanted, found = {node.inputs[0] for node in moved}, set[ir.Node]()
    for node in reversed(graph):
        norm = grouped_norm(node, facts)
        if wanted.isdisjoint(norm[-1].outputs if norm else node.outputs):
            continue
        order = tuple(node.attributes.get_ints("perm") or ()) if node.op_type == "Transpose" else ()
        if node in moved or (order and not node.domain and order == to_first(len(order))):
            found.add(node)
        elif is_turnable(node, facts):
            found.add(node)
            wanted.update(data_of(node, facts))
    return frozenset(found)
