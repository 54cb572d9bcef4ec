"""What the checks run on: the machine's GPU or, to test the checks themselves, the emulator."""

from __future__ import annotations

from collections.abc import Callable
from ctypes import byref, c_int
from dataclasses import dataclass
from typing import Any

from onnxweave.cost import gpus
from onnxweave.cuda.driver import Gpu, call, usable_gpu
from onnxweave.cuda.stream import system_driver

_L2_CACHE_SIZE = 38


@dataclass(frozen=True)
class Target:
    gpu: Gpu
    open_driver: Callable[[], Any]  # Gives an object with the driver API's functions.
    l2_bytes: int

    @property
    def modelled(self) -> gpus.Target:
        """As the model of time knows it."""
        return gpus.target_of(self.gpu.arch, self.gpu.name, self.gpu.multiprocessors)

    @property
    def is_hardware(self) -> bool:
        """Only times taken on hardware are measurements."""
        return self.open_driver is system_driver


def local_target() -> Target | None:
    if (gpu := usable_gpu()) is None:
        return None
    device, l2_bytes = c_int(), c_int()
    call(system_driver(), "cuDeviceGet", byref(device), 0)
    call(system_driver(), "cuDeviceGetAttribute", byref(l2_bytes), _L2_CACHE_SIZE, device)
    return Target(gpu, system_driver, l2_bytes.value)
