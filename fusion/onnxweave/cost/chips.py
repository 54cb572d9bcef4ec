"""One multiprocessor of each architecture.

Capacities are CUDA's documented limits. Latencies are rounded from published microbenchmarks
(sm_80's are GoPTX's, sm_90's RRZE-HPC's) or taken from the nearest relative. None is ours.
"""

from __future__ import annotations

from dataclasses import dataclass

WARP = 32
SM_REGISTERS = 65536
SCHEDULERS = 4  # Each has a quarter of the registers, and hands them out eight to a thread.
_KIB = 1024


@dataclass(frozen=True)
class Chip:
    arch: str
    threads: int  # Resident at once, as are the next two.
    blocks: int
    shared_kib: int
    dram: int  # Cycles, as are the next five.
    cached: int
    atomic: int
    shared: int
    matrix: int
    special: int
    mma_share: float  # Of the tensor cores' rate, what our `mma.sync` instructions can reach.

    @property
    def block_shared_bytes(self) -> int:
        """The most that a block can opt in to."""
        return self.shared_kib * _KIB - self._reserved

    @property
    def _reserved(self) -> int:
        return 0 if self.arch == "sm_75" else _KIB

    def resident(self, threads: int, registers: int, shared_bytes: int) -> int:
        """How many such blocks it holds at once."""
        warps = max(-(-threads // WARP), 1)
        per_warp = -(-max(registers, 1) // 8) * 8 * WARP
        by_registers = SM_REGISTERS // SCHEDULERS // per_warp * SCHEDULERS // warps
        by_shared = self.shared_kib * _KIB // max(shared_bytes + self._reserved, 1)
        return max(min(self.blocks, self.threads // WARP // warps, by_registers, by_shared), 1)


CHIPS = {
    chip.arch: chip
    for chip in (
        Chip("sm_75", 1024, 16, 64, 430, 190, 300, 19, 18, 18, 0.4),  # See cuda/turing.py.
        Chip("sm_80", 2048, 32, 164, 470, 290, 385, 23, 16, 18, 1),
        Chip("sm_86", 1536, 16, 100, 500, 250, 350, 23, 24, 18, 1),
        Chip("sm_87", 1536, 16, 164, 700, 250, 350, 23, 24, 18, 1),
        Chip("sm_88", 1536, 16, 100, 700, 250, 350, 23, 24, 18, 1),
        Chip("sm_89", 1536, 24, 100, 540, 275, 370, 30, 25, 18, 1),
        Chip("sm_90", 2048, 32, 228, 640, 280, 360, 29, 24, 18, 0.62),  # The rest needs wgmma.
        Chip("sm_100", 2048, 32, 228, 650, 300, 400, 30, 24, 18, 0.25),  # And here tcgen05.
        Chip("sm_103", 2048, 32, 228, 650, 300, 400, 30, 24, 18, 0.25),
        Chip("sm_110", 1536, 24, 228, 800, 300, 400, 30, 24, 18, 0.25),
        Chip("sm_120", 1536, 24, 100, 880, 360, 450, 33, 33, 18, 1),
        Chip("sm_121", 1536, 24, 100, 880, 360, 450, 33, 33, 18, 1),
    )
}
