"""Stores the weights of products with few rows so that the thin kernel streams whole lines.

The old weights go, so none is held twice. Stock ORT reads the new ones where they lie.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.operators.products import MatMul
from onnxweave.model.authored import stand_for
from onnxweave.model.editor import Editor
from onnxweave.planner.policy import Policy
from onnxweave.runtime.operators import CONTRIB
from onnxweave.wording import counted

_NIBBLES = ir.DataType.INT4, ir.DataType.UINT4


def find_weights(graph: ir.Graph, facts: Facts, policy: Policy) -> list[ir.Value]:
    """Each is a right operand: an initializer, or the Transpose of one."""
    if policy.matmul == "library":
        return []
    cases, found = [facts.case(shapes) for shapes in policy.cases], dict[ir.Value, None]()
    for node in all_nodes(graph):
        operator = facts.operators.get(node)
        if (
            isinstance(operator, MatMul)
            and (weight := node.inputs[1])
            and _can_turn(node, 1, facts)
        ):
            has_few_rows = any(0 < case.size(operator.problem.rows) <= THIN for case in cases)
            if has_few_rows and node.outputs[0] not in facts.constant and _can_go(weight, facts):
                found[weight] = None
        elif _gathers_nibbles(node, facts) and node.inputs[0]:
            found[node.inputs[0]] = None
    # A matrix that one product needs as it lies cannot be turned for another.
    needed = {source.inputs[0] for weight in found if (source := weight.producer())}
    return [weight for weight in found if weight not in needed]


def repack(weights: Sequence[ir.Value], facts: Facts, editor: Editor) -> str:
    for weight in weights:
        users = list(weight.consumers())
        editor.move_before(users[0])
        if _gathers_nibbles(users[0], facts):
            _gather_bytes(users[0], editor)
            continue
        source = weight.producer()
        turned = source.inputs[0] if source else editor.transposed(weight)
        for node in users:
            editor.move_before(node)
            _read_turned(node, turned, editor)
    return f"{counted(len(weights), 'weight')} with each column's elements side by side"


def _can_go(weight: ir.Value, facts: Facts) -> bool:
    """Whether all that read it can do with its transpose instead."""
    source = weight.producer()
    is_stored = is_weight(source.inputs[0] if source and _is_transpose(source) else weight)
    return (
        is_stored
        and not weight.is_graph_output()
        and all(_is_transpose(node) or _can_turn(node, at, facts) for node, at in weight.uses())
    )


def _can_turn(node: ir.Node, position: int, facts: Facts) -> bool:
    operator = facts.operators.get(node)
    return (
        isinstance(operator, MatMul)
        and position == 1
        and not operator.streams_columns
        and len(operator.operand(1).shape) == 2
        and 1 not in operator.operand(1).shape
    )


def _is_transpose(node: ir.Node) -> bool:
    is_swap = list(node.attributes.get_ints("perm") or [1, 0]) == [1, 0]
    return operator_name(node) == "Transpose" and is_swap and not node.outputs[0].is_graph_output()


def _read_turned(node: ir.Node, turned: ir.Value | None, editor: Editor) -> None:
    """A Transpose, as of an embedding that is also the last product's weights, is left idle."""
    assert turned is not None
    if node.op_type == "Transpose":
        ir.convenience.replace_all_uses_with(node.outputs[0], turned)
        return
    if node.op_type == "MatMul":
        stand_for(node, node)
        node.domain, node.op_type = CONTRIB, "FusedMatMul"
        editor.graph.opset_imports.setdefault(CONTRIB, 1)
    node.attributes.add(ir.AttrInt64("transB", 1))
    node.replace_input_with(1, turned)


def _gathers_nibbles(node: ir.Node, facts: Facts) -> bool:
    """From a matrix of a 4-bit type, which has no other use."""
    if operator_name(node) != f"{CONTRIB}.GatherBlockQuantized":
        return False
    tables = [value for value in (node.inputs[0], *node.inputs[2:]) if value]
    if not all(is_weight(value) and len(value.uses()) == 1 for value in tables):
        return False
    kind, given = facts.types[tables[0]], node.attributes
    axes = given.get_int("gather_axis", 0), given.get_int("quantize_axis", 1)
    return (
        kind.dtype in _NIBBLES
        and len(kind.shape) == 2
        and axes == (0, 1)
        and kind.shape[1] % 2 == 0
    )


def _gather_bytes(node: ir.Node, editor: Editor) -> None:
    """Bytes hold unsigned codes, and their zero point is 8 unless it is given."""
    table, _, scales, zero_points = (*node.inputs, None)[:4]
    assert table is not None and table.const_value and scales is not None and scales.shape
    offset = 8 if table.const_value.dtype == ir.DataType.INT4 else 0
    node.replace_input_with(0, editor.constant(_packed(read_weight(table), offset), shared=True))
    node.attributes.add(ir.AttrInt64("bits", 4))
    if zero_points or not offset:
        points = (
            read_weight(zero_points) if zero_points else np.zeros(scales.shape.numpy(), np.int8)
        )
        node.resize_inputs(4)
        node.replace_input_with(3, editor.constant(_packed(points, offset), shared=True))


def _packed(nibbles: NDArray[np.int8], offset: int) -> NDArray[np.uint8]:
    codes = (nibbles.astype(np.int8) + offset).view(np.uint8)
    codes = np.pad(codes, [(0, 0), (0, codes.shape[1] % 2)])
    return np.asarray(codes[:, ::2] | codes[:, 1::2] << 4, np.uint8)
