"""Tensors that hold one number everywhere, whatever their sizes."""

from __future__ import annotations

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import map_weight
from onnxweave.kernels.operators.base import Kind

_LARGEST_READ = 1 << 24  # Elements.


def uniform_number(value: ir.Value | None, facts: Facts) -> float | None:
    """Zeros of either sign count as one number."""
    while value is not None and value.const_value is None:
        if (node := value.producer()) is None or (operator := facts.operators.get(node)) is None:
            return None
        if operator.name == "ConstantOfShape":
            given = node.attributes.get_tensor("value")
            return float(given.numpy().item()) if given is not None else 0.0
        if operator.name == "Where" and (chosen := uniform_number(node.inputs[0], facts)) in (0, 1):
            value = node.inputs[1 if chosen else 2]
        elif operator.kind is Kind.VIEW or operator.name == "Expand":
            value = node.inputs[0]
        else:
            return None
    if value is None or value not in facts.constant or value not in facts.types:
        return None
    if not 0 < facts.at_typical(facts.types[value].count) <= _LARGEST_READ:
        return None
    elements = map_weight(value).reshape(-1)
    return float(elements[0]) if (elements == elements[0]).all() else None
