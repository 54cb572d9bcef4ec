"""What the attention operators have in common when they are written as plain ones."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.passes.editor import Editor

_LOWEST_EARLY_POWER = -4  # Enough for the largest head. More would push queries below fp16's range.


@dataclass(frozen=True)
class Folded:
    """An attention operator. Its first input is called `x`."""

    node: ir.Node
    inputs: dict[str, ir.Value]
    heads: int
    widths: tuple[int, int]  # Of all heads together: of Q, and of the result.
    builder: type[Builder]


class Builder(ABC):
    """Tensors are [batch, heads, length, size], and scores are fp32."""

    def __init__(self, folded: Folded, facts: Facts, editor: Editor) -> None:
        self._folded, self._inputs, self._editor = folded, folded.inputs, editor
        self._types = {name: facts.types[value] for name, value in folded.inputs.items()}
        self._ranks = {name: len(kind.shape) for name, kind in self._types.items()}
        self._dtype = self._types["x"].dtype

    @abstractmethod
    def build(self) -> list[ir.Value]:
        """The result, then the cache."""

    def _split_heads(self, source: ir.Value, heads: int, size: int) -> ir.Value:
        split = self._editor.add("Reshape", source, self._editor.integers([0, 0, heads, size]))
        return self._editor.add("Transpose", split, perm=[0, 2, 1, 3])

    def _join_heads(self, result: ir.Value) -> ir.Value:
        moved = self._editor.add("Transpose", result, perm=[0, 2, 1, 3])
        shape = self._editor.integers([0, 0, self._folded.widths[1]])
        return self._editor.add("Reshape", moved, shape)

    def _appended(self, past: ir.Value | None, new: ir.Value) -> ir.Value:
        return new if past is None else self._editor.add("Concat", past, new, axis=2)

    def _scores(self, query: ir.Value, key: ir.Value) -> ir.Value:
        folded, add = self._folded, self._editor.add
        scale = (
            folded.node.attributes.get_float("scale") or (folded.heads / folded.widths[0]) ** 0.5
        )
        if self._dtype == ir.DataType.FLOAT16 and 0 < scale <= 0.5:
            # A library's product would overflow before it is scaled. A power of two rounds nothing.
            early = 2.0 ** max(math.ceil(math.log2(scale)), _LOWEST_EARLY_POWER)
            query = add("Mul", query, self._editor.constant(np.array(early, np.float16)))
            scale /= early
        scores = add("MatMul", query, add("Transpose", key, perm=[0, 1, 3, 2]))
        # In fp16, a future key would be hidden no better than one that a mask or a bias hides.
        return add("Mul", self._cast(scores, ir.DataType.FLOAT), self._number(scale))

    def _attend(self, scores: ir.Value, value: ir.Value) -> ir.Value:
        weights = self._editor.add("Softmax", scores, axis=3)
        return self._editor.add("MatMul", self._cast(weights, self._dtype), value)

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Value:
        """Between the operator's type and fp32."""
        is_idle = self._dtype == ir.DataType.FLOAT
        return value if is_idle else self._editor.add("Cast", value, to=int(to))

    def _positions(self, heads: ir.Value) -> ir.Value:
        return self._editor.add("Range", self._integer(0), self._length(heads), self._integer(1))

    def _length(self, heads: ir.Value) -> ir.Value:
        return self._editor.add("Gather", self._editor.add("Shape", heads), self._integer(2))

    def _integer(self, number: int) -> ir.Value:
        return self._editor.constant(np.array(number, np.int64))

    def _number(self, number: float) -> ir.Value:
        return self._editor.constant(np.array(number, np.float32))
