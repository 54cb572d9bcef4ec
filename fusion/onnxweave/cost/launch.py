"""The microseconds of one launch in a replayed CUDA graph.

It is an estimate: see docs/concepts/time.md.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

from onnxweave.cost.fitted import fits_for
from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit, Work

PORT_BYTES = 48  # In a cycle, between L2 and one multiprocessor.
_SHARED_BYTES = 128  # In a cycle, to or from a multiprocessor's shared memory.
_THREAD_BYTES = 128  # The most that a thread has in flight, unless it copies to shared memory.
_COMMON_REGISTERS = 8  # Those that woven members need only once.
# Up to here, members that run in sequence keep their shared memory apart, which saves a barrier.
MAX_SEPARATE_BYTES = 16 * 1024


@dataclass(frozen=True)
class Time:
    microseconds: float
    floor: float  # The hardware's limit for this work.
    bound: str  # "launch", "memory", "arithmetic" or "latency".


class Footprint(NamedTuple):
    """Of a block that several members share."""

    threads: int
    registers: int
    shared_bytes: int


class _Blocks(NamedTuple):
    """A stretch of like blocks, and the microseconds for which each one needs a resource."""

    number: int
    memory: float  # All of DRAM or all of L2.
    port: float  # Its multiprocessor's way to L2.
    arithmetic: float  # Its multiprocessor.
    latency: float  # Its place on the multiprocessor.


def launch_time(
    members: Sequence[Work], target: Target, strategy: str = "partition", registers: int = 0
) -> Time:
    """For concrete `members`, which share the launch by `strategy`. With no blocks it is free.

    `registers` are those of a thread, if the machine code has shown them.
    """
    return _launch_time(tuple(work for work in members if work.blocks), target, strategy, registers)


def footprint(members: Sequence[Any], strategy: str) -> Footprint:
    threads = (sum if strategy == "split" else max)(work.threads for work in members)
    shared = sum(work.shared_bytes for work in members)
    if strategy == "partition" or (strategy == "sequential" and shared > MAX_SEPARATE_BYTES):
        shared = max(work.shared_bytes for work in members)
    registers = max(work.registers for work in members)
    if strategy == "weave":
        own = sum(work.registers - _COMMON_REGISTERS for work in members)
        registers = max(registers, own + _COMMON_REGISTERS)
    return Footprint(threads, registers, shared)


def floor_time(moved: float, weights: float, operations: float, unit: Unit, gpu: Target) -> float:
    """At the peak rates of DRAM, of L2 and of the arithmetic."""
    memory = max(gpu.dram_bytes(moved, weights) / gpu.bandwidth, moved / gpu.l2_bandwidth) / 1e3
    return max(memory, operations / gpu.rate(unit))


@functools.lru_cache(1 << 14)
def _launch_time(members: tuple[Any, ...], gpu: Target, strategy: str, registers: int) -> Time:
    if not members:
        return Time(0, 0, "launch")
    strategy = "partition" if len(members) == 1 or strategy == "single" else strategy
    # Sharing a launch does not change what earlier launches have left in L2.
    misses = {work: gpu.miss_share(work.bytes - work.weights) for work in members}
    each = [_block(work, misses[work], gpu) for work in members]
    if strategy == "partition":
        stretches = [s for pair in zip(members, each, strict=True) for s in _by_size(*pair)]
    else:
        stretches = list(_shared_blocks(each, strategy))

    count = gpu.multiprocessors
    block = footprint(members, strategy)
    resident = gpu.chip.resident(block.threads, registers or block.registers, block.shared_bytes)
    places = count * resident
    memory = max(
        sum(s.number * s.memory for s in stretches),
        _busiest([(s.port, s.number) for s in stretches], count),
    )
    arithmetic = _busiest([(s.arithmetic, s.number) for s in stretches], count)
    latency = _busiest([(s.latency, s.number) for s in stretches], places)
    # Stretches that fill the GPU take turns, so one's arithmetic does not hide another's loads.
    in_turn = sum(s.number * max(s.memory, s.arithmetic / count) for s in stretches)
    past_one_wave = min(max(sum(s.number for s in stretches) / places - 1, 0), 1)
    bulk = max(memory, arithmetic)
    bulk += past_one_wave * max(in_turn - bulk, 0)
    leads = [_waiting(work, work.lead_trips, misses[work], gpu) for work in members]
    lead = sum(leads) if strategy == "sequential" else max(leads)
    busy = max(lead + bulk, latency)

    limits = {"launch": gpu.reach.launch, "memory": memory, "arithmetic": arithmetic}
    limits["latency"] = max(latency, lead)
    moved, weights = sum(w.bytes for w in members), sum(w.weights for w in members)
    operations = sum(w.operations * gpu.rate(Unit.FP32) / gpu.rate(w.unit) for w in members)
    floor = floor_time(moved, weights, operations, Unit.FP32, gpu)
    return Time(gpu.reach.launch + busy, min(floor, busy), max(limits, key=limits.__getitem__))


def _waiting(work: Any, trips: float, miss: float, gpu: Target) -> float:
    """All lead trips but one are for activations. The others may be for weights."""
    chip, cold = gpu.chip, max(miss, gpu.cold_share(work.weights))
    lead = min(work.lead_trips, trips)
    misses = max(lead - 1, 0) * miss + (trips - max(lead - 1, 0)) * cold
    cycles = trips * chip.cached + misses * (chip.dram - chip.cached)
    return cycles * gpu.reach.round_trip / gpu.gigahertz / 1e3


def _block(work: Any, miss: float, gpu: Target) -> _Blocks:
    """With the needs of its average block."""
    cycles, traffic = gpu.gigahertz * 1e3, max(work.traffic, work.bytes)
    streamed = work.weights * gpu.cold_share(work.weights) / streaming_share(gpu)
    from_dram = streamed + (work.bytes - work.weights) * miss / gpu.reach.memory
    memory = max(from_dram / gpu.bandwidth, traffic / gpu.l2_bandwidth / gpu.reach.memory) / 1e3

    issued: Any = gpu.issued(work)
    issue = issued / gpu.own_rate(work.unit) * gpu.multiprocessors
    # Warps wait for shared memory between their products, so the two overlap only in part.
    arithmetic = math.hypot(issue, work.shared_traffic / _SHARED_BYTES / cycles)

    in_flight = max(work.threads * _THREAD_BYTES, work.shared_bytes, 1)
    trips = max(work.round_trips, traffic / work.blocks / in_flight)
    totals = memory, traffic / PORT_BYTES / cycles, arithmetic / gpu.reach.arithmetic
    memory, port, arithmetic = (total / work.blocks for total in totals)
    return _Blocks(work.blocks, memory, port, arithmetic, _waiting(work, trips, miss, gpu))


@functools.cache
def streaming_share(gpu: Target) -> float:
    """Of DRAM's bandwidth, for weights, which are only read: what cuBLAS is measured to get."""
    fits, l2 = fits_for(gpu), gpu.l2_bandwidth / gpu.bandwidth
    return max(min(fit.dram, fit.l2 * l2) for fit in (fits.product, fits.vector))


def _by_size(work: Any, average: _Blocks) -> Iterator[_Blocks]:
    large, small = work.blocks - work.small_blocks, work.small_percent / 100
    scale = work.blocks / (large + work.small_blocks * small)
    for number, factor in ((large, scale), (work.small_blocks, scale * small)):
        if number:
            memory, port, arithmetic = (need * factor for need in average[1:4])
            yield _Blocks(number, memory, port, arithmetic, average.latency)


def _shared_blocks(members: Sequence[_Blocks], strategy: str) -> Iterator[_Blocks]:
    """Block `n` of the launch does block `n` of every member that has so many."""
    for start, end in pairwise(sorted({0, *(member.number for member in members)})):
        present = [member for member in members if member.number >= end]
        issuing = members if strategy == "weave" else present  # Woven code has no way round.
        waits = [member.latency for member in present]
        yield _Blocks(
            end - start,
            sum(member.memory for member in present),
            sum(member.port for member in present),
            sum(member.arithmetic for member in issuing),
            sum(waits) if strategy == "sequential" else max(waits),
        )


def _busiest(jobs: Sequence[tuple[float, int]], servers: int) -> float:
    """When the last is done, if the longest go first: in whole waves, or wherever there is room."""
    waves = packed = total = count = 0.0
    for each, number in sorted(jobs, reverse=True):
        waves += (math.ceil((count + number) / servers) - math.ceil(count / servers)) * each
        total, count = total + number * each, count + number
        packed = max(packed, (total - each) / servers + each)
    return min(waves, packed)
