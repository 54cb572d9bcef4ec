"""At which sizes rows are spread over several blocks, and in what chunks.

The host decides for each run. The time model is asked here, and its answers become a condition.
"""

from __future__ import annotations

import bisect
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

from onnxweave import sizes
from onnxweave.cost.gpus import DEFAULT_TARGETS, Target
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.accesses import LOADS_IN_FLIGHT, bytes_read, bytes_written, in_sectors
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.instructions import instructions
from onnxweave.kernels.loops import Apply, Nest, Rows, Value, walk
from onnxweave.kernels.region import Region
from onnxweave.kernels.spread import MOST_CHUNKS, stages
from onnxweave.kernels.teams import MOST_HELD, Demand, most_threads
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less, maximum, minimum, select

ALIGNED = 16  # Chunks begin at multiples of this, so that any vector is aligned.
# At which the time model is asked. A power of two is the last length that some team can hold.
_LENGTHS = tuple(round(2 ** (n / 2)) + 1 for n in range(14, 53))


def may_spread(rows: Rows) -> bool:
    """Not if one round of a team's loads takes in a row, nor if long rows are always many."""
    if isinstance(rows.length, int):
        return rows.length > most_threads(rows.inner != 1) * LOADS_IN_FLIGHT
    return sizes.exact_quotient(rows.outer * rows.inner, rows.length) is None


@dataclass(frozen=True)
class Chunking:
    """The chunks are right whichever way `is_spread` goes, and none is empty unless its row is."""

    is_spread: Size
    chunks: Size
    units: Size  # Of `ALIGNED` elements, in a chunk.

    @classmethod
    def of(cls, nest: Nest, region: Region) -> Chunking:
        gpu, profile = region.target.gpu, _Profile.of(nest, region)
        demand = Demand.of(nest, WIDEST_ACCESS)
        rows, length = demand.rows, demand.span
        is_spread = _is_faster(profile, rows, length, gpu)
        units = _chunk_units(rows, length, profile, gpu)
        chunks = maximum(is_spread * ceil_div(length, units * ALIGNED), 1)
        return cls(is_spread, chunks, select(is_spread, units, ceil_div(length, ALIGNED)))


def _is_faster(profile: _Profile, rows: Size, length: Size, gpu: Target) -> Size:
    """For each range of row counts, from the least length at which the time model says so."""
    enough = 2 * _blocks_to_fill(gpu) * profile.teams  # Beyond, the rows themselves fill the GPU.
    counts = [1 << n for n in range(enough.bit_length())]
    if isinstance(rows, int):
        counts = [rows] if 0 < rows <= counts[-1] else []
    lengths = (length,) if isinstance(length, int) else _LENGTHS
    condition: Size = 0
    fewer = 0
    for least, alike in groupby(counts, lambda n: _least_length(profile, n, lengths, gpu)):
        *_, most = alike
        if least is not None:
            condition += less(fewer, rows) * less(rows, most + 1) * less(least - 1, length)
        fewer = most
    return less(0, condition)


def _blocks_to_fill(gpu: Target) -> int:
    """A model also runs on other GPUs than the one that it was made for."""
    return max(other.multiprocessors for other in (gpu, *DEFAULT_TARGETS))


def _chunk_units(rows: Size, length: Size, profile: _Profile, gpu: Target) -> Size:
    """Small enough to fill the GPU and to stay in registers, unless that makes too many."""
    filling = rows * length // (_blocks_to_fill(gpu) * profile.teams * ALIGNED)
    held = most_threads(profile.strided) * MOST_HELD // 2 // ALIGNED
    return maximum(minimum(filling, held), length // (MOST_CHUNKS * ALIGNED) + 1)


@dataclass(frozen=True)
class _Pass:
    """What one walk along a row takes for each element."""

    read: float
    instructions: int
    written: float = 0


@dataclass(frozen=True)
class _Profile:
    """Enough of a nest to price it at sizes that its symbols may not be able to take."""

    launches: tuple[tuple[_Pass, ...], ...]  # The passes of each, when the rows are spread.
    width: int
    strided: bool

    @classmethod
    def of(cls, nest: Nest, region: Region) -> _Profile:
        demand, found = Demand.of(nest, WIDEST_ACCESS), stages(nest)
        count = max(region.at_typical(demand.rows * demand.span), 1)

        def walking(values: Sequence[Value], written: Size = 0) -> _Pass:
            steps = (v.template for v in walk(values, found) if isinstance(v, Apply))
            read, stored = (
                region.at_typical(in_sectors(nest, n)) for n in (bytes_read(values, found), written)
            )
            cost = LOADS_IN_FLIGHT + sum(map(instructions, steps))
            return _Pass(max(round(read / count, 1), 1), cost, round(stored / count, 1))

        early = (
            tuple(walking([value.body]) for value in found if found[value] == stage)
            for stage in range(max(found.values()) + 1)
        )
        last = walking([store.value for store in nest.stores], bytes_written(nest.stores))
        return cls((*early, (last,) * bool(nest.stores)), demand.width, nest.strided)

    @property
    def teams(self) -> int:
        """In a block, when rows are long."""
        return BLOCK_THREADS // most_threads(self.strided)

    def time(
        self, passes: Sequence[_Pass], rows: int, span: int, gpu: Target, waits: int = 0
    ) -> float:
        """Of a launch whose teams go over `span` elements each, after `waits` other round trips."""
        threads, count = most_threads(self.strided), rows * span
        once, written = max((p.read for p in passes), default=0), sum(p.written for p in passes)
        again, trips = 0.0, 1
        if span > threads * MOST_HELD:
            again = sum(p.read for p in passes) - once
            trips = len(passes) * -(-span // (threads * self.width * LOADS_IN_FLIGHT))
        evicted = again * gpu.miss_share(count * once)  # What is read again may have left L2.
        operations = count * sum(p.instructions for p in passes)
        work = Work(
            Unit.FP32,
            blocks=-(-rows // self.teams),
            threads=BLOCK_THREADS,
            bytes=round(count * (once + evicted + written)),
            operations=operations,
            round_trips=trips + waits,
            traffic=round(count * (once + again + written)),
            issued=2 * operations,
        )
        return launch_time([work], gpu).microseconds

    def gains(self, rows: int, length: int, gpu: Target) -> bool:
        size = sizes.evaluate(_chunk_units(rows, length, self, gpu), {}) * ALIGNED
        chunks = -(-length // size)
        spread = sum(
            self.time(passes, rows * chunks if passes else rows, size, gpu, waits=min(number, 1))
            for number, passes in enumerate(self.launches)
        )
        whole = self.time([one for passes in self.launches for one in passes], rows, length, gpu)
        return chunks > 1 and spread < whole


@functools.lru_cache(256)
def _least_length(
    profile: _Profile, rows: int, lengths: tuple[int, ...], gpu: Target
) -> int | None:
    first = bisect.bisect_left(lengths, True, key=lambda length: profile.gains(rows, length, gpu))
    return lengths[first] if first < len(lengths) else None
