"""Splits the bias off a Gemm or Conv. There it costs a launch, and an Add joins the next kernel."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.kernels import dtypes
from onnxweave.kernels.operators import FIRST_OPSET, PRODUCTS
from onnxweave.kernels.operators.base import Kind
from onnxweave.model.editor import Editor
from onnxweave.planner.policy import Policy
from onnxweave.wording import counted

_CHANNELS_LAST = "com.microsoft.NhwcConv"
_OPERATORS = frozenset({"MatMul", "Gemm", "Conv", "ConvTranspose", _CHANNELS_LAST})
_OPTIONAL_BIAS_OPSET = 11  # Before it, Gemm needs one.


@dataclass(frozen=True)
class Product:
    node: ir.Node
    rank: int
    bytes: int  # Of the result, at the typical sizes.
    feeds_kernel: bool  # Whether an operator of ours reads the result.

    @property
    def bias(self) -> ir.Value | None:
        return self.node.inputs[2] if len(self.node.inputs) > 2 else None


def find_products(graph: ir.Graph, facts: Facts) -> list[Product]:
    """Those whose bias, if they have one, can become an Add."""
    products: list[Product] = []
    for node in all_nodes(graph) if graph.opset_imports.get("", 0) >= FIRST_OPSET else ():
        kind = facts.types.get(node.outputs[0])
        if operator_name(node) not in _OPERATORS or node.outputs[0] in facts.constant:
            continue
        if kind is not None and kind.dtype.is_floating_point() and kind.dtype in dtypes.ALL:
            size = facts.at_typical(kind.count) * kind.dtype.bitwidth // 8
            product = Product(node, len(kind.shape), size, _feeds_kernel(node.outputs[0], facts))
            if _is_separable(product, facts):
                products.append(product)
    return products


def find_biases(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Product]:
    return [p for p in find_products(graph, facts) if p.bias is not None and p.feeds_kernel]


def split_biases(products: Sequence[Product], facts: Facts, editor: Editor) -> str:
    for product in products:
        editor.move_before(node := product.node)
        bare = multiply(node, node.inputs[1], editor)
        finish(product, bare, editor)
        bare.producer().name = node.name  # type: ignore[union-attr]
    return f"{counted(len(products), 'bias')} of Conv or Gemm as Add"


def multiply(node: ir.Node, weight: ir.Value | None, editor: Editor, **changes: int) -> ir.Value:
    """What `node` gives with that weight and those attributes, and without its bias."""
    attributes = {name: item.value for name, item in node.attributes.items() if name != "beta"}
    attributes.update(changes)
    if node.op_type == "Gemm" and editor.opset < _OPTIONAL_BIAS_OPSET:
        if attributes.get("transB"):
            weight = editor.add("Transpose", weight, perm=[1, 0])
        return editor.add("MatMul", node.inputs[0], weight)
    return editor.add(node.op_type, node.inputs[0], weight, domain=node.domain, **attributes)


def finish(product: Product, bare: ir.Value, editor: Editor) -> None:
    """Replaces the product's node with `bare` plus its bias."""
    bias = product.bias
    if bias is not None and operator_name(product.node) not in ("Gemm", _CHANNELS_LAST):
        shape = [-1, *[1] * (product.rank - 2)]
        if is_weight(bias):
            bias = editor.constant(read_weight(bias).reshape(shape))
        else:  # A quantised model dequantises it, which the Add's kernel can do as well.
            bias = editor.add("Reshape", bias, shape)
    editor.replace(product.node, bare if bias is None else editor.add("Add", bare, bias))


def _is_separable(product: Product, facts: Facts) -> bool:
    attributes, opset = product.node.attributes, facts.opsets[""]
    if product.node.op_type != "Gemm":
        given = facts.types.get(product.bias) if product.bias else None
        axis = -1 if operator_name(product.node) == _CHANNELS_LAST else 1
        fits = given and given.shape == (facts.types[product.node.outputs[0]].shape[axis],)
        return product.bias is None or is_weight(product.bias) or bool(fits)
    if product.bias is not None and not _fits(product.bias, product.node.outputs[0], facts):
        return False
    is_matmul = not attributes.get_int("transA") and attributes.get_float("alpha", 1.0) == 1
    return attributes.get_float("beta", 1.0) == 1 and (is_matmul or opset >= _OPTIONAL_BIAS_OPSET)


def _fits(bias: ir.Value, result: ir.Value, facts: Facts) -> bool:
    """Gemm refuses a bias that is larger than its result, which an Add would broadcast."""
    if bias not in facts.types:
        return False
    pairs = zip(facts.types[bias].shape[::-1], facts.types[result].shape[::-1], strict=False)
    return all(own in (1, whole) or (isinstance(whole, int) and whole != 1) for own, whole in pairs)


def _feeds_kernel(value: ir.Value, facts: Facts) -> bool:
    pending = [value]
    while pending:
        for user in pending.pop().consumers():
            if user in facts.operators and operator_name(user) not in PRODUCTS:
                if facts.operators[user].kind is not Kind.VIEW:
                    return True
                pending.append(user.outputs[0])
    return False
