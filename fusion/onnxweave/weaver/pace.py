"""How long a kernel's blocks take, and so how often its preemptible form can afford to check."""

from __future__ import annotations

import math
from dataclasses import dataclass

from onnxweave.cost.launch import footprint, launch_time
from onnxweave.weaver.machines import Machine
from onnxweave.weaver.parts import Part
from onnxweave.weaver.work import work_of

CHECK_SHARE = 0.02  # Of a block's time. It leaves a little of 2.5% for the loop itself.
MOST_TASKS = 256
_HOST_READ_CYCLES = 2000  # The flag comes over PCIe, in a little over a microsecond.
_BROADCAST_CYCLES = 100
_WAVES = 256  # Enough that the GPU's throughput counts, and neither the launch nor the cache.


@dataclass(frozen=True)
class Pace:
    resident: int  # The blocks that the GPU holds at once.
    block_ns: float  # From one block's end to the next one's, on a full GPU.
    batch_ns: int  # How long a block must work between checks.

    @property
    def check_every(self) -> int:
        return min(math.ceil(self.batch_ns / (self.block_ns * self.resident)), MOST_TASKS)


def pace(part: Part, machine: Machine) -> Pace:
    """Each loop counts once, which errs towards rare checks."""
    gpu, block = machine.gpu, footprint([work_of(part, 1, 1)], "partition")
    resident = gpu.multiprocessors * machine.resident(*block)
    blocks = _WAVES * resident
    block_ns = 1000 * launch_time([work_of(part, blocks, 1)], gpu).microseconds / blocks
    check = machine.cached + _HOST_READ_CYCLES + machine.atomic + _BROADCAST_CYCLES
    return Pace(resident, block_ns, math.ceil(check / gpu.gigahertz / CHECK_SHARE))
