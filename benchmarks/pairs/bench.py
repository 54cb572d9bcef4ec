"""A device with a second stream, whose buffers stay where they are between runs."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from ctypes import byref, c_float, c_size_t, c_void_p

import numpy as np

from benchmarks.gpu_checks.device import Array, Call, Device
from benchmarks.gpu_checks.target import Target
from benchmarks.pairs.forms import Form
from onnxweave import Error, Kernel
from onnxweave.cuda.nvrtc import compile_ptx

Work = Callable[[], None]  # Submits launches, and does not wait for them.

_NON_BLOCKING, _WITHOUT_TIMING, _NOT_READY = 1, 2, 600
_LONGEST_HOLD_US = 1 << 18
_TOOLS = """
extern "C" __global__ void hold(int microseconds) {
    for (int i = 0; i < microseconds; ++i) __nanosleep(1000);
}
extern "C" __global__ void differences(unsigned* count, const int* a, const int* b, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n && a[i] != b[i]) atomicAdd(count, 1u);
}"""


class Bench(Device):
    """An array stands for its buffer on the device, and is copied only when that is asked for."""

    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._is_hardware = target.is_hardware
        self._tools = compile_ptx(_TOOLS)
        self._count = np.zeros(1, np.uint32)
        self._second = copy.copy(self)  # It shares the buffers and the modules.
        self._second.handle = self._create("cuStreamCreate", _NON_BLOCKING)

    def kernel_of(self, form: Form) -> Kernel:
        """Loaded from the cubin, which spares the driver assembling the PTX again."""
        if self._is_hardware:
            self._modules[form.kernel.ptx] = self.load(form.cubin.image)
        return form.kernel

    def send(self, arguments: Sequence[object]) -> None:
        for array in (a for a in arguments if isinstance(a, np.ndarray)):
            self.upload(self.address(array), array)

    def execute(self, call: Call, outputs: Sequence[Array], fill: int = 0xFF) -> None:
        """Runs `call` to its end, after setting each byte of `outputs` to `fill`."""
        for array in outputs:
            self._call("cuMemsetD8_v2", c_void_p(self.address(array)), fill, c_size_t(array.nbytes))
        self._call("cuCtxSynchronize")
        self.prepared(call)()
        self._call("cuStreamSynchronize", self.handle)

    def differences(self, found: Array, expected: Array) -> int:
        """Counted on the device, because the large outputs take too long to fetch."""
        kernel = Kernel(self._tools, "differences", (-(-expected.size // 256), 1, 1), (256, 1, 1))
        arguments = self._count, found, expected, np.int32(expected.size)
        self.execute(Call(kernel, arguments), [self._count], fill=0)
        return int(self.fetch(self._count)[0])

    def in_turn(self, calls: Sequence[Call], repeats: int) -> Work:
        return _repeat([self.prepared(call) for call in calls], repeats)

    def on_two_streams(self, first: Call, second: Call, repeats: int) -> Work:
        """Both kernels end before either runs again, as they must when something needs both."""
        fork, join = (self._create("cuEventCreate", _WITHOUT_TIMING) for _ in range(2))
        one, other = self.handle, self._second.handle
        steps = [
            lambda: self._call("cuEventRecord", fork, one),
            lambda: self._call("cuStreamWaitEvent", other, fork, 0),
            self.prepared(first),
            self._second.prepared(second),
            lambda: self._call("cuEventRecord", join, other),
            lambda: self._call("cuStreamWaitEvent", one, join, 0),
        ]
        return _repeat(steps, repeats)

    def held_timer(self, work: Work) -> Callable[[], float]:
        """Gives microseconds. A kernel holds the stream until Python has submitted all the work."""
        start, end = (self._create("cuEventCreate", 0) for _ in range(2))
        hold_us = 64

        def measure() -> float:
            nonlocal hold_us
            while hold_us <= _LONGEST_HOLD_US:
                self.prepared(Call(Kernel(self._tools, "hold"), (np.int32(hold_us),)))()
                self._call("cuEventRecord", start, self.handle)
                work()
                self._call("cuEventRecord", end, self.handle)
                in_time = self._driver.cuEventQuery(start) == _NOT_READY
                self._call("cuEventSynchronize", end)
                if in_time:
                    milliseconds = c_float()
                    self._call("cuEventElapsedTime_v2", byref(milliseconds), start, end)
                    return milliseconds.value * 1000
                hold_us *= 4
            raise Error("the GPU started before the work was submitted: do launches block here?")

        return measure


def _repeat(steps: Sequence[Work], repeats: int) -> Work:
    def work() -> None:
        for step in [*steps] * repeats:
            step()

    return work
