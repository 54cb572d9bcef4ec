"""The choices of the matrix kernels, each ranked by the model of time for the plain product."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from statistics import geometric_mean

from onnx_ir import DataType

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import (
    THIN,
    TILES,
    Problem,
    Schedule,
    Streams,
    ThinTile,
    Tile,
    best_order,
)
from onnxweave.kernels.matrix.work import (
    Code,
    thin_work,
    tiled_work,
    total_work,
)
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, evaluate

_THROUGHPUT_MARGIN = 1.2  # HyTiS's, as is the next.
_LATENCY_MARGIN = 1.3
_SPLIT_MARGIN = 1.3  # A split sum cannot take a norm before it, nor share one launch.
_SHORTEST_CHUNK = 256
_SECTOR_BYTES = 32
_LINE_BYTES = 128
_THIN_COLUMNS = (128, 64, 32, 16, 8, 4, 2, 1)
_MOST_SCALAR_ROWS = 2
_TIE = 1.01
_IN_FLIGHT = 8  # Vectors of a thread of the thin kernel.
_MOST_STREAMS = 4  # Columns, times the rows, that a thread sums along the depth.
_STAGED_BYTES = 16 << 10


@functools.lru_cache(1024)
def candidates(
    problem: Problem, unit: Unit, gpu: Target, is_fixed: bool = True
) -> tuple[Schedule, ...]:
    """The schedules worth trying at these sizes, the one expected to be fastest first.

    Unless the sizes are fixed, each has a tile for large problems and one for small ones.
    """
    count, depth = gpu.multiprocessors, evaluate(problem.depth, {})
    wave = {tile: _wave_time(tile, depth, unit, gpu) for tile in TILES}
    best = min(wave[tile] / tile.area for tile in TILES)

    def scheduled(large: Tile, small: Tile | None = None) -> Schedule:
        percent = max(round(100 * wave[small or large] / wave[large]), 1)
        return Schedule(count, large, small, percent, best_order(problem, large, count, is_fixed))

    def last_wave(pair: Schedule) -> float:
        large, small = (evaluate(blocks, {}) for blocks in pair.blocks(problem))
        waves = math.ceil(small / count) * pair.small_percent / 100 + bool(large % count)
        return waves * wave[pair.large]

    found = [scheduled(tile) for tile in TILES] if is_fixed else []
    for large in (t for t in TILES if wave[t] / t.area <= _THROUGHPUT_MARGIN * best):
        pairs = [scheduled(large, small) for small in _dividing(large)]
        if is_fixed:  # A level that is empty would only be dead code.
            pairs = [pair for pair in pairs if all(pair.blocks(problem))]
        least = min(map(last_wave, pairs), default=0)
        found += (pair for pair in pairs if last_wave(pair) <= _LATENCY_MARGIN * least)
    found = found or [scheduled(TILES[-1])]
    return tuple(sorted(found, key=lambda schedule: duration(schedule, problem, unit, gpu)))


def duration(schedule: Schedule, problem: Problem, unit: Unit, gpu: Target) -> float:
    code = Code.plain(problem, unit.item_bytes)
    return microseconds(tiled_work(schedule, problem, unit, gpu, code), gpu)


def thin_choices(
    problem: Problem, streams: Streams, code: Code, gpu: Target, *others: Target
) -> dict[ThinTile, Work]:
    """The best is first. Of those that tie, that is one with enough blocks to hide its waits."""
    rows, depth = (max(evaluate(size, {}), 1) for size in (problem.rows, problem.depth))
    uses_mma = streams.suits_mma and rows > _MOST_SCALAR_ROWS
    tiles = _mma_tiles(depth, streams) if uses_mma else _thin_tiles(min(rows, THIN), depth, streams)
    works = {tile: thin_work(problem, tile, streams, code) for tile in tiles}
    times = {
        t: geometric_mean(microseconds(w, g) for g in (gpu, *others)) for t, w in works.items()
    }
    enough = gpu.multiprocessors * 3 // 2  # Each further block stages the left operand again.

    def rank(tile: ThinTile) -> tuple[float, ...]:
        blocks = min(evaluate(works[tile].blocks, {}), enough)
        return max(times[tile], _TIE * min(times.values())), -blocks, times[tile]

    return {tile: works[tile] for tile in sorted(works, key=rank)}


def _thin_tiles(rows: int, depth: int, streams: Streams) -> Iterator[ThinTile]:
    """Along the depth a warp reads whole lines, and across it whole sectors."""
    (wide, deep), vector_bytes = streams.vector, streams.width * streams.bits // 8
    vectors, room = -(-depth // deep), _STAGED_BYTES // (rows * streams.item)
    allowed = [n for n in _THIN_COLUMNS if n * rows * streams.count <= BLOCK_THREADS]
    for columns in allowed:
        each, is_widest = 1, columns == allowed[0]
        slices = BLOCK_THREADS * wide // columns
        if streams.along_depth:
            most = min(_MOST_STREAMS // (rows * streams.count), columns)
            while 2 * each <= most and 2 * slices <= min(vectors, room // deep):
                each, slices = 2 * each, 2 * slices
            fits = slices >= min(_LINE_BYTES // vector_bytes, vectors, 32)
            fits &= slices < 2 * vectors or is_widest
        else:
            fits = max(wide, _SECTOR_BYTES // streams.item) <= columns <= 32 * wide
        if fits and slices * deep <= room:
            yield _thin_tile(rows, columns, each, slices, depth, streams)


def _mma_tiles(depth: int, streams: Streams) -> Iterator[ThinTile]:
    """A warp has eight columns of each of two streams, and four threads to a column."""
    each, room = 2 // streams.count, _STAGED_BYTES // (THIN * streams.item)
    for slices in (4, 8, 16, 32):
        if _LINE_BYTES // streams.item <= slices * streams.width <= room:
            tile = _thin_tile(THIN, each * BLOCK_THREADS // slices, each, slices, depth, streams)
            yield replace(tile, uses_mma=True)


def _thin_tile(
    rows: int, columns: int, each: int, slices: int, depth: int, streams: Streams
) -> ThinTile:
    """With as much in flight as registers allow, in rounds of one size."""
    (wide, deep), room = streams.vector, _STAGED_BYTES // (rows * streams.item)
    is_crowded = rows * wide > 8 or streams.is_quantised  # With sums, or with scales.
    held, stride = _IN_FLIGHT // (each * streams.count) // (2 if is_crowded else 1), slices * deep
    rounds = -(-depth // (stride * min(held, room // stride)))
    ahead = -(-depth // (stride * rounds))
    chunk = min(rounds, room // (ahead * stride)) * ahead * stride
    return ThinTile(rows, columns, each, ahead, chunk, slices, uses_mma=False)


def depth_chunks(
    problem: Problem, dtype: DataType, options: MatrixOptions, at_typical: Callable[[Size], int]
) -> int:
    """The blocks that share each sum, if a second launch that adds up their parts is worth it.

    One side must be fixed, so that the parts grow no faster than an operand does.
    """
    fixed = [side for side in (problem.rows, problem.columns) if isinstance(side, int)]
    if not fixed or not isinstance(problem.depth, int):
        return 1
    most = problem.depth // max(min(fixed), 1)
    return _best_chunks(problem.map_sizes(at_typical), most, dtype, options)


def chunk_counts(problem: Problem, gpu: Target) -> list[int]:
    """1, and the powers of two that make up to two waves of the smallest tiles."""
    blocks = evaluate(Schedule(1, TILES[-1]).blocks(problem)[0], {})
    most = min(
        evaluate(problem.depth, {}) // _SHORTEST_CHUNK, 2 * gpu.multiprocessors // (blocks or 1)
    )
    return [1 << n for n in range(max(most.bit_length(), 1))]


def total_time(problem: Problem, chunks: int, item: int, gpu: Target) -> float:
    """Of the launch that adds up the parts, if there is one."""
    return microseconds(total_work(problem, chunks, item), gpu) if chunks > 1 else 0


def microseconds(work: Work, gpu: Target) -> float:
    return launch_time([work], gpu).microseconds


@functools.lru_cache(1024)
def _best_chunks(problem: Problem, most: int, dtype: DataType, options: MatrixOptions) -> int:
    gpu, unit, item = options.gpu, options.unit(dtype), item_bytes(dtype)
    short, long = sorted(evaluate(side, {}) for side in (problem.rows, problem.columns))

    def time(chunks: int) -> float:
        part = problem.split(chunks)
        if short <= THIN:
            part = replace(part, rows=short, columns=long)
            works = thin_choices(part, Streams.plain(item), Code.plain(part, item), gpu)
            first = microseconds(next(iter(works.values())), gpu)
        else:
            first = min(duration(Schedule(gpu.multiprocessors, t), part, unit, gpu) for t in TILES)
        return (first + total_time(problem, chunks, item, gpu)) * (
            _SPLIT_MARGIN if chunks > 1 else 1
        )

    counts = [count for count in chunk_counts(problem, gpu) if 1 < count <= most]
    return min([1, *counts], key=time) if counts else 1


@functools.lru_cache(1024)
def _wave_time(tile: Tile, depth: int, unit: Unit, gpu: Target) -> float:
    """What one more tile on every multiprocessor adds, among many, with the operands in L2."""
    schedule, waves = Schedule(gpu.multiprocessors, tile), 24

    def time(count: int) -> float:
        problem = Problem(count * gpu.multiprocessors, tile.rows, tile.columns, depth)
        return microseconds(tiled_work(schedule, problem, unit, gpu, Code(0, 0)), gpu)

    return (time(2 * waves) - time(waves)) / waves


def _dividing(large: Tile) -> Iterator[Tile]:
    return (t for t in TILES if t != large and t.rows <= large.rows and t.columns <= large.columns)
