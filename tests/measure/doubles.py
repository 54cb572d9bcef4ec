"""The emulator as a GPU, with a made-up clock and kernels that misbehave."""

import ctypes
import functools
import os
import time
from dataclasses import dataclass

import numpy as np

from benchmarks.launch_count.calls import launches, take_calls
from onnxweave.cuda.driver import Gpu
from onnxweave.measure.timing_setup import TimingSetup
from tests.benchmarks.helpers import GraphDriver

GPU = Gpu("Made-up GPU", "sm_90", 4, "13.0")


@dataclass(frozen=True)
class MadeUpSetup(TimingSetup):
    gpu: Gpu = GPU
    warm_up: int = 1
    rounds: int = 3
    most_repeats: int = 2
    model_rounds: int = 5
    launch_us: float = 10
    early_us: float = 10  # A launch that starts early.
    block_us: float = 0
    library_us: float = 10  # A call of cuBLAS, or a kernel of ORT's.
    mixed_us: float = 0  # More for a run of ORT with both its kernels and ours.
    troubles: tuple = ()  # Pairs of a number of blocks and what such a launch does.

    @functools.cache  # noqa: B019
    def driver(self):
        return _Driver(self)

    def blas(self):
        return _Blas(self.driver(), self.library_us)

    def stopwatch(self, run):
        """It needs the launch counter's stand-in CUDA libraries."""
        captured = launches([call for call in take_calls() if call.during_capture])

        def timed():
            take_calls()
            run()
            calls = launches(take_calls()) or captured
            ours = sum(call.kind == "driver_launches" for call in calls)
            theirs = len(calls) - ours
            mixed = self.mixed_us * bool(ours and theirs)
            return ours * self.launch_us + theirs * self.library_us + mixed

        return timed


class _Driver(GraphDriver):
    """A replay only moves the clock."""

    def __init__(self, setup):
        super().__init__()
        self._setup = setup

    def is_captured(self, microseconds):
        if self._capture is not None:
            self._capture[1].append(microseconds)
        return self._capture is not None

    def cuLaunchKernel(self, function, blocks, *others):
        if self.is_captured(self._setup.launch_us + self._setup.block_us * blocks):
            return 0
        match dict(self._setup.troubles).get(blocks):
            case "crash":
                os._exit(9)
            case "hang":
                time.sleep(600)
            case "fault":
                return 700
            case "wrong":
                return 0
        return self._emulator.cuLaunchKernel(function, blocks, *others)

    def cuLaunchKernelEx(self, *arguments):
        is_captured = self.is_captured(self._setup.early_us)
        return 0 if is_captured else self._emulator.cuLaunchKernelEx(*arguments)

    def cuGraphLaunch(self, executable, stream):
        self._now_us += sum(self._objects[executable.value])


class _Blas:
    """cuBLAS as its manual describes it, in fp32: matrices are column-major."""

    def __init__(self, driver, microseconds):
        self._driver, self._microseconds = driver, microseconds

    def cublasCreate_v2(self, *arguments):
        return 0

    cublasSetStream_v2 = cublasSetWorkspace_v2 = cublasCreate_v2

    def cublasGemmStridedBatchedEx(self, handle, flip_a, flip_b, m, n, k, alpha, *rest):
        a, b, beta, c, batch = rest[:4], rest[4:8], rest[8], rest[9:13], rest[13]
        assert beta._obj.value == 0
        if not self._driver.is_captured(self._microseconds):
            for item in range(batch):
                left = _matrix(a, item, k, m).T if flip_a else _matrix(a, item, m, k)
                right = _matrix(b, item, n, k).T if flip_b else _matrix(b, item, k, n)
                _matrix(c, item, m, n)[:] = alpha._obj.value * left @ right


def _matrix(operand, item, rows, columns):
    """The emulator's addresses are the host's."""
    address, element_type, leading, stride = operand
    assert element_type == 0
    assert leading >= rows
    start = address.value + 4 * item * stride.value
    flat = np.ctypeslib.as_array((ctypes.c_float * (leading * columns)).from_address(start))
    return flat.reshape(columns, leading).T[:rows]
