"""How many registers a fused thread is likely to need, and how many it may have."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from onnxweave.ptx import Function, Instruction, declarations, reads, writes
from onnxweave.ptx.ir import TYPE_BITS, Directive, Label, names
from onnxweave.weaver.machines import Machine, registers_at

# For what PTX does not show: the stack pointer, descriptors, and the temporaries of long sequences.
OVERHEAD = 10


def pressure(function: Function) -> int:
    """An estimate: the most registers between their first and last mention, going down the code."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    labels: dict[str, int] = {}
    body = function.body or ()
    loop_end = [0] * len(body)  # For a label, the last branch back to it.
    for position, statement in enumerate(body):
        if isinstance(statement, Label):
            labels[statement.name] = position
        elif isinstance(statement, Instruction):
            for name in (*reads(statement), *writes(statement)):
                first.setdefault(name.name, position)
                last[name.name] = position
            if (
                statement.opcode == "bra"
                and (target := next(names(*statement.operands)).name) in labels
            ):
                loop_end[labels[target]] = position
    loops = [(top, end) for top, end in enumerate(loop_end) if end]
    changes, declared = [0] * (len(body) + 1), declarations(function)
    for register, start in first.items():
        if (
            (found := declared.find(register))
            and found[0].space == "reg"
            and found[0].type != "pred"
        ):
            end = last[register]
            end = max([end, *(back for top, back in loops if start < top < end)])
            width = -(-TYPE_BITS[found[0].type] * found[0].vector // 32)
            changes[start] += width
            changes[end] -= width
    return max(accumulate(changes)) + OVERHEAD


def budget(
    machine: Machine, needed: int, threads: int, shared_bytes: int, blocks: int | None
) -> int:
    """The most registers that cost no occupancy beyond what `needed` does.

    A launch with few `blocks` cannot fill the SMs anyway, and so may have more.
    """
    resident = machine.resident(threads, needed, shared_bytes)
    if blocks is not None:
        resident = min(resident, max(-(-blocks // machine.gpu.multiprocessors), 1))
    return registers_at(threads, resident)


def stated(entries: Sequence[Function], threads: Sequence[int]) -> int | None:
    """The largest of the members' own limits, if each has one."""
    limits = []
    for entry, bound in zip(entries, threads, strict=True):
        if cap := entry.directive("maxnreg"):
            limits.append(cap[0])
        elif blocks := entry.directive("minnctapersm"):
            limits.append(registers_at(bound, max(blocks[0], 1)))
        else:
            return None
    return max(limits)


def directive(limit: int, threads: int) -> Directive:
    """`.maxnreg`, lowered if a block of `threads` could not be launched with so many."""
    return Directive("maxnreg", (str(min(limit, registers_at(threads, 1))),))
