"""Builds every call of a plan. Calls with equal kernels are built once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from onnxweave.analysis.facts import Facts
from onnxweave.build import kernels
from onnxweave.build.kernels import Code
from onnxweave.build.launch_plan import launch_plan
from onnxweave.build.sharing import Weaving, typical_variants
from onnxweave.errors import Error
from onnxweave.planner.calls import Call, call_of
from onnxweave.planner.plan import Plan
from onnxweave.planner.policy import Rejections
from onnxweave.planner.regions import Setting, Site, scheduled
from onnxweave.progress import Stages
from onnxweave.runtime.plan import LaunchPlan


@dataclass(frozen=True)
class BuiltCall(Call):
    code: Code
    plan: LaunchPlan

    @classmethod
    def of(cls, call: Call, code: Code) -> BuiltCall:
        return cls(**vars(call), code=code, plan=launch_plan(call, code.kernels))


@dataclass(frozen=True)
class Compiled:
    calls: tuple[BuiltCall, ...]
    rejections: Rejections  # Of the calls that could not be built.


def outlined(call: Call, facts: Facts) -> BuiltCall:
    """It has no code, and is good only for its function's body."""
    return BuiltCall.of(call, kernels.outline(call.sites, Weaving(facts, "partition")))


def typical_call(site: Site, facts: Facts, setting: Setting, strategy: str, arch: str) -> BuiltCall:
    """With only the variants that a measurement needs."""
    site = scheduled(site, setting)
    site = replace(site, launches=[[variant] for variant in typical_variants(site)])
    weaving = Weaving(facts, strategy, [arch], arch, (site.region.target.gpu,))
    code = kernels.assemble_all(kernels.weave([site], weaving), [arch])
    return BuiltCall.of(call_of("typical", site, facts), code)


def outline_plan(plan: Plan, weaving: Weaving) -> Compiled:
    """With no code, which is enough for an estimate."""
    outline = partial(kernels.outline, weaving=weaving)
    return _compiled(plan, {kind: _tried(outline, sites) for kind, sites in _kinds(plan).items()})


def compile_plan(plan: Plan, weaving: Weaving, stage: Stages) -> Compiled:
    def generate(sites: Sequence[Site]) -> Sequence[Site]:
        for site in sites:
            for source in (s for variants in site.launches for v in variants for s in v.sources):
                kernels.member(source)
        return sites

    steps: dict[str, Callable[[Any], Any]] = {
        "generate": generate,
        "weave": lambda sites: kernels.weave(sites, weaving),
        "assemble": lambda woven: kernels.assemble_all(woven, weaving.architectures),
    }
    results: dict[Hashable, Any] = _kinds(plan)
    for name, step in steps.items():
        with stage(name):
            for kind, result in stage.each(results.items(), len(results)):
                results[kind] = _tried(step, result)
    return _compiled(plan, results)


def _tried(step: Callable[[Any], Any], given: Any) -> Any:
    try:
        return given if isinstance(given, Error) else step(given)
    except Error as error:
        return error


def _compiled(plan: Plan, results: Mapping[Hashable, Code | Error]) -> Compiled:
    found = [(call, results[_kind(call)]) for call in plan.calls]
    return Compiled(
        tuple(BuiltCall.of(call, code) for call, code in found if isinstance(code, Code)),
        Rejections.joined(
            Rejections.of_fault(c.nodes, e) for c, e in found if isinstance(e, Error)
        ),
    )


def _kinds(plan: Plan) -> dict[Hashable, list[Site]]:
    return {_kind(call): call.sites for call in plan.calls}


def _kind(call: Call) -> Hashable:
    return tuple((site.kind, *map(len, site.launches)) for site in call.sites)
