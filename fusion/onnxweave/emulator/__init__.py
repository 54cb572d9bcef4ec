"""Runs PTX on the CPU, to check its results. `docs/concepts/emulator.md` describes how."""

from onnxweave.emulator.driver import driver_library
from onnxweave.emulator.launch import KernelFault, emulate

__all__ = ["KernelFault", "driver_library", "emulate"]
