"""Writes ORT's attention operators as plain ones, which our kernel can take.

Where ORT's providers differ, this follows the CPU's, which results are verified against.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.forecast.attention import EXPANDED_OPSET
from onnxweave.model.editor import Editor

_LOWEST_EARLY_POWER = -4  # Enough for the largest head. More would push queries below fp16's range.
_FP32 = ir.DataType.FLOAT
_ROLES = ("query", "key", "value")


def unfold(attention: Attention, facts: Facts, editor: Editor) -> None:
    editor.move_before(node := attention.nodes[0])
    editor.replace(node, *_Unfolding(attention, facts, editor).results())


class _Unfolding:
    """Tensors are [batch, heads, length, size], and scores are fp32."""

    def __init__(self, attention: Attention, facts: Facts, editor: Editor) -> None:
        self._attention, self._inputs, self._editor = attention, attention.inputs, editor
        self._attributes, self._add = attention.nodes[0].attributes, editor.add
        self._types = {role: facts.types[value] for role, value in attention.inputs.items()}
        self._ranks = {role: len(kind.shape) for role, kind in self._types.items()}
        self._dtype = self._types["query"].dtype
        pasts = [self._inputs.get("past_key"), self._inputs.get("past_value")]
        if both := self._inputs.get("past"):
            pasts = [editor.add("Gather", both, n) for n in (0, 1)]
        self._query, *fresh = self._as_heads()
        self._past_keys = self._length(pasts[0]) if pasts[0] else 0
        self._key, self._value = (
            editor.add("Concat", past, new, axis=2) if past else new
            for past, new in zip(pasts, fresh, strict=True)
        )

    def results(self) -> list[ir.Value]:
        """The output, then the cache."""
        add, attention, cache = self._add, self._attention, (self._key, self._value)
        attend = self._as_contrib if attention.nodes[0].domain else self._as_onnx
        result = attend(self._scores())
        if self._ranks["query"] == 3:
            shape = [0, 0, attention.heads[0] * self._size("value")]
            result = add("Reshape", add("Transpose", result, perm=[0, 2, 1, 3]), shape)
        if "weights" in self._inputs:
            return [result, add("Concat", *(self._unsqueezed(t, 0) for t in cache), axis=0)]
        return [result, *(add("Identity", tensor) for tensor in cache)]

    def _as_heads(self) -> list[ir.Value]:
        """Q, and the new K and V. Those that come as heads have had their biases."""
        add, inputs, bias = self._add, self._inputs, self._inputs.get("bias")
        shapes = [(self._attention.heads[role != "query"], self._size(role)) for role in _ROLES]
        widths = list(map(math.prod, shapes))
        if "weights" in inputs:
            whole = add("MatMul", inputs["query"], inputs["weights"])
            sources = self._editor.split(add("Add", whole, bias) if bias else whole, 2, widths)
        else:
            sources = [inputs[role] for role in _ROLES]
            for n, own in enumerate(self._editor.split(bias, 0, widths) if bias else ()):
                if self._ranks[_ROLES[n]] == 3:
                    sources[n] = add("Add", sources[n], own)
        return [
            source
            if self._ranks.get(role) == 4
            else add("Transpose", add("Reshape", source, [0, 0, *shape]), perm=[0, 2, 1, 3])
            for role, source, shape in zip(_ROLES, sources, shapes, strict=True)
        ]

    def _scores(self) -> ir.Value:
        add, query = self._add, self._query
        scale = self._attributes.get_float("scale") or self._size("query") ** -0.5
        if self._dtype == ir.DataType.FLOAT16 and 0 < scale <= 0.5:
            # A library's product would overflow before it is scaled. A power of two rounds nothing.
            early = 2.0 ** max(math.ceil(math.log2(scale)), _LOWEST_EARLY_POWER)
            query, scale = add("Mul", query, np.float16(early)), scale / early
        key = add("Transpose", self._repeated(self._key), perm=[0, 1, 3, 2])
        # In fp16, a future key would be hidden no better than one that a mask or a bias hides.
        return add("Mul", self._cast(add("MatMul", query, key), _FP32), scale)

    def _attend(self, scores: ir.Value) -> ir.Value:
        weights = self._cast(self._add("Softmax", scores, axis=3), self._dtype)
        return self._add("MatMul", weights, self._repeated(self._value))

    def _repeated(self, shared: ir.Value) -> ir.Value:
        """Each head of K or V, once for each head of Q that it serves."""
        add, (heads, fewer) = self._add, self._attention.heads
        if heads == fewer:
            return shared
        copies = add("Expand", self._unsqueezed(shared, 2), [heads // fewer, 1, 1])
        shape = add("Concat", [0, heads], add("Shape", shared, start=2), axis=0)
        return add("Reshape", copies, shape)

    # ---- The masks of com.microsoft's operators ----

    def _as_contrib(self, scores: ir.Value) -> ir.Value:
        add, mask = self._add, self._padding() if "mask" in self._inputs else None
        if "score_bias" in self._inputs:
            scores = add("Add", scores, self._cast(self._inputs["score_bias"], _FP32))
        if self._attributes.get_int("unidirectional"):
            rows = self._unsqueezed(self._positions(self._query), 1)
            future = add("Greater", self._positions(self._key), add("Add", rows, self._past_keys))
            if (
                self._types["query"].shape[-2]
                != self._types.get("key", self._types["query"]).shape[-2]
            ):
                # The last query sees every key, even if there are more new keys than queries.
                is_earlier = add("Less", rows, add("Sub", self._length(self._query), 1))
                future = add("And", future, is_earlier)
            mask = add("Where", future, float(_FP32.min), mask or 0.0)
        return self._attend(add("Add", scores, mask) if mask else scores)

    def _padding(self) -> ir.Value:
        add, rank = self._add, self._ranks["mask"]
        mask = add("Cast", self._inputs["mask"], to=int(ir.DataType.INT64))
        if rank == 1:
            kept = add("Less", self._positions(self._key), self._unsqueezed(mask, 1))
        else:
            kept = add("Greater", mask, 0)
        for _ in range(4 - max(rank, 2)):
            kept = self._unsqueezed(kept, 1)
        return add("Where", kept, 0.0, self._attributes.get_float("mask_filter_value", -10000.0))

    # ---- The masks of ONNX's operator ----

    def _as_onnx(self, scores: ir.Value) -> ir.Value:
        add, is_expanded = self._add, self._editor.opset >= EXPANDED_OPSET
        hiding = -math.inf if is_expanded else float(self._dtype.min)
        if (cap := self._attributes.get_float("softcap", 0.0)) > 0:
            scores = add("Mul", add("Tanh", add("Div", scores, cap)), cap)
        if bias := self._inputs.get("mask"):
            is_boolean = self._types["mask"].dtype == ir.DataType.BOOL
            bias = add("Where", bias, 0.0, hiding) if is_boolean else self._cast(bias, _FP32)
        if (hidden := self._outside_window()) and bias and is_expanded:
            bias = add("Add", bias, add("Where", hidden, hiding, 0.0))
        elif hidden:
            bias = add("Where", hidden, hiding, bias or 0.0)
        scores = add("Add", scores, bias) if bias else scores
        if not bias or ("mask" not in self._inputs and self._window("left") < 0):
            return self._attend(scores)
        # A query that sees no key has weights of zero, which give NaN if a value is not finite.
        # So does the mean of the values, taken from itself, which needs no change to the weights.
        if not is_expanded:  # The kernel sees a key whose bias is NaN.
            bias = add("Where", add("IsNaN", bias), 0.0, bias)
        is_empty = add("LessOrEqual", self._editor.along("ReduceMax", bias, -1), hiding)
        result = self._attend(add("Where", is_empty, 0.0, scores))
        return add("Where", is_empty, add("Sub", result, result), result)

    def _outside_window(self) -> ir.Value | None:
        add, left = self._add, self._window("left")
        right = 0 if self._attributes.get_int("is_causal") else self._window("right")
        if left < 0 and right < 0:
            return None
        rows = add("Add", self._positions(self._query), self._past_keys)
        ahead = add("Sub", self._positions(self._key), self._unsqueezed(rows, 1))
        tests = [add("Greater", ahead, right)] if right >= 0 else []
        tests += [add("Less", ahead, -left)] if left >= 0 else []
        return functools.reduce(functools.partial(add, "Or"), tests)

    def _window(self, side: str) -> int:
        """Negative if there is none."""
        return self._attributes.get_int(f"{side}_window_size", -1)

    # ---- Small parts ----

    def _size(self, role: str) -> int:
        size = self._attention.head_sizes[role == "value"]
        assert isinstance(size, int)
        return size

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        """Between the operator's type and fp32."""
        return value if self._dtype == _FP32 else self._add("Cast", value, to=int(to))

    def _unsqueezed(self, value: ir.Value, axis: int) -> ir.Value:
        return self._editor.along("Unsqueeze", value, axis)

    def _positions(self, heads: ir.Value) -> ir.Value:
        return self._add("Range", 0, self._length(heads), 1)

    def _length(self, heads: ir.Value) -> ir.Value:
        return self._add("Gather", self._add("Shape", heads), 2)
