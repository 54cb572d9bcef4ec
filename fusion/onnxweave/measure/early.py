"""Programmatic dependent launch: tried on the GPU for each distinct call, and kept where it won."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx

from onnxweave.analysis.weights import is_weight
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.early import after_late_writer, started_early
from onnxweave.cuda.driver import raise_if_gpu_failed
from onnxweave.cuda.stream import Array
from onnxweave.cuda.targets import capability
from onnxweave.errors import Error
from onnxweave.measure.gpu_process import Failed, GpuProcess
from onnxweave.measure.inputs import store
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.programs import Program, ProgramWriter
from onnxweave.measure.replay import results_of, times_of
from onnxweave.model.workspace import Workspace
from onnxweave.tuning.records import Record
from onnxweave.verification.intermediates import real_inputs, with_weights
from onnxweave.verification.runner import RunFailed
from onnxweave.verification.samples import Feeds
from onnxweave.weaver.early import FIRST_TARGET

_RIVAL = "the same kernels, each launched when the last has ended"


def with_early_starts(
    calls: Sequence[BuiltCall], measurements: Measurements, forced: bool | None
) -> tuple[BuiltCall, ...]:
    won = {
        call.name
        for call in _beside_another(calls)
        if (record := measurements.find(_kind(call))) and record.wins
    }
    return tuple(
        started_early(call) if (call.name in won if forced is None else forced) else call
        for call in calls
    )


def try_early_starts(
    calls: Sequence[BuiltCall],
    model: onnx.ModelProto,
    feeds: Feeds,
    process: GpuProcess,
    measurements: Measurements,
    workspace: Workspace,
) -> None:
    """Only on the inputs that a call gets from `feeds`: made-up lengths would be out of range."""
    if capability(process.setup.gpu.arch) < FIRST_TARGET:
        return
    distinct = {_kind(call): call for call in reversed(_beside_another(calls))}
    new = [call for kind, call in distinct.items() if not _is_settled(kind, measurements)]
    with suppress(RunFailed):
        for call, given in real_inputs(model, new, feeds, workspace) if new else ():
            arrays = zip(call.inputs, with_weights(call, given).values(), strict=True)
            inputs = {str(v.name): np.asarray(a, call.types[v].dtype.numpy()) for v, a in arrays}
            if found := _tried(call, inputs, process, workspace):
                heading = measurements.heading(call.sites[call.main], _kind(call))
                heading["subject"] = f"an early launch of {heading['subject']}"
                is_hardware = process.setup.is_hardware
                measurements.add(Record(**heading, **found, is_hardware=is_hardware))


def _is_settled(kind: str, measurements: Measurements) -> bool:
    """An earlier job's failure may have been the machine's."""
    record = measurements.find(kind)
    return bool(record and (record.rival_us is not None or record.key in measurements.fresh))


def _tried(
    call: BuiltCall, inputs: dict[str, Array], process: GpuProcess, workspace: Workspace
) -> dict[str, Any] | None:
    """A record's findings. None if the call leaves these inputs to ORT's operators.

    Repeated in a graph, the call follows itself, and so stands for its neighbours in the model.
    """

    def program(form: BuiltCall) -> Program:
        writer, outputs = ProgramWriter(inputs), [str(value.name) for value in form.outputs]
        writer.call(form.plan, form.code.image, list(inputs), outputs)
        return writer.finish(outputs)

    try:
        plain = program(call)
    except Error:
        return None
    file, seconds = store(inputs, workspace), 2 * process.setup.patience_seconds
    found: dict[str, Any] = {"setting": {}, "tried": 2, "tune_seconds": 0, "wins": False}
    try:
        early = started_early(call)
        expected, actual = (
            [array.tobytes() for array in process.run(seconds, results_of, file, one)]
            for one in (plain, program(after_late_writer(early)))
        )
        if actual != expected:
            raise Failed("its results changed")
        ours, theirs = process.run(seconds, times_of, file, [program(early), plain])
    except Error as error:
        raise_if_gpu_failed(error)
        rival = f"none was timed, because the early launch failed: {workspace.tidy(error)}"
        return {**found, "median_us": 0, "gain": 1, "rival": rival, "rival_us": None}
    finally:
        file.unlink()
    times = {"median_us": ours.median, "rival_us": theirs.median, "wins": ours.beats(theirs)}
    return {**found, **times, "gain": theirs.median / (ours.median or 1), "rival": _RIVAL}


def _beside_another(calls: Sequence[BuiltCall]) -> list[BuiltCall]:
    """What ORT's kernels do beside an early one has not been timed."""
    read = {value for call in calls for value in call.inputs}
    made = {value for call in calls for value in call.outputs}
    return [c for c in calls if not (read.isdisjoint(c.outputs) and made.isdisjoint(c.inputs))]


def _kind(call: BuiltCall) -> str:
    sites = [(site.kind, sorted(site.setting.items())) for site in call.sites]
    return f"early {sites} {list(map(is_weight, call.inputs))}"
