"""What this machine lets a job measure: nothing, kernels, or whole models too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import onnx

from onnxweave.cuda.driver import gpu_obstacle
from onnxweave.errors import Unsupported
from onnxweave.measure import timing_setup
from onnxweave.measure.bench import (
    Bench,
    described,
    every_mode,
    fused_is_better,
    race,
    shared_caches,
)
from onnxweave.measure.gpu_process import Failed, GpuProcess
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.replay import has_blas
from onnxweave.measure.rivals import rival_for
from onnxweave.measure.sessions import TENSORRT_PROVIDER, Entrant, obstacle_to
from onnxweave.measure.tuner import Tuner
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.progress import Stages
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.verification.coverage import Sample
from onnxweave.wording import option

_PROBE_SECONDS = 120


@dataclass(frozen=True)
class ModelTiming:
    bench: Bench | None = None
    keeps_original: bool = False
    obstacle: str = ""  # Shown if the two models were not compared.
    against_given: Bench | None = None  # The output's race with fp32, if `bench` is with fp16.

    @property
    def rival(self) -> str:
        return "the unfused fp16 model" if self.against_given else "the original"


class Measurer:
    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._options, self._workspace = options, workspace
        self._process = GpuProcess(found) if (found := timing_setup.local_setup()) else None
        self._obstacle = ""  # Why no kernel is timed.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._process:
            self._process.stop()

    @functools.cached_property
    def measurements(self) -> Measurements:
        return Measurements(self._options, self._process.setup.gpu if self._process else None)

    @functools.cached_property
    def tuner(self) -> Tuner | None:
        process, options = self._process, self._options
        if not process:
            self._obstacle = gpu_obstacle() or "this machine has no GPU"
        elif process.setup.gpu.arch not in options.architectures:
            self._obstacle = f"this machine's GPU, {process.setup.gpu.arch}, is not a target"
        elif not options.tune_seconds:
            self._obstacle = f"{option('tune_seconds')} is 0"
        else:
            try:
                rival = rival_for(not self._cuda_obstacle, process.run(_PROBE_SECONDS, has_blas))
            except Failed as error:
                self._obstacle = f"the GPU could not be used: {error}"
            else:
                return Tuner(process, rival, self.measurements, options, self._workspace)
        return None

    def require_cuda(self) -> None:
        if not self._process:
            cause = gpu_obstacle() or "no GPU with a driver was found"
            raise Unsupported(f"bench needs an NVIDIA GPU, but {cause}")
        if self._cuda_obstacle:
            raise Unsupported(f"bench needs the CUDA provider, but {self._cuda_obstacle}")

    def bench(
        self, original: onnx.ModelProto, fused: onnx.ModelProto, sample: Sample, tf32: bool = True
    ) -> tuple[Bench, bool | None]:
        """The times, and whether the fused model is the better one."""
        assert self._process
        first, second = map(self._workspace.write, (original, fused))
        has_tensorrt = not self._obstacle_to(TENSORRT_PROVIDER)
        modes = every_mode([CUDA_PROVIDER, *[TENSORRT_PROVIDER] * has_tensorrt], tf32)
        feeds, caches = sample.feeds, shared_caches(original, sample)
        entrants = Entrant(first, False, caches), Entrant(second, True, caches)
        races = race(self._process, entrants, feeds, modes, self._workspace)
        return described(races, self._process, feeds), fused_is_better(races)

    def judge(
        self,
        original: onnx.ModelProto,
        fused: onnx.ModelProto,
        samples: Sequence[Sample],
        stage: Stages,
        given: onnx.ModelProto,
    ) -> ModelTiming:
        """`original` is what was fused: the `given` model, or its conversion."""
        if not self.tuner:
            return ModelTiming(obstacle=self._obstacle)
        if self._cuda_obstacle:
            return ModelTiming(obstacle=self._cuda_obstacle)
        if not samples:
            return ModelTiming(obstacle="ONNX Runtime lacks one of its operators")
        with stage("bench"):
            bench, is_better = self.bench(original, fused, samples[0])
            output = original if is_better is False else fused
            second = None if given is original else self.bench(given, output, samples[0])[0]
        if is_better is None:
            return ModelTiming(
                bench, False, "the original did not run on the CUDA provider", second
            )
        return ModelTiming(bench, not is_better, "this is not a GPU", second)

    @functools.cached_property
    def _cuda_obstacle(self) -> str:
        return self._obstacle_to(CUDA_PROVIDER)

    def _obstacle_to(self, provider: str) -> str:
        assert self._process
        try:
            return self._process.run(_PROBE_SECONDS, obstacle_to, provider)
        except Failed as error:
            return f"ONNX Runtime's {provider} did not start: {error}"
