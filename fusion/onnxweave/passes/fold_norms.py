"""Moves a norm's scale and bias into the products that read it, so that their kernels can take it.

(n * scale + bias) W = n (scale W) + bias W. The old weights go, so none is held twice.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.unit_norms import norm_operator, unit_norm
from onnxweave.analysis.weights import is_weight, map_weight
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import Norm
from onnxweave.model.editor import Editor
from onnxweave.planner.folded_norms import can_fold
from onnxweave.planner.policy import Policy
from onnxweave.wording import counted

Vector = NDArray[np.float32]

_MOST_WEIGHTS = 1 << 25  # Of one product. They are held in fp32 for a moment.
_ROUNDING = {ir.DataType.FLOAT16: 2.0**-11, ir.DataType.BFLOAT16: 2.0**-8}


@dataclass(frozen=True)
class Affine:
    """`result` is `unit * scale + bias`. Without a `unit`, one operator does all of that."""

    result: ir.Value
    unit: ir.Value | None
    form: Norm
    scale: Vector
    bias: Vector


@dataclass(frozen=True)
class Fold:
    norm: Affine
    products: tuple[ir.Node, ...]


def find_folds(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Fold]:
    options = MatrixOptions.for_targets(policy.targets, policy.tf32)
    products = (node for node in all_nodes(graph) if _has_own_weights(node, facts))
    read = dict.fromkeys(node.inputs[0] for node in products if policy.matmul != "library")
    folds = []
    for norm in filter(None, (_affine(value, facts) for value in read if value)):
        users = [n for n in norm.result.consumers() if _has_own_weights(n, facts)]
        if all(can_fold(user, norm.form, facts, options) for user in users):
            folds.append(Fold(norm, tuple(users)))
    return folds


def apply_folds(folds: Sequence[Fold], facts: Facts, editor: Editor) -> str:
    done = 0
    for fold in folds:
        changed = [_folded(product, fold.norm, facts) for product in fold.products]
        if all(changed):
            unit, done = fold.norm.unit or _without_affine(fold.norm, facts, editor), done + 1
            for product, arrays in zip(fold.products, filter(None, changed), strict=True):
                _rewire(product, unit, *arrays, facts, editor)
    return f"the scale and bias of {counted(done, 'norm')} in the weights that follow"


def _has_own_weights(node: ir.Node, facts: Facts) -> bool:
    if operator_name(node) != "MatMul" or node not in facts.operators:
        return False
    weight = node.inputs[1]
    if weight is None or not is_weight(weight) or len(weight.uses()) != 1:
        return False
    kind = facts.types[weight]
    is_plain = len(kind.shape) == 2 and kind.dtype in _ROUNDING
    return is_plain and facts.at_typical(kind.count) <= _MOST_WEIGHTS


def _affine(result: ir.Value, facts: Facts) -> Affine | None:
    width = facts.types[result].shape[-1]
    if not isinstance(width, int) or unit_norm(result, facts):
        return None
    zeros = np.zeros(width, np.float32)
    if (found := norm_operator(result, facts)) and (node := result.producer()):
        _, scale, bias, *_ = (*node.inputs, None)
        vectors = _vector(scale, width, facts), _vector(bias, width, facts) if bias else zeros
        is_alike = facts.types[found.source] == facts.types[result]
        if is_alike and vectors[0] is not None and vectors[1] is not None:
            return Affine(result, None, found.form, vectors[0], vectors[1])
    for scaled, shift in (*_with_vector(result, "Add", facts), (result, zeros)):
        for unit, factors in _with_vector(scaled, "Mul", facts):
            if found := unit_norm(unit, facts):
                return Affine(result, unit, found.form, factors, shift)
    return None


def _with_vector(value: ir.Value, name: str, facts: Facts) -> Iterator[tuple[ir.Value, Vector]]:
    """The operands of such an operator, if one is a constant that runs along the last axis."""
    node, kind = value.producer(), facts.types[value]
    if node and node in facts.operators and operator_name(node) == name:
        for other, constant in (node.inputs, node.inputs[::-1]):
            vector = _vector(constant, facts.at_typical(kind.shape[-1]), facts)
            if other and vector is not None and facts.types[other] == kind:
                yield other, vector


def _vector(value: ir.Value | None, width: int, facts: Facts) -> Vector | None:
    found = facts.contents(value) if value in facts.constant else None
    is_vector = found is not None and found.size == width and found.shape[-1:] == (width,)
    return found.astype(np.float32).ravel() if found is not None and is_vector else None


def _folded(
    product: ir.Node, norm: Affine, facts: Facts
) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """The new weights and bias, unless they would overflow or lose digits as subnormal numbers."""
    assert product.inputs[1]
    dtype, weights = facts.types[norm.result].dtype, map_weight(product.inputs[1])
    own = next((vector for _, vector in _bias_of(product, facts)), 0)
    with np.errstate(all="ignore"):
        exact = weights.astype(np.float32)
        bias = (norm.bias @ exact + own).astype(dtype.numpy())
        exact *= norm.scale[:, None]
        stored = exact.astype(dtype.numpy())
        errors = np.linalg.norm(stored.astype(np.float32) - exact, axis=0)
        is_exact = np.all(errors <= _ROUNDING[dtype] * np.linalg.norm(exact, axis=0))
    return (stored, bias) if is_exact and np.isfinite(bias.astype(np.float32)).all() else None


def _bias_of(product: ir.Node, facts: Facts) -> Iterator[tuple[ir.Node, Vector]]:
    """The Add that is all that reads it, if there is one."""
    (result,) = product.outputs
    if len(result.uses()) == 1 and not result.is_graph_output():
        (user,) = result.consumers()
        if user in facts.operators:
            found = _with_vector(user.outputs[0], "Add", facts)
            yield from ((user, vector) for other, vector in found if other is result)


def _without_affine(norm: Affine, facts: Facts, editor: Editor) -> ir.Value:
    """The original stays for whatever else reads it, such as a residual."""
    node = norm.result.producer()
    assert node
    editor.move_before(node)
    ones = editor.constant(np.ones_like(norm.scale, facts.types[norm.result].dtype.numpy()))
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return editor.add(node.op_type, node.inputs[0], ones, domain=node.domain, **attributes)


def _rewire(
    product: ir.Node,
    unit: ir.Value,
    weights: NDArray[Any],
    bias: NDArray[Any],
    facts: Facts,
    editor: Editor,
) -> None:
    last = next((add for add, _ in _bias_of(product, facts)), product)
    editor.move_before(last)
    result = editor.add("MatMul", unit, editor.constant(weights))
    made = result.producer()
    if last is not product or bias.any():
        result = editor.add("Add", result, editor.constant(bias))
    editor.replace(last, result)
    if last is not product:
        editor.move_before(product)
        editor.replace(product)
    assert made
    made.name = product.name
