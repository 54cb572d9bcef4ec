"""What this machine lets a job measure: nothing, kernels, or whole models too."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Self

import onnx

from onnxweave.cuda.driver import gpu_obstacle
from onnxweave.errors import Unsupported
from onnxweave.graph.workspace import Workspace
from onnxweave.measure import rig
from onnxweave.measure.bench import described, every_mode, fused_is_better, race
from onnxweave.measure.knowledge import Knowledge
from onnxweave.measure.lab import Failed, Lab
from onnxweave.measure.outcome import Outcome
from onnxweave.measure.replay import has_blas
from onnxweave.measure.rivals import rival_for
from onnxweave.measure.sessions import TENSORRT_PROVIDER, obstacle_to
from onnxweave.measure.tuner import Tuner
from onnxweave.options import Options
from onnxweave.progress import Stages
from onnxweave.report import Bench
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.verification.coverage import Sample
from onnxweave.verification.samples import Feeds

_PROBE_SECONDS = 120


class Facility:
    def __init__(self, options: Options, workspace: Workspace) -> None:
        self._options, self._workspace = options, workspace
        self._lab = Lab(found) if (found := rig.local_rig()) else None
        self._obstacle = ""  # Why no kernel is timed.

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._lab:
            self._lab.stop()

    @functools.cached_property
    def knowledge(self) -> Knowledge:
        return Knowledge(self._options, self._lab.rig.gpu if self._lab else None)

    @functools.cached_property
    def tuner(self) -> Tuner | None:
        lab, options = self._lab, self._options
        if not lab:
            self._obstacle = gpu_obstacle() or "this machine has no GPU"
        elif lab.rig.gpu.arch not in options.arch:
            self._obstacle = f"this machine's GPU, {lab.rig.gpu.arch}, is not a target"
        elif not options.tune_seconds:
            self._obstacle = "--tune-seconds is 0"
        else:
            try:
                rival = rival_for(not self._cuda_obstacle, lab.run(_PROBE_SECONDS, has_blas))
            except Failed as error:
                self._obstacle = f"the GPU could not be used: {error}"
            else:
                return Tuner(lab, rival, self.knowledge, options, self._workspace)
        return None

    def require_cuda(self) -> None:
        if not self._lab:
            cause = gpu_obstacle() or "no GPU with a driver was found"
            raise Unsupported(f"bench needs an NVIDIA GPU, but {cause}")
        if self._cuda_obstacle:
            raise Unsupported(f"bench needs the CUDA provider, but {self._cuda_obstacle}")

    def bench(
        self, original: onnx.ModelProto, fused: onnx.ModelProto, feeds: Feeds, tf32: bool = True
    ) -> tuple[Bench, bool | None]:
        """The times, and whether the fused model is the better one."""
        assert self._lab
        first, second = map(self._workspace.write, (original, fused))
        has_tensorrt = not self._obstacle_to(TENSORRT_PROVIDER)
        modes = every_mode([CUDA_PROVIDER, *[TENSORRT_PROVIDER] * has_tensorrt], tf32)
        races = race(self._lab, first, second, feeds, modes, self._workspace)
        return described(races, self._lab, feeds), fused_is_better(races)

    def judge(
        self,
        original: onnx.ModelProto,
        fused: onnx.ModelProto,
        samples: Sequence[Sample],
        stage: Stages,
    ) -> Outcome:
        if not self.tuner:
            return Outcome(obstacle=self._obstacle)
        if self._cuda_obstacle:
            return Outcome(obstacle=self._cuda_obstacle)
        if not samples:
            return Outcome(obstacle="ONNX Runtime lacks one of its operators")
        with stage("bench"):
            bench, is_better = self.bench(original, fused, samples[0].feeds)
        if is_better is None:
            return Outcome(bench, obstacle="the original did not run on the CUDA provider")
        return Outcome(bench, not is_better, obstacle="this is not a GPU")

    @functools.cached_property
    def _cuda_obstacle(self) -> str:
        return self._obstacle_to(CUDA_PROVIDER)

    def _obstacle_to(self, provider: str) -> str:
        assert self._lab
        try:
            return self._lab.run(_PROBE_SECONDS, obstacle_to, provider)
        except Failed as error:
            return f"ONNX Runtime's {provider} did not start: {error}"
