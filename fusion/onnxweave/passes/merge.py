"""One product for several that share an input: their weights side by side, then a Split."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.cost.gpus import Target
from onnxweave.cost.libraries import stream_time
from onnxweave.forecast.operation import Tensor, operation_of
from onnxweave.forecast.operators import operation_times
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.operators.products import MatMul
from onnxweave.model.editor import Editor
from onnxweave.passes.split_bias import Product, find_products, finish, multiply
from onnxweave.planner.neighbours import has_few_rows
from onnxweave.planner.policy import Policy

# Of weights and results together: concatenating holds a few copies of the weights, and the result
# lives until all its parts are read.
_MOST_BYTES = 128 << 20
_CONV_DEFAULTS = {"strides": 1, "dilations": 1, "pads": 0}


@dataclass(frozen=True)
class _Weight:
    value: ir.Value
    transposed: bool  # A matrix that is stored with its output features first.

    @property
    def tensor(self) -> ir.TensorProtocol:
        assert self.value.const_value is not None
        return self.value.const_value


@dataclass(frozen=True)
class Merge:
    products: tuple[Product, ...]
    weights: tuple[_Weight, ...]


def find_merges(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Merge]:
    siblings: dict[Hashable, list[tuple[Product, _Weight]]] = defaultdict(list)
    for product in find_products(graph, facts):
        if weight := _weight(product.node):
            siblings[product.node.graph, _kind(product.node, weight)].append((product, weight))
    merges = [
        merge
        for group in siblings.values()
        for merge in _batches(group)
        if all(_gains(merge.products, facts, target) for target in policy.targets)
        and (policy.matmul == "library" or not _is_thin_gate(merge.products, facts))
    ]
    # A weight that anything else reads would be stored twice. Layers may share whole merges.
    repeats = Counter(merge.weights for merge in merges)
    return [
        merge
        for merge in merges
        if all(_readers(weight.value) == repeats[merge.weights] for weight in merge.weights)
    ]


def apply_merges(merges: Sequence[Merge], facts: Facts, editor: Editor) -> str:
    joined: dict[tuple[_Weight, ...], tuple[ir.Value, list[int]]] = {}
    for merge in merges:
        first = merge.products[0].node
        editor.move_before(first)
        if merge.weights not in joined:
            joined[merge.weights] = _join(merge.weights, editor)
        weight, widths = joined[merge.weights]
        changes = {"transB": 0} if first.op_type == "Gemm" else {}
        axis = 1 if first.op_type == "Conv" else merge.products[0].rank - 1
        parts = editor.split(multiply(first, weight, editor, **changes), axis, widths)
        for product, part in zip(merge.products, parts, strict=True):
            editor.move_before(product.node)
            finish(product, part, editor)
    return f"{sum(len(m.products) for m in merges)} products that share inputs as {len(merges)}"


def _is_thin_gate(products: Sequence[Product], facts: Facts) -> bool:
    """As gate and up at one token, which the thin kernel takes together with their activation."""
    operators = [facts.operators.get(product.node) for product in products]
    if len(products) != 2 or not all(
        isinstance(o, MatMul) and has_few_rows(o, facts) for o in operators
    ):
        return False
    first, second = (_elementwise_after(product.node, facts) for product in products)
    return not first.isdisjoint(second)


def _elementwise_after(node: ir.Node, facts: Facts) -> set[ir.Node]:
    found, pending = set[ir.Node](), [node]
    while pending:
        users = set(pending.pop().successors()) - found
        pending += (
            n for n in users if n in facts.operators and facts.operators[n].kind is Kind.POINTWISE
        )
        found.update(pending)
    return found


def _gains(products: Sequence[Product], facts: Facts, target: Target) -> bool:
    """A part of the result that no kernel of ours reads in place must be copied."""
    copied = sum(p.bytes for p in products if not p.feeds_kernel and p.bias is None)
    copying = stream_time(2 * copied, target).microseconds if copied else 0
    apart = sum(_bare_time([product], facts, target) for product in products)
    return _bare_time(products, facts, target) + copying < apart


def _bare_time(products: Sequence[Product], facts: Facts, target: Target) -> float:
    """Of the one library call that gives all their results, without biases."""
    op, *others = (operation_of(p.node, facts).at(facts.at_typical) for p in products)
    axis = 1 if op.name == "Conv" else len(op.y.shape) - 1
    width = sum(one.y.shape[axis] for one in (op, *others))

    def widened(shape: tuple[int, ...], axis: int) -> Tensor:
        return Tensor(op.x.dtype, (*shape[:axis], width, *shape[axis + 1 :]))

    weight = widened(op.shape(1), 0 if op.name == "Conv" or op.get("transB") else 1)
    whole = op._replace(inputs=(op.x, weight), outputs=(widened(op.y.shape, axis),))
    return sum(time.microseconds for time in operation_times(whole, target))


def _weight(node: ir.Node) -> _Weight | None:
    value, transposed = node.inputs[1], bool(node.attributes.get_int("transB"))
    if value is None or node.op_type == "ConvTranspose" or node.attributes.get_int("group", 1) != 1:
        return None
    source = value.producer()
    if node.op_type != "Conv" and source and operator_name(source) == "Transpose":
        if list(source.attributes.get_ints("perm") or [1, 0]) != [1, 0] or value.is_graph_output():
            return None
        value, transposed = source.inputs[0], not transposed
    if value is None or not is_weight(value):
        return None
    weight = _Weight(value, transposed)
    return weight if node.op_type == "Conv" or len(weight.tensor.shape) == 2 else None


def _kind(node: ir.Node, weight: _Weight) -> Hashable:
    """Equal for products that differ only in their output features."""
    attributes = node.attributes
    if node.op_type != "Conv":
        return node.inputs[0], attributes.get_int("transA", 0), attributes.get_float("alpha", 1.0)
    geometry = (
        tuple(values) if set(values := attributes.get_ints(name) or ()) - {default} else ()
        for name, default in _CONV_DEFAULTS.items()
    )
    window = tuple(weight.tensor.shape.numpy()[1:])
    return node.inputs[0], window, attributes.get_string("auto_pad", "NOTSET"), *geometry


def _batches(group: Sequence[tuple[Product, _Weight]]) -> Iterator[Merge]:
    batches: list[list[tuple[Product, _Weight]]] = []
    room = -1
    for product, weight in group:
        if (size := weight.tensor.nbytes + product.bytes) > room:
            batches.append([])
            room = _MOST_BYTES
        batches[-1].append((product, weight))
        room -= size
    return (Merge(*map(tuple, zip(*batch, strict=True))) for batch in batches)


def _readers(weight: ir.Value) -> int:
    """A Transpose stands for the nodes behind it."""
    return sum(
        len(node.outputs[0].uses()) + node.outputs[0].is_graph_output()
        if operator_name(node) == "Transpose"
        else 1
        for node, _ in weight.uses()
    )


def _join(weights: Sequence[_Weight], editor: Editor) -> tuple[ir.Value, list[int]]:
    parts = [read_weight(w.value).T if w.transposed else read_weight(w.value) for w in weights]
    axis = 1 if parts[0].ndim == 2 else 0
    widths = [part.shape[axis] for part in parts]
    whole = np.ascontiguousarray(np.concatenate(parts, axis))
    del parts
    return editor.constant(whole, shared=True), widths
