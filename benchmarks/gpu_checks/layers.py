"""The check that times single layers, as `optimize` stores them, beside the libraries' best."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import onnx

import onnxweave
from benchmarks.gpu_checks.device import Array, Device
from benchmarks.gpu_checks.layer_shapes import LAYERS, Layer
from benchmarks.gpu_checks.outcome import IN_DRAM, Finding, Outcome, Parts
from benchmarks.gpu_checks.race import Race
from benchmarks.gpu_checks.stored import Stored
from benchmarks.gpu_checks.target import Target
from benchmarks.gpu_checks.torch_layers import Rival, prepared
from onnxweave.cost import gpus
from onnxweave.model.workspace import temporary_workspace
from onnxweave.verification.runner import Runner

CHOSEN_FOR = "H100"  # On other GPUs, a layer may rightly get another kernel.


def parts(
    target: Target, layers: Sequence[Layer] = LAYERS, runs: int = 20, rounds: int = 20
) -> Parts:
    race = Race(target, Device(target), rounds, tf32=True)
    return {layer.name: partial(_timed, layer, race, runs) for layer in layers}


def options_for(layer: Layer, arch: str) -> dict[str, Any]:
    return {"matmul": "own", "arch": [arch], "dims": layer.dims, "tune_seconds": 0}


def expected_of(layer: Layer) -> Array:
    with temporary_workspace() as workspace:
        result: Array = Runner(layer.model(), workspace).run(layer.feeds)[0]
    return result


def _timed(layer: Layer, race: Race, runs: int) -> Outcome:
    """Untuned. A run is too short to time alone, so a graph has several, each with own weights."""
    gpu, target = race.target.gpu, race.target.modelled
    with tempfile.TemporaryDirectory(prefix="onnxweave-") as folder:
        original, fused, database = (Path(folder, name) for name in ("a.onnx", "b.onnx", "tuning"))
        onnx.save(layer.model(), original)
        onnxweave.optimize(original, fused, tuning_db=database, **options_for(layer, gpu.arch))
        try:
            stored = Stored.of(onnx.load(fused), layer.feeds)
        except onnxweave.Unsupported as error:
            return _not_reached(f"{layer.name}: {error}", target)
    weights = stored.inputs.keys() - layer.feeds.keys()
    with race.device.scope():
        ours = race.ours(stored.writer.finish(["y"]), stored.inputs, {}, runs, weights)
        ours = replace(ours, predicted_us=round(stored.microseconds(target), 3))
        rivals = {
            name: partial(_in_torch, layer, each, runs) for name, each in layer.rivals.items()
        }
        outcome = race.against_torch(layer.name, ours, rivals, expected_of(layer), [IN_DRAM])
    outcomes = [outcome]
    for feature in layer.features:
        subject = f"{layer.name}, reaches {feature.name}"
        reached = Outcome([Finding(subject, True, "by its stored launch plan")])
        outcomes.append(reached if feature.is_in(stored, target) else _not_reached(subject, target))
    return Outcome.joined(outcomes)


def _not_reached(subject: str, target: gpus.Target) -> Outcome:
    if target.name == CHOSEN_FOR:
        return Outcome([Finding(subject, False, "the planner chose another kernel")])
    return Outcome(skipped=[f"{subject}: the planner chose another kernel for this GPU"])


def _in_torch(layer: Layer, rival: Rival, runs: int) -> tuple[Callable[[], Any], Sequence[Array]]:
    *others, last = prepared(rival, layer.feeds, layer.constants, "cuda", runs)

    def forward() -> Any:
        for run in others:
            run()
        return last()

    return forward, ()
