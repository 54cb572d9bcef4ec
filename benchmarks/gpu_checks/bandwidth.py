"""The check that gives each family of kernels its share of a plain copy's bandwidth."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from benchmarks.gpu_checks.device import Call, Device
from benchmarks.gpu_checks.outcome import Outcome, Parts
from benchmarks.gpu_checks.samples import sample_feeds, sample_models
from benchmarks.gpu_checks.speed import ROUNDS, time_workloads
from benchmarks.gpu_checks.target import Target
from benchmarks.gpu_checks.workloads import MEMBERS, Workload, workload
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernel import Kernel

ROWS = 49152  # 200 MB for rows of 1,024 floats: several times any L2 cache.
REPEATS = 10

_COPY = """extern "C" __global__ void copy(const uint4* __restrict__ from, uint4* to) {
  unsigned i = blockIdx.x * blockDim.x + threadIdx.x;
  to[i] = from[i];
}"""
_COPY_THREADS = 256


def parts(target: Target) -> Parts:
    device, models = Device(target), sample_models("families")
    return {model.graph.name: partial(share_of_copy, device, model, ROWS) for model in models}


def share_of_copy(
    device: Device, model: onnx.ModelProto, rows: int, repeats: int = REPEATS, rounds: int = ROUNDS
) -> Outcome:
    """A kernel's traffic is each of its inputs and outputs, once."""
    copy, work = _copy(rows), workload(model, rows)
    alone = replace(work, forms={MEMBERS: work.forms[MEMBERS]})
    outcome = time_workloads(device, [copy, alone], repeats, rounds)
    if outcome.passed:
        of_copy, own = outcome.timings
        peak = 2 * copy.outputs[0].nbytes / of_copy.median_us
        traffic = sum(a.nbytes for a in (*sample_feeds(model, rows).values(), *work.outputs))
        outcome.timings[1] = replace(own, share_of_copy=round(traffic / own.median_us / peak, 3))
    return outcome


def _copy(rows: int) -> Workload:
    """A block to a row."""
    source = np.random.default_rng(0).random((rows, _COPY_THREADS * 4), np.float32)
    result = np.zeros_like(source)
    kernel = Kernel(compile_ptx(_COPY), "copy", (rows, 1, 1), (_COPY_THREADS, 1, 1))
    forms = {MEMBERS: lambda: [Call(kernel, (source, result))]}
    return Workload(f"copy, {rows} rows", [result], [source], forms)
