"""What a job's measurements come to, in the report's words."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from onnxweave.build.compiled import BuiltCall
from onnxweave.build.early import starts_early
from onnxweave.measure.bench import BenchRow
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import ModelTiming
from onnxweave.report.schema import Measured, Tuning
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.wording import counted


def tuning_report(
    calls: Sequence[BuiltCall], measurements: Measurements, timing: ModelTiming
) -> Tuning:
    names: dict[str, list[str]] = defaultdict(list)
    for call in calls:
        names[call.sites[0].kind].append(call.name)
    kernels = [
        Measured(
            groups=[] if timing.keeps_original else groups,
            subject=record.subject,
            setting=record.setting,
            tried=record.tried,
            median_us=round(record.median_us, 3),
            gain=round(record.gain, 3),
            rival=record.rival,
            rival_us=None if record.rival_us is None else round(record.rival_us, 3),
            from_database=record.key not in measurements.fresh,
        )
        for kind, groups in names.items()
        if (record := measurements.find(kind)) and record.is_hardware
    ]
    timed = [row for row in timing.bench["rows"] if row["runs"]] if timing.bench else []
    gpu = measurements.gpu.name if measurements.gpu and (kernels or timed) else None
    early = 0 if timing.keeps_original else sum(map(starts_early, calls))
    sentences = [
        _of_kernels(kernels, len(names), gpu),
        f"From sm_90 on, the launches of {counted(early, 'group')} start early." * bool(early),
        _of_model(timing, timed),
        *(f"Note: {note}." for note in measurements.notes),
    ]
    return Tuning(
        basis="measured" if gpu else "estimated",
        statement=" ".join(filter(None, sentences)),
        gpu=gpu,
        kept_original=timing.keeps_original,
        kernels=kernels,
    )


def _of_kernels(kernels: Sequence[Measured], count: int, gpu: str | None) -> str:
    if not kernels:
        return "No kernel was timed, so every choice is estimated." if count else ""
    stored = sum(kernel["from_database"] for kernel in kernels)
    text = f"{len(kernels)} of {count} kernels were measured on {gpu}"
    text += f" ({stored} by earlier jobs)" if stored else ""
    text += "; the choices for the others are estimated." if len(kernels) < count else "."
    compared = [kernel for kernel in kernels if kernel["rival_us"] is not None]
    if rivals := dict.fromkeys(kernel["rival"] for kernel in compared):
        text += f" {len(compared)} were compared with {' or '.join(rivals)}."
    if unopposed := len(kernels) - len(compared):
        text += f" {unopposed} had no rival that could be timed."
    return text


def _of_model(timing: ModelTiming, timed: Sequence[BenchRow]) -> str:
    medians = {
        (row["model"], row["cuda_graph"]): row["p50_ms"]
        for row in timed
        if row["provider"] == CUDA_PROVIDER
    }
    changes = [
        f"{medians['original', graph]:.3f} ms became "
        + (f"{medians['fused', graph]:.3f} ms" if ("fused", graph) in medians else "a failure")
        + f" {'with' if graph else 'without'} CUDA graphs"
        for graph in (True, False)
        if ("original", graph) in medians
    ]
    figures = f": {', and '.join(changes)}" if changes else ""
    if timing.keeps_original:
        return f"Fusing did not make the whole model faster{figures}. The output is {timing.rival}."
    if changes:
        than = f" than {timing.rival}" if timing.against_given else ""
        return f"The whole model is faster{than}{figures}."
    return f"The whole model was not timed, because {timing.obstacle}."
