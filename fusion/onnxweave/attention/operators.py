"""Reads ORT's attention operators, in the forms that `plain.py` can write out."""

from __future__ import annotations

from collections.abc import Mapping

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.forecast.attention import EXPANDED_OPSET
from onnxweave.kernels.loops import Shape, TensorType
from onnxweave.kernels.operators.products import Product
from onnxweave.sizes import Size

_FIRST_OPSET = 11  # Of Range.
_ROLES = {  # Of the inputs that are covered.
    "Attention": "query key value mask past_key past_value",
    "com.microsoft.Attention": "query weights bias mask past score_bias",
    "com.microsoft.MultiHeadAttention": "query key value bias mask score_bias past_key past_value",
}

_Kinds = Mapping[str, TensorType]


def read_operator(node: ir.Node, facts: Facts) -> Attention | None:
    roles = _ROLES.get(operator_name(node), "").split()
    inputs = {role: value for role, value in zip(roles, node.inputs, strict=False) if value}
    kinds = {role: facts.types[value] for role, value in inputs.items() if value in facts.types}
    covers = _covers_contrib if node.domain else _covers_onnx
    if (
        "query" not in kinds
        or len(kinds) < sum(map(bool, node.inputs))
        or any(value.name for value in node.outputs[3:])
        or ("past_key" in inputs) != ("past_value" in inputs)
        or kinds["query"].dtype not in Product.types
        or not covers(node, kinds, facts.opsets.get("", 0))
    ):
        return None
    match [_heads(node, kinds, role) for role in ("query", "key", "value")]:
        case [(int(heads), int(size)), (int(shared), key_size), (value_heads, int(value_size))]:
            if size == key_size and 0 < shared == value_heads and heads and heads % shared == 0:
                return Attention((node,), inputs, (size, value_size), (heads, shared))
    return None


def _heads(node: ir.Node, kinds: _Kinds, role: str) -> Shape:
    """How many there are, and their size."""
    get, shape = node.attributes.get_int, (kinds.get(role) or kinds["query"]).shape
    count = get("num_heads" if node.domain else f"{'q' if role == 'query' else 'kv'}_num_heads")
    if len(shape) == 4:
        return count if node.domain and count else shape[1], shape[3]
    width: Size = shape[-1]
    if weights := kinds.get("weights"):
        given = node.attributes.get_ints("qkv_hidden_sizes")
        width = given[-(role == "value")] if given else weights.shape[-1] // 3
    return (count, width // count) if count and width % count == 0 else ()


def _covers_contrib(node: ir.Node, kinds: _Kinds, opset: int) -> bool:
    query, mask = kinds["query"].shape, kinds.get("mask")
    ranks = [len(kinds[role].shape) for role in ("key", "value") if role in kinds]
    return (
        opset >= _FIRST_OPSET
        and len(query) == 3
        and ("weights" in kinds or ranks == [3, 3] or (ranks == [4, 4] and "past_key" not in kinds))
        and not any(map(node.attributes.get_int, ("do_rotary", "past_present_share_buffer")))
        # With one axis, a mask has each sequence's length only if there is one for each.
        and (not mask or len(mask.shape) in (2, 3) or mask.shape == query[:1])
    )


def _covers_onnx(node: ir.Node, kinds: _Kinds, opset: int) -> bool:
    attributes, (query, key, value) = node.attributes, (kinds[r] for r in ("query", "key", "value"))
    if [len(kind.shape) for kind in (query, key, value)] not in ([3] * 3, [4] * 3):
        return False
    mask, past = kinds.get("mask"), kinds["past_key"].shape[-2] if "past_key" in kinds else 0
    if opset >= EXPANDED_OPSET:  # A short mask is padded, and not broadcast.
        is_covered = not mask or mask.shape[-1:] == (past + key.shape[-2],)
    else:  # The kernel lets a single query see all new keys, whatever `is_causal` says.
        is_causal = attributes.get_int("is_causal")
        is_covered = not is_causal or past == 0 or query.shape[-2] == key.shape[-2]
    return (
        is_covered
        and value.dtype == query.dtype
        and (not mask or mask.dtype in (ir.DataType.BOOL, query.dtype))
        # ORT's kernel and ONNX's definition do not read all the other values alike.
        and attributes.get_float("scale", 1.0) > 0
        and attributes.get_float("softcap", 0.0) >= 0
        and attributes.get_int("is_causal", 0) in (0, 1)
        and attributes.get_int("softmax_precision") != ir.DataType.DOUBLE
    )
