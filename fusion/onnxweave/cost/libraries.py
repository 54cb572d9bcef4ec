"""The microseconds of the calls that ORT makes: cuBLAS, cuDNN, fused attention, its own kernels.

Only products and attention in half types are fitted to measurements: see docs/concepts/time.md.
"""

from __future__ import annotations

import functools
from dataclasses import replace

from onnxweave.cost.fitted import fits_for
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time, floor_time, launch_time
from onnxweave.cost.tiling import Memory, attention_ways, product_ways, tiled_time, vector_time
from onnxweave.cost.work import Unit, Work

_BLOCK_BYTES = 8192  # A vector in and a vector out for each of 256 threads.
_FEW_FILTERS = 4  # Of a group. With no more, cuDNN has kernels in which a thread sums a window.
_NOTHING = Time(0, 0, "launch")


@functools.lru_cache(1 << 14)
def product_time(
    batch: int,
    rows: int,
    columns: int,
    depth: int,
    unit: Unit,
    target: Target,
    *,
    shares_right: bool = False,
) -> Time:
    """One cuBLAS call. A right operand that the whole batch shares is taken to be weights."""
    if shares_right:
        batch, rows = 1, batch * rows
    moved, weights = product_bytes(batch, rows, columns, depth, unit)
    return _product(batch, rows, columns, depth, moved, weights, target.allowed(unit), target)


@functools.lru_cache(1 << 14)
def convolution_time(
    batch: int,
    rows: int,
    columns: int,
    depth: int,
    input_bytes: int,
    unit: Unit,
    target: Target,
    *,
    channels_last: bool = False,
) -> Time:
    """One cuDNN call: `batch` groups of `rows` filters, at `columns` output positions.

    It is timed as cuBLAS's product of that shape, by whichever of cuDNN's ways is fastest.
    """
    unit = target.allowed(unit)
    item, results = unit.item_bytes, batch * rows * columns
    weights = batch * rows * depth * item
    moved = weights + input_bytes + results * item
    best = _product(batch, columns, rows, depth, moved, weights, unit, target)
    times = [best.microseconds]
    has_windows = batch * depth * columns * item > input_bytes
    if results and has_windows and not channels_last and unit in (Unit.TF32, Unit.HALF):
        # Tensor cores need the channels innermost. One more pass is the least that this costs.
        times[0] += stream_time(2 * input_bytes, target).microseconds
        times.append(
            _product(batch, columns, rows, depth, moved, weights, Unit.FP32, target).microseconds
        )
    if rows <= _FEW_FILTERS:
        blocks, issued = -(-results // 256), 4 * results * depth  # A load for each product.
        work = Work(Unit.FP32, blocks, 256, moved, issued, 1, weights=weights)
        times.append(launch_time([work], target).microseconds)
    return replace(best, microseconds=max(min(times), best.floor))


@functools.lru_cache(1 << 14)
def attention_time(
    batch: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    queries: int,
    keys: int,
    unit: Unit,
    target: Target,
    *,
    causal: bool = False,
) -> Time:
    """One fused attention kernel, without the launch that joins its parts if it splits the keys."""
    if not batch * heads * kv_heads * queries * head_size:
        return _NOTHING
    fits, hidden = fits_for(target), min(queries, keys) * causal
    moved, cache = attention_bytes(batch, heads, kv_heads, head_size, queries, keys, unit)
    rows = -(-heads // kv_heads) * queries
    ways = attention_ways(batch * kv_heads, rows, head_size, keys, hidden, unit, target)
    # The measured floor holds other launches, so cuBLAS's stands in for it. And ORT's kernels are
    # not the measured ones: they are given at least cuBLAS's bandwidth.
    fit = replace(
        fits.attention,
        launch=fits.product.launch,
        split=max(fits.attention.split - target.reach.launch, 0),
        dram=max(fits.attention.dram, fits.product.dram),
    )
    time = tiled_time(ways, Memory.of(moved, cache, target), fit, target)
    operations = 2 * batch * heads * queries * (2 * keys - hidden) * head_size
    return _described(float(time), fit.launch, moved, cache, operations, unit, target)


@functools.lru_cache(1 << 14)
def stream_time(
    bytes: int, target: Target, *, blocks: int | None = None, passes: int = 1, instructions: int = 0
) -> Time:
    """Any other kernel of ORT's, timed as one of ours that does the same.

    `blocks` is given if it has only so many. In each of its `passes` it reads its input again.
    """
    threads = 1024 if blocks and blocks < target.multiprocessors else 256
    count = max(blocks or -(-bytes // _BLOCK_BYTES), 1)
    work = Work(
        Unit.FP32,
        count,
        threads,
        bytes,
        0,
        passes,
        bytes * (passes + 1) // 2,
        issued=2 * instructions,
    )
    return launch_time([work], target)


def product_bytes(batch: int, rows: int, columns: int, depth: int, unit: Unit) -> tuple[int, int]:
    """All, and those of the weights."""
    right = batch * depth * columns * unit.item_bytes
    return right + batch * rows * (depth + columns) * unit.item_bytes, right * (batch == 1)


def attention_bytes(
    batch: int, heads: int, kv_heads: int, head_size: int, queries: int, keys: int, unit: Unit
) -> tuple[int, int]:
    """All, and those of the keys and values."""
    pair = 2 * batch * head_size * unit.item_bytes
    return pair * (kv_heads * keys + heads * queries), pair * kv_heads * keys


def _product(
    batch: int,
    rows: int,
    columns: int,
    depth: int,
    moved: int,
    weights: int,
    unit: Unit,
    gpu: Target,
) -> Time:
    if not batch * rows * columns:
        return _NOTHING
    fits, memory = fits_for(gpu), Memory.of(moved, weights, gpu)
    time = tiled_time(
        product_ways(batch, rows, columns, depth, unit, gpu), memory, fits.product, gpu
    )
    if rows == 1:
        time = min(time, vector_time(depth, memory, fits.vector, gpu))
    operations = 2 * batch * rows * columns * depth
    return _described(float(time), fits.product.launch, moved, weights, operations, unit, gpu)


def _described(
    time: float, launch: float, moved: int, weights: int, operations: int, unit: Unit, gpu: Target
) -> Time:
    floor = floor_time(moved, weights, operations, unit, gpu)
    busy = "arithmetic" if floor == operations / gpu.rate(unit) else "memory"
    limits = {"launch": launch, busy: floor, "latency": time - launch - floor}
    return Time(max(time, floor), floor, max(limits, key=limits.__getitem__))
