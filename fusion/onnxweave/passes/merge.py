"""One product for several that share an input: their weights side by side, then a Slice each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.passes.editor import Editor
from onnxweave.passes.products import Product, find_products, finish, multiply

# A slice that no kernel reads must be copied. This much takes about as long as a launch.
_MOST_COPIED_BYTES = 4 << 20
# Of weights and results together. Concatenating holds a few copies of the weights, the result
# lives until its last slice is read, and a product so large dwarfs its launch.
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

    @property
    def launches_saved(self) -> int:
        return len(self.products) - 1 - (not any(map(_is_read_in_place, self.products)))


def find_merges(graph: ir.Graph, facts: Facts) -> list[Merge]:
    siblings: dict[Hashable, list[tuple[Product, _Weight]]] = defaultdict(list)
    for product in find_products(graph, facts):
        weight = _weight(product.node)
        if weight and (_is_read_in_place(product) or product.bytes <= _MOST_COPIED_BYTES):
            siblings[product.node.graph, _kind(product.node, weight)].append((product, weight))
    merges = [m for group in siblings.values() for m in _batches(group) if m.launches_saved > 0]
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
        whole, start = multiply(first, weight, editor, **changes), 0
        for product, width in zip(merge.products, widths, strict=True):
            editor.move_before(product.node)
            axis = 1 if first.op_type == "Conv" else product.rank - 1
            finish(product, editor.slice(whole, axis, start, start := start + width), editor)
    return f"{sum(len(m.products) for m in merges)} products that share inputs as {len(merges)}"


def _is_read_in_place(product: Product) -> bool:
    return product.feeds_kernel or product.bias is not None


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
