"""Fills in the report."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path

import onnx

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.early import starts_early
from onnxweave.build.kernels import Woven
from onnxweave.build.sharing import works_at
from onnxweave.cost.launch import launch_time
from onnxweave.cuda.assemble import Cubin
from onnxweave.cuda.nvrtc import nvrtc_version
from onnxweave.measure.measurer import ModelTiming
from onnxweave.passes.run import SIMPLIFY
from onnxweave.report.choices import choices
from onnxweave.report.inputs import inputs_report
from onnxweave.report.latency import latency_report
from onnxweave.report.nodes import graph_report, original_report, skipped_report
from onnxweave.report.precision import precision_report
from onnxweave.report.products import matmul_report
from onnxweave.report.result import Result, Saving
from onnxweave.report.schema import (
    REPORT_VERSION,
    Group,
    Kernel,
    Launches,
    Preemptible,
    Report,
    Resources,
    Rewrite,
    Saved,
)
from onnxweave.report.summary import summary
from onnxweave.report.timelines import timelines_report
from onnxweave.report.tuning import tuning_report
from onnxweave.runtime.ort import ort
from onnxweave.sizes import Evaluator
from onnxweave.verification.records import Verification
from onnxweave.version import __version__
from onnxweave.weaver.ranking import rivals

_CONVERSION = "precision"
_KEPT = "The fused model was not faster than {0}, so the output is {0}."


def compose(
    model: Path,
    result: Result,
    timing: ModelTiming,
    verification: Verification | None,
    seconds: Mapping[str, float],
    errors: Mapping[str, float] | None = None,
) -> Report:
    """`errors` are those of a converted model's outputs against the original's."""
    options, tuning = result.options, tuning_report(result.calls, result.measurements, timing)
    if timing.keeps_original:
        result = _as_original(result, timing.rival)
    graph, shown = graph_report(result), dict[str, int]()
    groups, kernels = [_group(call, result) for call in result.calls], list[Kernel]()
    for group, call in zip(groups, result.calls, strict=True):
        if call.code.cubins:
            best = _best(call).fused
            if (place := shown.setdefault(best.ptx, len(shown))) == len(kernels):
                kernels.append(Kernel(ptx=best.ptx, origins=list(best.origins)))
            _add_code(group, call, place)
    bench = timing.against_given or timing.bench
    latency = latency_report(result, bench, timing.keeps_original and not result.is_converted)
    is_frozen = result.inputs.static and not timing.keeps_original
    return Report(
        version=REPORT_VERSION,
        model=model.name,
        summary=_KEPT.format(timing.rival) if timing.keeps_original else summary(result),
        shapes=latency["shapes"],
        inputs=inputs_report(result.prepared.graph, result.inputs, is_frozen),
        chosen=choices(result.inputs),
        arch=list(options.architectures),
        preemptible=bool(options.preemptible),
        latency=latency,
        timelines=timelines_report(result, graph),
        launches=_launches(result),
        precision=precision_report(result, errors),
        matmul=matmul_report(result),
        rewrites=list(_rewrites(result)),
        groups=groups,
        skipped=skipped_report(result),
        verification=verification,
        tuning=tuning,
        bench=bench,
        seconds=dict(seconds),
        versions={
            "onnxweave": __version__,
            "onnxruntime": ort.__version__,
            "onnx": onnx.__version__,
            "nvrtc": nvrtc_version(),
        },
        graph=graph,
        original=original_report(result, graph),
        kernels=kernels,
        folder=None,
    )


def _as_original(result: Result, rival: str) -> Result:
    prepared, reason = result.unfused(), f"the fused model was not faster than {rival}"
    skipped = dict.fromkeys(all_nodes(prepared.graph), reason)
    plan = replace(result.plan, calls=(), skipped=skipped, launches_with_own=None)
    return replace(result, prepared=prepared, plan=plan, calls=(), after=result.before)


def _launches(result: Result) -> Launches:
    before, after = result.launches
    saved = [(call, result.savings[call.name].launches) for call in result.calls]
    fused = sum(count for _, count in saved)
    side_by_side = ((len({*call.sites[0].group.clusters}) - 1, count) for call, count in saved)
    horizontal = sum(max(min(counts), 0) for counts in side_by_side)
    shares = Saved(
        rewrites=before - after - fused, producer_consumer=fused - horizontal, horizontal=horizontal
    )
    return Launches(before=before, after=after, saved=shares, basis="estimated")


def _rewrites(result: Result) -> Iterator[Rewrite]:
    found = [(r.source.name, r.kept, r.detail) for r in result.prepared.rewrites]
    if (rest := result.savings[SIMPLIFY]).launches or round(rest.microseconds, 2):
        found.insert(0, (SIMPLIFY, True, "constants, shapes, and what ORT then does otherwise"))
    conversion = Saving()
    if result.is_converted:
        conversion.add(1, result.given_steps)
        conversion.add(-1, result.steps[0])
        found.insert(0, (_CONVERSION, True, "fp32 becomes fp16"))
    for name, kept, detail in found:
        saving = conversion if name == _CONVERSION else result.savings[name]
        yield Rewrite(
            name=name,
            kept=kept,
            detail=detail,
            launches_saved=saving.launches,
            saved_us=round(saving.microseconds, 3),
        )


def _group(call: BuiltCall, result: Result) -> Group:
    site, saving, best = call.sites[call.main], result.savings[call.name], _best(call)
    works = works_at(best.variant, Evaluator(site.region.typical))
    strategies = ("partition", *rivals(works), best.fused.strategy) if len(works) > 1 else ()
    target = result.policy.targets[0]
    return Group(
        name=call.name,
        strategy=best.fused.strategy,
        reason=best.fused.reason,
        nodes=[str(node.name) for node in call.nodes],
        operators=[operator_name(node) for node in call.nodes],
        members=[[str(node.name) for node in member] for member in site.members],
        launches_saved=saving.launches,
        saved_us=round(saving.microseconds, 3),
        strategy_us={s: round(launch_time(works, target, s).microseconds, 3) for s in strategies},
        has_library_branch=len(call.branches) > 1,
        prefetched_bytes=call.prefetched_bytes,
        starts_early=starts_early(call),
        kernel=None,
        resources={},
        preemptible=None,
    )


def _best(call: BuiltCall) -> Woven:
    """The kernel that gives the results at the sizes that it is made for."""
    size, kernels = (
        Evaluator(call.sites[call.main].region.typical),
        call.code.kernels[call.main][-1],
    )
    return next((kernel for kernel in kernels if size(kernel.variant.condition)), kernels[-1])


def _add_code(group: Group, call: BuiltCall, place: int) -> None:
    best, group["kernel"] = _best(call).fused, place
    group["resources"] = {cubin.arch: _resources(cubin, best.entry) for cubin in call.code.cubins}
    forms = (kernel.preemptible for variants in call.code.kernels[call.main] for kernel in variants)
    if form := next(filter(None, forms), None):
        group["preemptible"] = Preemptible(
            check_every=form.check_every, from_blocks=form.from_blocks
        )


def _resources(cubin: Cubin, entry: str) -> Resources:
    used = cubin.resources[entry]
    return Resources(
        registers=used.registers, spill_bytes=used.spill_bytes, shared_bytes=used.shared_bytes
    )
