"""The time before and after, and the verdict on it."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from onnxweave.analysis.case import Shapes
from onnxweave.analysis.dependences import operator_name
from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit
from onnxweave.forecast.step import FUSED, microseconds
from onnxweave.forecast.timeline import Step
from onnxweave.measure.bench import Bench
from onnxweave.planner.calls import Call
from onnxweave.planner.policy import SLACK
from onnxweave.planner.times import products_of, works_of
from onnxweave.report.result import Result
from onnxweave.report.schema import Latency, LatencyCase, Remainder
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.wording import counted, duration, option, tally

_SHOWN = 3


def latency_report(result: Result, bench: Bench | None, keeps_original: bool) -> Latency:
    target, *others = result.policy.targets
    cases = [_estimated(result, shapes, target) for shapes in result.policy.cases]
    if bench and (times := _measured(bench)):
        before, after = times[0], times[not keeps_original]
        cases[0].update(
            {"basis": "measured", "target": bench["gpu"], "before_us": before, "after_us": after}
        )
    verdict = _verdict(cases[0], bool(result.calls))
    if result.is_converted:
        verdict = f"From fp32 to fp16, {verdict} Converted but not fused, it would take an"
        verdict += f" estimated {duration(microseconds(result.steps[0]))} on {target.name}."
    if result.before.control_flow and cases[0]["basis"] == "estimated":
        verdict += " Each body of an If, Loop or Scan is counted once."
    return Latency(
        **cases[0],
        verdict=verdict,
        cases=cases,
        other_targets=[_estimated(result, result.policy.cases[0], other) for other in others],
        remaining=sorted(_remaining(result), key=lambda item: -item["microseconds"])[:_SHOWN],
    )


def _estimated(result: Result, shapes: Shapes, target: Target) -> LatencyCase:
    before, after = (microseconds(f.steps(shapes, target)) for f in (result.given, result.after))
    return LatencyCase(
        basis="estimated",
        target=target.name,
        shapes={name: list(shape) for name, shape in shapes.items()},
        before_us=round(before, 3),
        after_us=round(after, 3),
        floor_us=round(min(result.before.floor(shapes, target), after), 3),
    )


def _measured(bench: Bench) -> tuple[float, float] | None:
    """With CUDA graphs, as the estimates are, if both models could be captured."""
    times = {
        (row["model"], row["cuda_graph"]): round(row["p50_ms"] * 1000, 3)
        for row in bench["rows"]
        if row["provider"] == CUDA_PROVIDER and row["p50_ms"] is not None
    }
    for graph in (True, False):
        if ("original", graph) in times and ("fused", graph) in times:
            return times["original", graph], times["fused", graph]
    return None


def _verdict(case: LatencyCase, is_fused: bool) -> str:
    before, after, floor = case["before_us"], case["after_us"], case["floor_us"]
    text = f"{duration(before)} becomes {duration(after)} on {case['target']} ({case['basis']})"
    if after > before * SLACK:
        text += f": {after / before - 1:.0%} slower."
    elif after >= before * (2 - SLACK):
        text += f". The gain is under {SLACK - 1:.0%}"
        text += ", so the fused model is hardly worth using." if is_fused else "."
    else:
        text += f": {before / after:.2f} times as fast." if after else "."
    if floor:
        times = f"{after / floor:.{int(after < 10 * floor)}f}"
        text += f" That is {times} times the hardware's floor of {duration(floor)}."
    return text


def _remaining(result: Result) -> Iterator[Remainder]:
    """The launches that are left, with those of one kind together."""
    calls = {call.name: call for call in result.calls}
    kinds: dict[str, list[Step]] = defaultdict(list)
    for step in result.steps[1]:
        call = calls.get(step.nodes[-1])
        is_ours = call is not None and step.operator == FUSED
        theirs = "the copies around " * step.on_cpu + f"ORT's {step.operator}"
        kinds[_described(call) if call and is_ours else theirs].append(step)
    for what, steps in kinds.items():
        bounds = Counter[str]()
        for step in steps:
            bounds[step.time.bound] += round(step.time.microseconds * 1000)
        bound = bounds.most_common(1)[0][0]
        yield Remainder(
            what=what,
            launches=len(steps),
            microseconds=round(microseconds(steps), 3),
            bound=bound,
            advice=_advice(result, steps, calls.get(steps[0].nodes[-1]), bound),
        )


def _described(call: Call) -> str:
    launching = [node for node in call.sites[0].group.launching if node in call.nodes] or call.nodes
    return f"our kernel for {tally(map(operator_name, launching), most=4)}"


def _advice(result: Result, steps: Sequence[Step], call: Call | None, bound: str) -> str:
    """Only an option that the time model expects to help."""
    names = {name for step in steps for name in step.nodes}
    gains = [gain for name, gain in result.plan.gains_with_own.items() if name in names]
    if sum(gains) > microseconds(steps) * (SLACK - 1):
        return (
            f"{option('matmul', 'own')} might save {duration(sum(gains))} on"
            f" {counted(len(gains), 'product')}. That is too close to call without a GPU"
        )
    facts = result.plan.facts
    sites = [site for site in (call.sites if call else ()) if products_of(site)]
    units = {
        w.unit for site in sites for works in works_of(site, facts.typical) for w in works or ()
    }
    is_tiled = any(
        site.region.has_products and not p.attention for site in sites for p in site.region.parts
    )
    if (
        bound == "arithmetic"
        and is_tiled
        and units == {Unit.FP32}
        and facts.matrix.has_mma
        and not facts.matrix.tf32
    ):
        return f"{option('tf32')}, the default, lets it use the tensor cores, as ORT's products do"
    return ""
