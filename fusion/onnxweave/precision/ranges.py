"""Which weights, and which values on the samples, lie outside the range of fp16."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np
import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_graphs, all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import map_weight
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace
from onnxweave.precision.findings import Findings
from onnxweave.precision.operators import Floats
from onnxweave.verification.goals import Condition, Goal, Goals
from onnxweave.verification.probes import with_probes
from onnxweave.verification.runner import Runner
from onnxweave.verification.samples import Feeds

LARGEST = float(np.finfo(np.float16).max)
HEADROOM = 4  # For inputs that the samples do not show.
_SMALLEST_NORMAL = float(np.finfo(np.float16).smallest_normal)
_MOST_WEIGHT_ERROR = 2.0**-10  # Relative L2: twice the most that a normal number loses.
_PART = 1 << 20  # Elements.


def find_ranges(
    model: ir.Model, facts: Facts, floats: Floats, samples: Sequence[Feeds], workspace: Workspace
) -> Findings:
    large, tiny = {}, {}
    for graph in all_graphs(model.graph):
        for name, weight in graph.initializers.items():
            peak, error = _rounding_of(weight) if weight in floats else (0, 0)
            if not peak <= LARGEST:
                large[name] = min(math.inf, peak)  # NaN too.
            elif error > _MOST_WEIGHT_ERROR:
                tiny[name] = peak
    gauges, bodies = list(_gauges(model.graph, floats)), _bodies(model.graph)
    peaks = _peaks(workspace.serialize(model), [*bodies, *gauges], samples, workspace)
    seen = {g.condition.value: peaks[g] for g in gauges if g.condition and g in peaks}
    for value in (value for value in model.graph.inputs if value in floats):
        given = (feeds[name] for feeds in samples if (name := str(value.name)) in feeds)
        seen[value] = float(np.max([np.abs(array).max(initial=0) for array in given], initial=0))
    for value, peak in seen.items():
        if not peak <= LARGEST / (1 if value in facts.constant else HEADROOM):
            large[str(value.name)] = min(math.inf, peak)
        elif 0 < peak < _SMALLEST_NORMAL:
            tiny[str(value.name)] = peak
    ran = {model.graph, *(goal.body for goal in bodies if peaks.get(goal))}
    return Findings(
        large, tiny, tuple(str(n.name) for n in all_nodes(model.graph) if n.graph not in ran)
    )


def _rounding_of(weight: ir.Value) -> tuple[float, float]:
    """Its largest element, and the relative error of rounding it."""
    elements, peak, lost, whole = map_weight(weight).reshape(-1), 0.0, 0.0, 0.0
    for start in range(0, elements.size, _PART):
        part = elements[start : start + _PART]
        if not (peak := float(np.abs(part).max(initial=peak))) <= LARGEST:
            return peak, math.inf
        wide = part.astype(np.float64)
        error = wide - part.astype(np.float16)
        lost, whole = lost + float(error @ error), whole + float(wide @ wide)
    return peak, math.sqrt(lost / whole) if whole else 0.0


def _gauges(graph: ir.Graph, floats: Floats) -> Iterator[Goal]:
    """For each result, and for each input of a body at its first node."""
    for node in all_nodes(graph):
        assert node.graph is not None
        is_first = node.graph is not graph and node is node.graph[0]
        for value in (*node.outputs, *(node.graph.inputs if is_first else ())):
            if value in floats and value.name:
                yield Goal(node, "", frozenset(), False, (), None, Condition(value, "peak"))


def _bodies(graph: ir.Graph) -> list[Goal]:
    return [goal for goal in Goals(graph).wanted if goal.body is not None]


def _peaks(
    model: onnx.ModelProto, goals: Sequence[Goal], samples: Sequence[Feeds], workspace: Workspace
) -> dict[Goal, float]:
    count = len(model.graph.node)
    model, order = with_probes(model, goals)
    nodes = list(model.graph.node)
    # Each probe runs as soon as it can, or every value would stay in memory until the end.
    protos.set_nodes(model.graph, [*nodes[count:], *nodes[:count]])
    runner = Runner(model, workspace)
    peaks = np.max([runner.run(feeds)[-1] for feeds in samples], axis=0)
    return dict(zip(order, peaks.tolist(), strict=True))
