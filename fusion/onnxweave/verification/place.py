"""Where kernels are checked: on the GPU if there is one that works, and else in the emulator."""

from __future__ import annotations

from onnxweave.cuda.driver import gpu_obstacle, usable_gpu
from onnxweave.verification.runner import Device


def device() -> Device:
    return "gpu" if usable_gpu() else "emulator"


def device_name() -> str:
    return gpu.name if (gpu := usable_gpu()) else "emulator"


def gpu_notes() -> list[str]:
    return [f"checked in the emulator: {obstacle}"] if (obstacle := gpu_obstacle()) else []
