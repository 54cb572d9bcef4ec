"""What the fixed matrix kernels ask of a GPU, at any size. Each function follows its .cuh file."""

from __future__ import annotations

from dataclasses import dataclass

from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.matrix.tiles import (
    Norm,
    Problem,
    Schedule,
    Streams,
    ThinTile,
    Tile,
)
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less, maximum, minimum, select

STAGED_VECTORS = 4  # That a thread of the thin kernel loads of the left operand at once.
_REQUEST_BYTES = 64  # A narrower piece of a row costs as much as this one.
_STEP_INSTRUCTIONS = 24  # Of a thread, for the copies and the barrier of one stage.
# cuBLAS's kernels take over a microsecond longer than a plain one however little they do. So our
# tiled kernels wait this often to fetch their code, fill their pipeline and drain their results.
FIXED_TRIPS = 6
# By a thread's sums.
_WARP_TILES = {16: (32, 16), 32: (32, 32), 48: (48, 32), 64: (64, 32), 128: (64, 64)}
_NORM_INSTRUCTIONS = 3  # For one result.
DRAIN_INSTRUCTIONS = 4  # For one result, on its way through shared memory.


@dataclass(frozen=True)
class Code:
    """What a kernel's generated lambdas add to it. Instructions are for one element."""

    bytes: Size
    weights: Size
    left: int = 0  # Instructions to load the left operand, or to compute a score.
    right: int = 0  # To load the right one, or keys and values.
    finish: int = 0
    is_async: bool = True  # Whether both operands are copied as they are, so that stages overlap.
    inner_trips: Size = 0  # For the loads of a score.
    lead_trips: Size = 0  # For a norm before the product, and for the loads of the epilogue.
    left_bytes: int = 0  # That the thin kernel reads for one element of the left operand.
    has_residual: bool = False  # Whether the epilogue loads something else for every result.
    norm: Norm | None = None  # That the tiled kernel applies to its left operand.

    @classmethod
    def plain(cls, problem: Problem, item: int) -> Code:
        """Of a product with nothing fused into it."""
        right = problem.batch * problem.depth * problem.columns * item
        moved = right + problem.batch * problem.rows * (problem.depth + problem.columns) * item
        return cls(moved, right if problem.batch == 1 else 0, left_bytes=item)


def tiled_work(schedule: Schedule, problem: Problem, unit: Unit, code: Code) -> Work:
    item, large, small = unit.item_bytes, schedule.large, schedule.small or schedule.large
    (large_blocks, small_blocks), split = schedule.blocks(problem), schedule.split(problem)
    is_split = less(1, split.parts)
    length, large_blocks = minimum(split.length, problem.depth), large_blocks * split.parts

    def steps(tile: Tile) -> Size:
        return ceil_div(length, tile.depth_bytes // item)

    def needs(tile: Tile) -> tuple[Size, Size, Size, Size]:
        """One block's operations, instructions, bytes from L2, and bytes through shared memory."""
        depth, edge = steps(tile) * (tile.depth_bytes // item), tile.rows + tile.columns
        reads, (further, picking) = _shared_reads(unit, tile), _norm_work(tile, code.norm)
        loading = tile.rows * code.left + tile.columns * code.right + picking
        loading += reads // 4 if unit is Unit.FP32 else 0
        finish = code.finish + _NORM_INSTRUCTIONS * bool(code.norm)
        finishing = tile.area * (finish + DRAIN_INSTRUCTIONS * (tile.slices + 2 * is_split))
        stepping = steps(tile) * BLOCK_THREADS * _STEP_INSTRUCTIONS
        # Threads of a warp that multiply floats read the same vectors, which halves the cycles.
        shared = depth * item * (edge + (reads // 2 if unit is Unit.FP32 else reads))
        return (
            depth * 2 * (tile.area + further),
            depth * loading + stepping + finishing,
            (length * edge + tile.area * (1 + code.has_residual)) * item + is_split * 8 * tile.area,
            shared + 8 * tile.area * tile.slices * (1 + is_split),
        )

    def lead(tile: Tile) -> Size:
        passes = tile.area // (4 * BLOCK_THREADS) if code.has_residual else 1
        return FIXED_TRIPS + code.lead_trips * passes + split.trips(tile.area) + bool(code.norm)

    def trips(tile: Tile) -> Size:
        return lead(tile) + ceil_div(steps(tile), tile.stages - 1 if code.is_async else 1)

    issued, ordinary, traffic, shared = (
        large_blocks * one + small_blocks * other
        for one, other in zip(needs(large), needs(small), strict=True)
    )
    has_large = less(0, large_blocks) if schedule.small else 1
    return Work(
        unit,
        large_blocks + small_blocks,
        BLOCK_THREADS,
        code.bytes,
        problem.operations,
        round_trips=select(has_large, trips(large), trips(small)),
        traffic=traffic,
        registers=(2 if unit is Unit.FP32 else 1) * large.sums + 48 + 24 * bool(code.norm),
        shared_bytes=schedule.shared_bytes,
        weights=code.weights,
        lead_trips=select(has_large, lead(large), lead(small)),
        issued=issued,
        shared_traffic=shared,
        small_blocks=small_blocks,
        small_percent=schedule.small_percent,
        ordinary=ordinary,
    )


def thin_work(problem: Problem, tile: ThinTile, streams: Streams, code: Code) -> Work:
    """The first vectors of the right operands arrive while the left one is staged."""
    rows, columns, split, item = tile.rows, tile.columns, tile.split(problem), streams.item
    blocks, depth = split.blocks, minimum(split.length, problem.depth)
    (wide, deep), own = streams.vector, tile.each * streams.count
    steps, restagings = ceil_div(depth, tile.slices * deep), ceil_div(depth, tile.chunk) - 1
    staging = ceil_div(rows * depth * item, BLOCK_THREADS * STAGED_VECTORS * 16)
    lead = FIXED_TRIPS // 2 + maximum(staging, restagings + 1) + code.lead_trips
    lead += split.trips(rows * columns)

    row_bits = columns * streams.bits + (columns * 8 * item // deep if streams.is_quantised else 0)
    row_bits = row_bits if streams.along_depth else max(row_bits, 8 * _REQUEST_BYTES)
    fetched = streams.count * depth * row_bits // 8
    fetched += rows * (depth * code.left_bytes + columns * item)
    # A warp issues a step whether or not all its threads have a vector.
    issued_depth = ceil_div(depth, min(tile.slices, 32) * deep) * min(tile.slices, 32) * deep
    readers, sums = columns // (tile.each * wide), 2 if tile.uses_mma else rows * wide
    # A code takes one subtraction. Its mask goes to the integer pipe, beside the floats.
    if tile.uses_mma:
        each = columns * streams.count * (1 + 10 * streams.is_quantised) // 4
    else:
        unpacking = 1 if streams.is_quantised else code.right + (item == 2)
        each = columns * streams.count * (rows + unpacking) + rows * (item == 2) * readers
    joining = BLOCK_THREADS * 10 * own * sums + max(rows * columns, 32) * code.finish
    vector_registers = max(streams.width * streams.bits // 32, 1) + 8 * streams.is_quantised
    return Work(
        Unit.FP32,
        blocks,
        BLOCK_THREADS,
        code.bytes,
        0 if tile.uses_mma else streams.count * problem.operations,  # Tensor cores idle.
        round_trips=lead + maximum(ceil_div(steps, tile.ahead), 1) - 1,
        traffic=blocks * fetched + 2 * split.scratch_bytes(rows * columns),
        registers=32 + own * (tile.ahead * vector_registers + sums),
        shared_bytes=rows * (tile.chunk * item + 32 * streams.count * columns),
        weights=code.weights,
        lead_trips=lead,
        issued=2 * blocks * (issued_depth * each + depth * rows * code.left + joining),
        shared_traffic=blocks * depth * item * (rows + readers * (1 if tile.uses_mma else rows)),
    )


def _shared_reads(unit: Unit, tile: Tile) -> int:
    """Elements for each step of the depth: the fewer, the more sums a thread or a warp has."""
    high, wide = _WARP_TILES[tile.sums]
    if unit is Unit.FP32:
        high, wide = {16: (4, 4), 32: (8, 4), 64: (8, 8)}[tile.sums]
    return tile.area // high + tile.area // wide


def _norm_work(tile: Tile, norm: Norm | None) -> tuple[int, int]:
    """For each step of the depth: the further products, and the instructions that feed them."""
    if norm is None:
        return 0, 0
    high, wide = _WARP_TILES[tile.sums]
    down, across = tile.rows // high, tile.columns // wide
    mmas = down * max(high // 8, across) + norm.centres * across * max(wide // 16, down)
    return 16 * 8 * mmas, 2 * 10 * mmas  # The SASS has ten selections and moves for each.
