"""The stand-ins' log: what each call counts as, which node made it, and whether it was allowed."""

from __future__ import annotations

import bisect
import ctypes
import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from benchmarks.launch_count.errors import CountError
from benchmarks.launch_count.standins import active_library
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER

# What a logged call counts as; the first match wins. Copies go by their direction.
# "unmodelled" catches work that reached a stub: an error, so that it is never missed.
CALL_KINDS = {
    "ort_kernels": r"cudaLaunch(Kernel|KernelExC|CooperativeKernel)",
    "driver_launches": r"cuLaunch(Kernel|KernelEx|CooperativeKernel)",
    "cublas_calls": r"cublas(?!Create|Destroy|Get|Set|Lt)\w+"
    r"|cublasLt(Matmul|MatrixTransform)",
    "cudnn_calls": r"cudnn(BackendExecute|AddTensor|ReduceTensor|\w+Forward"
    r"|BatchNormalizationForward\w+)",
    "memsets": r"cudaMemset(2D)?(Async)?|cuMemsetD(8|32)(_v2|Async)",
    "synchronisations": r"cu(da)?(Stream|Event|Device|Ctx)Synchronize\w*",
    "allocations": r"cuda(Malloc|Free|HostAlloc)\w*|cuMem(Alloc|Free|HostAlloc)\w*",
    "module_loads": r"cu(da)?(Module|Library)Load\w*",
    "refusals": r"refused",
    "graph_launches": r"cudaGraphLaunch",
    "unmodelled": r"cu(da)?(Launch|GraphLaunch|Memcpy|Memset)\w*",
}
COPY_KINDS = {"d2d": "d2d_copies", "h2d": "h2d_copies", "d2h": "d2h_copies", "h2h": ""}
LAUNCH_KINDS = (
    "ort_kernels",
    "cublas_calls",
    "cudnn_calls",
    "driver_launches",
    "d2d_copies",
    "memsets",
)
OTHER_KINDS = ("h2d_copies", "d2h_copies", "synchronisations")


@dataclass
class Call:
    time_ns: int
    function: str
    stream: int
    during_capture: bool
    on_captured_stream: bool
    detail: str
    kind: str
    node: str = ""
    op_type: str = ""


def call_kind(function: str, detail: str) -> str:
    if "Memcpy" in function and detail:
        return COPY_KINDS[detail[:3]]
    return next((k for k, p in CALL_KINDS.items() if re.fullmatch(p, function)), "")


def take_calls() -> list[Call]:
    """The calls made since the last time this was called."""
    library = active_library()
    library.standin_take_log.restype = ctypes.c_char_p
    calls = []
    for line in library.standin_take_log().decode().splitlines():
        time, function, stream, capture, captured, detail = line.split("\t")
        kind = call_kind(function, detail)
        flags = capture == "1", captured == "1"
        calls.append(Call(int(time), function, int(stream), *flags, detail, kind))
    return calls


def launches(calls: list[Call]) -> list[Call]:
    return [call for call in calls if call.kind in LAUNCH_KINDS]


def attribute_to_nodes(session: ort.InferenceSession, calls: list[Call]) -> int:
    """Name each call's node from ORT's profile. Returns the number of CPU nodes."""
    origin_ns = session.get_profiling_start_time_ns()
    events = json.loads(Path(session.end_profiling()).read_text())
    nodes = [event for event in events if event["name"].endswith("_kernel_time")]
    nodes.sort(key=lambda node: node["ts"])
    starts = [node["ts"] for node in nodes]
    for call in calls:
        time_us = (call.time_ns - origin_ns) / 1000
        index = bisect.bisect_right(starts, time_us) - 1
        # The profile rounds both start and duration down to a microsecond.
        if index >= 0 and time_us < starts[index] + nodes[index]["dur"] + 2:
            call.node = nodes[index]["name"].removesuffix("_kernel_time")
            call.op_type = nodes[index]["args"]["op_name"]
    on_cpu = [node for node in nodes if node["args"]["provider"] != CUDA_PROVIDER]
    return len({(node["name"], node["args"]["node_index"]) for node in on_cpu})


def capture_fault(call: Call) -> str:
    """Why a call must not happen during capture, or "" if it may."""
    if call.kind == "synchronisations":
        return "synchronises"
    if call.kind == "allocations":
        return "allocates or frees"
    if call.kind == "module_loads":
        return "loads a module"
    if call.kind in LAUNCH_KINDS + OTHER_KINDS and not call.on_captured_stream:
        return "is not on the captured stream"
    return ""


def check(calls: list[Call]) -> None:
    faults: Counter[str] = Counter()
    for call in calls:
        where = f"{call.function} in {call.op_type or 'ORT'}"
        if call.kind == "refusals":
            faults[f"in {call.op_type or 'ORT'}, {call.detail}"] += 1
        elif call.kind == "unmodelled":
            faults[f"{where} is work that the stand-ins do not model"] += 1
        elif call.during_capture and (fault := capture_fault(call)):
            faults[f"{where} {fault} during capture"] += 1
    if faults:
        raise CountError("; ".join(f"{text} ({n}x)" for text, n in faults.items()))
