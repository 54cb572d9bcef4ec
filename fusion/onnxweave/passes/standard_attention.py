"""ONNX's own Attention as plain operators."""

from __future__ import annotations

import functools
import math

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.kernels.loops import Shape
from onnxweave.passes.heads import Builder, Folded
from onnxweave.sizes import Size

# Before this opset ORT has a kernel of its own, and from it on ORT expands ONNX's definition.
EXPANDED_OPSET = 25


def read_standard(node: ir.Node, inputs: dict[str, ir.Value], facts: Facts) -> Folded | None:
    kinds = {name: facts.types[value] for name, value in inputs.items()}
    query, key, value = (kinds[name].shape for name in ("x", "key", "value"))
    found = [
        _head_shape(shape, node.attributes.get_int(f"{count}_num_heads"))
        for shape, count in ((query, "q"), (key, "kv"), (value, "kv"))
    ]
    if not (found[0] and found[1] and found[2]) or not len(query) == len(key) == len(value):
        return None
    (heads, size), (key_heads, key_size), (value_heads, value_size) = found[0], found[1], found[2]
    if size != key_size or key_heads != value_heads or heads % key_heads:
        return None
    past = kinds["past_key"].shape[-2] if "past_key" in kinds else 0
    if (mask := kinds.get("mask")) and mask.dtype not in (ir.DataType.BOOL, kinds["x"].dtype):
        return None
    if facts.opsets[""] >= EXPANDED_OPSET:  # A short mask is padded, and not broadcast.
        is_covered = mask is None or mask.shape[-1:] == (past + key[-2],)
    else:  # The kernel lets a single query see all new keys, whatever `is_causal` says.
        is_covered = not node.attributes.get_int("is_causal") or past == 0 or query[-2] == key[-2]
    is_covered &= _has_usual_attributes(node) and kinds["value"].dtype == kinds["x"].dtype
    widths = heads * size, heads * value_size
    return Folded(node, inputs, heads, widths, _Builder) if is_covered else None


def _has_usual_attributes(node: ir.Node) -> bool:
    """ORT's kernel and ONNX's definition do not read all the other values alike."""
    return (
        node.attributes.get_float("scale", 1.0) > 0
        and node.attributes.get_float("softcap", 0.0) >= 0
        and node.attributes.get_int("is_causal", 0) in (0, 1)
        and node.attributes.get_int("softmax_precision") != ir.DataType.DOUBLE
    )


def _head_shape(shape: Shape, heads: Size | None) -> tuple[int, int] | None:
    """How many heads there are and their size, if both are fixed."""
    if len(shape) == 4:
        heads, width = shape[1], shape[1] * shape[3]
    elif len(shape) == 3:
        width = shape[2]
    else:
        return None
    if isinstance(heads, int) and isinstance(width, int) and heads > 0 and width % heads == 0:
        return (heads, width // heads) if width else None
    return None


class _Builder(Builder):
    def build(self) -> list[ir.Value]:
        add, past = self._editor.add, self._inputs.get("past_key")
        query = self._heads("x")
        key = self._appended(past, self._heads("key"))
        value = self._appended(self._inputs.get("past_value"), self._heads("value"))
        scores = self._scores(query, self._repeated(key))
        if (cap := self._folded.node.attributes.get_float("softcap", 0.0)) > 0:
            scores = add("Tanh", add("Div", scores, self._number(cap)))
            scores = add("Mul", scores, self._number(cap))
        if (bias := self._bias(query, key, past)) is not None:
            scores = add("Add", scores, bias)
        if bias is not None and ("mask" in self._inputs or self._window("left") is not None):
            result = self._attend_unless_empty(scores, self._repeated(value), bias)
        else:
            result = self._attend(scores, self._repeated(value))
        result = self._join_heads(result) if self._ranks["x"] == 3 else result
        return [result, add("Identity", key), add("Identity", value)]

    def _head_shape(self, name: str) -> tuple[int, int]:
        count = self._folded.node.attributes.get_int(
            "q_num_heads" if name == "x" else "kv_num_heads"
        )
        found = _head_shape(self._types[name].shape, count)
        assert found is not None
        return found

    def _heads(self, name: str) -> ir.Value:
        source = self._inputs[name]
        return (
            source if self._ranks[name] == 4 else self._split_heads(source, *self._head_shape(name))
        )

    def _repeated(self, shared: ir.Value) -> ir.Value:
        """Each head of K or V, once for each head of Q that it serves."""
        editor, add, heads = self._editor, self._editor.add, self._folded.heads
        if (times := heads // self._head_shape("key")[0]) == 1:
            return shared
        copies = add("Expand", editor.unsqueeze(shared, 2), editor.integers([times, 1, 1]))
        shape = add("Concat", editor.integers([0, heads]), add("Shape", shared, start=2), axis=0)
        return add("Reshape", copies, shape)

    def _bias(self, query: ir.Value, key: ir.Value, past: ir.Value | None) -> ir.Value | None:
        """In fp32."""
        add, left, right = self._editor.add, self._window("left"), self._window("right")
        if self._folded.node.attributes.get_int("is_causal"):
            right = 0
        bias = self._mask() if "mask" in self._inputs else None
        if left is None and right is None:
            return bias
        rows = self._positions(query)
        rows = rows if past is None else add("Add", rows, self._length(past))
        ahead = add("Sub", self._positions(key), self._editor.unsqueeze(rows, 1))
        tests = [] if right is None else [add("Greater", ahead, self._integer(right))]
        tests += [] if left is None else [add("Less", ahead, self._integer(-left))]
        hidden = functools.reduce(functools.partial(add, "Or"), tests)
        if bias is None or self._editor.opset < EXPANDED_OPSET:
            return add("Where", hidden, self._hiding(), bias or self._number(0))
        return add("Add", bias, add("Where", hidden, self._hiding(), self._number(0)))

    def _mask(self) -> ir.Value:
        mask = self._inputs["mask"]
        if self._types["mask"].dtype == ir.DataType.BOOL:
            return self._editor.add("Where", mask, self._number(0), self._hiding())
        return self._cast(mask, ir.DataType.FLOAT)

    def _hiding(self) -> ir.Value:
        """What is added to the score of a hidden key."""
        is_expanded = self._editor.opset >= EXPANDED_OPSET
        return self._number(-math.inf if is_expanded else float(self._dtype.min))

    def _attend_unless_empty(self, scores: ir.Value, value: ir.Value, bias: ir.Value) -> ir.Value:
        """A query that sees no key has weights of zero, which give NaN if a value is not finite.

        So does the mean of the values, taken from itself, and that needs no change to the weights.
        """
        add, hiding = self._editor.add, self._hiding()
        if self._editor.opset < EXPANDED_OPSET:  # The kernel sees a key whose bias is NaN.
            bias = add("Where", add("IsNaN", bias), self._number(0), bias)
        is_empty = add("LessOrEqual", self._editor.reduce("ReduceMax", bias, -1), hiding)
        result = self._attend(add("Where", is_empty, self._number(0), scores), value)
        return add("Where", is_empty, add("Sub", result, result), result)

    def _window(self, side: str) -> int | None:
        size = self._folded.node.attributes.get_int(f"{side}_window_size", -1)
        return size if size >= 0 else None
