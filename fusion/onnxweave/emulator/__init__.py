"""Runs PTX on the CPU, to check its results. `docs/concepts/emulator.md` describes how.

This package translates an entry into an LLVM function that runs one thread. `fusion/emulator` is
the C side, which runs without the GIL: the scheduler, the memory table and the driver.
"""

from onnxweave.emulator.driver import driver_library
from onnxweave.emulator.launch import KernelFault, emulate

__all__ = ["KernelFault", "driver_library", "emulate"]
