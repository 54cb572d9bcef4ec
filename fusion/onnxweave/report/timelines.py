"""Every launch before and after, at each typical size."""

from __future__ import annotations

from collections.abc import Container, Iterable

from onnxweave.forecast.step import Step
from onnxweave.model import protos
from onnxweave.model.channels_last import owner
from onnxweave.report.result import Result
from onnxweave.report.schema import Graph, Launch, Timeline

_DIGITS = 6  # So that thousands of launches still add up to the latency's three.


def timelines_report(result: Result, graph: Graph) -> list[Timeline]:
    """The steps also name what only ORT is shown, such as barriers. That is left out."""
    groups = {call.name: [str(node.name) for node in call.nodes] for call in result.calls}
    owners = {node.name: owner(node) for node in protos.all_nodes(result.prepared.proto)}
    shown, target = {node["name"] for node in graph["nodes"]}, result.policy.targets[0]

    def before(step: Step) -> Launch:
        return _launch(step, step.nodes, result.inlined, None)

    def after(step: Step) -> Launch:
        group = step.nodes[-1] if step.nodes[-1] in groups else None
        names = groups[group] if group else (owners.get(name, name) for name in step.nodes)
        return _launch(step, names, shown, group)

    return [
        Timeline(
            target=target.name,
            shapes={name: list(shape) for name, shape in shapes.items()},
            before=list(map(before, result.given.steps(shapes, target))),
            after=list(map(after, result.after.steps(shapes, target))),
        )
        for shapes in result.policy.cases
    ]


def _launch(step: Step, names: Iterable[str], known: Container[str], group: str | None) -> Launch:
    return Launch(
        operator=step.operator,
        microseconds=round(step.time.microseconds, _DIGITS),
        bound=step.time.bound,
        on_cpu=step.on_cpu,
        nodes=[name for name in dict.fromkeys(names) if name in known],
        group=group,
    )
