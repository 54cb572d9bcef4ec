"""com.microsoft's Attention and MultiHeadAttention as plain operators."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.kernels.loops import Shape
from onnxweave.passes.heads import Builder, Folded

_FIRST_OPSET = 11  # Of Range.
_LOWEST = float(np.finfo(np.float32).min)
_UNSUPPORTED_FLAGS = ("do_rotary", "past_present_share_buffer")


def read_contrib(node: ir.Node, inputs: dict[str, ir.Value], facts: Facts) -> Folded | None:
    shapes = {name: facts.types[value].shape for name, value in inputs.items()}
    x, mask, heads = shapes["x"], shapes.get("mask"), node.attributes.get_int("num_heads")
    if (
        not heads
        or len(x) != 3
        or facts.opsets.get("", 0) < _FIRST_OPSET
        or any(node.attributes.get_int(flag) for flag in _UNSUPPORTED_FLAGS)
    ):
        return None
    # With one axis, a mask has each sequence's length only if there is one for each.
    if mask is not None and len(mask) not in (2, 3) and mask != x[:1]:
        return None
    widths = [w for w in _widths(node, shapes, heads) if isinstance(w, int) and w % heads == 0]
    if len(widths) != 2:
        return None
    return Folded(node, inputs, heads, (widths[0], widths[1]), _Builder)


def _widths(node: ir.Node, shapes: dict[str, Shape], heads: int) -> Shape:
    if weights := shapes.get("weights"):
        given = node.attributes.get_ints("qkv_hidden_sizes")
        return (given[0], given[-1]) if given else (weights[-1] // 3,) * 2
    key, value = shapes.get("key", ()), shapes.get("value", ())
    if len(key) != len(value):
        return ()
    if len(value) == 4 and "past_key" not in shapes:
        return shapes["x"][2], value[3] * heads
    return (shapes["x"][2], value[2]) if len(value) == 3 else ()


class _Builder(Builder):
    def build(self) -> list[ir.Value]:
        editor, add = self._editor, self._editor.add
        query, *fresh = map(self._heads, range(3), self._sources())
        pasts = self._pasts()
        key, value = map(self._appended, pasts, fresh)
        scores = self._scores(query, key)
        if "score_bias" in self._inputs:
            scores = add("Add", scores, self._cast(self._inputs["score_bias"], ir.DataType.FLOAT))
        if (mask := self._mask(query, key, pasts[0])) is not None:
            scores = add("Add", scores, mask)
        result = self._join_heads(self._attend(scores, value))
        if "weights" in self._inputs:
            return [result, add("Concat", *(editor.unsqueeze(t, 0) for t in (key, value)), axis=0)]
        return [result, add("Identity", key), add("Identity", value)]

    def _sources(self) -> list[ir.Value]:
        """Q, K and V with their biases. K and V that come as heads have had theirs."""
        editor, inputs, bias = self._editor, self._inputs, self._inputs.get("bias")
        width, value_width = self._folded.widths
        ranges = (0, width), (width, 2 * width), (2 * width, 2 * width + value_width)
        if "weights" in inputs:
            whole = editor.add("MatMul", inputs["x"], inputs["weights"])
            whole = whole if bias is None else editor.add("Add", whole, bias)
            return [editor.slice(whole, 2, *ends) for ends in ranges]
        return [
            editor.add("Add", inputs[name], editor.slice(bias, 0, *ends))
            if bias is not None and self._ranks[name] == 3
            else inputs[name]
            for name, ends in zip(("x", "key", "value"), ranges, strict=True)
        ]

    def _heads(self, position: int, source: ir.Value) -> ir.Value:
        if position and self._ranks.get("key") == 4:
            return source
        heads = self._folded.heads
        return self._split_heads(source, heads, self._folded.widths[position // 2] // heads)

    def _pasts(self) -> list[ir.Value | None]:
        if (both := self._inputs.get("past")) is None:
            return [self._inputs.get("past_key"), self._inputs.get("past_value")]
        return [self._editor.add("Gather", both, self._integer(n)) for n in (0, 1)]

    def _mask(self, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value | None:
        padding = self._padding(key) if "mask" in self._inputs else None
        if not self._folded.node.attributes.get_int("unidirectional"):
            return padding
        future, lowest = self._future(query, key, past), self._number(_LOWEST)
        return self._editor.add("Where", future, lowest, padding or self._number(0))

    def _padding(self, key: ir.Value) -> ir.Value:
        editor, mask, rank = self._editor, self._inputs["mask"], self._ranks["mask"]
        mask = editor.add("Cast", mask, to=int(ir.DataType.INT64))
        if rank == 1:
            kept = editor.add("Less", self._positions(key), editor.unsqueeze(mask, 1))
        else:
            kept = editor.add("Greater", mask, self._integer(0))
        for _ in range(4 - max(rank, 2)):
            kept = editor.unsqueeze(kept, 1)
        hidden = self._folded.node.attributes.get_float("mask_filter_value", -10000.0)
        return editor.add("Where", kept, self._number(0), self._number(hidden))

    def _future(self, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value:
        """The last query sees every key, even if there are more new keys than queries."""
        add, rows = self._editor.add, self._positions(query)
        is_last = add("Equal", rows, add("Sub", self._length(query), self._integer(1)))
        seen = self._integer(0) if past is None else self._length(past)
        last = add("Where", is_last, self._length(key), add("Add", rows, seen))
        return add("Greater", self._positions(key), self._editor.unsqueeze(last, 1))
