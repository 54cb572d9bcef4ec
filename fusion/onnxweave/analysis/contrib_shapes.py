"""The output types of matrix products, and of ORT's own operators, which onnx does not know.

A size is given only where the operator's kernels refuse any input that would make it otherwise.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.kernels.loops import Shape, TensorType
from onnxweave.kernels.operators.base import broadcast_shapes
from onnxweave.sizes import Size, maximum

GROUPED = "com.microsoft.GroupQueryAttention"
TOTAL_LENGTH = 6  # Its input that ORT reads on the CPU.

# An element type, and a shape with None for each size that is not known.
Partial = tuple[ir.DataType, Sequence["Size | None"]]
Kinds = Sequence[TensorType | None]
_Rule = Callable[[ir.Node, TensorType, Kinds], Sequence[Partial | None]]

# The standard operator with the same shapes, and how many of the inputs it takes.
STANDARD_TWINS = {
    "com.microsoft.FusedConv": ("Conv", 3),
    "com.microsoft.NhwcConv": ("Conv", 3),  # Once its axes are turned.
    "com.microsoft.FusedGemm": ("Gemm", 3),
    "com.microsoft.QuantizeLinear": ("QuantizeLinear", 3),
    "com.microsoft.DequantizeLinear": ("DequantizeLinear", 3),
}


def _product_shape(a: Shape, b: Shape) -> Shape:
    """ONNX's own rule forgets the batch size when it has two names for it."""
    return (*broadcast_shapes(a[:-2], b[:-2]), *a[-2:-1], *(b[-1:] if len(b) > 1 else ()))


def _at(kinds: Kinds, position: int) -> TensorType | None:
    return kinds[position] if position < len(kinds) else None


def _like_input(*outputs: int) -> _Rule:
    return lambda node, x, kinds: [
        (x.dtype, x.shape) if number in outputs else None for number in range(len(node.outputs))
    ]


def _halved(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    return [(x.dtype, (*x.shape[:-1], x.shape[-1] // 2))] if x.shape else []


def _product(typed_like: int) -> _Rule:
    def rule(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
        other, typed = _at(kinds, 1), _at(kinds, typed_like)
        if not (other and typed and x.shape and other.shape):
            return []
        return [(typed.dtype, _product_shape(_turned(node, x, "A"), _turned(node, other, "B")))]

    return rule


def _integer_product(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    return [(ir.DataType.INT32, found[1]) for found in _product(0)(node, x, kinds) if found]


def _turned(node: ir.Node, kind: TensorType, side: str) -> Shape:
    shape = kind.shape
    if node.attributes.get_int(f"transBatch{side}") and len(shape) > 2:
        shape = (*shape[1:-1], shape[0], shape[-1])
    if node.attributes.get_int(f"trans{side}") and len(shape) > 1:
        shape = (*shape[:-2], shape[-1], shape[-2])
    return shape


def _packed_product(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    return [(x.dtype, (*x.shape[:-1], node.attributes.get_int("N")))]


def _packed_gather(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    """Bytes hold several elements of the last axis."""
    indices, scales = _at(kinds, 1), _at(kinds, 2)
    if not (indices and scales and x.shape):
        return []
    axis = node.attributes.get_int("gather_axis", 0) % len(x.shape)
    shape: list[Size | None] = [*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]]
    if x.dtype == ir.DataType.UINT8 and shape:
        in_byte = 8 // (node.attributes.get_int("bits") or 4)
        shape[-1] = x.shape[-1] * in_byte if axis < len(x.shape) - 1 else None
    return [(scales.dtype, shape)]


def _embedding(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    table = _at(kinds, 2)
    if table is None or len(table.shape) != 2:
        return []
    rows = table.dtype, (*x.shape, table.shape[1])
    return [rows, (ir.DataType.INT32, x.shape[:1]), rows]


def _attention(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    """It makes Q, K and V itself, with its second input."""
    weights, widths = _at(kinds, 1), node.attributes.get_ints("qkv_hidden_sizes")
    if weights is None or (len(x.shape), len(weights.shape)) != (3, 2):
        return []
    width = widths[-1] if widths else weights.shape[1] // 3
    return [(x.dtype, (*x.shape[:2], width)), (x.dtype, [None] * 5)]


def _multi_head_attention(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    value, heads = _at(kinds, 2), node.attributes.get_int("num_heads") or 1
    width: Size
    if len(x.shape) == 5:  # Q, K and V in one.
        width = x.shape[2] * x.shape[4]
    elif len(x.shape) != 3:
        return []
    elif value and len(value.shape) in (3, 4):
        width = value.shape[-1] * (heads if len(value.shape) == 4 else 1)
    else:
        width = x.shape[2]
    cache = x.dtype, (x.shape[0], heads, None, None)
    return [(x.dtype, (*x.shape[:2], width)), cache, cache]


def _group_query_attention(node: ir.Node, x: TensorType, kinds: Kinds) -> list[Partial]:
    heads, shared = (node.attributes.get_int(name) or 1 for name in ("num_heads", "kv_num_heads"))
    if len(x.shape) != 3:
        return []
    width = x.shape[2] if _at(kinds, 1) else x.shape[2] // (heads + 2 * shared) * heads
    dtype = (_at(kinds, 3) or x).dtype  # A quantised cache may have two elements in one.
    cache = dtype, (x.shape[0], shared, None, width // heads if dtype == x.dtype else None)
    return [(x.dtype, (*x.shape[:2], width)), cache, cache]


def with_cache_length(
    node: ir.Node,
    found: Sequence[Partial | None],
    kinds: Kinds,
    length: Callable[[ir.Value | None], Size | None],
) -> list[Partial | None]:
    """GroupQueryAttention's present is as long as its past, or as the total if that is more."""
    past = _at(kinds, 3) if operator_name(node) == GROUPED else None
    if past is None or len(past.shape) != 4 or len(node.inputs) <= TOTAL_LENGTH:
        return list(found)
    evicts = node.attributes.get_int("sliding_window_cache")
    total = 0 if evicts else length(node.inputs[TOTAL_LENGTH])
    rows = None if total is None else maximum(past.shape[2], total)
    return [
        (kind[0], (*kind[1][:2], rows, kind[1][3]))
        if kind and place in (1, 2) and len(kind[1]) == 4
        else kind
        for place, kind in enumerate(found)
    ]


_SAME_SHAPE = """Gelu BiasGelu FastGelu QuickGelu BiasSoftmax BiasAdd RotaryEmbedding GroupNorm
    SwiGLU Trilu QLinearSigmoid QLinearLeakyRelu QLinearSoftmax"""
_MICROSOFT: Mapping[str, _Rule] = {
    **dict.fromkeys(_SAME_SHAPE.split(), _like_input(0)),
    "SkipLayerNormalization": _like_input(0, 3),
    "SkipSimplifiedLayerNormalization": _like_input(0, 3),
    "SkipGroupNorm": _like_input(0, 1),
    "BiasSplitGelu": _halved,
    "FusedMatMul": _product(typed_like=0),
    "GemmFastGelu": _product(typed_like=0),
    "DynamicQuantizeMatMul": _product(typed_like=0),
    "MatMulIntegerToFloat": _product(typed_like=2),
    "MatMulNBits": _packed_product,
    "MatMulBnb4": _packed_product,
    "GatherBlockQuantized": _packed_gather,
    "EmbedLayerNormalization": _embedding,
    "Attention": _attention,
    "MultiHeadAttention": _multi_head_attention,
    "GroupQueryAttention": _group_query_attention,
}
RULES: Mapping[str, _Rule] = {
    "MatMul": _product(typed_like=0),
    "MatMulInteger": _integer_product,
    "SimplifiedLayerNormalization": lambda node, x, kinds: [((_at(kinds, 1) or x).dtype, x.shape)],
    **{f"com.microsoft.{name}": rule for name, rule in _MICROSOFT.items()},
}
