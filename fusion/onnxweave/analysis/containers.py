"""The type and the rank of the tensors in a sequence or an optional, and of what is taken out."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import onnx_ir as ir

from onnxweave.analysis.contrib_shapes import Partial
from onnxweave.analysis.dependences import operator_name
from onnxweave.kernels.loops import TensorType

_HOLD_THEIR_INPUTS = frozenset(
    "Identity Optional OptionalGetElement SequenceConstruct SequenceErase".split()  # noqa: SIM905
)


class Element(NamedTuple):
    dtype: ir.DataType
    rank: int
    is_listed: bool = True  # False in an optional tensor.


class Containers:
    """Grows a node at a time, beside the `types` of tensors."""

    def __init__(self, types: Mapping[ir.Value, TensorType]) -> None:
        self._types, self._elements = types, dict[ir.Value, Element]()

    def add_node(self, node: ir.Node) -> Partial | None:
        """Returns the type of its result, if that is a tensor out of a container."""
        name, get = operator_name(node), node.attributes.get_int
        if name == "SequenceLength":
            return ir.DataType.INT64, []
        if name == "OptionalHasElement":
            return ir.DataType.BOOL, []
        source = node.inputs[0] if node.inputs else None
        if not (source and (first := self._element(source))):
            return None
        if name == "SequenceAt" or (name == "OptionalGetElement" and not first.is_listed):
            return first.dtype, [None] * first.rank
        if name == "ConcatFromSequence":
            return first.dtype, [None] * (first.rank + bool(get("new_axis", 0)))
        if name == "SplitToSequence":
            drops_axis = not any(node.inputs[1:]) and get("keepdims", 1) == 0
            self._elements[node.outputs[0]] = Element(first.dtype, first.rank - drops_axis)
        elif name in _HOLD_THEIR_INPUTS or name == "SequenceInsert":
            held = node.inputs[: {"SequenceConstruct": None, "SequenceInsert": 2}.get(name, 1)]
            if all((other := self._element(v)) and other[:2] == first[:2] for v in held):
                is_listed = first.is_listed or name == "SequenceConstruct"
                self._elements[node.outputs[0]] = first._replace(is_listed=is_listed)
        return None

    def _element(self, value: ir.Value | None) -> Element | None:
        if value is None or value in self._elements:
            return None if value is None else self._elements[value]
        if kind := self._types.get(value):
            return Element(kind.dtype, len(kind.shape), is_listed=False)
        inner, is_listed = value.type, False
        while isinstance(inner, ir.SequenceType | ir.OptionalType):
            inner, is_listed = inner.elem_type, is_listed or isinstance(inner, ir.SequenceType)
        if not isinstance(inner, ir.TensorType) or value.shape is None:
            return None
        return Element(inner.dtype, len(value.shape), is_listed)
