"""The settings of the matrix kernels, in the order of their estimated times."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import replace

from onnxweave.kernels import dtypes
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.matrix import attention, gemm, tiles
from onnxweave.kernels.matrix.nests import AttentionNest, ProductNest
from onnxweave.kernels.matrix.tiles import THIN, Problem, Schedule
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, evaluate

_LAUNCH_CYCLES = 3000
_SHORTEST_CHUNK = 256

AtTypical = Callable[[Size], int]


def product_choices(nest: ProductNest, chunks: int, at_typical: AtTypical) -> list[Choice]:
    """`nest` is the whole sum, which by default is split into `chunks`."""
    ranked = []
    for count in dict.fromkeys([chunks, *_splits(nest, at_typical)]):
        if turned := gemm.thin_form(nest, at_typical, may_be_thin=True):
            ranked += [(0.0, choice) for choice in _thin(turned, count, at_typical)]
        else:
            ranked += _tiled(nest, count, at_typical)
    return [ranked[0][1], *(choice for _, choice in sorted(ranked[1:], key=lambda item: item[0]))]


def attention_choices(nest: AttentionNest, at_typical: AtTypical) -> list[Choice]:
    batch, rows, value_size, keys, size = (
        at_typical(axis.extent) for axis in (*nest.axes, nest.key, nest.feature)
    )
    item, both = dtypes.item_bytes(attention.element_of(nest)), size + value_size
    flops = 2 * batch * rows * keys * both
    if rows <= THIN:
        return [Choice({}, batch * rows, 1, flops, batch * rows * (keys + 1) * both * item)]
    found = []
    for tile in attention.attention_candidates(nest, at_typical):
        blocks = batch * math.ceil(rows / tile.rows)
        found.append(
            Choice(
                setting={"rows": tile.rows, "keys": tile.keys},
                blocks=blocks,
                register_tile=value_size // 2 + tile.rows * tile.keys // BLOCK_THREADS,
                flops=flops,
                global_bytes=blocks * (keys + tile.rows) * both * item,
                shared_traffic=blocks * keys * both * item * (1 + tile.rows // 16),
                shared_bytes=tile.shared_bytes(size, value_size, item),
            )
        )
    return found


def _splits(nest: ProductNest, at_typical: AtTypical) -> Iterator[int]:
    """Up to a wave of the smallest tiles. A norm needs its whole row."""
    yield 1
    problem, smallest = nest.problem.map_sizes(at_typical), tiles.TILES[-1]
    if isinstance(nest.depth.extent, int) and not gemm.statistics(nest):
        blocks = evaluate(Schedule(1, smallest).blocks(problem)[0], {})
        most = min(
            nest.depth.extent // _SHORTEST_CHUNK,
            2 * nest.target.gpu.multiprocessors // (blocks or 1),
        )
        yield from (1 << n for n in range(1, most.bit_length()))


def _tiled(nest: ProductNest, chunks: int, at_typical: AtTypical) -> Iterator[tuple[float, Choice]]:
    core, problem = gemm.core_of(nest), nest.problem.split(chunks)
    cycles = functools.partial(tiles.estimated_cycles, core)
    typical, item = problem.map_sizes(at_typical), core.value[0]
    batch, rows, columns, depth = _numbers(typical)
    for schedule in tiles.candidates(
        typical, nest.target.gpu.multiprocessors, cycles, problem.is_fixed
    ):
        time = tiles.duration(schedule, typical, cycles) + _LAUNCH_CYCLES * (chunks > 1)
        large, small = schedule.large, schedule.small or schedule.large
        counts = [evaluate(count, {}) for count in schedule.blocks(typical)]
        levels = list(zip(counts, (large, small), strict=True))
        read = sum(n * (tile.rows + tile.columns) for n, tile in levels) * depth * item
        reread = sum(n * tiles.shared_reads(core, tile) for n, tile in levels) * depth * item
        stored = batch * rows * columns * (item if chunks == 1 else 8)
        for stages in large.stage_counts():
            staged = replace(schedule, large=replace(large, stages=stages))
            choice = Choice(
                setting={**staged.setting, "chunks": chunks},
                blocks=sum(counts),
                register_tile=large.rows * large.columns * large.slices // BLOCK_THREADS,
                flops=2 * batch * rows * columns * depth,
                global_bytes=read + stored,
                shared_traffic=round(read + reread),
                shared_bytes=staged.shared_bytes,
            )
            yield time * (1 if stages == large.stages else 1.1), choice


def _thin(nest: ProductNest, chunks: int, at_typical: AtTypical) -> Iterator[Choice]:
    problem = nest.problem.split(chunks).map_sizes(at_typical)
    (batch, rows, columns, depth), item = _numbers(problem), dtypes.item_bytes(nest.left.dtype)
    for count in gemm.thin_columns(nest, batch, depth, at_typical):
        blocks = batch * math.ceil(columns / count)
        yield Choice(
            setting={"thin_columns": count, "chunks": chunks},
            blocks=blocks,
            register_tile=rows,
            flops=2 * batch * rows * columns * depth,
            global_bytes=(blocks * (rows + count) * depth + batch * rows * columns) * item,
            shared_traffic=blocks * rows * depth * (1 + count) * item,
            shared_bytes=4096 * item + 32 * rows * count,
        )


def _numbers(problem: Problem) -> list[int]:
    return [evaluate(size, {}) for size in vars(problem).values()]
