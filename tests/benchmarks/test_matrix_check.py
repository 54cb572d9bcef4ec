"""The check's logic, with NumPy for the libraries and a clock that ticks once a launch."""

import ctypes
from dataclasses import replace

import numpy as np
import pytest

from benchmarks.gpu_checks.matrix import LIBRARY, OWN, TUNED, Contest, means
from benchmarks.gpu_checks.matrix_shapes import attention, conv, dense
from benchmarks.gpu_checks.outcome import IN_DRAM, IN_L2
from onnxweave.cost.work import Work
from tests.benchmarks import helpers


def floats(pointer, *shape):
    """The emulator's device memory is the host's."""
    return np.ctypeslib.as_array(ctypes.cast(pointer, ctypes.POINTER(ctypes.c_float)), shape)


class Libraries:
    """What is not defined succeeds. A descriptor is a position in `described`."""

    def __init__(self, error=0.0):
        self.described, self.error, self.modes = [None], error, set()

    def __getattr__(self, name):
        def create(handle):
            handle._obj.value = len(self.described)
            self.described.append(None)

        return create if "Create" in name else lambda *_: 0

    def cublasGemmStridedBatchedEx(self, _, flip_b, flip_a, n, m, k, alpha, *rest):
        (b, a, c), (batch, compute, _) = (rest[0], rest[4], rest[9]), rest[-3:]
        self.modes.add(compute)
        floats(c, batch, m, n)[:] = floats(a, batch, m, k) @ floats(b, batch, k, n) + self.error

    def cudnnSetTensor4dDescriptor(self, handle, first, second, *shape):
        self.described[handle.value] = shape

    cudnnSetFilter4dDescriptor = cudnnSetTensor4dDescriptor

    def cudnnSetConvolution2dDescriptor(self, handle, pad, _, stride, *rest):
        self.described[handle.value] = pad, stride

    def cudnnFindConvolutionForwardAlgorithm(self, *arguments):
        count, found = arguments[-2:]
        count._obj.value, found[0].status, found[1].algorithm = 2, 3000, 5

    def cudnnConvolutionForward(self, _, alpha, x, source, w, filters, conv, algorithm, *rest):
        assert algorithm == 5
        (pad, stride), pairs = self.described[conv.value], ((x, source), (w, filters), rest[-2:])
        x, w, y = (floats(pointer, *self.described[handle.value]) for handle, pointer in pairs)
        padded = np.pad(x, [(0, 0), (0, 0), (pad, pad), (pad, pad)])
        windows = np.lib.stride_tricks.sliding_window_view(padded, w.shape[2:], (2, 3))
        y[:] = np.einsum("nchwij,fcij->nfhw", windows[:, :, ::stride, ::stride], w)


@pytest.fixture(autouse=True)
def few_settings(monkeypatch):
    monkeypatch.setattr("benchmarks.gpu_checks.matrix._SETTINGS", 2)


def contest(blas, cudnn, cases, driver=helpers.GraphDriver):
    target = replace(helpers.emulator_target(), open_driver=driver)
    return helpers.run_all(Contest(target, blas, cudnn, repeats=2, rounds=1).parts(cases, ["fp32"]))


def test_the_epilogue_is_counted_for_the_library():
    libraries = Libraries()
    cases = [dense("a", 2, 24, 16), conv("b", 3, 5, 4, 3, stride=2), attention("c", 2, 1, 8, 8)]
    outcome = contest(libraries, libraries, cases)
    assert outcome.passed and not outcome.skipped and libraries.modes == {68}
    launches = [(timing.candidate, timing.launches) for timing in outcome.timings]
    assert launches[:6] == [(OWN, 1), (TUNED, 1), (LIBRARY, 2)] * 2 and launches[-1] == (LIBRARY, 3)
    assert [(t.subject, t.weights_in, t.median_us) for t in means(outcome.timings)][::3] == [
        ("geometric mean of 3, fp32", place, helpers.TICK_US) for place in (IN_L2, IN_DRAM)
    ]


def test_a_split_sum_gets_counters_that_it_leaves_ready_for_the_next_run():
    outcome = contest(None, None, [dense("a", 24, 16, 2048)])
    assert outcome.passed and {timing.launches for timing in outcome.timings} == {1}
    assert all(Work(*t.work[0]).blocks > 2 for t in outcome.timings if t.candidate == OWN)


class CachingDriver(helpers.GraphDriver):
    """Its clock counts the buffers that a launch misses in L2, which only `evict` empties."""

    def __init__(self):
        super().__init__()
        self._cached = set()

    def cuLaunchKernel(self, *arguments):
        if self._capture is None:
            buffers = {ctypes.c_uint64.from_address(a).value for a in arguments[-2]}
            self._now_us += len(buffers - self._cached) - helpers.TICK_US
            self._cached = set() if len(buffers) == 1 else self._cached | buffers
        return super().cuLaunchKernel(*arguments)


def test_every_run_from_dram_misses_its_weights_and_none_from_l2_does():
    outcome = contest(None, None, [dense("a", 2, 24, 16)], CachingDriver)
    misses = {t.weights_in: t.median_us for t in outcome.timings if t.candidate == OWN}
    assert misses == {IN_L2: 0, IN_DRAM: 3}  # Both weights, and x and y once in the two runs.


def test_a_wrong_or_missing_library_gets_no_time():
    cases = [dense("a", 2, 24, 16), conv("b", 3, 5, 4, 3, stride=2)]
    outcome = contest(Libraries(error=0.1), None, cases)
    assert [f.subject for f in outcome.findings if not f.passed] == ["a 2x24x16, fp32, library"]
    assert "cuDNN is not installed" in outcome.skipped[0]
    assert {timing.candidate for timing in outcome.timings} == {OWN, TUNED}
