"""Programmatic dependent launch through the stand-in driver."""

import ctypes

import numpy as np
import pytest

from onnxweave import Error
from onnxweave.cuda.stream import Stream
from onnxweave.emulator import driver_library
from tests.emulator.helpers import cuda_kernel

SOURCE = """
    #define WAIT asm volatile("griddepcontrol.wait;" ::: "memory")
    #define SIGNAL asm volatile("griddepcontrol.launch_dependents;" ::: "memory")
    #define I (blockIdx.x * blockDim.x + threadIdx.x)
    #define COPY(name, ...) KERNEL name(int* from, int* to, int* weights) { __VA_ARGS__; }
    COPY(first, SIGNAL; to[I] = from[I] + 1)
    COPY(silent, to[I] = from[I] + 1)
    COPY(evens, SIGNAL; to[I & ~1] = 1)
    COPY(right, int w = weights[I]; WAIT; SIGNAL; to[I] = from[I] + w)
    COPY(eager, SIGNAL; WAIT; to[I] = from[I] + 1)
    COPY(by_barrier, if (!threadIdx.x) WAIT; __syncthreads(); to[I] = from[I] + weights[I])
    COPY(odds, int x = from[I | 1]; WAIT; to[I] = x)
    COPY(loads_early, int x = from[I]; WAIT; to[I] = x)
    COPY(stores_early, to[I] = weights[I]; WAIT)
    COPY(one_thread, if (I != 70) WAIT; to[I] = from[I])
    COPY(non_coherent, WAIT; to[I] = __ldg(from + I))
    COPY(never_waits, to[I] = weights[I])
    COPY(overruns, SIGNAL; to[I + 1] = 0)
    COPY(greets, SIGNAL; if (I == 95) printf("first ends\\n"))
    COPY(answers, if (!I) printf("second starts\\n"); WAIT; if (!I) printf("second goes on\\n"))
"""
COUNT = 96


class Chain:
    """Buffers that are numbered from 0, and hold their number at first."""

    def __init__(self):
        self.stream = Stream(ctypes.CDLL(str(driver_library())))
        self.module = self.stream.load(cuda_kernel(SOURCE).ptx.encode())
        self.buffers = [self.stream.copy_of(np.full(COUNT, n, np.int32)) for n in range(5)]

    def launch(self, entry, source, target, early=True):
        arguments = [self.buffers[n] for n in (source, target, 4)]
        self.stream.launcher(self.module, entry, ((3, 1, 1), (32, 1, 1), 0), arguments, early)()

    def read(self, number):
        return set(self.stream.download(self.buffers[number], [COUNT], np.dtype(np.int32)))


@pytest.fixture
def chain():
    yield (chain := Chain())
    chain.stream.synchronize()


def test_the_second_launch_starts_before_the_first_ends(chain, capfd):
    chain.launch("greets", 0, 1, early=False)
    chain.launch("answers", 1, 2)
    chain.stream.synchronize()
    assert capfd.readouterr().out == "second starts\nfirst ends\nsecond goes on\n"


@pytest.mark.parametrize("second", ["right", "by_barrier"])
def test_kernels_that_wait_see_all_that_came_before(chain, second):
    chain.launch("first", 0, 1, early=False)
    for source, target in [(1, 0), (0, 1), (1, 2)]:
        chain.launch(second, source, target)
    assert chain.read(2) == {13}


def test_bytes_that_the_first_leaves_alone_may_be_read(chain):
    chain.launch("evens", 0, 3, early=False)
    chain.launch("odds", 3, 2)
    assert chain.read(2) == {3}


@pytest.mark.parametrize("first", ["first", "silent"])
@pytest.mark.parametrize(
    ("second", "target", "complaint"),
    [
        ("loads_early", 2, r"block \(0, 0, 0\).* loads offset 0 .* before .* may still store"),
        ("stores_early", 0, "stores to offset 0 .* may still load it"),
        ("stores_early", 1, "stores to offset 0 .* may still store to it"),
        ("one_thread", 2, r"block \(2, 0, 0\), thread \(6, 0, 0\): it loads offset 280"),
        ("non_coherent", 2, "with .nc, which may come before"),
        ("never_waits", 2, "none of its threads executes griddepcontrol.wait"),
    ],
)
def test_a_missing_or_late_wait_is_a_race(chain, first, second, target, complaint):
    chain.launch(first, 0, 1, early=False)
    with pytest.raises(Error, match=complaint):
        chain.launch(second, 1, target)
    chain.launch(first, 0, 1, early=False)
    chain.launch(second, 1, target, early=False)


def test_a_launch_that_signals_before_it_waits_lets_three_overlap(chain):
    chain.launch("first", 0, 1, early=False)
    chain.launch("right", 2, 3)
    chain.launch("loads_early", 1, 2)
    assert chain.read(2) == {1}
    chain.launch("first", 0, 1, early=False)
    chain.launch("eager", 2, 3)
    with pytest.raises(Error, match="while kernel first may still store"):
        chain.launch("loads_early", 1, 2)


@pytest.mark.parametrize("then", [lambda c: c.read(1), lambda c: c.launch("right", 1, 2)])
def test_a_fault_after_the_signal_comes_from_the_next_call(chain, then):
    chain.launch("overruns", 0, 1, early=False)
    with pytest.raises(Error, match="out-of-bounds access in kernel overruns"):
        then(chain)
