"""Builds every call of a plan. Calls with equal kernels are built once."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

from onnxweave.analysis.facts import Facts
from onnxweave.build import kernels
from onnxweave.build.kernels import Code
from onnxweave.build.launch_plan import launch_plan
from onnxweave.build.prefetch import Prefetch, prefetches, with_variant
from onnxweave.build.sharing import Weaving, typical_variants
from onnxweave.errors import Error, Unsupported
from onnxweave.parallel import in_parallel
from onnxweave.planner.calls import Call, call_of
from onnxweave.planner.plan import Plan
from onnxweave.planner.policy import Rejections
from onnxweave.planner.regions import Setting, Site, scheduled
from onnxweave.progress import Stages
from onnxweave.runtime.plan import LaunchPlan, Tensor
from onnxweave.weaver import combine

_combined = lru_cache(64)(combine)


@dataclass(frozen=True)
class BuiltCall(Call):
    code: Code
    plan: LaunchPlan
    prefetched_bytes: int = 0  # Of the next launch's weights, which are its last inputs.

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
    code = kernels.assembled(kernels.linked(kernels.weave([site], weaving)), [arch])
    return BuiltCall.of(call_of("typical", site, facts), code)


def outline_plan(plan: Plan, weaving: Weaving) -> Compiled:
    """With no code, which is enough for an estimate."""
    outline = partial(kernels.outline, weaving=weaving)
    results = {kind: _tried(outline, sites) for kind, sites in _kinds(plan).items()}
    return _compiled(plan, _built(plan, results, weaving))


def compile_plan(plan: Plan, weaving: Weaving, stage: Stages) -> Compiled:
    def generate(sites: Sequence[Site]) -> Sequence[Site]:
        for site in sites:
            for source in (s for variants in site.launches for v in variants for s in v.sources):
                kernels.member(source)
        return sites

    def assemble(call: BuiltCall) -> BuiltCall:
        return replace(call, code=kernels.assembled(call.code, weaving.architectures))

    def each(step: Callable[[Any], Any], given: Mapping[Any, Any], mapped: Any = map) -> Any:
        results = mapped(partial(_tried, step), given.values())
        return dict(zip(given, stage.each(results, len(given)), strict=True))

    with stage("generate"):
        results = each(generate, _kinds(plan), in_parallel)
    with stage("weave"):
        results = each(lambda sites: kernels.linked(kernels.weave(sites, weaving)), results)
        calls = _built(plan, results, weaving)
    with stage("assemble"):
        return _compiled(plan, each(assemble, calls, in_parallel))


def _tried(step: Callable[[Any], Any], given: Any) -> Any:
    try:
        return given if isinstance(given, Error) else step(given)
    except Error as error:
        return error


def _built(
    plan: Plan, codes: Mapping[Hashable, Code | Error], weaving: Weaving
) -> dict[str, BuiltCall | Error]:
    """By name, and with their prefetches woven in."""
    calls = {c.name: _tried(partial(BuiltCall.of, c), codes[_kind(c)]) for c in plan.calls}
    plans = [(call, call.plan) for call in calls.values() if isinstance(call, BuiltCall)]
    for name, prefetch in prefetches(plans, weaving).items():
        calls[name] = _tried(partial(_prefetching, prefetch, weaving), calls[name])
    return calls


def _prefetching(prefetch: Prefetch, weaving: Weaving, call: BuiltCall) -> BuiltCall:
    types = {value: weaving.facts.types[value] for value in prefetch.sizes}
    tensors = [Tensor(kind.dtype, kind.shape) for kind in types.values()]
    try:
        plan, added = with_variant(call.plan, call.code.ptx, prefetch, tensors, weaving.arch)
    except Unsupported:  # The weaver cannot give that kernel a partner.
        return call
    return replace(
        call,
        inputs=(*call.inputs, *types),
        types={**call.types, **types},
        plan=plan,
        code=replace(call.code, ptx=added and _combined((call.code.ptx, added))),
        prefetched_bytes=sum(prefetch.sizes.values()),
    )


def _compiled(plan: Plan, results: Mapping[str, BuiltCall | Error]) -> Compiled:
    found = [(call, results[call.name]) for call in plan.calls]
    return Compiled(
        tuple(built for _, built in found if isinstance(built, BuiltCall)),
        Rejections.joined(
            Rejections.of_fault(c.nodes, e) for c, e in found if isinstance(e, Error)
        ),
    )


def _kinds(plan: Plan) -> dict[Hashable, list[Site]]:
    return {_kind(call): call.sites for call in plan.calls}


def _kind(call: Call) -> Hashable:
    return tuple((site.kind, *map(len, site.launches)) for site in call.sites)
