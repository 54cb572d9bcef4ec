"""The launches of ORT's attention operators, as the launch counter shows them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time
from onnxweave.cost.libraries import attention_time, stream_time
from onnxweave.cuda.targets import capability
from onnxweave.forecast.operation import UNKNOWN, Operation, Tensor
from onnxweave.forecast.products import Product
from onnxweave.forecast.rows import softmax_time
from onnxweave.kernels.dtypes import HALVES

EXPANDED_OPSET = 25  # From it on ORT has no kernel for ONNX's Attention, and expands it.
_SMALL_EXPANDED_NODES = 16  # What that leaves, beside the products and the passes over the scores.
_SHORTEST_FUSED_FP32 = 256
_QUERIES_OF_A_BLOCK = 64
_ELEMENTS_OF_A_SPLIT = 256 * 64  # Flash attention's keys in a block, times their rounded size.
_XQA_SIZES, _XQA_GROUPS = (64, 128, 256), (1, 2, 4, 5, 8, 16, 32)  # Of ORT's kernel for a token.
# ORT has some of TensorRT's kernels: for self-attention with such heads, and for short keys.
_TENSORRT_SIZES = (32, 40, 64, 80, 128, 144, 160, 256)
_TENSORRT_KEYS = 128
_LONGEST_BEFORE_FLASH = 512  # Up to here, the operator that makes its own Q, K and V prefers them.


class Heads(NamedTuple):
    x: Tensor  # For its type.
    batch: int
    heads: int
    kv_heads: int
    size: int
    queries: int
    new_keys: int
    past_keys: int = 0
    projection: Product = Product(0, 0, 0, 0)  # The one that makes Q, K and V, if it is inside.

    @property
    def keys(self) -> int:
        return self.past_keys + self.new_keys

    @property
    def rows(self) -> int:
        return self.batch * self.heads * self.queries

    @property
    def operations(self) -> int:
        return 4 * self.rows * self.keys * self.size + self.projection.operations


class _Launches:
    """The parts that the operators are made of."""

    def __init__(self, op: Operation, heads: Heads, target: Target) -> None:
        self._op, self._heads, self._target = op, heads, target
        generation, self._is_half = capability(target.arch), heads.x.dtype in HALVES
        self._has_cudnn = self._is_half and generation >= 90
        self._has_tensorrt = heads.x.dtype == ir.DataType.FLOAT16 and generation < 90
        self._has_flash = self._is_half and generation >= 80
        width = heads.batch * heads.kv_heads * heads.size
        self._tiny = self._copy(0)
        self._query = self._copy(heads.rows * heads.size)
        self._packed = self._copy(3 * heads.rows * heads.size)
        self._new = self._copy(width * heads.new_keys)
        self._cache = self._copy(width * heads.keys)
        self._blocks = heads.batch * heads.heads * math.ceil(heads.queries / _QUERIES_OF_A_BLOCK)

    def multi_head(self) -> list[Time]:
        op, new = self._op, [self._new] * 2 * (len(self._op.shape(1)) == 3)
        cached = [self._cache] * 2 if op.input(6) else []
        heads, mask, bias = self._heads, op.input(4), op.input(5)
        fused = self._contrib_kernel(mask, bias)
        if new and not (bias or any(op.outputs[1:]) or (fused and self._has_flash)):
            if (
                self._has_tensorrt
                and not mask
                and heads.keys <= _TENSORRT_KEYS
                and heads.size <= 64
            ):
                return [self._query, self._new, self._fused()]
            if self._suits_tensorrt(mask):
                return [self._packed, *[self._tiny] * bool(mask), self._fused()]
        if fused is None:
            return [self._query, *new, *cached, *self._unfused(), self._query]
        before = [self._query, *new] if op.input(3) else new if any(op.outputs[1:]) else []
        return [*before, *cached, *fused]

    def projecting(self) -> list[Time]:
        op, heads = self._op, self._heads
        before = [heads.projection.time(heads.x.unit, self._target), self._packed]
        if op.input(4):
            return [*before, self._cache, *self._unfused(), self._query]
        mask, bias = op.input(3), op.input(5)
        is_flash = self._has_flash and not mask and heads.queries > _LONGEST_BEFORE_FLASH
        if self._suits_tensorrt(mask) and not (bias or is_flash or op.get("unidirectional")):
            return [*before, self._tiny, self._fused()]
        return before + (self._contrib_kernel(mask, bias) or [*self._unfused(), self._query])

    def grouped(self) -> list[Time]:
        op, heads = self._op, self._heads
        evicts, has_norms = op.get("sliding_window_cache"), bool(op.input(14))
        is_token = op.shares_cache and heads.queries == 1 and heads.past_keys > 0
        before = [self._tiny, *self._cache_upkeep(), self._copy(op.x.count)]
        is_plain = not op.get("softcap") and op.get("local_window_size", -1) <= 0
        suits_xqa = heads.size in _XQA_SIZES and heads.heads // heads.kv_heads in _XQA_GROUPS
        if is_token and self._has_flash and suits_xqa and not op.get("softcap"):
            return [*before, self._tiny, self._fused()]
        if self._has_cudnn and is_plain:
            return [*before, *[self._tiny] * bool(heads.past_keys), self._fused()]
        if not self._has_flash:
            return before + self._ungrouped()
        kernel = [self._tiny] * 2 * (len(self._flash()) > 1) + self._flash()
        # For a token, flash attention turns and appends the new key itself.
        return kernel if is_token and not (evicts or has_norms) else before + kernel

    def _cache_upkeep(self) -> list[Time]:
        """A present of its own is cleared and filled. A window moves up by way of a copy."""
        op, heads = self._op, self._heads
        width, present = heads.batch * heads.kv_heads * heads.size, op.outputs[1]
        if op.get("sliding_window_cache"):
            return [self._copy(2 * width * min(heads.keys, op.shape(3)[2]))] * 2
        if op.shares_cache or not present:
            return []
        past = op.input(3) or UNKNOWN
        return [self._copy(present.count // 2), *[self._copy(past.count)] * bool(_past(op, 3))] * 2

    def standard(self) -> list[Time]:
        op, heads, mask = self._op, self._heads, self._op.input(3)
        if op.opset >= EXPANDED_OPSET:
            scores = self._copy(heads.rows * heads.keys)
            around = [self._query, self._cache, self._cache, scores]
            return [self._tiny] * _SMALL_EXPANDED_NODES + around + self._unfused()
        has_heads, has_flash = len(op.x.shape) == 4, self._has_flash and mask is None
        before = [self._tiny, *[self._new] * 2 * has_heads, self._cache] if op.input(4) else []
        if mask and mask.dtype == ir.DataType.BOOL:
            before.append(self._copy(mask.count))
        if heads.size % 8 or (heads.heads != heads.kv_heads and not self._is_half):
            turned = [self._query] * (not has_heads)
            return [*turned, *before, *self._unfused(), *turned]
        kernel = [*[self._tiny] * bool(op.input(4)), *self._flash()] if has_flash else []
        turned = [self._query] * has_heads
        after = [self._tiny] * bool(mask)  # It clears the rows that see no key.
        return [*turned, *before, *(kernel or self._ungrouped()), *after, *turned]

    def _contrib_kernel(self, mask: Tensor | None, bias: Tensor | None) -> list[Time] | None:
        """The fused kernel that takes them, if any does."""
        heads = self._heads
        if heads.size % 8:
            return None
        if mask:  # Only as a length for each sequence.
            return [self._tiny, self._fused()] if self._has_cudnn and len(mask.shape) == 1 else None
        if self._has_cudnn:
            return [self._fused()]
        if self._has_flash and not bias:
            return self._flash()
        is_long = self._is_half or max(heads.queries, heads.new_keys) >= _SHORTEST_FUSED_FP32
        is_aligned = not bias or heads.queries % heads.x.bytes_of(4) == 0
        return [self._unsplit()] if is_long and is_aligned else None

    def _suits_tensorrt(self, mask: Tensor | None) -> bool:
        heads, has_lengths = self._heads, not mask or len(mask.shape) == 1
        fits = heads.size in _TENSORRT_SIZES and heads.queries == heads.keys
        return self._has_tensorrt and fits and has_lengths

    def _ungrouped(self) -> list[Time]:
        """CUTLASS's kernel needs a copy of K and V for each head of Q."""
        heads = self._heads
        repeated = self._copy(heads.batch * heads.heads * heads.keys * heads.size)
        return [*[repeated] * 2 * (heads.heads != heads.kv_heads), self._unsplit()]

    def _fused(self) -> Time:
        op, heads = self._op, self._heads
        causal = bool(op.get("is_causal") or op.get("unidirectional")) or "GroupQuery" in op.name
        return attention_time(*heads[1:6], heads.keys, heads.x.unit, self._target, causal=causal)

    def _flash(self) -> list[Time]:
        """With few blocks it splits long keys, and a second kernel joins the parts."""
        size = max(1 << (self._heads.size - 1).bit_length(), 64)
        is_long = self._heads.keys * size > _ELEMENTS_OF_A_SPLIT
        splits = is_long and self._blocks < self._target.multiprocessors
        return [self._fused(), *[self._query] * splits]

    def _unsplit(self) -> Time:
        """CUTLASS's kernel, in which a block reads all the keys of its head."""
        heads = self._heads
        moved = heads.x.bytes_of(2 * heads.batch * heads.heads * heads.keys * heads.size)
        if self._blocks >= self._target.multiprocessors:
            return self._fused()
        reading = stream_time(moved, self._target, blocks=self._blocks)
        return max(self._fused(), reading, key=lambda time: time.microseconds)

    def _unfused(self) -> list[Time]:
        heads, count = self._heads, self._heads.batch * self._heads.heads
        return [
            Product(count, heads.queries, heads.keys, heads.size).time(heads.x.unit, self._target),
            softmax_time(heads.x, heads.rows, heads.keys, self._target),
            Product(count, heads.queries, heads.size, heads.keys).time(heads.x.unit, self._target),
        ]

    def _copy(self, count: int) -> Time:
        return stream_time(2 * self._heads.x.bytes_of(count), self._target)


def _past(op: Operation, position: int) -> int:
    return op.shape(position)[-2] if op.input(position) else 0


def _multi_head(op: Operation) -> Heads:
    (batch, queries, width), count, key = op.y.shape, op.get("num_heads"), op.shape(1)
    keys = key[2 if len(key) == 4 else 1] if key else queries
    return Heads(op.x, batch, count, count, width // count, queries, keys, _past(op, 6))


def _projecting(op: Operation) -> Heads:
    (batch, queries, width), count, (depth, columns) = op.y.shape, op.get("num_heads"), op.shape(1)
    product = Product(1, batch * queries, columns, depth)
    return Heads(op.x, batch, count, count, width // count, queries, queries, _past(op, 4), product)


def _grouped(op: Operation) -> Heads:
    (batch, queries, width), count = op.y.shape, op.get("num_heads")
    shared = op.get("kv_num_heads")
    return Heads(op.x, batch, count, shared, width // count, queries, queries, op.cached_keys)


def _standard(op: Operation) -> Heads:
    query, key = op.shape(0), op.shape(1)
    if len(query) == 4:
        count, shared, size = query[1], key[1], query[3]
    else:
        count, shared = op.get("q_num_heads"), op.get("kv_num_heads")
        size = query[2] // count
    return Heads(op.x, query[0], count, shared, size, query[-2], key[-2], _past(op, 4))


class Rule(NamedTuple):
    product: Callable[[Operation], Heads]
    launches: Callable[[_Launches], list[Time]]

    def times(self, op: Operation, target: Target) -> list[Time]:
        return self.launches(_Launches(op, self.product(op), target))


RULES: Mapping[str, Rule] = {
    "Attention": Rule(_standard, _Launches.standard),
    "com.microsoft.Attention": Rule(_projecting, _Launches.projecting),
    "com.microsoft.GroupQueryAttention": Rule(_grouped, _Launches.grouped),
    "com.microsoft.MultiHeadAttention": Rule(_multi_head, _Launches.multi_head),
}
