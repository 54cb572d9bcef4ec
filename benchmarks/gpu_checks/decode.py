"""The check of a decoder's token: the launch plans that `optimize` stores, in one CUDA graph."""

from __future__ import annotations

import tempfile
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxweave
from benchmarks.decoding import PAST, PRESENT, Arrays, Layout
from benchmarks.gpu_checks.device import Device
from benchmarks.gpu_checks.outcome import IN_DRAM, Outcome, Parts
from benchmarks.gpu_checks.race import OURS, ROUNDS, TORCH_COMPILE, TORCH_GRAPH, Entrant, Race
from benchmarks.gpu_checks.stored import Stored
from benchmarks.gpu_checks.target import Target
from benchmarks.gpu_checks.torch_decoder import step_in_torch
from models.decoders import Decoder, write_decoder
from onnxweave.cuda.targets import capability
from onnxweave.measure.programs import Program
from onnxweave.weaver.early import FIRST_TARGET

SMOLLM2 = Decoder(30, 576, 1536, 9, 3, 64, 49152, 8192, is_tied=True)
CACHED = (128, 4096)
EARLY = "onnxweave with early launches"


def parts(
    target: Target,
    decoder: Decoder = SMOLLM2,
    lengths: tuple[int, ...] = CACHED,
    rounds: int = ROUNDS,
) -> Parts:
    race = Race(target, Device(target), rounds)
    fp16, int4 = _Token(race, decoder, "fp16"), _Token(race, replace(decoder, bits=4), "int4")
    pairs = (fp16, TORCH_GRAPH), (fp16, EARLY), (fp16, TORCH_COMPILE), (int4, EARLY)
    return {
        f"{token.subject(cached)}, against {rival}": partial(token.against, rival, cached)
        for token, rival in pairs
        for cached in lengths
    }


class _Token:
    def __init__(self, race: Race, decoder: Decoder, precision: str) -> None:
        self._race, self._decoder, self._precision = race, decoder, precision

    def subject(self, cached: int) -> str:
        return f"{self._precision} token on {cached}"

    def against(self, rival: str, cached: int) -> Outcome:
        race, feeds = self._race, self._feeds(cached)
        subject = f"{self.subject(cached)}, against {rival}"
        (expected,) = onnxweave.session(self._original, "cpu").run(["logits"], feeds)

        def in_torch() -> Any:
            forward = step_in_torch(onnx.load(self._original / "model.onnx"), feeds, "cuda")
            return forward, (feeds["input_ids"], np.array([cached]))

        entrants = {OURS: self._ours(feeds, is_early=False)}
        if rival != EARLY:
            return race.against_torch(
                subject, entrants[OURS], {rival: in_torch}, expected, [IN_DRAM]
            )
        if has_early := capability(race.target.gpu.arch) >= FIRST_TARGET:
            entrants[EARLY] = self._ours(feeds, is_early=True)
        outcome = race.run(subject, entrants, expected, [IN_DRAM])
        outcome.skipped += [] if has_early else [f"{EARLY}: they need sm_{FIRST_TARGET}"]
        return outcome

    @cached_property
    def _scratch(self) -> tempfile.TemporaryDirectory[str]:
        return tempfile.TemporaryDirectory(prefix="onnxweave-")

    @cached_property
    def _original(self) -> Path:
        return write_decoder(self._decoder, Path(self._scratch.name, "original")).parent

    def _feeds(self, cached: int) -> Arrays:
        layout, random = Layout(self._original), np.random.default_rng(cached)
        caches = {
            name: random.standard_normal(cache.shape, np.float32).astype(cache.dtype)
            for name, cache in layout.caches(cached + 1).items()
        }
        return {**layout.step([7], cached), **caches}

    def _ours(self, feeds: Arrays, is_early: bool) -> Entrant:
        """Untuned. A product that `optimize` left to cuBLAS could not be replayed."""
        path, target = self._original.with_name(f"early-{is_early}.onnx"), self._race.target
        if not path.exists():
            options: dict[str, Any] = {"arch": [target.gpu.arch], "early_launch": is_early}
            options |= {"tune_seconds": 0, "tuning_db": path.with_suffix(".sqlite")}
            onnxweave.optimize(self._original, path, matmul="own", **options)
        program, inputs, shared = _program(onnx.load(path), feeds)
        shapes = {name: array.shape for name, array in feeds.items()}
        predicted = onnxweave.estimate(path, arch=[target.gpu.arch], shapes=shapes)["microseconds"]
        return replace(self._race.ours(program, inputs, shared), predicted_us=predicted)


def _program(model: onnx.ModelProto, feeds: Arrays) -> tuple[Program, Arrays, dict[str, str]]:
    """With its inputs, and the buffers of the present, which are the past's."""
    writer = (stored := Stored.of(model, feeds)).writer
    pasts = (name for name in feeds if name.startswith(PAST))
    shared = {writer.tensors[name.replace(PAST, PRESENT)].name: name for name in pasts}
    return writer.finish(["logits"]), stored.inputs, shared
