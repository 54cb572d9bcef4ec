"""The outcome in a sentence or two. If nothing was fused, it says why."""

from __future__ import annotations

from collections import defaultdict

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.planner.groups import ALONE
from onnxweave.planner.policy import REJECTED
from onnxweave.report.result import Result
from onnxweave.wording import counted, tally

_MOST_REASONS = 2
_ONE_OPERATOR = "The model is one operator, and we have no kernel for it that is clearly faster."
_APART = "No launch can be shared with another."


def summary(result: Result) -> str:
    before, after = result.launches
    change = f"an estimated {counted(before, 'launch')} become{'s' * (before == 1)} {after}"
    if result.calls:
        nodes, groups = sum(len(call.nodes) for call in result.calls), len(result.calls)
        verb = "was" if nodes == 1 else "were"
        return f"{counted(nodes, 'node')} {verb} fused into {counted(groups, 'group')}: {change}."
    causes = _causes(result)
    if after < before:
        return f"Nothing was fused, but the graph was simplified: {change}. {causes}".strip()
    if after <= 1:
        count = "only one launch" if after else "no launch"
        return f"Nothing to fuse: ONNX Runtime needs {count} for the model. {causes}".strip()
    is_one = len({step.nodes for step in result.steps[1]}) == 1
    return f"Nothing was fused. {causes or (_ONE_OPERATOR if is_one else _APART)}"


def _causes(result: Result) -> str:
    """The planner's reasons for the nodes that launch, those with the most time first.

    A node that is alone is so because of its neighbours, so theirs are the reasons that count.
    """
    times: dict[str, float] = defaultdict(float)
    for step in result.steps[1]:
        for name in step.nodes:
            times[name] += step.time.microseconds / len(step.nodes)
    operators: dict[str, list[str]] = defaultdict(list)
    weights: dict[str, float] = defaultdict(float)
    for node in all_nodes(result.prepared.graph):
        if node.name in times and (reason := result.plan.skipped.get(node, ALONE)) != ALONE:
            operators[reason].append(operator_name(node))
            weights[reason] += times[str(node.name)]
    reasons = sorted(weights, key=lambda why: (not why.startswith(REJECTED), -weights[why]))
    told = [f"For {tally(operators[why], most=4)}: {why}." for why in reasons[:_MOST_REASONS]]
    return " ".join(told + ["The report has the other reasons."] * (len(reasons) > len(told)))
