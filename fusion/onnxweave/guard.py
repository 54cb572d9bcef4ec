"""Takes out of a plan whatever makes the model slower than it was, at any size that is tried."""

from __future__ import annotations

from collections.abc import Iterator

from onnxweave.analysis.case import Shapes
from onnxweave.cost.gpus import Target
from onnxweave.forecast.step import microseconds
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.lineage import names_in
from onnxweave.passes.run import SIMPLIFY
from onnxweave.planner.neighbours import products_among
from onnxweave.planner.policy import SLACK, Rejections
from onnxweave.report.result import Result
from onnxweave.wording import shapes_text

_LONGEST_US = 100_000  # No larger batch is tried once the original takes this long.
_LEAST_LOSS_US = 0.5  # At a size that is not typical. It is about a third of a launch.


def slowing_parts(result: Result) -> Rejections:
    """By the estimate, where neither the user nor a GPU has overruled it."""
    if result.options.matmul == "own" or result.options.strategy != "auto":
        return Rejections()
    inputs = result.inputs
    sites = (site for call in result.calls for site in call.sites)
    is_measured = any(result.measurements.find(site.kind) for site in sites)
    for shapes in _cases(result, inputs):
        for target in () if is_measured and shapes == inputs.shapes else result.policy.targets:
            before, after = map(microseconds, result.steps_at(shapes, target))
            least = 0 if shapes in inputs.cases else _LEAST_LOSS_US
            if after > max(before * SLACK, before + least) and _is_plausible(result, shapes):
                reason = (
                    f"with it, the model is estimated to be {after / before - 1:.0%} slower on"
                    f" {target.name} at {shapes_text(shapes)}"
                )
                return _losers(result, shapes, target, reason) or _everything(result, reason)
    return Rejections()


def _cases(result: Result, inputs: Inputs) -> Iterator[Shapes]:
    yield from (seen := list(inputs.cases))
    for growing in inputs.far_cases():
        for shapes in growing:
            if shapes not in seen:
                seen.append(shapes)
                yield shapes
                if (
                    microseconds(result.before.steps(shapes, result.policy.targets[0]))
                    > _LONGEST_US
                ):
                    break


def _is_plausible(result: Result, shapes: Shapes) -> bool:
    """Whether the model accepts these sizes, with no tensor of many gigabytes."""
    facts = result.prepared.facts
    case = facts.case(shapes)
    conditions = (holds for one in facts.operators.values() for holds, _ in one.conditions())
    is_small = all(case.size(kind.count) < 2**31 for kind in facts.types.values())
    return shapes in result.policy.cases or (is_small and all(map(case.size, conditions)))


def _losers(result: Result, shapes: Shapes, target: Target, reason: str) -> Rejections:
    """A call with products gives up only those, for the rest may gain without them."""
    savings = result.savings_at(shapes, target)
    nodes = (
        node
        for call in result.calls
        if round(savings[call.name].microseconds, 3) < 0  # Equal launches may not cancel exactly.
        for node in products_among(call.nodes, result.prepared.facts) or call.nodes
    )
    kept = (rewrite for rewrite in result.prepared.rewrites if rewrite.kept)
    passes = {
        r.source.name: f"{r.detail}: {reason}"
        for r in kept
        if savings[r.source.name].microseconds < 0
    }
    return Rejections(dict.fromkeys((str(node.name) for node in nodes), reason), passes)


def _everything(result: Result, reason: str) -> Rejections:
    """Calls and passes can hide what ORT's own rewrites look for, and so can simplifying."""
    prepared = result.prepared
    return Rejections(
        {str(node.name): reason for call in result.calls for node in call.nodes},
        {r.source.name: f"{r.detail}: {reason}" for r in prepared.rewrites if r.kept},
    ) or Rejections(
        dict.fromkeys((*prepared.lineage, *names_in(prepared.graph)), reason),
        {SIMPLIFY: reason},
    )
