"""The time of a launch that fetches the next one's weights into L2, and of that next one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import PORT_BYTES, Time, footprint, launch_time, streaming_share
from onnxweave.cost.work import Unit, Work

_BLOCK_BYTES = 16 << 10  # A block asks for so much in about the time of one trip to DRAM.


def prefetch_work(size: int, threads: int, gpu: Target, reads_length: bool = False) -> Work:
    blocks = min(-(-size // _BLOCK_BYTES), gpu.multiprocessors)
    return Work(Unit.FP32, blocks, threads, size, 0, 1 + reads_length, weights=size, is_prefetch=1)


def prefetched_bytes(members: Sequence[Any]) -> int:
    return sum(work.bytes for work in members if work.is_prefetch)


def time_in_turn(members: Sequence[Any], gpu: Target, strategy: str, arrived: int = 0) -> Time:
    """`launch_time`, after a launch that has prefetched `arrived` bytes of these weights.

    Blocks that prefetch come last and wait for nothing, so they use DRAM while the others wait.
    The launch still lasts until DRAM has delivered everything.
    """
    own = _warmed([work for work in members if not work.is_prefetch], arrived, gpu)
    alone, size = launch_time(own, gpu, strategy), prefetched_bytes(members)
    if not size:
        return alone
    (fetch,) = (work for work in members if work.is_prefetch)
    cycles, rate = gpu.gigahertz * 1e3, gpu.bandwidth * streaming_share(gpu) * 1e3
    streaming = max(
        size * gpu.cold_share(size) / rate,
        size / min(fetch.blocks, gpu.multiprocessors) / PORT_BYTES / cycles,
    )
    places = gpu.multiprocessors * gpu.chip.resident(*footprint(own, strategy))
    if sum(work.blocks for work in members) > places:  # They get a place only as the others end.
        start = alone.microseconds
    else:
        start = gpu.reach.launch + sum(gpu.dram_bytes(w.bytes, w.weights) for w in own) / rate
    waiting = gpu.chip.dram + (fetch.round_trips - 1) * gpu.chip.cached
    end = start + waiting * gpu.reach.round_trip / cycles + streaming
    return alone if end <= alone.microseconds else Time(end, alone.floor, "memory")


def _warmed(members: Sequence[Any], arrived: int, gpu: Target) -> list[Any]:
    """While any weights are left in DRAM, a block still waits as long as DRAM takes."""
    total = sum(work.weights for work in members)
    left = max(total - min(arrived, gpu.weight_room), 0)
    return [replace(work, weights=work.weights * left // (total or 1)) for work in members]
