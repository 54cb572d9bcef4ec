"""The shape of the libraries' model: the best of several ways to cut a call into blocks.

A block holds a tile of the result and goes through the depth in steps, or through a part of it if
the depth is split. Figures are arrays with an element for each way. The fit stacks many calls.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit

_STEP_BYTES = 128  # Of a product's depth.
_STEP_KEYS = 64
_PART_KEYS = 128  # At least.
_OVERLAP = 3  # The norm that joins the times of multiplying and of reading: near their maximum.

_TILES = (
    *((16, 32), (16, 64), (16, 128), (32, 32), (64, 32), (64, 64), (64, 128), (128, 64)),
    *((128, 128), (128, 192), (192, 128), (128, 256), (256, 128)),
)
_PRODUCT_WAYS = np.array(
    [(r, c, parts) for r, c in _TILES for parts in (1, 2, 4, 8, 16) if parts == 1 or r <= c <= 128]
).T.astype(float)
_ATTENTION_WAYS = np.array(
    [(rows, 1 << n) for rows in (16, 64, 128) for n in range(8 if rows < 128 else 1)]
).T.astype(float)


@dataclass(frozen=True)
class Fit:
    """The constants of one library on one GPU."""

    launch: float  # Microseconds, as are the next two.
    cold: float  # More, if the weights come from DRAM.
    split: float  # More, to add up the parts of a split depth.
    latency: float  # The cycles of a step, at least.
    overhead: float  # The cycles that a step adds to its work.
    fill: float  # The steps before a block's pipeline is full.
    load: float  # Bytes in a cycle of one multiprocessor, as is the next.
    store: float
    arithmetic: float  # Of the data sheet's rate, as are the next two.
    dram: float
    l2: float
    last_wave: float  # The share of its empty places that costs time.


@dataclass(frozen=True)
class VectorFit:
    """The same for cuBLAS's kernel for one row, which has no tiles."""

    launch: float
    cold: float
    latency: float  # Cycles, times the square root of the depth.
    ramp: float  # Microseconds that are lost before its reads reach their full rate.
    dram: float
    l2: float


class Memory(NamedTuple):
    """Microseconds at the data sheet's rates."""

    dram: Any
    l2: Any
    cold: Any  # The share of the weights that comes from DRAM.

    @classmethod
    def of(cls, moved: int, weights: int, gpu: Target) -> Memory:
        dram = gpu.dram_bytes(moved, weights) / gpu.bandwidth / 1e3
        return cls(dram, moved / gpu.l2_bandwidth / 1e3, gpu.cold_share(weights))


class Ways(NamedTuple):
    waves: Any  # Blocks for each multiprocessor.
    steps: Any
    step_cycles: Any  # Of arithmetic at the data sheet's rate.
    step_bytes: Any
    result_bytes: Any  # Of a block.
    parts_time: Any  # Microseconds to move the parts of a split depth. 0 if it is whole.


def product_ways(batch: int, rows: int, columns: int, depth: int, unit: Unit, gpu: Target) -> Ways:
    (high, wide, parts), step = _PRODUCT_WAYS, _STEP_BYTES / unit.item_bytes
    # Only tensor cores multiply the rows that pad a tile.
    multiplied = high if unit in (Unit.TF32, Unit.HALF) else np.minimum(high, rows)
    return Ways(
        batch * np.ceil(rows / high) * np.ceil(columns / wide) * parts / gpu.multiprocessors,
        depth / step / parts,
        _cycles(2 * multiplied * wide * step, unit, gpu),
        (high + wide) * _STEP_BYTES,
        np.minimum(high, rows) * wide * unit.item_bytes,
        _parts_time(parts, batch * rows * columns, gpu),
    )


def attention_ways(
    stacks: int, rows: int, size: int, keys: int, hidden: int, unit: Unit, gpu: Target
) -> Ways:
    """`rows` queries share each of `stacks` of keys. A causal mask crosses `hidden` keys."""
    high, parts = _ATTENTION_WAYS[0], np.minimum(_ATTENTION_WAYS[1], max(keys // _PART_KEYS, 1))
    return Ways(
        stacks * np.ceil(rows / high) * parts / gpu.multiprocessors,
        (keys - np.maximum(hidden - high, 0) / 2) / _STEP_KEYS / parts,
        _cycles(4 * high * size * _STEP_KEYS, unit, gpu),
        np.full_like(high, 2 * size * _STEP_KEYS * unit.item_bytes),
        np.minimum(high, rows) * size * unit.item_bytes,
        _parts_time(parts, stacks * rows * size, gpu),
    )


def tiled_time(ways: Ways, memory: Memory, fit: Fit, gpu: Target) -> Any:
    waves = fit.last_wave * np.ceil(ways.waves) + (1 - fit.last_wave) * np.maximum(ways.waves, 1)
    step = np.maximum(ways.step_cycles / fit.arithmetic, ways.step_bytes / fit.load) + fit.overhead
    cycles = np.maximum(waves * (ways.steps + fit.fill) * step, ways.steps * fit.latency)
    busy = (cycles + waves * ways.result_bytes / fit.store) / (gpu.gigahertz * 1e3)
    reading = np.maximum(memory.dram / fit.dram, memory.l2 / fit.l2)
    both = (busy**_OVERLAP + np.asarray(reading)[..., None] ** _OVERLAP) ** (1 / _OVERLAP)
    joining = (ways.parts_time > 0) * fit.split + ways.parts_time
    return fit.launch + memory.cold * fit.cold + (both + joining).min(axis=-1)


def vector_time(depth: Any, memory: Memory, fit: VectorFit, gpu: Target) -> Any:
    reading = np.maximum(memory.dram / fit.dram, memory.l2 / fit.l2)
    waiting = fit.latency * np.sqrt(depth) / (gpu.gigahertz * 1e3)
    ramp = fit.ramp * reading / (reading + fit.ramp)
    return fit.launch + memory.cold * fit.cold + waiting + reading + ramp


def _cycles(operations: Any, unit: Unit, gpu: Target) -> Any:
    return operations / gpu.rate(unit) * gpu.multiprocessors * gpu.gigahertz * 1e3


def _parts_time(parts: Any, results: int, gpu: Target) -> Any:
    return (parts > 1) * parts * results * 2 / gpu.l2_bandwidth / 1e3
