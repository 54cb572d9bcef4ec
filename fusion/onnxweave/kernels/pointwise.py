"""The schedules for nests without rows: each thread computes a few points on its own."""

from __future__ import annotations

import math
from collections.abc import Sequence

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.indexing import index_of
from onnxweave.kernels.loops import Axis, Load, Nest, Reduce
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Expr, Size, ceil_div, less, maximum, product

# The most bytes of one tensor that a thread holds, which bounds its registers.
_THREAD_BYTES = 64
_SECTOR_PAIR_BYTES = 64


def schedule_pointwise(nest: Nest, emitter: Emitter) -> Work:
    """Writes the kernel's body."""
    offered = pointwise_settings(nest, emitter.alignment)
    setting = nest.setting if nest.setting in offered else offered[0]
    width, threads = setting["width"], setting["threads"]
    position = f"{emitter.writer.index_type}(blockIdx.x) * {threads} + threadIdx.x"
    thread = emitter.writer.index(position, sizes.symbol("launched"))
    if (across := _transposed_axis(nest)) is not None:
        busy = _tiled(nest, emitter, thread, across, width)
    else:
        busy = _flat(nest, emitter, thread, width, setting["vectors"])
    trips = round_trips(store.value for store in nest.stores)
    return nest_work(
        nest, ceil_div(busy, threads), threads, busy * emitter.writer.instructions, trips
    )


def nest_work(nest: Nest, blocks: Size, threads: int, instructions: Size, trips: Size) -> Work:
    """Any instruction takes the place of a multiplication with an addition."""
    stores = nest.stores + nest.row_stores
    moved = bytes_read(store.value for store in stores) + bytes_written(stores)
    is_double = any(value.dtype == DataType.DOUBLE for value in nest.values())
    unit = Unit.FP64 if is_double else Unit.FP32
    issued = 0 if is_double else 2 * instructions  # Indices and accesses do not need fp64's unit.
    return Work(unit, blocks, threads, moved, instructions, maximum(trips, 1), issued=issued)


def pointwise_settings(nest: Nest, alignment: int) -> list[dict[str, int]]:
    """The elements of a vector, a thread's vectors and a block's threads. The default is first."""
    widest, count = vector_width(nest, alignment), product(axis.extent for axis in nest.axes)
    widths = [widest >> halvings for halvings in range(widest.bit_length())]
    # Windows of neighbouring elements overlap, so they are best left to neighbouring threads.
    if any(isinstance(value, Reduce) for value in nest.values()) and not _has_own_windows(nest):
        widths.reverse()
    is_flat = alignment > 1 and _transposed_axis(nest) is None
    return [
        {"width": width, "vectors": vectors, "threads": threads}
        for threads in (BLOCK_THREADS, BLOCK_THREADS // 2, BLOCK_THREADS * 2)
        for vectors in (1, 2, 4)
        for width in widths
        if vectors == 1 or (is_flat and sizes.exact_quotient(count, width * vectors) is not None)
    ]


def vector_width(nest: Nest, alignment: int) -> int:
    """The lanes that give the narrowest tensor along the last axis a full-width access."""
    last = nest.column or (nest.axes[-1] if nest.axes else None)
    along = [load for load in _loads(nest) if last and _stride(load, last) == 1]
    along = along or ([] if nest.stores else _loads(nest))
    widths = [item_bytes(v.dtype) for v in (*along, *(store.value for store in nest.stores))]
    return max(min(alignment // min(widths), _THREAD_BYTES // max(widths)), 1) if widths else 1


def point(axes: Sequence[Axis], offset: Size) -> dict[Expr, Size]:
    index = index_of(offset, [axis.extent for axis in axes])
    return {axis.variable: position for axis, position in zip(axes, index, strict=True)}


def _flat(nest: Nest, emitter: Emitter, thread: Expr, width: int, each: int) -> Size:
    """`each` vectors of consecutive elements to a thread, then a thread for each one left over."""
    count = product(axis.extent for axis in nest.axes)
    vectors, left_over = count // (width * each), count % width
    if vectors != 0:
        with emitter.writer.when(less(thread, vectors)):
            first = emitter.writer.index(emitter.writer.size(thread), vectors) * width
            offsets = (first + v * vectors * width + n for v in range(each) for n in range(width))
            emitter.stores(nest.stores, Lanes([point(nest.axes, offset) for offset in offsets]))
    if left_over != 0:
        is_left = less(vectors - 1, thread) * less(thread, vectors + left_over)
        with emitter.writer.repeated(int(vectors == 0)), emitter.writer.when(is_left):
            offset = emitter.writer.size(thread + vectors * (width - 1))
            emitter.stores(
                nest.stores, Lanes([point(nest.axes, emitter.writer.index(offset, count))])
            )
    return vectors + left_over


def _tiled(nest: Nest, emitter: Emitter, thread: Expr, across: Axis, width: int) -> Size:
    """A small tile to a thread, transposed in registers, so that loads and stores are both wide.

    Neighbouring threads form a patch that covers whole memory sectors along both axes.
    """
    writer, last = emitter.writer, nest.axes[-1]
    height = math.gcd(sizes.common_factor(across.extent), width, 4)
    width = math.gcd(sizes.common_factor(last.extent), width)
    down, along = across.extent // height, last.extent // width
    tile_bytes = height * max(item_bytes(store.value.dtype) for store in nest.stores)
    patch = min(max(_SECTOR_PAIR_BYTES // tile_bytes, 1), 8)
    patch = min(patch, down) if isinstance(down, int) else patch
    others = [axis for axis in nest.axes[:-1] if axis != across]
    grid = [*(axis.extent for axis in others), ceil_div(down, patch), along, patch]
    *outer, patch_row, column, row_in_patch = index_of(thread, grid)
    row = patch_row * patch + row_in_patch
    whole_patches = sizes.exact_quotient(down, patch) is not None
    with writer.when(less(thread, product(grid)) * (1 if whole_patches else less(row, down))):
        corner = {
            a.variable: writer.index(writer.size(i), a.extent)
            for a, i in zip(others, outer, strict=True)
        }
        top = writer.index(writer.size(row), down) * height
        left = writer.index(writer.size(column), along) * width
        points = [
            {**corner, across.variable: top + y, last.variable: left + x}
            for y in range(height)
            for x in range(width)
        ]
        emitter.stores(nest.stores, Lanes(points))
    return product(grid)


def _transposed_axis(nest: Nest) -> Axis | None:
    """The axis along which some tensor is contiguous while it is strided along the last."""
    for load in _loads(nest):
        if len(nest.axes) > 1 and _stride(load, nest.axes[-1]) not in (0, 1):
            for axis in nest.axes[:-1]:
                if _stride(load, axis) == 1:
                    return axis
    return None


def _has_own_windows(nest: Nest) -> bool:
    """Whether no window reaches along the last axis, as when that has the channels."""
    last = nest.axes[-1] if nest.axes else None
    return last is not None and all(
        _stride(load, last) in (0, 1)
        and sizes.common_factor(sizes.substitute(load.offset, {last.variable: 0})) % 2 == 0
        for load in _loads(nest)
    )


def _loads(nest: Nest) -> list[Load]:
    return [value for value in nest.values() if isinstance(value, Load)]


def _stride(load: Load, axis: Axis) -> Size:
    """The distance between the first two elements along `axis`."""
    first, second = (sizes.substitute(load.offset, {axis.variable: n}) for n in (0, 1))
    return second - first
