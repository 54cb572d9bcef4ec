"""The check that times fused against unfused kernels, inside CUDA graphs."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

import onnx

from benchmarks.gpu_checks.compare import as_original, close, identical
from benchmarks.gpu_checks.device import Call, Device
from benchmarks.gpu_checks.outcome import Outcome, Parts, Timing
from benchmarks.gpu_checks.samples import sample_models
from benchmarks.gpu_checks.target import Target
from benchmarks.gpu_checks.workloads import MEMBERS, UNFUSED, Workload, workload
from onnxweave.errors import Unsupported
from onnxweave.measure.timing import samples_in_turn

ROWS = (128, 2048, 32768)  # Tensors of 0.2, 3 and 50 MB, for rows of 384 floats.
REPEATS = 100
WARM_UP_ROUNDS = 3
ROUNDS = 20


def parts(target: Target) -> Parts:
    def run(model: onnx.ModelProto, rows: int) -> Outcome:
        return time_workloads(device, [workload(model, rows)])

    device = Device(target)
    return {
        f"{model.graph.name}, {rows} rows": partial(run, model, rows)
        for rows in ROWS
        for model in sample_models()
    }


def time_workloads(
    device: Device, workloads: Iterable[Workload], repeats: int = REPEATS, rounds: int = ROUNDS
) -> Outcome:
    """Every form of every workload takes turns with the others."""
    outcome = Outcome()
    forms = [
        (work.name, name, calls)
        for work in workloads
        for name, calls in _correct_forms(device, work, outcome).items()
    ]
    timers = [device.capture(calls, repeats) for *_, calls in forms]
    samples = samples_in_turn(timers, WARM_UP_ROUNDS, rounds)
    for (subject, name, calls), times in zip(forms, samples, strict=True):
        outcome.timings.append(Timing.of(subject, name, len(calls), times))
    device.free_buffers()
    return outcome


def _correct_forms(device: Device, work: Workload, outcome: Outcome) -> dict[str, list[Call]]:
    """Those with the right results. The time of a wrong kernel means nothing."""
    forms = {MEMBERS: work.forms[MEMBERS]()}
    expected = device.run(forms[MEMBERS], work.outputs)
    outcome.findings.append(as_original(f"{work.name}, {MEMBERS}", expected, work.expected))
    if not outcome.findings[-1].passed:
        return {}
    for name in [name for name in work.forms if name != MEMBERS]:
        subject = f"{work.name}, {name}"
        try:
            calls = work.forms[name]()
        except Unsupported as refusal:
            outcome.skipped.append(f"{subject}: {refusal}")
            continue
        # Unfused kernels round a half-precision value between operators; a chain does not.
        compare = close if name == UNFUSED else identical
        outcome.findings.append(compare(subject, device.run(calls, work.outputs), expected))
        if outcome.findings[-1].passed:
            forms[name] = calls
    return forms
