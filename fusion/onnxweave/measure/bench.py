"""Times an original and a fused model side by side, and says which is better."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypedDict

import onnx

from onnxweave.cuda.stream import Array
from onnxweave.measure.gpu_process import Failed, GpuProcess
from onnxweave.measure.inputs import store
from onnxweave.measure.sessions import Entrant, Mode, model_times
from onnxweave.measure.timing import Timing
from onnxweave.model.workspace import Workspace
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from onnxweave.verification.coverage import Sample

_PATIENCE_SECONDS = 1800  # TensorRT can take many minutes to build an engine.


class BenchRow(TypedDict):
    model: str  # "original" or "fused".
    provider: str
    cuda_graph: bool
    p50_ms: float | None
    p99_ms: float | None
    runs: int
    problem: str | None  # Why there is no time.


class Bench(TypedDict):
    """Every time in it was measured."""

    gpu: str
    onnxruntime: str
    shapes: dict[str, list[int]]
    tf32: bool  # Whether the provider may round fp32 to TF32, in both models.
    rows: list[BenchRow]


@dataclass(frozen=True)
class Race:
    """In place of a time stands the reason that there is none."""

    mode: Mode
    original: Timing | str
    fused: Timing | str


def race(
    process: GpuProcess,
    entrants: tuple[Entrant, Entrant],
    feeds: Mapping[str, Array],
    modes: Iterable[Mode],
    workspace: Workspace,
) -> list[Race]:
    """`entrants` are the original and the fused model."""
    inputs = store(feeds, workspace)

    def times(chosen: Sequence[Entrant], mode: Mode) -> list[Timing | str]:
        rounds = process.setup.model_rounds
        try:
            found = process.run(_PATIENCE_SECONDS, model_times, inputs, chosen, mode, rounds)
        except Failed as error:
            found = [str(error)] * len(chosen)
        if all(isinstance(one, Timing) for one in found):
            return found
        process.stop()  # A capture that failed can spoil the process, and so the other's time.
        if len(chosen) > 1:
            return [times([entrant], mode)[0] for entrant in chosen]
        return [workspace.tidy(Failed(found[0]))]

    return [Race(mode, *times(entrants, mode)) for mode in modes]


def shared_caches(model: onnx.ModelProto, sample: Sample) -> dict[str, str]:
    """Each present that a decoder updates in place, with its past, as onnxruntime-genai runs it."""
    names = (output.name for output in model.graph.output)
    results = dict(zip(names, sample.results, strict=True))
    return {
        present: past
        for node in model.graph.node
        if node.op_type == "GroupQueryAttention"
        for past, present in zip(node.input[3:5], node.output[1:3], strict=False)
        if past in sample.feeds and present in results
        if sample.feeds[past].shape == results[present].shape
    }


def every_mode(providers: Iterable[str], tf32: bool = True) -> list[Mode]:
    return [Mode(name, cuda_graph, tf32) for name in providers for cuda_graph in (False, True)]


def fused_is_better(races: Iterable[Race]) -> bool | None:
    """On the CUDA provider: faster in one mode, and worse in none. None if nothing compares."""
    pairs = [
        (r.original, r.fused)
        for r in races
        if r.mode.provider == CUDA_PROVIDER and isinstance(r.original, Timing)
    ]
    if not pairs:
        return None
    if any(isinstance(fused, str) or original.beats(fused) for original, fused in pairs):
        return False
    return any(isinstance(fused, Timing) and fused.beats(original) for original, fused in pairs)


def described(races: Sequence[Race], process: GpuProcess, feeds: Mapping[str, Array]) -> Bench:
    def row(model: str, mode: Mode, result: Timing | str) -> BenchRow:
        timing = result if isinstance(result, Timing) and process.setup.is_hardware else None
        problem = result if isinstance(result, str) else "this is not a GPU, so it has no times"
        return BenchRow(
            model=model,
            provider=mode.provider,
            cuda_graph=mode.cuda_graph,
            p50_ms=round(timing.median / 1000, 5) if timing else None,
            p99_ms=round(timing.p99 / 1000, 5) if timing else None,
            runs=timing.runs if timing else 0,
            problem=None if timing else problem,
        )

    return Bench(
        gpu=process.setup.gpu.name,
        onnxruntime=ort.__version__,
        shapes={name: list(array.shape) for name, array in feeds.items()},
        tf32=all(r.mode.tf32 for r in races),
        rows=[
            row(model, r.mode, result)
            for r in races
            for model, result in (("original", r.original), ("fused", r.fused))
        ],
    )
