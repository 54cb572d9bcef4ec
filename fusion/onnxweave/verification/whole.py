"""Checks a fused model against the original: its kernels on a device, its bodies on stock ORT."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import onnx

from onnxweave.errors import InvalidInput
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.workspace import Workspace
from onnxweave.parallel import in_parallel
from onnxweave.verification.compare import ALL_NOISE, Verdict
from onnxweave.verification.coverage import Sample, Sampler
from onnxweave.verification.probes import has_branches, with_branches
from onnxweave.verification.records import Comparison, Verification
from onnxweave.verification.reference import Reference
from onnxweave.verification.runner import Device, RunFailed, Runner, TooLong
from onnxweave.verification.samples import PLAIN, Feeds
from onnxweave.verification.tryout import too_long

_SOME_ELEMENTS = (
    "some elements miss the tolerance, and pass only because the original's own change too when"
    " its rounding does"
)


class Original(Sampler):
    """The original model, to compare others with."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Inputs,
        workspace: Workspace,
        other: onnx.ModelProto | None = None,
    ) -> None:
        super().__init__(model, inputs, workspace, other)
        self._names = [output.name for output in model.graph.output]
        self._references: dict[tuple[int, bool], Reference] = {}
        self._passed_over: dict[str, None] = {}
        self.last_runs: list[tuple[Feeds, list[Any]]] = []  # Of `check_kernels`, on plain samples.

    @property
    def unchecked(self) -> list[str]:
        return [*self.coverage.unchecked, *self._passed_over]

    def matches(self, other: onnx.ModelProto) -> bool:
        """Whether `other` can be shown to give the same results on stock ORT, to each element."""
        try:
            checks = self.check_kernels(other, None, may_be_chaotic=False)
            return self.coverage.is_enough and all(check["passed"] for check in checks)
        except InvalidInput:
            return False

    def check_kernels(
        self,
        fused: onnx.ModelProto,
        device: Device | None,
        always_tf32: bool = False,
        may_be_chaotic: bool = True,
    ) -> Iterator[Comparison]:
        """In a session without TF32, which only the kernels of format 1 may ignore."""
        self.last_runs = []
        for model, samples in self._forms(fused):
            runner = Runner(model, self.workspace, device)
            results = [*in_parallel(partial(_outcome, runner), samples, runner.runs_in_parallel)]
            runner.close()
            for sample, actual in zip(samples, results, strict=True):
                if sample.kind in PLAIN and not isinstance(actual, RunFailed):
                    self.last_runs.append((sample.feeds, actual))
                yield from self._judged(
                    "model", device, sample, actual, always_tf32, may_be_chaotic
                )

    def check_tf32(self, fused: onnx.ModelProto, device: Device) -> Iterator[Comparison]:
        """In a session with TF32. The harsher samples are about what the two forms share."""
        samples = [sample for sample in self.coverage.samples if sample.kind in PLAIN]
        runner = Runner(fused, self.workspace, device, tf32=True)
        results = [*in_parallel(partial(_outcome, runner), samples, runner.runs_in_parallel)]
        runner.close()
        for sample, actual in zip(samples, results, strict=True):
            yield from self._judged("model", device, sample, actual, tf32=True)

    def check_fallback(self, fused: onnx.ModelProto) -> Iterator[Comparison]:
        for model, samples in self._forms(fused):
            try:
                results = Runner(model, self.workspace).run_in_child([s.feeds for s in samples])
            except RunFailed as error:
                yield from self._judged("fallback", None, samples[0], error)
            else:
                for sample, actual in zip(samples, results, strict=True):
                    yield from self._judged("fallback", None, sample, actual)

    def _forms(self, fused: onnx.ModelProto) -> Iterator[tuple[onnx.ModelProto, list[Sample]]]:
        if unforced := [sample for sample in self.coverage.samples if not sample.forced]:
            yield fused, unforced
        for sample in (sample for sample in self.coverage.samples if sample.forced):
            if has_branches(fused, sample.forced):
                yield with_branches(fused, sample.forced), [sample]
            else:
                self._passed_over[f"{sample.kind} was not run: the fused model lacks it"] = None

    def _judged(
        self,
        subject: str,
        device: Device | None,
        sample: Sample,
        actual: Sequence[Any] | RunFailed,
        tf32: bool = False,
        may_be_chaotic: bool = True,
    ) -> Iterator[Comparison]:
        if (key := (id(sample.model), tf32)) not in self._references:
            self._references[key] = Reference(sample.model, self.workspace, tf32)
        judge, is_harsh = self._references[key], sample.kind not in PLAIN
        if isinstance(actual, RunFailed):
            verdict = Verdict(math.inf, problem=f"it did not run: {actual}")
        else:
            verdict = judge.judge(
                self._names, sample.feeds, sample.results, actual, may_be_chaotic, is_harsh
            )
        is_hidden = not verdict.problem and verdict.error <= verdict.tolerance
        if verdict.moved_weights and is_hidden and _SOME_ELEMENTS not in self.notes:
            self.notes.append(_SOME_ELEMENTS)
        check = judge.record(subject, device or "cpu", sample.kind, sample.feeds, verdict)
        if verdict.is_moot or (is_harsh and _drowns(check)):
            self._passed_over[f"with {sample.kind}, rounding decides the original's output"] = None
        else:
            yield check


def summarise(
    checks: Sequence[Comparison], device: str, unchecked: Sequence[str], notes: Sequence[str]
) -> Verification:
    errors = [check["relative_error"] for check in checks]
    return Verification(
        passed=bool(checks) and all(check["passed"] for check in checks),
        device=device,
        max_relative_error=None if None in errors else max(filter(None, errors), default=0.0),
        checks=list(checks),
        unchecked=list(unchecked),
        notes=[*notes, *_noise_note(checks)],
    )


def without_groups(check: Comparison) -> Comparison:
    """Where no group is checked, an error that drowns in the noise leaves nothing verified."""
    if not _drowns(check):
        return check
    problem = f"a relative error of {check['relative_error']:.2g} cannot be told from noise"
    return {**check, "passed": False, "problem": problem}


def _outcome(runner: Runner, sample: Sample) -> list[Any] | RunFailed:
    try:
        return runner.run(sample.feeds)
    except TooLong as error:
        raise InvalidInput(too_long("in the fused model", error)) from None
    except RunFailed as error:
        return error


def _drowns(check: Comparison) -> bool:
    is_over = (check["relative_error"] or 0) > check["tolerance"]
    return check["passed"] and is_over and check["noise_floor"] >= ALL_NOISE


def _noise_note(checks: Sequence[Comparison]) -> list[str]:
    whole = (c for c in checks if c["subject"] in ("model", "fallback") and c["sample"] in PLAIN)
    floors = [
        c["noise_floor"]
        for c in whole
        if c["passed"] and (c["relative_error"] or 0) > c["tolerance"]
    ]
    if not floors:
        return []
    outcome = (
        "so the model as a whole is held only to that noise"
        if max(floors) < ALL_NOISE
        else "so its output says little, and only the groups count as verified"
    )
    return [f"the original itself moves by {max(floors):.2g} when its rounding changes, {outcome}"]
