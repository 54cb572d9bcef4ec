"""The stages from a model to its fused form. docs/design.md explains each."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from onnxweave.build import kernels as build
from onnxweave.build.inject import Call, inject
from onnxweave.cuda.driver import again_without_a_failing_gpu, gpu_obstacle, usable_gpu
from onnxweave.errors import Error, Unsupported
from onnxweave.kernels.matrix.precision import uses_tf32
from onnxweave.measure.bench import Bench
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import Measurer, ModelTiming
from onnxweave.model.input_shapes import Inputs, resolve_inputs
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.save import FilePath, check_outputs, save
from onnxweave.model.workspace import Workspace, temporary_workspace
from onnxweave.options import Options
from onnxweave.planner.fusion import Fusion
from onnxweave.planner.regions import Site
from onnxweave.planning import Planner
from onnxweave.progress import Progress, Stages
from onnxweave.report import compose
from onnxweave.report.schema import Report
from onnxweave.tuning import Database
from onnxweave.verification.groups import Unchecked, check_groups
from onnxweave.verification.interface import check_interface, frozen_shapes
from onnxweave.verification.records import Comparison, Verification
from onnxweave.verification.runner import Device
from onnxweave.verification.whole import Original, summarise, without_groups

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
_ON_A_GPU = ("measure", "bench")


@again_without_a_failing_gpu
def optimize(
    model: FilePath, output: FilePath, *, progress: OnProgress = None, **options: Any
) -> Report:
    """Writes the fused form of `model` to `output`, once it is verified. See `Options`."""
    chosen, target = _options(options), Path(output)
    others = [Database(chosen.tuning_db).path, *map(Path, filter(None, [chosen.inputs]))]
    with temporary_workspace() as workspace, Measurer(chosen, workspace) as measurer:
        stage = _stages([s for s in _SHARES if measurer.tuner or s not in _ON_A_GPU], progress)
        with stage("load"):
            check_outputs(model, target, others=others)
            loaded = load(Path(model), workspace)
        planner = Planner(
            loaded.proto, chosen, measurer.measurements, measurer.tuner, workspace, stage
        )
        original = planner.original
        fusion, built, calls, checks, unchecked = _checked_groups(planner, workspace, stage)
        with stage("verify"):
            prepared, tf32 = (
                planner.prepared,
                any(uses_tf32(s.region) for s in fusion.sites.values()),
            )
            fused = inject(prepared.proto, calls, prepared.facts)
            check_interface(loaded.proto, fused)
            checks += original.check_kernels(fused, _device(), tf32)
            checks += original.check_fallback(fused)
            if failed := [check for check in checks if not check["passed"]]:
                raise Error(f"the fused model failed its check: {compose.failure(failed[0])}")
        outcome = measurer.judge(loaded.proto, fused, original.samples, stage)
        with stage("inject"):
            better = loaded.proto if outcome.keeps_original else fused
            needed = [Path(model), *loaded.data_files, *others]
            save(better, workspace, target, needed, external=bool(loaded.data_files))
        notes = [*_gpu_notes(), *original.notes, *planner.notes]
        verification = summarise(checks, _device_name(), [*original.unchecked, *unchecked], notes)
        return compose.report(
            Path(model), planner, fusion, built, verification, outcome, stage.seconds
        )


def analyze(model: FilePath, *, progress: OnProgress = None, **options: Any) -> Report:
    """The plan that `optimize` would start from, with its reasons. Nothing is compiled or timed."""
    chosen, stage = _options(options), _stages(("load", "prepare", "plan"), progress)
    with temporary_workspace() as workspace:
        with stage("load"):
            proto = load(Path(model), workspace).proto
        planner = Planner(proto, chosen, Measurements(chosen, usable_gpu()), None, workspace, stage)
        fusion = planner.plan()
        outcome = ModelTiming(obstacle=gpu_obstacle() or "analyze times nothing")
        return compose.report(Path(model), planner, fusion, {}, None, outcome, stage.seconds)


@again_without_a_failing_gpu
def verify(
    original: FilePath, fused: FilePath, *, progress: OnProgress = None, **options: Any
) -> Verification:
    """Compares two models: `fused` with its kernels, and on stock ORT. Look at `passed`."""
    chosen, stage = _options(options), _stages(("load", "verify"), progress)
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
    chosen, stage = _options({"tf32": True, **options}), _stages(("load", "bench"), progress)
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
        options = dataclasses.replace(options, shapes={**frozen, **options.shapes}, static=True)
    return first, second, resolve_inputs(normalise(first, workspace).graph, options)


def _runnable(original: Original) -> Original:
    if not original.samples:
        raise Unsupported(original.notes[0])
    return original


def _checked_groups(
    planner: Planner, workspace: Workspace, stage: Stages
) -> tuple[Fusion, dict[str, build.Built], list[Call], list[Comparison], list[str]]:
    """A group that cannot be built, or fails its check, is taken out and the rest replanned."""
    with stage("prepare"):
        samples = planner.original.samples
    while True:
        fusion, checks, unchecked = planner.plan(), list[Comparison](), list[str]()
        sites = planner.tuned(fusion.sites)
        built, faults = _build(fusion.sites, sites, planner, stage)
        if not faults:
            with stage("verify"):
                calls, prepared = _calls(sites, built), planner.prepared
                found = check_groups(
                    prepared.proto, calls, prepared.facts, samples, workspace, _device()
                )
                checks, unchecked, faults = _sorted_out(
                    stage.each(found, len(calls) * (len(samples) + 2))
                )
        if not faults:
            return fusion, built, calls, checks, unchecked
        planner.exclude(faults, fusion.sites)


def _build(
    sites: Mapping[str, Site], tuned: Mapping[str, Site], planner: Planner, stage: Stages
) -> tuple[dict[str, build.Built], dict[str, Error]]:
    """The code of each group, or why it has none. Equal regions are built once."""
    strategy, targets = planner.options.strategy, planner.options.arch
    gpu = planner.measurements.gpu  # What was measured on it was woven for it.
    arch = gpu.arch if gpu and gpu.arch in targets else targets[0] if len(targets) == 1 else None
    results: dict[str, Any] = {site.kind: tuned[name].region for name, site in sites.items()}
    settings = {site.kind: planner.measurements.setting(site) for site in sites.values()}
    regions = dict(results)

    def weave(generated: list[list[build.Generated]], kind: str) -> list[list[build.Woven]]:
        woven = build.weave(generated, strategy, settings[kind], arch)
        if planner.options.preemptible:
            return build.with_preemptible(woven, regions[kind], arch)
        return woven

    steps: Sequence[tuple[str, Callable[[Any, str], Any]]] = (
        ("generate", lambda region, _: build.generate(region)),
        ("weave", weave),
        ("assemble", lambda woven, _: build.assemble_all(woven, targets)),
    )
    for name, step in steps:
        with stage(name):
            for key, result in stage.each(results.items(), len(results)):
                try:
                    if not isinstance(result, Error):
                        results[key] = step(result, key)
                except Error as error:
                    results[key] = error
    by_group = {name: results[site.kind] for name, site in sites.items()}
    faults = {name: result for name, result in by_group.items() if isinstance(result, Error)}
    return {name: result for name, result in by_group.items() if name not in faults}, faults


def _calls(sites: Mapping[str, Site], built: Mapping[str, build.Built]) -> list[Call]:
    return [
        Call(name, site, built[name].code, build.launch_plan(site, built[name].launches))
        for name, site in sites.items()
    ]


def _sorted_out(
    results: Iterable[Comparison | Unchecked],
) -> tuple[list[Comparison], list[str], dict[str, Error]]:
    checks: list[Comparison] = []
    unchecked: list[str] = []
    faults: dict[str, Error] = {}
    for result in results:
        if isinstance(result, Unchecked) and result.stays_fused:
            unchecked.append(f"{result.group}: {result.reason}")
        elif isinstance(result, Unchecked):
            faults.setdefault(result.group, Unsupported(result.reason))
        elif result["passed"]:
            checks.append(result)
        else:
            faults[result["subject"]] = Error(compose.problem(result))
    return checks, unchecked, faults


def _options(keywords: Mapping[str, Any]) -> Options:
    options = Options.from_keywords(keywords)
    return dataclasses.replace(options, arch=options.architectures)


def _stages(names: Iterable[str], progress: OnProgress) -> Stages:
    return Stages({name: _SHARES[name] for name in names}, progress)


def _device() -> Device:
    return "gpu" if usable_gpu() else "emulator"


def _device_name() -> str:
    return gpu.name if (gpu := usable_gpu()) else "emulator"


def _gpu_notes() -> list[str]:
    return [f"checked in the emulator: {obstacle}"] if (obstacle := gpu_obstacle()) else []
