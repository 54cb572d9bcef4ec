"""Finds a layer norm or an RMS norm that has neither scale nor bias, however it is spelled."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.kernels.matrix.tiles import Norm
from onnxweave.kernels.operators.norms import LayerNorm


class UnitNorm(NamedTuple):
    """Along the last axis of `source`, which has the type of the result."""

    source: ir.Value
    form: Norm


def unit_norm(value: ir.Value, facts: Facts) -> UnitNorm | None:
    """What gives `value`, if that is one."""
    if found := norm_operator(value, facts):
        scale, bias = (*_inputs(value, facts, ""), None)[1:3]
        is_unit = _is_all(scale, 1, facts) and (bias is None or _is_all(bias, 0, facts))
        found = found if is_unit else None
    else:
        found = _spelled_out(_uncast(value, facts), facts)
    return found if found and facts.types[found.source] == facts.types[value] else None


def norm_operator(value: ir.Value, facts: Facts) -> UnitNorm | None:
    """The one within a LayerNormalization or one of its kin, whatever its scale and bias are."""
    node = value.producer()
    operator = facts.operators.get(node) if node else None
    if not (node and isinstance(operator, LayerNorm)) or value is not node.outputs[0]:
        return None
    if len(operator.reduced_axes()) != 1 or node.inputs[0] is None:
        return None
    epsilon = operator.attributes.get("epsilon", operator.default_epsilon)
    return UnitNorm(node.inputs[0], Norm(epsilon, operator.centres))


def _spelled_out(value: ir.Value, facts: Facts) -> UnitNorm | None:
    """As x / sqrt(mean(x^2) + epsilon), where x may be another tensor less its mean."""
    for x, deviation in _quotients(value, facts):
        for total in _inputs(deviation, facts, "Sqrt"):
            for variance, epsilon in _either_way(total, facts, "Add"):
                number, squared = facts.contents(epsilon), _mean_of(variance, facts)
                if number is None or number.size != 1 or not _is_square(squared, x, facts):
                    continue
                source, mean = _inputs(x, facts, "Sub") or (x, None)
                centres = mean is not None and _is_same(_mean_of(mean, facts), source, facts)
                source = _uncast(source if centres else x, facts)
                if 0 <= (given := float(number.item())) < np.inf:
                    return UnitNorm(source, Norm(given, centres))
    return None


def _quotients(value: ir.Value, facts: Facts) -> list[tuple[ir.Value, ir.Value]]:
    found = _either_way(value, facts, "Div")[:1]
    for x, inverse in _either_way(value, facts, "Mul"):
        found += ((x, divisor) for divisor in _inputs(inverse, facts, "Reciprocal"))
        divided = _either_way(inverse, facts, "Div")[:1]
        found += ((x, divisor) for one, divisor in divided if _is_all(one, 1, facts))
    return found


def _is_square(value: ir.Value | None, x: ir.Value, facts: Facts) -> bool:
    if power := _inputs(value, facts, "Pow"):
        return _is_same(power[0], x, facts) and _is_all(power[1], 2, facts)
    factors = _inputs(value, facts, "Mul")
    return bool(factors) and all(_is_same(factor, x, facts) for factor in factors)


def _mean_of(value: ir.Value, facts: Facts) -> ir.Value | None:
    """The tensor whose means along its last axis these are."""
    for source in _inputs(value, facts, "ReduceMean")[:1]:
        shape = facts.types[source].shape
        if shape[-1:] not in ((), (1,)) and facts.types[value].shape == (*shape[:-1], 1):
            return source
    return None


def _is_same(a: ir.Value | None, b: ir.Value, facts: Facts) -> bool:
    return a is not None and _uncast(a, facts) is _uncast(b, facts)


def _uncast(value: ir.Value, facts: Facts) -> ir.Value:
    """A half type is cast to fp32 for the statistics, and the result back."""
    for source in _inputs(value, facts, "Cast"):
        kinds = {facts.types[one].dtype for one in (source, value)}
        if ir.DataType.FLOAT in kinds and all(kind.is_floating_point() for kind in kinds):
            return source
    return value


def _is_all(value: ir.Value | None, number: float, facts: Facts) -> bool:
    found = facts.contents(value)
    return found is not None and bool(np.all(found == number))


def _either_way(value: ir.Value, facts: Facts, name: str) -> list[tuple[ir.Value, ir.Value]]:
    found = _inputs(value, facts, name)
    return [(found[0], found[1]), (found[1], found[0])] if found else []


def _inputs(value: ir.Value | None, facts: Facts, name: str) -> list[ir.Value]:
    """Of the node that gives `value`, if it is such an operator. An empty name takes any."""
    node = value.producer() if value else None
    is_match = node in facts.operators and node and name in ("", operator_name(node))
    return [one for one in node.inputs if one] if node and is_match else []
