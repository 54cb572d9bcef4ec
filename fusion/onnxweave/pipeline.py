"""The stages from a model to its fused form. docs/concepts/design.md explains each."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from onnxweave.build.compiled import BuiltCall, compile_plan, outline_plan
from onnxweave.build.inject import inject
from onnxweave.build.sharing import Weaving
from onnxweave.cuda.driver import again_without_a_failing_gpu, gpu_obstacle, usable_gpu
from onnxweave.dump import Dump
from onnxweave.errors import Error
from onnxweave.folders import optimize_folder
from onnxweave.forecast.timeline import Forecast
from onnxweave.guard import slowing_parts
from onnxweave.hub import fetch
from onnxweave.layout import source_file
from onnxweave.measure.early import try_early_starts, with_early_starts
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import Measurer, ModelTiming
from onnxweave.measure.tuner import Tuner
from onnxweave.model.barriers import with_barriers
from onnxweave.model.folder import ModelFolder, check_outputs
from onnxweave.model.foreign import unmarked
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.lineage import Lineage
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise, normalise_with_lineage
from onnxweave.model.save import FilePath, save
from onnxweave.model.value_limits import can_run, check_sizes
from onnxweave.model.workspace import Workspace, temporary_workspace, weight_bytes
from onnxweave.options import Options
from onnxweave.passes.run import SIMPLIFY, Prepared, run_passes, unprepared
from onnxweave.planner.plan import Plan, Planner, Schedules
from onnxweave.planner.policy import Evidence, Policy, Rejections
from onnxweave.planner.survey import Survey
from onnxweave.precision.convert import Conversion, convert
from onnxweave.progress import SHARES, OnProgress, Stages
from onnxweave.report.compose import compose
from onnxweave.report.result import Result
from onnxweave.report.schema import Report
from onnxweave.tuning import Database
from onnxweave.verification.effort import affordable
from onnxweave.verification.groups import GroupChecks, check_groups
from onnxweave.verification.interface import check_interface
from onnxweave.verification.optimiser_faults import mend_fused, mend_original
from onnxweave.verification.place import device, device_name, gpu_notes
from onnxweave.verification.records import Comparison, failure
from onnxweave.verification.tryout import runnable_inputs
from onnxweave.verification.whole import Original, summarise

_PLANNING = ("load", "convert", "prepare", "plan")
_ON_A_GPU = ("measure", "bench")


@dataclass(frozen=True)
class _Job:
    """What stays the same from one plan to the next."""

    options: Options
    workspace: Workspace
    stage: Stages
    dump: Dump
    original: Original  # What is fused: with `conversion`, the converted model.
    model: onnx.ModelProto  # The same, with marks where ORT's optimiser would get it wrong.
    inputs: Inputs
    policy: Policy
    before: Forecast
    given: Forecast
    conversion: Conversion | None
    inlined: Lineage
    measurements: Measurements
    tuner: Tuner | None
    builds: bool
    schedules: Schedules = field(default_factory=dict)


def optimize(
    model: FilePath, output: FilePath, *, progress: OnProgress = None, **options: Any
) -> Report:
    """Writes the fused form of a file, a folder or a name, once it is verified. See `Options`."""
    chosen, target = Options.from_keywords(options), Path(output)
    source = fetch(model, chosen.file_name)
    if folder := ModelFolder.given(source, target, chosen.file_name):
        others = [*_other_files(chosen), *map(Path, filter(None, [chosen.dump]))]
        return optimize_folder(folder, target, chosen, others, progress, _optimize_graph)
    return _optimize_graph(source_file(source, chosen.file_name), target, chosen, progress)


def _other_files(options: Options) -> list[Path]:
    return [Database(options.tuning_db).path, *map(Path, filter(None, [options.inputs]))]


@again_without_a_failing_gpu
def _optimize_graph(model: Path, target: Path, chosen: Options, progress: OnProgress) -> Report:
    others = _other_files(chosen)
    with temporary_workspace() as workspace, Measurer(chosen, workspace) as measurer:
        stage = _stages(
            [s for s in SHARES if measurer.tuner or s not in _ON_A_GPU], chosen, progress
        )
        with stage("load"):
            check_outputs(model, target, others=others)
            loaded = load(model, workspace)
        job = _job(loaded.proto, chosen, workspace, stage, measurer)
        (done, fused, checks), original = _verified(job), job.original
        unfused = with_barriers(job.model)
        given = loaded.proto if job.conversion and job.conversion.converted else unfused
        timing = measurer.judge(unfused, fused, original.true_samples, stage, given)
        errors = None
        if job.conversion and done.is_converted and not timing.keeps_original:
            with stage("verify"):
                errors = job.conversion.errors_of(original.last_runs, workspace)
        with stage("inject"):
            better = unmarked(unfused if timing.keeps_original else fused)
            needed = [model, *loaded.data_files, *others]
            save(better, workspace, target, needed, external=bool(loaded.data_files))
        verification = summarise(
            [*done.checks.passed, *checks],
            device_name(),
            [*original.unchecked, *done.checks.unchecked],
            [*gpu_notes(), *original.notes, *done.notes],
        )
        return compose(model, done, timing, verification, stage.seconds, errors)


def analyze(model: FilePath, *, progress: OnProgress = None, **options: Any) -> Report:
    """The plan that `optimize` would build, with its reasons. Nothing is compiled or timed."""
    chosen = Options.from_keywords(options)
    model = source_file(fetch(model, chosen.file_name), chosen.file_name)
    with planned(model, chosen, stage := _stages(_PLANNING, chosen, progress)) as result:
        timing = ModelTiming(obstacle=gpu_obstacle() or "analyze times nothing")
        return compose(model, result, timing, None, stage.seconds)


@contextmanager
def planned(model: FilePath, options: Options, stage: Stages | None = None) -> Iterator[Result]:
    stage = stage or Stages(_PLANNING, None)
    with temporary_workspace() as workspace:
        with stage("load"):
            proto = load(Path(model), workspace).proto
        yield _settle(_job(proto, options, workspace, stage, None))


def _stages(names: Sequence[str], options: Options, progress: OnProgress) -> Stages:
    return Stages([name for name in names if options.precision or name != "convert"], progress)


def _verified(job: _Job) -> tuple[Result, onnx.ModelProto, list[Comparison]]:
    """If only TF32 is too coarse for the model as a whole, our kernels do without it."""
    done, original = _settle(job), job.original
    with job.stage("verify"):
        fused = inject(done.prepared.proto, done.calls, done.plan.facts)
        fused, notes = mend_fused(fused, original, device())
        original.notes += notes
        check_interface(original.model, fused)
        has_tf32 = any(call.plan.has_tf32 for call in done.calls)
        checks = [
            *original.check_kernels(fused, device()),
            *original.check_fallback(fused),
            *(original.check_tf32(fused, device()) if has_tf32 else ()),
        ]
        job.dump.checks("verify model", checks)
    if not (failed := [check for check in checks if not check["passed"]]):
        return done, fused, checks
    if not failed[0]["tf32"]:
        raise Error(f"the fused model failed its check: {failure(failed[0])}")
    original.notes.append(f"our kernels never round to TF32, because {failure(failed[0])}")
    return _verified(replace(job, policy=replace(job.policy, tf32=False)))


def _settle(job: _Job) -> Result:
    """The only loop. What a round rejects or measures is an input of the next."""
    rejections, policy = Rejections(), job.policy
    if job.tuner and policy.matmul == "auto":  # Only a product that has a kernel can be measured.
        policy = replace(policy, matmul="own")
    while isinstance(found := _round(job, policy, rejections), Rejections):
        job.dump.rejections(found)
        rejections, policy = Rejections.joined([rejections, found]), job.policy
    return found


def _round(job: _Job, policy: Policy, rejections: Rejections) -> Result | Rejections:
    stage, workspace, original, dump = job.stage, job.workspace, job.original, job.dump
    evidence, schedules = Evidence(rejections, job.measurements.find), job.schedules
    with stage("prepare"):
        model = normalise(job.model, workspace)
        prepared = run_passes(
            model, job.inputs, policy, evidence, schedules, workspace, job.before, dump.graph
        )
        if found := _unproven_passes(prepared, original):
            return found
    with stage("plan"):
        survey = Survey(prepared.unspelled, policy, workspace)
        plan = Planner(prepared.graph, prepared.facts, policy, evidence, schedules, survey).plan()
        dump.plan(plan)
    if job.tuner and (policy is not job.policy or job.tuner.unmeasured(plan)):
        with stage("measure"):
            feeds = next((sample.feeds for sample in original.true_samples), None)
            return job.tuner.measure(plan, prepared.proto, feeds, stage)
    weaving = _weaving(job, plan)
    compiled = compile_plan(plan, weaving, stage) if job.builds else outline_plan(plan, weaving)
    calls, checks = compiled.calls, GroupChecks()
    if compiled.rejections:
        return compiled.rejections
    with stage("plan"):
        after = Forecast(inject(prepared.proto, calls, plan.facts), job.inputs.shapes, workspace)
        result = Result(
            options=job.options,
            inputs=job.inputs,
            policy=policy,
            measurements=job.measurements,
            prepared=prepared,
            plan=plan,
            calls=calls,
            given=job.given,
            conversion=job.conversion,
            inlined=job.inlined,
            unfused=functools.partial(unprepared, job.model, job.inputs, workspace),
            before=job.before,
            after=after,
            checks=checks,
            notes=(*rejections.notes, *plan.notes),
        )
        if SIMPLIFY not in rejections.passes and (found := slowing_parts(result)):
            return found
    if job.builds:
        result = replace(result, calls=(calls := _started_early(job, prepared, calls)))
        dump.build(calls)
        with stage("verify"):
            samples = original.samples_for_groups
            results = check_groups(prepared.proto, calls, plan.facts, samples, workspace, device())
            checks = GroupChecks.of(stage.each(results, len(calls) * (len(samples) + 2)), calls)
        dump.checks("verify groups", checks.passed)
    return checks.rejections or replace(result, checks=checks)


def _started_early(
    job: _Job, prepared: Prepared, calls: Sequence[BuiltCall]
) -> tuple[BuiltCall, ...]:
    samples, forced = job.original.true_samples, job.options.early_launch
    if job.tuner and samples and forced is None:
        with job.stage("measure"):
            given = prepared.proto, samples[0].feeds, job.tuner.process
            try_early_starts(calls, *given, job.measurements, job.workspace)
    return with_early_starts(calls, job.measurements, forced)


def _job(
    proto: onnx.ModelProto,
    options: Options,
    workspace: Workspace,
    stage: Stages,
    measurer: Measurer | None,
) -> _Job:
    """Without a `measurer`, the job only plans."""
    with stage("load"):
        dump, (model, inlined) = Dump(options.dump), normalise_with_lineage(proto, workspace)
        dump.graph("load", model.graph)
        inputs = runnable_inputs(model, options, workspace)
        before = given = Forecast(workspace.serialize(model), inputs.shapes, workspace)
        verified, notes = affordable(inputs, before, options.targets[0], weight_bytes(proto))
        check_sizes(model.graph, verified.cases, runs=bool(measurer or options.precision))
    conversion = None
    if options.precision:
        with stage("convert"):
            if (conversion := convert(proto, verified, workspace)).converted:
                proto = conversion.model
                dump.graph("convert", normalise(proto, workspace).graph)
                before = Forecast(proto, inputs.shapes, workspace)
    targets = tuple(target.with_resident_weights(weight_bytes(proto)) for target in options.targets)
    policy = Policy(options.matmul, options.tf32, targets, inputs.cases)
    original = Original(proto, verified, workspace)
    with stage("prepare"):
        marked, faults = mend_original(original, inputs.shapes, is_hurried=measurer is None)
        if faults or original.has_foreign:  # The results of foreign nodes may now have types.
            before = Forecast(marked, inputs.shapes, workspace)
            given = given if conversion and conversion.converted else before
    original.notes += [*notes, *faults]
    known = measurer.measurements if measurer else Measurements(options, usable_gpu())
    models = original, marked, inputs, policy, before, given, conversion, inlined
    tools = known, measurer.tuner if measurer else None, measurer is not None
    return _Job(options, workspace, stage, dump, *models, *tools)


def _unproven_passes(prepared: Prepared, original: Original) -> Rejections:
    """The last intricate pass goes, until the rest can be shown to match."""
    tried = [r for r in prepared.rewrites if r.kept and r.source.is_intricate]
    shapes = prepared.facts.typical.shapes
    if not tried or (can_run(prepared.graph, shapes) and original.matches(prepared.proto)):
        return Rejections()
    reason = f"{tried[-1].detail}: the result could not be shown to match the original"
    return Rejections(passes={tried[-1].source.name: reason})


def _weaving(job: _Job, plan: Plan) -> Weaving:
    """What was measured on a GPU was woven for it."""
    options, policy = job.options, job.policy
    gpu, wanted = job.measurements.gpu, options.architectures
    arch = gpu.arch if gpu and gpu.arch in wanted else wanted[0] if len(wanted) == 1 else None
    targets, others = policy.targets, policy.cases[1:]
    return Weaving(plan.facts, options.strategy, wanted, arch, targets, others, options.preemptible)
