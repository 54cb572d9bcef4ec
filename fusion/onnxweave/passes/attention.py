"""Hands attention to MultiHeadAttention, where that is one launch and right on every GPU.

The limits are those of the CUDA provider's kernels. Sizes must be fixed, because the operator also
fails on an empty batch or no queries, which plain products accept.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.passes.editor import Editor
from onnxweave.passes.find_attention import Attention, find_attention
from onnxweave.wording import counted

_FIRST_OPSET = 9  # Of Where and IsNaN.
_LARGEST_BATCH = 65535  # It is the y or z of a grid.
_MOST_HEADS = _LARGEST_HEAD = 1024
_MOST_ELEMENTS = 2**31 - 1  # Strides and offsets are ints.
_MASK_ALIGNMENT = 8  # Of both lengths. Other keys make CUTLASS throw, and other queries avoid it.
_SAFE_FP32 = 1e30  # The kernels multiply by log2(e), which overflows near the largest float.


@dataclass(frozen=True)
class _Sizes:
    batch: int
    heads: int
    queries: int
    keys: int
    size: int
    value_size: int


def find_fusable(graph: ir.Graph, facts: Facts) -> list[Attention]:
    return [found for found in find_attention(graph, facts) if would_fuse(found, facts)]


def would_fuse(attention: Attention, facts: Facts) -> bool:
    sizes, has_mask = _sizes(attention, facts), attention.mask is not None
    if sizes is None or facts.opsets[""] < _FIRST_OPSET:
        return False
    lengths, head_sizes = (sizes.queries, sizes.keys), (sizes.size, sizes.value_size)
    largest = max(math.prod(lengths), max(lengths) * max(head_sizes))
    return (
        sizes.batch <= _LARGEST_BATCH
        and sizes.heads <= _MOST_HEADS
        and max(head_sizes) <= _LARGEST_HEAD
        and sizes.batch * sizes.heads * largest <= _MOST_ELEMENTS
        and not (has_mask and any(length % _MASK_ALIGNMENT for length in lengths))
        and attention.mask_scale <= 1  # Or the mask alone could overflow.
        and 1 / _SAFE_FP32 < attention.scale < _SAFE_FP32  # A scale of 0 stands for the usual one.
        and _is_one_launch(facts.types[attention.query].dtype, lengths, head_sizes, has_mask)
    )


def fuse_attention(found: Sequence[Attention], facts: Facts, editor: Editor) -> str:
    by_last = {attention.last: attention for attention in found}
    # Last first, because `facts` knows nothing of a result that has been replaced.
    for node in reversed([node for node in all_nodes(editor.graph) if node in by_last]):
        editor.move_before(node)
        editor.replace(node, _Builder(by_last[node], facts, editor).build())
    return f"{counted(len(found), 'attention block')} as MultiHeadAttention"


def _is_one_launch(
    dtype: ir.DataType, lengths: Sequence[int], head_sizes: Sequence[int], has_bias: bool
) -> bool:
    if any(size % 8 for size in head_sizes):
        return False
    if dtype == ir.DataType.FLOAT:
        return max(lengths) >= 256 and (not has_bias or lengths[0] % 16 == 0)
    return dtype == ir.DataType.FLOAT16


def _sizes(attention: Attention, facts: Facts) -> _Sizes | None:
    """If all are fixed and nothing but the mask is broadcast, which the operator cannot do."""
    tensors = attention.query, attention.key, attention.value
    query, key, value = (facts.types[tensor].shape for tensor in tensors)
    mask = () if attention.mask is None else facts.types[attention.mask].shape
    scores = (*query[:-1], key[-1])
    if not all(isinstance(size, int) and size for size in (*query, *key, *value)):
        return None
    if not query[:-2] == key[:-2] == value[:-2] or key[-1] != value[-2]:
        return None
    if any(own not in (1, whole) for own, whole in zip(mask[::-1], scores[::-1], strict=False)):
        return None
    heads = query[1] if len(query) == 4 else 1
    return _Sizes(*map(facts.at_typical, (query[0], heads, *scores[-2:], query[-1], value[-1])))


class _Builder:
    def __init__(self, attention: Attention, facts: Facts, editor: Editor) -> None:
        sizes = _sizes(attention, facts)
        assert sizes is not None
        self._attention, self._sizes, self._editor = attention, sizes, editor
        self._dtype = facts.types[attention.query].dtype
        self._has_heads = len(facts.types[attention.query].shape) == 4

    def build(self) -> ir.Value:
        attention, sizes, add = self._attention, self._sizes, self._editor.add
        query, value = self._as_heads(attention.query), self._as_heads(attention.value)
        key = add("Transpose", self._as_heads(attention.key), perm=[0, 1, 3, 2])
        result = add(
            "MultiHeadAttention",
            self._packed(query),
            *((key, value) if self._avoids_tensorrt() else map(self._packed, (key, value))),
            *(() if attention.mask is None else (None, None, self._bias(attention.mask))),
            domain="com.microsoft",
            num_heads=sizes.heads,
            scale=attention.scale,
        )
        result = self._reshaped(result, [0, 0, sizes.heads, sizes.value_size])
        result = add("Transpose", result, perm=[0, 2, 1, 3])
        if attention.zeroes_nan:
            # Weights of zero give zero, but NaN in each column where a value is not finite.
            unweighted = self._editor.reduce("ReduceSum", add("Sub", value, value), 2)
            result = add("Where", add("IsNaN", result), unweighted, result)
        shape = [sizes.batch, sizes.queries, sizes.value_size]
        return result if self._has_heads else self._reshaped(result, shape)

    def _avoids_tensorrt(self) -> bool:
        """Whether K and V must come as heads, which TensorRT's kernels do not take.

        The provider prefers those on sm_75, and the one for cross-attention ignores `scale`.
        """
        is_plain = self._attention.mask is None and self._sizes.size == self._sizes.value_size
        return is_plain and self._dtype == ir.DataType.FLOAT16

    def _as_heads(self, source: ir.Value) -> ir.Value:
        return source if self._has_heads else self._editor.unsqueeze(source, 1)

    def _packed(self, heads: ir.Value) -> ir.Value:
        """As [batch, length, heads * size]."""
        return self._reshaped(self._editor.add("Transpose", heads, perm=[0, 2, 1, 3]), [0, 0, -1])

    def _bias(self, mask: ir.Value) -> ir.Value:
        editor, add, sizes = self._editor, self._editor.add, self._sizes
        if self._attention.mask_scale != 1:
            mask = add("Mul", mask, self._number(self._attention.mask_scale))
        if self._dtype == ir.DataType.FLOAT:  # Halving so large a number changes no weight.
            half, safe = add("Mul", mask, self._number(0.5)), self._number(_SAFE_FP32)
            mask = add("Max", add("Min", mask, add("Add", half, safe)), add("Sub", half, safe))
        shape = [1] * (1 + self._has_heads) + [sizes.queries, sizes.keys]
        bias = self._as_heads(add("Expand", mask, editor.integers(shape)))
        # Softmax makes NaN of a row of minus infinity, where some of the kernels make zeros.
        highest = editor.reduce("ReduceMax", bias, 3)
        return add("Add", bias, add("Sub", highest, highest))

    def _reshaped(self, source: ir.Value, shape: Sequence[int]) -> ir.Value:
        return self._editor.add("Reshape", source, self._editor.integers(shape))

    def _number(self, number: float) -> ir.Value:
        return self._editor.constant(np.array(number, self._dtype.numpy()))
