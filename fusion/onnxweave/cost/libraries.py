"""The microseconds of the calls that ORT makes: cuBLAS, cuDNN, fused attention, its own kernels."""

from __future__ import annotations

import functools

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time, floor_time, launch_time
from onnxweave.cost.work import Unit, Work

_BLOCK_BYTES = 8192  # A vector in and a vector out for each of 256 threads.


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
    item, is_shared = unit.item_bytes, shares_right or batch == 1
    right = (1 if is_shared else batch) * depth * columns * item
    moved = right + batch * rows * (depth + columns) * item
    return _call(moved, right * is_shared, 2 * batch * rows * columns * depth, unit, target)


def convolution_time(
    batch: int, rows: int, columns: int, depth: int, input_bytes: int, unit: Unit, target: Target
) -> Time:
    """One cuDNN call: `batch` groups of `rows` filters, at `columns` output positions."""
    weights = batch * rows * depth * unit.item_bytes
    moved = weights + input_bytes + batch * rows * columns * unit.item_bytes
    return _call(moved, weights, 2 * batch * rows * columns * depth, unit, target)


def attention_time(
    batch: int,
    heads: int,
    kv_heads: int,
    head_size: int,
    queries: int,
    keys: int,
    unit: Unit,
    target: Target,
) -> Time:
    """One fused attention kernel."""
    cache = 2 * batch * kv_heads * keys * head_size * unit.item_bytes
    moved = cache + 2 * batch * heads * queries * head_size * unit.item_bytes
    return _call(moved, cache, 4 * batch * heads * queries * keys * head_size, unit, target)


@functools.lru_cache(1 << 14)
def stream_time(bytes: int, target: Target, *, blocks: int | None = None, passes: int = 1) -> Time:
    """Any other kernel of ORT's, timed as one of ours that does the same.

    `blocks` is given if it has only so many. In each of its `passes` it reads its input again.
    """
    threads = 1024 if blocks and blocks < target.multiprocessors else 256
    count = max(blocks or -(-bytes // _BLOCK_BYTES), 1)
    work = Work(Unit.FP32, count, threads, bytes, 0, passes, traffic=bytes * (passes + 1) // 2)
    return launch_time([work], target)


def _call(moved: int, weights: int, operations: int, unit: Unit, gpu: Target) -> Time:
    floor = floor_time(moved, weights, operations, unit, gpu)
    busy = "arithmetic" if floor == operations / gpu.rate(unit) else "memory"
    return Time(3.4 + floor / 0.82, floor, busy if floor > 3 else "launch")
