"""What a member's PTX shows of its work, for the model of time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxweave.cost.work import Unit, Work
from onnxweave.ptx import Instruction, describe, reads, writes
from onnxweave.ptx.control_flow import ControlFlow
from onnxweave.ptx.instructions import Latency, Memory
from onnxweave.ptx.ir import Address
from onnxweave.weaver import registers, shared_memory
from onnxweave.weaver.machines import WARP
from onnxweave.weaver.parts import Part
from onnxweave.weaver.schedule import is_slow_load, words

_ISSUE_SLOTS = {Latency.SPECIAL: 6, Latency.MATRIX: 16}
_MAX_LOOP_DEPTH = 2


@dataclass
class _Thread:
    """What one does on average."""

    issues: float = 0
    issues_on_every_path: float = 0
    waits: float = 0  # For global memory, one after the other.
    bytes: float = 0
    shared_bytes: float = 0


def work_of(part: Part, blocks: int, trips: int) -> Work:
    """With `trips` iterations of every loop. An instruction counts as a multiply-add."""
    each, threads = _thread(part.flow, trips), max(-(-part.thread_bound // WARP), 1) * WARP
    count = blocks * threads
    return Work(
        Unit.FP32,
        blocks,
        threads,
        bytes=round(count * each.bytes),
        operations=round(2 * count * each.issues),
        round_trips=round(each.waits),
        registers=registers.pressure(part.entry),
        shared_bytes=shared_memory.footprint(part),
        shared_traffic=round(count * each.shared_bytes),
    )


def branching(part: Part) -> float:
    """How many times as many instructions a thread issues if it takes every path."""
    each = _thread(part.flow, 1)
    return each.issues_on_every_path / each.issues


def _thread(flow: ControlFlow, trips: int) -> _Thread:
    total = _Thread()
    for index, chance, repeats in _frequencies(flow, range(flow.exit), None, trips, 0):
        code, runs = flow.blocks[index].instructions, chance * repeats
        slots = 1 + sum(_ISSUE_SLOTS.get(describe(i).latency, 1) for i in code if not _is_free(i))
        total.issues += runs * slots
        total.issues_on_every_path += repeats * slots
        total.waits += runs * _serial_waits(code)
        total.bytes += runs * _bytes(code)
        total.shared_bytes += runs * sum(
            4 * words(i) for i in code if describe(i).latency is Latency.SHARED
        )
    return total


def _frequencies(
    flow: ControlFlow, nodes: Sequence[int], header: int | None, trips: int, depth: int
) -> Iterator[tuple[int, float, float]]:
    """Each block, the chance that it is on a thread's path, and how often it then runs."""
    chances = dict.fromkeys(nodes, 0.0)
    for number, component in enumerate(flow.components(nodes, header)):
        chance = min(sum(chances[node] for node in component), 1.0) if number else 1.0
        if flow.is_loop(component, header) and depth < _MAX_LOOP_DEPTH:
            inner = _frequencies(flow, component, flow.entries(component)[0], trips, depth + 1)
            yield from ((node, chance * share, trips * times) for node, share, times in inner)
        else:
            yield from ((node, chance, 1.0) for node in component)
        every = {target for node in component for target in flow.blocks[node].successors}
        targets = every.difference(component)
        # A branch that only skips code is usually a bounds check, which most threads pass.
        taken = {t for t in targets if not flow.post_dominators[component[0]] >> t & 1}
        for target in targets & chances.keys():
            is_check = chance == 1 and target in taken
            share = 1 / len(taken if is_check else targets)
            chances[target] += chance * share


def _is_free(instruction: Instruction) -> bool:
    """ptxas folds these into their users."""
    return instruction.opcode in ("mov", "cvta") or instruction.space == "param"


def _serial_waits(code: Sequence[Instruction]) -> int:
    ready: dict[str, int] = {}
    deepest = floor = 0
    for instruction in code:
        depth = max((ready.get(name.name, 0) for name in reads(instruction)), default=0)
        if is_slow_load(instruction) and instruction.space != "local":
            depth = max(depth, 0 if "nc" in instruction.modifiers else floor) + 1
        elif Memory.WRITE in describe(instruction).memory:
            floor = max(floor, depth)
        ready.update((name.name, depth) for name in writes(instruction))
        deepest = max(deepest, depth)
    return deepest


def _bytes(code: Sequence[Instruction]) -> int:
    """Accesses near one address are taken to share their cache lines with a neighbour's."""
    lines: dict[object, int] = {}
    for instruction in code:
        slow = describe(instruction).latency in (Latency.GLOBAL, Latency.ATOMIC)
        for place in instruction.operands if slow and instruction.space != "local" else ():
            if isinstance(place, Address):
                key = instruction.opcode, place.base, place.offset // 128
                lines[key] = max(lines.get(key, 0), 4 * words(instruction))
    return sum(lines.values())
