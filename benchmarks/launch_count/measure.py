"""Runs a model in a process that is on the stand-ins, and reports what it launched."""

from __future__ import annotations

import tempfile
import zipfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.launch_count.calls import (
    LAUNCH_KINDS,
    OTHER_KINDS,
    Call,
    attribute_to_nodes,
    check,
    launches,
    take_calls,
)
from benchmarks.launch_count.errors import CountError
from benchmarks.launch_count.standins import attach_emulator, emulator_paused
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER

Feeds = dict[str, NDArray[Any]]
Outputs = list[NDArray[Any]]

UNEXECUTED_KINDS = ("ort_kernels", "cublas_calls", "cudnn_calls")


@dataclass(frozen=True)
class Request:
    model: Path
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    dims: Mapping[str, int] = field(default_factory=dict)
    inputs: Path | None = None
    libraries: Sequence[Path] = ()
    provider_options: Mapping[str, str] = field(default_factory=dict)
    shares: Mapping[str, str] = field(default_factory=dict)  # By how the names start.
    cuda_graph: bool = False
    trace: bool = False
    save_graph: Path | None = None
    emulate: Path | None = None


def open_session(request: Request, scratch: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_ALL
    options.log_severity_level = 3
    options.enable_profiling = True
    options.profile_file_prefix = str(scratch / "profile")
    if request.save_graph:
        options.optimized_model_filepath = str(request.save_graph)
    for library in request.libraries:
        options.register_custom_ops_library(str(library.resolve()))
    cuda_options = dict(request.provider_options)
    if request.cuda_graph:
        cuda_options["enable_cuda_graph"] = "1"
    session = ort.InferenceSession(
        str(request.model), options, [(CUDA_PROVIDER, cuda_options)], enable_fallback=False
    )
    if CUDA_PROVIDER not in session.get_providers():
        raise CountError("ORT fell back to the CPU: the CUDA provider did not load")
    if not take_calls():
        raise CountError("ORT is using CUDA libraries other than the stand-ins")
    return session


def make_feeds(session: ort.InferenceSession, request: Request) -> Feeds:
    """Inputs from --inputs; the rest are all ones, shaped by --shape and --dim."""
    given = dict(np.load(request.inputs)) if request.inputs else {}
    shapes, dims = request.shapes, request.dims
    inputs = session.get_inputs()
    unknown = (shapes.keys() | given.keys()) - {i.name for i in inputs}
    unknown |= dims.keys() - {dim for i in inputs for dim in i.shape}
    if unknown:
        raise CountError(f"no such input or dimension: {', '.join(sorted(unknown))}")
    feeds = {}
    for item in inputs:
        element = item.type.removeprefix("tensor(").removesuffix(")")
        dtype = np.dtype("float32" if element == "float" else element)
        if item.name in given:
            feeds[item.name] = given[item.name].astype(dtype, casting="same_kind")
            continue
        shape = shapes.get(item.name, [dims.get(dim, dim) for dim in item.shape])
        if not all(isinstance(dim, int) for dim in shape):
            raise CountError(f"{item.name} has shape {shape}: give --dim or --shape")
        feeds[item.name] = np.ones(shape, dtype)
    return feeds


def shared_inputs(session: ort.InferenceSession, starts: Mapping[str, str]) -> dict[str, str]:
    """By output, the input whose buffer it gets."""
    outputs, pairs = {output.name for output in session.get_outputs()}, {}
    for start, other in starts.items():
        names = [item.name for item in session.get_inputs() if item.name.startswith(start)]
        found = {other + name.removeprefix(start): name for name in names}
        if not found:
            raise CountError(f"no input's name starts with {start}")
        if missing := found.keys() - outputs:
            raise CountError(f"no such output: {', '.join(sorted(missing))}")
        pairs.update(found)
    return pairs


def bind(session: ort.InferenceSession, feeds: Feeds, shared: Mapping[str, str]) -> ort.IOBinding:
    binding = session.io_binding()
    values = {k: ort.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    for output in session.get_outputs():
        if output.name in shared:
            binding.bind_ortvalue_output(output.name, values[shared[output.name]])
        else:
            binding.bind_output(output.name, "cuda")
    return binding


def steady_run(
    session: ort.InferenceSession, feeds: Feeds, shared: Mapping[str, str]
) -> tuple[list[Call], Outputs]:
    """The calls and outputs of a run that launches the same as the run before it."""
    runs = []
    for _ in range(3):
        if shared:
            binding = bind(session, feeds, shared)
            take_calls()
            session.run_with_iobinding(binding)
            runs.append(take_calls())
            outputs = binding.copy_outputs_to_cpu()
        else:
            outputs = session.run(None, feeds)
            runs.append(take_calls())
    before, last = ([(c.function, c.detail) for c in launches(r)] for r in runs[1:])
    if before != last:
        raise CountError("no steady state: two runs after the warm-up differ")
    return runs[-1], outputs


def captured_run(
    session: ort.InferenceSession, feeds: Feeds, shared: Mapping[str, str]
) -> tuple[list[Call], Outputs]:
    """The calls that ORT captures into a CUDA graph, and the outputs of a replay.

    No kernel runs before that replay, so all that it gives is the graph's own work.
    """
    binding = bind(session, feeds, shared)
    with emulator_paused():
        for _ in range(3):
            session.run_with_iobinding(binding)
    captured = [call for call in take_calls() if call.during_capture]
    session.run_with_iobinding(binding)
    if not captured or all(call.kind != "graph_launches" for call in take_calls()):
        raise CountError("ORT did not capture and replay a CUDA graph")
    return captured, binding.copy_outputs_to_cpu()


def save_outputs(
    session: ort.InferenceSession, outputs: Outputs, calls: list[Call], path: Path
) -> None:
    if unexecuted := {call.op_type for call in calls if call.kind in UNEXECUTED_KINDS}:
        raise CountError(
            "--emulate needs a fully fused model: the emulator cannot run ORT's own "
            + ", ".join(sorted(unexecuted))
        )
    # Not np.savez, whose keywords would clash with an output named "file".
    with zipfile.ZipFile(path, "w") as archive:
        for output, value in zip(session.get_outputs(), outputs, strict=True):
            with archive.open(f"{output.name}.npy", "w", force_zip64=True) as member:
                np.save(member, value)


def measure(request: Request) -> dict[str, Any]:
    if request.emulate:
        attach_emulator()
    with tempfile.TemporaryDirectory() as scratch:
        session = open_session(request, Path(scratch))
        run = captured_run if request.cuda_graph else steady_run
        shared = shared_inputs(session, request.shares)
        logged, outputs = run(session, make_feeds(session, request), shared)
        calls = [call for call in logged if call.kind]
        cpu_nodes = attribute_to_nodes(session, calls)
    check(calls)
    if request.emulate:
        save_outputs(session, outputs, calls, request.emulate)
    counts = Counter(call.kind for call in calls)
    launched = launches(calls)
    report: dict[str, Any] = {
        "onnxruntime": ort.__version__,
        "launches": len(launched),
        **{kind: counts[kind] for kind in LAUNCH_KINDS + OTHER_KINDS},
        "readbacks": sum(c.kind == "d2h_copies" and bool(c.node) for c in calls),
        "cpu_nodes": cpu_nodes,
        "streams": len({call.stream for call in launched}),
        "launches_by_op": dict(Counter(c.op_type for c in launched).most_common()),
    }
    if request.trace:
        fields = ("kind", "op_type", "node", "stream", "function", "detail")
        report["trace"] = [{f: getattr(call, f) for f in fields} for call in calls]
    return report
