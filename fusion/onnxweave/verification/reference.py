"""The right answers for one model, against which others are judged."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxweave.model import protos
from onnxweave.model.normalise import normalise
from onnxweave.model.precision import rounded_throughout, uses_types
from onnxweave.model.workspace import Workspace
from onnxweave.verification.approximations import with_exact_sigmoids, with_other_approximations
from onnxweave.verification.compare import (
    HALF_TOLERANCE,
    Verdict,
    compare,
    differs_in_kind,
    differs_in_shape,
)
from onnxweave.verification.goals import compared_with
from onnxweave.verification.noise import nudged_feeds, nudged_models
from onnxweave.verification.records import Comparison
from onnxweave.verification.runner import RunFailed, Runner
from onnxweave.verification.samples import Feeds
from onnxweave.verification.tolerances import tolerances

_QUANTISERS = frozenset({"QuantizeLinear", "DynamicQuantizeLinear"})
_MOST_ROUNDS = 8
_TF32_ULP = 2.0**-10


class Reference:
    def __init__(
        self,
        model: onnx.ModelProto,
        workspace: Workspace,
        tf32: bool = False,
        trusts_optimiser: bool = True,
    ) -> None:
        """`tf32`: whether what is judged rounds to TF32, which has the mantissa of fp16."""
        self._trusts_optimiser = trusts_optimiser
        self.runner = Runner(model, workspace)
        self._model, self._workspace, self._tf32 = model, workspace, tf32
        self._rounding = _TF32_ULP * tf32  # Of what is judged, if that is coarser than the types.

    def judge(
        self,
        names: Sequence[str],
        feeds: Feeds,
        expected: Sequence[Any],
        actual: Sequence[Any],
        may_be_chaotic: bool = False,
        is_harsh: bool = False,
    ) -> Verdict:
        """`may_be_chaotic` is for the final check of a whole model, never a group or a rewrite.

        A sample `is_harsh` if it was made to reach far outside the model's usual values.
        """
        near: list[list[Any]] = []
        far: list[list[Any]] = []

        def compared(chaotic: bool = False) -> Verdict:
            return compare(names, actual, expected, self._tolerances, near, chaotic, far, is_harsh)

        def needs_far(verdict: Verdict) -> bool:
            return bool(verdict.problem) and (verdict.is_small or is_harsh)

        if not ((verdict := compared()).problem or self._is_quantised()):
            return verdict
        # Reruns keep only the outputs that need them, or they would hold many copies of a cache.
        kept = range(len(names)) if is_harsh or self._is_quantised() else verdict.failed

        def lean(runs: Iterable[list[Any]]) -> list[list[Any]]:
            return [
                [run[n] if n in kept else own for n, own in enumerate(expected)] for run in runs
            ]

        rng, step = np.random.default_rng(0), max(self._tolerances)
        if verdict.is_small and may_be_chaotic and not is_harsh:
            # So it is with most logits, and a few of the reruns that would come last settle it.
            for run in self._of_nudged_models(feeds, np.random.default_rng(1), step):
                far += lean([run])
                if not (verdict := compared()).problem:
                    return verdict
            far.clear()
        near += self._optimised(feeds)
        for directions in [[-1, 1]] + [[-1, 0, 1]] * (_MOST_ROUNDS - 1):
            near += lean(self._on_nudged_feeds(feeds, rng, directions, self._rounding))
            if not (verdict := compared()).is_discrete:
                break  # Only an integer must meet its very value in a neighbour.
        if verdict.problem and (exact := with_exact_sigmoids(self._model, feeds, self._workspace)):
            near += lean(exact)
            verdict = compared()
        if needs_far(verdict):
            far += lean(self._on_nudged_feeds(feeds, rng, [-1, 1], step))
            verdict = compared()
        self.runner.close()
        if verdict.problem and may_be_chaotic:
            near += lean(self._of_nudged_models(feeds, rng, self._rounding))
            verdict = replace(compared(chaotic=True), moved_weights=True)
        if needs_far(verdict) and (may_be_chaotic or not far):
            far += lean(self._of_nudged_models(feeds, rng, step))
            verdict = compared(may_be_chaotic)
        if self._tf32 and differs_in_shape(actual, expected):  # Such as a duration, rounded up.
            is_moot = any(differs_in_shape(run, expected) for run in near)
            return Verdict(is_moot=True) if is_moot else verdict
        if not (verdict.problem and is_harsh):
            return verdict
        far += self._with_every_rounding(feeds)
        plain, *others = with_other_approximations(self._model, feeds, self._workspace) or [[]]
        far += others
        pairs = [*((run, expected) for run in near), *((run, plain) for run in others)]
        if (verdict := compared(may_be_chaotic)).problem and any(
            differs_in_kind(*p) for p in pairs
        ):
            return Verdict(is_moot=True)
        return verdict

    def record(
        self, subject: str, device: str, sample: str, feeds: Feeds, verdict: Verdict
    ) -> Comparison:
        return Comparison(
            subject=subject,
            device=device,
            sample=sample,
            shapes={name: list(array.shape) for name, array in feeds.items()},
            relative_error=verdict.error if math.isfinite(verdict.error) else None,
            tolerance=verdict.tolerance or max(self._tolerances),
            noise_floor=verdict.noise_floor if math.isfinite(verdict.noise_floor) else 1.0,
            passed=not verdict.problem,
            problem=verdict.problem,
            tf32=self._tf32,
        )

    @functools.cached_property
    def _tolerances(self) -> list[float]:
        if self._tf32:
            return [HALF_TOLERANCE] * len(self._model.graph.output)
        return tolerances(self._model, self._workspace)

    @functools.cached_property
    def _exact(self) -> dict[str, list[float]]:
        inputs = normalise(self._model, self._workspace).graph.inputs
        return {str(value.name): compared_with(value) for value in inputs}

    def _on_nudged_feeds(
        self, feeds: Feeds, rng: np.random.Generator, directions: Sequence[int], step: float = 0.0
    ) -> Iterator[list[Any]]:
        narrow = self.runner.bfloat16_inputs
        for nudged in nudged_feeds(feeds, narrow, self._exact, rng, directions, step):
            with suppress(RunFailed):
                yield self.runner.run(nudged)

    def _of_nudged_models(
        self, feeds: Feeds, rng: np.random.Generator, step: float = 0.0
    ) -> Iterator[list[Any]]:
        for model in nudged_models(self._model, self._workspace, rng, step):
            with suppress(RunFailed):
                yield Runner(model, self._workspace).run(feeds)

    def _with_every_rounding(self, feeds: Feeds) -> Iterator[list[Any]]:
        if uses_types(self._model, [onnx.TensorProto.FLOAT16]):
            model = rounded_throughout(self._model, self._workspace)
            wide = {n: a.astype(np.float32) for n, a in feeds.items() if a.dtype == np.float16}
            with suppress(RunFailed):
                yield Runner(model, self._workspace).run({**feeds, **wide})

    def _is_quantised(self) -> bool:
        return any(node.op_type in _QUANTISERS for node in protos.all_nodes(self._model))

    def _optimised(self, feeds: Feeds) -> Iterator[list[Any]]:
        # Other models get no credit for what ORT's optimiser gets wrong.
        if self._trusts_optimiser and self._is_quantised():
            with suppress(RunFailed):
                yield Runner(self._model, self._workspace, optimised=True).run(feeds)
