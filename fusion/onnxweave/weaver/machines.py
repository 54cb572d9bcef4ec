"""A GPU of cost/gpus.py as the weaver sees it: in cycles, with the caller's cap on registers."""

from __future__ import annotations

from dataclasses import dataclass, replace

from onnxweave.cost.chips import SCHEDULERS, SM_REGISTERS, Chip
from onnxweave.cost.chips import WARP as WARP
from onnxweave.cost.gpus import Target, target_of
from onnxweave.cuda.targets import ARCHITECTURES, check_arch
from onnxweave.errors import InvalidInput
from onnxweave.ptx import Instruction, describe
from onnxweave.ptx.instructions import Latency

MIN_THREAD_REGISTERS, MAX_THREAD_REGISTERS = 24, 255


@dataclass(frozen=True)
class Machine(Chip):
    gpu: Target
    register_cap: int | None = None  # For a thread, if the caller has set one.

    def cycles(self, instruction: Instruction) -> int:
        return {
            Latency.ATOMIC: self.atomic,
            Latency.GLOBAL: self.cached,
            Latency.SHARED: self.shared,
            Latency.MATRIX: self.matrix,
            Latency.SPECIAL: self.special,
            Latency.ALU: 4,
        }[describe(instruction).latency]


def registers_at(threads: int, blocks: int) -> int:
    """The most registers that a thread may have if an SM is to hold `blocks` blocks."""
    warps = -(-max(-(-threads // WARP), 1) * blocks // SCHEDULERS)
    return min(SM_REGISTERS // SCHEDULERS // warps // WARP // 8 * 8, MAX_THREAD_REGISTERS)


def _machine(arch: str) -> Machine:
    gpu = target_of(arch)
    return Machine(**vars(gpu.chip), gpu=gpu)


MACHINES = {arch: _machine(arch) for arch in ARCHITECTURES}
# With no GPU named: an A100, but with only the shared memory that all its successors have.
_ANY = replace(MACHINES["sm_80"], shared_kib=100)


def machine_for(arch: str | None, register_cap: int | None = None) -> Machine:
    if register_cap not in (None, *range(MIN_THREAD_REGISTERS, MAX_THREAD_REGISTERS + 1)):
        raise InvalidInput(
            f"max_registers must lie between {MIN_THREAD_REGISTERS} and {MAX_THREAD_REGISTERS}, "
            f"not {register_cap!r}"
        )
    machine = _ANY if arch is None else MACHINES[check_arch(arch)]
    return replace(machine, register_cap=register_cap and int(register_cap))
