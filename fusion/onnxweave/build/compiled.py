"""Builds every call of a plan. Calls with equal kernels are built once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onnxweave.analysis.facts import Facts
from onnxweave.build import kernels
from onnxweave.build.kernels import Code
from onnxweave.build.launch_plan import launch_plan
from onnxweave.errors import Error
from onnxweave.options import Options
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


def outlined(call: Call) -> BuiltCall:
    """It has no code, and is good only for an estimate and for its function's body."""
    return BuiltCall.of(call, kernels.outline(call.sites))


def typical_call(site: Site, facts: Facts, setting: Setting, strategy: str, arch: str) -> BuiltCall:
    """With only the variants that a measurement needs."""
    site = scheduled(site, setting)
    site = replace(site, launches=[[variant] for variant in kernels.typical_variants(site)])
    code = kernels.assemble_all(kernels.weave([site], strategy, arch), [arch])
    return BuiltCall.of(call_of("typical", site, facts), code)


def compile_plan(plan: Plan, options: Options, arch: str | None, stage: Stages) -> Compiled:
    """`arch` is the one to weave for."""

    def generate(sites: Sequence[Site]) -> Sequence[Site]:
        for site in sites:
            for source in (s for variants in site.launches for v in variants for s in v.sources):
                kernels.member(source)
        return sites

    architectures = options.architectures
    steps: dict[str, Callable[[Any], Any]] = {
        "generate": generate,
        "weave": lambda sites: kernels.weave(sites, options.strategy, arch, options.preemptible),
        "assemble": lambda woven: kernels.assemble_all(woven, architectures),
    }
    results: dict[Hashable, Any] = {_kind(call): call.sites for call in plan.calls}
    for name, step in steps.items():
        with stage(name):
            for kind, result in stage.each(results.items(), len(results)):
                try:
                    results[kind] = result if isinstance(result, Error) else step(result)
                except Error as error:
                    results[kind] = error
    found = [(call, results[_kind(call)]) for call in plan.calls]
    return Compiled(
        tuple(BuiltCall.of(call, code) for call, code in found if isinstance(code, Code)),
        Rejections.joined(
            Rejections.of_fault(c.nodes, e) for c, e in found if isinstance(e, Error)
        ),
    )


def _kind(call: Call) -> Hashable:
    return tuple((site.kind, *map(len, site.launches)) for site in call.sites)
