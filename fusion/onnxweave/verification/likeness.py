"""Whether two models do the same at a test that no sample reaches.

They are taken to if both have that test, and its operands hold like values on the samples.
Rewrites change how those values are computed, so the graphs before the test cannot be compared.
"""

from __future__ import annotations

import hashlib
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.weights import read_tensor
from onnxweave.verification.goals import Condition, Goal
from onnxweave.verification.samples import Feeds
from onnxweave.verification.search import Probed

_TOLERANCE = 1e-3  # Of a level, which is a mean of values between 0 and 4.


def without_twin(
    goals: Sequence[Goal], own: Probed, other: Probed, samples: Sequence[Feeds]
) -> list[Goal]:
    """Those of `goals` that `other` does not have."""
    wanted = {_signature(goal): None for goal in goals}
    twins = defaultdict(list)
    for goal in other.goals.wanted if goals else ():
        if (signature := _signature(goal)) in wanted:
            twins[signature].append(goal)
    ours = _levels(own, goals, samples)
    theirs = _levels(other, [twin for alike in twins.values() for twin in alike], samples)

    def are_alike(goal: Goal, twin: Goal) -> bool:
        if ours is None or theirs is None:
            return ours is theirs
        return np.allclose(ours[goal], theirs[twin], 0, _TOLERANCE, equal_nan=True)

    return [goal for goal in goals if not any(are_alike(goal, t) for t in twins[_signature(goal)])]


def _levels(
    probed: Probed, goals: Sequence[Goal], samples: Sequence[Feeds]
) -> dict[Goal, list[float]] | None:
    """A figure for each computed operand of each goal, on each sample. Strings have none."""
    gauges = {
        goal: [
            replace(goal, condition=Condition(value, "level"), body=None)
            for value in _operands(goal)
            if _is_computed(value)
        ]
        for goal in goals
    }
    if not (every := [gauge for own in gauges.values() for gauge in own]):
        return {goal: [] for goal in goals}
    if (runs := probed.measure(every, samples)) is None:
        return None
    return {goal: [run.get(g, 0) for run in runs for g in own] for goal, own in gauges.items()}


def _operands(goal: Goal) -> list[ir.Value]:
    if goal.body is not None:
        return []
    return [goal.selected] if goal.selected else [value for value in goal.node.inputs if value]


def _is_computed(value: ir.Value) -> bool:
    return value.const_value is None or value.is_graph_input()


def _signature(goal: Goal) -> Hashable:
    if goal.body is None:
        unnamed = dict.fromkeys(filter(_is_computed, _operands(goal)))
        operands = tuple(_reference(value, unnamed) for value in _operands(goal))
        return goal.outcome, _operator(goal.node), operands
    nodes = list(all_nodes(goal.body))
    places = {v: (n, k) for n, node in enumerate(nodes) for k, v in enumerate(node.outputs)}
    steps = tuple((_operator(n), *(_reference(v, places) for v in n.inputs)) for n in nodes)
    return goal.outcome, steps, tuple(_reference(value, places) for value in goal.body.outputs)


def _operator(node: ir.Node) -> Hashable:
    plain = (a for _, a in sorted(node.attributes.items()) if a.type != ir.AttributeType.GRAPH)
    return operator_name(node), *(
        ir.serde.serialize_attribute(a).SerializeToString() for a in plain
    )


def _reference(value: ir.Value | None, places: Mapping[ir.Value, Hashable]) -> Hashable:
    if value is None or value in places:
        return value and places[value]
    if value.const_value is None or value.is_graph_input():
        return value.name
    array = read_tensor(value.const_value)
    data = repr(array.tolist()).encode() if array.dtype == object else array.tobytes()
    return value.const_value.dtype, array.shape, hashlib.sha256(data).digest()
