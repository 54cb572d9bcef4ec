"""The check that sets the model of time beside measurements, and fits its constants again."""

from __future__ import annotations

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import astuple, replace
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from benchmarks.gpu_checks import matrix_shapes
from benchmarks.gpu_checks.cudnn import open_cudnn
from benchmarks.gpu_checks.matrix import Contest
from benchmarks.gpu_checks.matrix_shapes import Case
from benchmarks.gpu_checks.outcome import Parts, Timing
from benchmarks.gpu_checks.target import Target
from onnxweave.cost import gpus
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.blas import open_blas

Shapes = dict[str, tuple[int, ...]]

_LEAST, _MOST = gpus.Reach(0.1, 0.1, 0.1, 0.3), gpus.Reach(20, 1, 1, 10)


def pointwise(rows: int, columns: int) -> Case:
    inputs: Shapes = {"x": (rows, columns), "r": (rows, columns)}
    return Case(
        f"pointwise {rows}x{columns}", inputs, "s = Add(x, r)  y = Tanh(s)", (), "pointwise"
    )


def softmax(family: str, rows: int, columns: int) -> Case:
    """Its logarithm, since the weights of a long row are too small for fp16."""
    return Case(
        f"{family} {rows}x{columns}", {"x": (rows, columns)}, "y = LogSoftmax(x)", (), family
    )


def product(family: str, rows: int, columns: int, depth: int) -> Case:
    """With nothing after it, so that the library's time is cuBLAS's alone."""
    inputs: Shapes = {"x": (rows, depth), "w": (depth, columns)}
    return Case(f"{family} {rows}x{columns}x{depth}", inputs, "y = MatMul(x, w)", ("w",), family)


def convolution(channels: int, side: int, filters: int, taps: int) -> Case:
    case = matrix_shapes.conv("convolution", channels, side, filters, taps)
    inputs = {name: case.inputs[name] for name in "xw"}
    body = f"y = Conv<pads = {[taps // 2] * 4}, strides = [1, 1], group = 1>(x, w)"
    return Case(case.name, inputs, body, ("w",), "convolution")


def attention(heads: int, rows: int, keys: int, size: int) -> Case:
    """With the keys laid out as a cache holds them."""
    inputs: Shapes = {"q": (heads, rows, size), "k": (heads, keys, size), "v": (heads, keys, size)}
    body = "t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"
    return Case(f"attention {heads}x{rows}x{keys}x{size}", inputs, body, ("k", "v"), "attention")


# Each family goes from a launch that is bound by its floor to one that fills the GPU.
FAMILIES = (
    [pointwise(*shape) for shape in ((1, 576), (128, 1536), (2048, 1024), (16384, 2048))],
    [softmax("rows", *shape) for shape in ((1, 576), (1536, 128), (2048, 1024), (16384, 2048))],
    [softmax("spread rows", *shape) for shape in ((1, 151936), (4, 262144), (2, 1 << 21))],
    [
        product("thin product", *shape)
        for shape in ((1, 576, 576), (4, 3072, 768), (1, 4096, 4096), (1, 49152, 576))
    ],
    [
        product("tiled product", *shape)
        for shape in ((128, 384, 384), (128, 768, 3072), (512, 3072, 768), (2048, 2048, 2048))
    ],
    [convolution(*shape) for shape in ((256, 14, 1024, 1), (64, 56, 64, 3), (512, 7, 512, 3))],
    [
        attention(*shape)
        for shape in ((12, 1, 128, 64), (12, 128, 128, 32), (8, 1, 4096, 64), (16, 1024, 1024, 64))
    ],
)


def parts(target: Target) -> Parts:
    """The families alternate, so that a run that is cut short still has some of each."""
    cases = [case for each in itertools.zip_longest(*FAMILIES) for case in each if case]
    contest = Contest(target, open_blas(), open_cudnn(), repeats=10, tunes=False)
    return contest.parts(cases, ("fp16", "fp32"))


def conclusions(timings: Sequence[Timing], target: Target) -> Iterator[str]:
    """The error of each family, and for our kernels what it would be with refitted constants."""
    gpu, families = target.modelled, defaultdict(list)
    for timing in timings:
        if timing.family:
            families[timing.family].append(timing)
    ours = [timing for found in families.values() for timing in found if timing.work]
    refitted = replace(gpu, reach=refit(ours, gpu)) if ours else gpu
    for family, found in families.items():
        line = f"{family}, {len(found)} times: {_errors([t.predicted_us for t in found], found)}"
        if found[0].work:
            line += f"; refitted, {_errors([predicted(t, refitted) for t in found], found)}"
        yield line
    if ours:
        yield f"refitted to these same times, for {gpu.name} in cost/gpus.py: {refitted.reach}"


def refit(timings: Sequence[Timing], gpu: gpus.Target) -> gpus.Reach:
    """A constant on which none of the times depends stays as it is."""
    first = np.log(astuple(gpu.reach))

    def residuals(logarithms: Any) -> Any:
        tried = replace(gpu, reach=gpus.Reach(*np.exp(logarithms).tolist()))
        errors = np.log([predicted(timing, tried) / timing.median_us for timing in timings])
        return [*errors, *(logarithms - first) / 100]

    bounds = np.log([astuple(_LEAST), astuple(_MOST)])
    found = least_squares(residuals, first, bounds=bounds, loss="soft_l1", f_scale=0.1)
    return gpus.Reach(*np.exp(found.x).round(2).tolist())


def predicted(timing: Timing, gpu: gpus.Target) -> float:
    works = (Work(Unit(unit), *sizes) for unit, *sizes in timing.work or ())
    gpu = replace(gpu, resident=timing.resident)
    return sum(launch_time([work], gpu).microseconds for work in works)


def _errors(predictions: Sequence[Any], timings: Sequence[Timing]) -> str:
    ratios = [value / timing.median_us for value, timing in zip(predictions, timings, strict=True)]
    errors = [abs(ratio - 1) for ratio in ratios]
    return (
        f"predicted {statistics.geometric_mean(ratios):.2f}x the measured time, "
        f"median error {statistics.median(errors):.0%}, worst {max(errors):.0%}"
    )
