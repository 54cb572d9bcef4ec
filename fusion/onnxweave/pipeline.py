"""The stages from a model to its fused form. docs/design.md explains each."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import onnx

from onnxweave.build.compiled import compile_plan, outline_plan
from onnxweave.build.inject import inject
from onnxweave.build.sharing import Weaving
from onnxweave.cuda.driver import again_without_a_failing_gpu, gpu_obstacle, usable_gpu
from onnxweave.dump import Dump
from onnxweave.errors import Error, Unsupported
from onnxweave.forecast.step import microseconds
from onnxweave.forecast.timeline import Forecast
from onnxweave.measure.bench import Bench
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import Measurer, ModelTiming
from onnxweave.measure.tuner import Tuner
from onnxweave.model import protos
from onnxweave.model.input_shapes import Inputs, resolve_inputs
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.save import FilePath, check_outputs, save
from onnxweave.model.workspace import Workspace, data_bytes, temporary_workspace
from onnxweave.options import Options
from onnxweave.passes.run import Prepared, run_passes
from onnxweave.planner.plan import Plan, Planner, Schedules
from onnxweave.planner.policy import SLACK, Evidence, Policy, Rejections
from onnxweave.planner.survey import Survey
from onnxweave.progress import Progress, Stages
from onnxweave.report.compose import compose
from onnxweave.report.result import Result
from onnxweave.report.schema import Report
from onnxweave.tuning import Database
from onnxweave.verification.groups import GroupChecks, check_groups, rounds_to_tf32
from onnxweave.verification.interface import check_interface, frozen_shapes
from onnxweave.verification.records import Verification, failure
from onnxweave.verification.runner import Device
from onnxweave.verification.whole import Original, summarise, without_groups
from onnxweave.wording import shapes_text

OnProgress = Callable[[Progress], None] | None

_SHARES = {
    "load": 5,
    "prepare": 15,
    "plan": 5,
    "measure": 200,
    "generate": 15,
    "weave": 5,
    "assemble": 10,
    "verify": 40,
    "bench": 30,
    "inject": 5,
}
_PLANNING = ("load", "prepare", "plan")
_ON_A_GPU = ("measure", "bench")
_LONGEST_VERIFIED_US = 2000  # On a GPU, at a further typical size. The CPU needs minutes for that.


@dataclass(frozen=True)
class _Job:
    """What stays the same from one plan to the next."""

    options: Options
    workspace: Workspace
    stage: Stages
    dump: Dump
    original: Original
    inputs: Inputs
    policy: Policy
    before: Forecast


@again_without_a_failing_gpu
def optimize(
    model: FilePath, output: FilePath, *, progress: OnProgress = None, **options: Any
) -> Report:
    """Writes the fused form of `model` to `output`, once it is verified. See `Options`."""
    chosen, target = Options.from_keywords(options), Path(output)
    others = [Database(chosen.tuning_db).path, *map(Path, filter(None, [chosen.inputs]))]
    with temporary_workspace() as workspace, Measurer(chosen, workspace) as measurer:
        stage = _stages([s for s in _SHARES if measurer.tuner or s not in _ON_A_GPU], progress)
        with stage("load"):
            check_outputs(model, target, others=others)
            loaded = load(Path(model), workspace)
            job = _job(loaded.proto, chosen, workspace, stage)
        done, original = (
            _settle(job, measurer.measurements, measurer.tuner, builds=True),
            job.original,
        )
        with stage("verify"):
            fused = inject(done.prepared.proto, done.calls, done.plan.facts)
            check_interface(loaded.proto, fused)
            checks = [
                *original.check_kernels(fused, _device(), rounds_to_tf32(done.calls)),
                *original.check_fallback(fused),
            ]
            job.dump.checks("verify model", checks)
            if failed := [check for check in checks if not check["passed"]]:
                raise Error(f"the fused model failed its check: {failure(failed[0])}")
        timing = measurer.judge(loaded.proto, fused, original.samples, stage)
        with stage("inject"):
            better = loaded.proto if timing.keeps_original else fused
            needed = [Path(model), *loaded.data_files, *others]
            save(better, workspace, target, needed, external=bool(loaded.data_files))
        verification = summarise(
            [*done.checks.passed, *checks],
            _device_name(),
            [*original.unchecked, *done.checks.unchecked],
            [*_gpu_notes(), *original.notes, *done.notes],
        )
        return compose(Path(model), done, timing, verification, stage.seconds)


def analyze(model: FilePath, *, progress: OnProgress = None, **options: Any) -> Report:
    """The plan that `optimize` would build, with its reasons. Nothing is compiled or timed."""
    stage = _stages(_PLANNING, progress)
    with planned(model, Options.from_keywords(options), stage) as result:
        timing = ModelTiming(obstacle=gpu_obstacle() or "analyze times nothing")
        return compose(Path(model), result, timing, None, stage.seconds)


@contextmanager
def planned(model: FilePath, options: Options, stage: Stages | None = None) -> Iterator[Result]:
    stage = stage or _stages(_PLANNING, None)
    with temporary_workspace() as workspace:
        with stage("load"):
            job = _job(load(Path(model), workspace).proto, options, workspace, stage)
        yield _settle(job, Measurements(options, usable_gpu()), None, builds=False)


def _settle(job: _Job, measurements: Measurements, tuner: Tuner | None, builds: bool) -> Result:
    """The only loop. What a stage rejects or measures is an input of the next plan."""
    stage, workspace, inputs, dump = job.stage, job.workspace, job.inputs, job.dump
    rejections, schedules = Rejections(), Schedules()
    # To learn whether `auto` should take a product, a plan must first give it a kernel.
    policy = (
        replace(job.policy, matmul="own") if tuner and job.policy.matmul == "auto" else job.policy
    )
    while True:
        evidence = Evidence(rejections, measurements.find)
        with stage("prepare"):
            model = normalise(job.original.model, workspace)
            prepared = run_passes(
                model, inputs, policy, evidence, schedules, workspace, job.before, dump.graph
            )
            found = _unproven_passes(prepared, job.original)
        if not found:
            with stage("plan"):
                known = Survey(prepared.proto, policy, workspace)
                plan = Planner(
                    prepared.graph, prepared.facts, policy, evidence, schedules, known
                ).plan()
                dump.plan(plan)
            if tuner and (policy is not job.policy or tuner.unmeasured(plan)):
                with stage("measure"):
                    feeds = next((sample.feeds for sample in job.original.samples), None)
                    found = tuner.measure(plan, prepared.proto, feeds, stage)
                rejections, policy = Rejections.joined([rejections, found]), job.policy
                continue
            weaving = _weaving(job, plan, measurements)
            made = compile_plan(plan, weaving, stage) if builds else outline_plan(plan, weaving)
            calls, found, checks = made.calls, made.rejections, GroupChecks()
            if builds:
                dump.build(calls)
        if not found:
            with stage("plan"):
                after = Forecast(
                    inject(prepared.proto, calls, plan.facts), inputs.shapes, workspace
                )
                found = _losing_plan(job, prepared, plan, after, measurements)
        if builds and not found:
            with stage("verify"):
                samples = job.original.samples
                results = check_groups(
                    prepared.proto, calls, plan.facts, samples, workspace, _device()
                )
                checks = GroupChecks.of(stage.each(results, len(calls) * (len(samples) + 2)), calls)
                found = checks.rejections
                dump.checks("verify groups", checks.passed)
        if not found:
            notes = (*rejections.notes, *plan.notes)
            return Result(
                job.options,
                policy,
                measurements,
                prepared,
                plan,
                calls,
                job.before,
                after,
                checks,
                notes,
            )
        dump.rejections(found)
        rejections = Rejections.joined([rejections, found])


def _job(proto: onnx.ModelProto, options: Options, workspace: Workspace, stage: Stages) -> _Job:
    dump, model = Dump(options.dump), normalise(proto, workspace)
    dump.graph("load", model.graph)
    inputs = resolve_inputs(model.graph, options)
    before = Forecast(workspace.serialize(model), inputs.shapes, workspace)
    weights = sum(map(data_bytes, protos.all_tensors(proto)))
    targets = tuple(target.with_resident_weights(weights) for target in options.targets)
    policy = Policy(options.matmul, options.tf32, targets, inputs.cases)
    lead, *others = inputs.cases
    slow = [s for s in others if microseconds(before.steps(s, targets[0])) > _LONGEST_VERIFIED_US]
    verified = (lead, *(shapes for shapes in others if shapes not in slow))
    original = Original(proto, replace(inputs, cases=verified), workspace)
    original.notes += (f"the whole model is too slow to be run at {shapes_text(s)}" for s in slow)
    return _Job(options, workspace, stage, dump, original, inputs, policy, before)


def _unproven_passes(prepared: Prepared, original: Original) -> Rejections:
    """The last intricate pass goes, until the rest can be shown to match."""
    tried = [r for r in prepared.rewrites if r.kept and r.source.is_intricate]
    if not tried or original.matches(prepared.proto):
        return Rejections()
    reason = f"{tried[-1].detail}: the result could not be shown to match the original"
    return Rejections(passes={tried[-1].source.name: reason})


def _losing_plan(
    job: _Job, prepared: Prepared, plan: Plan, after: Forecast, measurements: Measurements
) -> Rejections:
    """A call hides its nodes from ORT's own rewrites, which may have been worth more."""
    is_measured = any(measurements.find(site.kind) for call in plan.calls for site in call.sites)
    points = itertools.product(job.policy.cases, job.policy.targets)
    is_forced = job.options.matmul == "own" or job.options.strategy != "auto"
    if (
        is_forced
        or is_measured
        or all(
            microseconds(after.steps(*at)) <= microseconds(job.before.steps(*at)) * SLACK
            for at in points
        )
    ):
        return Rejections()
    reason = "the model is estimated to be faster with ORT's own rewrites"
    return Rejections(
        {str(node.name): reason for call in plan.calls for node in call.nodes},
        {r.source.name: f"{r.detail}: {reason}" for r in prepared.rewrites if r.kept},
    )


def _weaving(job: _Job, plan: Plan, measurements: Measurements) -> Weaving:
    """What was measured on a GPU was woven for it."""
    options, policy = job.options, job.policy
    gpu, wanted = measurements.gpu, options.architectures
    arch = gpu.arch if gpu and gpu.arch in wanted else wanted[0] if len(wanted) == 1 else None
    targets, others = policy.targets, policy.cases[1:]
    return Weaving(plan.facts, options.strategy, wanted, arch, targets, others, options.preemptible)


@again_without_a_failing_gpu
def verify(
    original: FilePath, fused: FilePath, *, progress: OnProgress = None, **options: Any
) -> Verification:
    """Compares two models: `fused` with its kernels, and on stock ORT. Look at `passed`."""
    chosen, stage = Options.from_keywords(options), _stages(("load", "verify"), progress)
    with temporary_workspace() as workspace:
        with stage("load"):
            first, second, inputs = _pair(original, fused, chosen, workspace)
        with stage("verify"):
            reference = _runnable(Original(first, inputs, workspace, second))
            checks = [
                *reference.check_kernels(second, _device(), chosen.tf32),
                *reference.check_fallback(second),
            ]
    notes = [*_gpu_notes(), *reference.notes]
    result = summarise([*map(without_groups, checks)], _device_name(), reference.unchecked, notes)
    return {**result, "passed": result["passed"] and reference.coverage.is_enough}


def bench(
    original: FilePath, fused: FilePath, *, progress: OnProgress = None, **options: Any
) -> Bench:
    """Times both models on the GPU. `tf32` is the provider's option here, and on by default."""
    chosen, stage = (
        Options.from_keywords({"tf32": True, **options}),
        _stages(("load", "bench"), progress),
    )
    with temporary_workspace() as workspace, Measurer(chosen, workspace) as measurer:
        measurer.require_cuda()
        with stage("load"):
            first, second, inputs = _pair(original, fused, chosen, workspace)
            feeds = _runnable(Original(first, inputs, workspace)).samples[0].feeds
        with stage("bench"):
            return measurer.bench(first, second, feeds, chosen.tf32)[0]


def _pair(
    original: FilePath, fused: FilePath, options: Options, workspace: Workspace
) -> tuple[onnx.ModelProto, onnx.ModelProto, Inputs]:
    first, second = (load(Path(path), workspace).proto for path in (original, fused))
    check_interface(first, second)
    if frozen := frozen_shapes(second):
        options = replace(options, shapes={**frozen, **options.shapes}, static=True)
    return first, second, resolve_inputs(normalise(first, workspace).graph, options)


def _runnable(original: Original) -> Original:
    if not original.samples:
        raise Unsupported(original.notes[0])
    return original


def _stages(names: Iterable[str], progress: OnProgress) -> Stages:
    return Stages({name: _SHARES[name] for name in names}, progress)


def _device() -> Device:
    return "gpu" if usable_gpu() else "emulator"


def _device_name() -> str:
    return gpu.name if (gpu := usable_gpu()) else "emulator"


def _gpu_notes() -> list[str]:
    return [f"checked in the emulator: {obstacle}"] if (obstacle := gpu_obstacle()) else []
