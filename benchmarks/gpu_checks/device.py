"""Launches kernels on arrays, and times CUDA graphs of them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from benchmarks.gpu_checks.outcome import IN_DRAM
from benchmarks.gpu_checks.target import Target
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.cuda.stream import Array as Array
from onnxweave.cuda.stream import Stream
from onnxweave.kernel import Kernel

# It only reads: lines that were written would go back to DRAM during the timed run.
_EVICT = """extern "C" __global__ void evict(uint4* words) {
  uint4* own = words + blockIdx.x * blockDim.x + threadIdx.x;
  uint4 word = *own;
  if ((word.x | word.y | word.z | word.w) == 0) own->x = 1;
}"""
_EVICT_THREADS = 256
_EVICTED_TIMES = 4  # The L2 cache's size, which does not drop strictly the oldest line.


@dataclass(frozen=True)
class Call:
    """As for `onnxweave.emulate`: arrays are buffers, and NumPy scalars go by value."""

    kernel: Kernel
    arguments: tuple[Array | np.generic, ...]


class Device(Stream):
    """One stream on the target. Nothing is freed but buffers: a check has a process to itself."""

    def __init__(self, target: Target) -> None:
        super().__init__(target.open_driver())
        self._l2_bytes = target.l2_bytes
        self._buffers: dict[int, tuple[Array, int]] = {}
        self._modules: dict[str, c_void_p] = {}

    def run(self, calls: Sequence[Call], outputs: Sequence[Array]) -> list[Array]:
        """Runs `calls` in order on fresh copies of their arrays, and returns those of `outputs`."""
        used = [a for call in calls for a in call.arguments if isinstance(a, np.ndarray)]
        for array in {id(array): array for array in (*used, *outputs)}.values():
            self.upload(self.address(array), array)
        self.synchronize()
        for call in calls:
            self.prepared(call)()
        self.synchronize()
        return list(map(self.fetch, outputs))

    def fetch(self, array: Array) -> Array:
        return self.download(self.address(array), array.shape, array.dtype)

    def capture(self, calls: Sequence[Call], repeats: int) -> Callable[[], float]:
        """Makes a graph of `repeats` runs. The result replays it, and gives microseconds a run."""
        replay = self.timed_graph(list(map(self.prepared, calls)) * repeats)
        return lambda: replay() / repeats

    def timer_with_weights(self, place: str, replay: Callable[[], None]) -> Callable[[], float]:
        """For IN_DRAM, the L2 cache is filled with other data just before the timed replay."""
        return self.timer(replay, [self._evict] if place == IN_DRAM else [])

    @cached_property
    def _evict(self) -> Callable[[], None]:
        block_bytes = 16 * _EVICT_THREADS
        blocks = -(-_EVICTED_TIMES * self._l2_bytes // block_bytes)
        words, module = self.allocate(blocks * block_bytes), self.load(compile_ptx(_EVICT).encode())
        self.synchronize()
        return self.launcher(module, "evict", ((blocks, 1, 1), (_EVICT_THREADS, 1, 1), 0), [words])

    def free_buffers(self) -> None:
        """Graphs that were captured before this must not be replayed."""
        while self._buffers:
            _, (_, address) = self._buffers.popitem()
            self._call("cuMemFree_v2", c_void_p(address))

    def prepared(self, call: Call) -> Callable[[], None]:
        kernel = call.kernel
        if kernel.ptx not in self._modules:
            self._modules[kernel.ptx] = self.load(kernel.ptx.encode())
        values = [
            self.address(a) if isinstance(a, np.ndarray) else int.from_bytes(a.tobytes(), "little")
            for a in call.arguments
        ]
        shape = kernel.grid, kernel.block, kernel.shared_bytes
        return self.launcher(self._modules[kernel.ptx], kernel.entry, shape, values)

    def address(self, array: Array) -> int:
        """Of the buffer that stands for `array`, which is held so that its id stays its own."""
        if id(array) not in self._buffers:
            address = self._create("cuMemAlloc_v2", c_size_t(array.nbytes or 1)).value or 0
            self._buffers[id(array)] = array, address
        return self._buffers[id(array)][1]
