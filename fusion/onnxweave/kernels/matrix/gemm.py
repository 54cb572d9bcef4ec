"""The schedules of a product: tiles, or a thin kernel if one side is at most 8 long."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels import dtypes
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter, Lanes
from onnxweave.kernels.indexing import column_index
from onnxweave.kernels.loops import Reduce, Value, walk
from onnxweave.kernels.matrix import tiles
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.tiles import THIN, Core, Schedule, Tile
from onnxweave.kernels.writer import BLOCK_THREADS, Writer
from onnxweave.sizes import Size, ceil_div, less, minimum

_SECTOR_BYTES = 32
_THIN_COLUMNS = (32, 16, 8, 4, 2, 1)


@dataclass(frozen=True)
class Scheduled:
    """A kernel whose body has been written. It is right if `condition` holds."""

    header: str
    blocks: Size
    condition: Size = 1
    uses_mma: bool = False  # Or cp.async.
    threads: int = BLOCK_THREADS


def schedule_product(
    nest: ProductNest, emitter: Emitter, at_typical: Callable[[Size], int], may_be_thin: bool
) -> Scheduled:
    if turned := thin_form(nest, at_typical, may_be_thin):
        return _thin(turned, emitter, at_typical)
    return _tiled(nest, emitter, at_typical)


def thin_form(
    nest: ProductNest, at_typical: Callable[[Size], int], may_be_thin: bool
) -> ProductNest | None:
    """With its short side as the rows. Unless `may_be_thin`, only a fixed side can be short."""
    for turned in (nest, nest.transposed()):
        rows = turned.row.extent
        if at_typical(rows) <= THIN and (may_be_thin or isinstance(rows, int)):
            return turned
    return None


def core_of(nest: ProductNest) -> Core:
    if nest.left.dtype in dtypes.HALVES and nest.target.has_mma:
        return Core.HALF
    return Core.TF32 if nest.target.tf32 else Core.FP32


def choose_schedule(nest: ProductNest, at_typical: Callable[[Size], int]) -> Schedule:
    problem, cycles = nest.problem, functools.partial(tiles.estimated_cycles, core_of(nest))
    count = nest.target.gpu.multiprocessors
    found = tiles.candidates(problem.map_sizes(at_typical), count, cycles, problem.is_fixed)
    staged = (
        replace(schedule, large=replace(schedule.large, stages=stages))
        for schedule in found
        for stages in schedule.large.stage_counts()
    )
    return next((s for s in staged if s.setting.items() <= nest.setting.items()), found[0])


def _tiled(nest: ProductNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    writer, core, problem = emitter.writer, core_of(nest), nest.problem
    schedule = choose_schedule(nest, at_typical)
    if emitter.alignment == 1:  # The general variant seldom runs, so it is kept short.
        schedule = Schedule(schedule.multiprocessors, tiles.TILES[-1])
    large_blocks, small_blocks = schedule.blocks(problem)
    is_large, batch, top, left = _place_tile(writer, schedule, nest)

    lambdas = Lambdas(emitter, nest, at_typical)
    lambdas.fixed[nest.batch.variable] = batch
    element = nest.left.dtype if core is Core.HALF else DataType.FLOAT
    item, kind = dtypes.item_bytes(element), dtypes.memory_type(element)
    used = [tile for tile in (schedule.large, schedule.small) if tile]
    block = schedule.large.rows, schedule.large.columns
    stage = max(tile.depth_bytes for tile in used) // item
    layouts = []
    for name, value, outer, multiple in (
        ("load_left", nest.left, nest.row, block[0]),
        ("load_right", nest.right, nest.column, block[1]),
    ):
        along_depth = runs_along(value, outer, nest.depth, at_typical)
        access = lambdas.access(value, element, outer, nest.depth, along_depth)
        lambdas.loader(name, access, (multiple, stage))
        layouts.append(str(along_depth).lower())
    height, width = lambdas.patch_shape(nest.stores, nest.row, nest.column)
    lambdas.finisher(nest.stores, (nest.row, nest.column), (height, width), block)

    def multiply(tile: Tile) -> str:
        numbers = tile.rows, tile.columns, tile.depth_bytes // item, tile.slices, tile.stages
        shape = f"Tile<{', '.join(map(str, numbers))}>"
        name = "ScalarCore" if core is Core.FP32 else "TensorCore"
        multiplier = f"{name}<{kind}, {shape}, {', '.join(layouts)}>"
        return (
            f"multiply_tile<{shape}, {multiplier}, {height}, {width}>"
            f"(arena, {top}, {left}, {writer.size(problem.depth)}, load_left, load_right, finish);"
        )

    writer.line(f"__shared__ __align__(128) char arena[{schedule.shared_bytes}];")
    if schedule.small:
        writer.line(f"if ({is_large}) {multiply(schedule.large)}")
        inside = f"{top} < {writer.size(problem.rows)} && {left} < {writer.size(problem.columns)}"
        writer.line(f"else if ({inside}) {multiply(schedule.small)}")
    else:
        writer.line(multiply(schedule.large))
    return Scheduled("gemm.cuh", large_blocks + small_blocks, uses_mma=nest.target.has_mma)


def _place_tile(
    writer: Writer, schedule: Schedule, nest: ProductNest
) -> tuple[str, Size, str, str]:
    """Whether this block's tile is a large one, and its batch, top and left."""
    problem = nest.problem
    count = problem.batch * sizes.product(schedule.grid(problem))
    is_large, number, shifts = "true", "blockIdx.x", ["0", "0"]
    if schedule.small:
        large_blocks, small_blocks = schedule.blocks(problem)
        first = writer.size(large_blocks)
        is_large = writer.let("bool", f"blockIdx.x < {first}")
        piece = writer.index(f"{is_large} ? 0 : blockIdx.x - {first}", small_blocks + 1)
        tile, *shifts = map(writer.size, schedule.cut(problem, piece))
        number = f"{is_large} ? blockIdx.x : {tile}"
    batch, *corner = schedule.corner(problem, writer.index(number, count))
    top, left = (
        writer.let("Index", f"{writer.size(start)} + {shift}")
        for start, shift in zip(corner, shifts, strict=True)
    )
    return is_large, batch_index(writer, batch, problem.batch), top, left


def batch_index(writer: Writer, batch: Size, count: Size) -> Size:
    return 0 if count == 1 else writer.index(writer.size(batch), count)


def _thin(nest: ProductNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    """A block takes as many rows as are typical. More rows would have further blocks."""
    writer, element, problem = emitter.writer, nest.left.dtype, nest.problem
    lambdas = Lambdas(emitter, nest, at_typical)
    along_depth = runs_along(nest.right, nest.column, nest.depth, at_typical)
    right = lambdas.access(nest.right, element, nest.column, nest.depth, along_depth)
    rows = max(at_typical(problem.rows), 1)
    offered = thin_columns(nest, at_typical(problem.batch), at_typical(problem.depth), at_typical)
    columns = next((n for n in offered if n == nest.setting.get("thin_columns")), offered[0])
    grid = problem.batch, ceil_div(problem.columns, columns), ceil_div(problem.rows, rows)
    block = writer.index("blockIdx.x", sizes.product(grid))
    top, left = block % grid[2] * rows, block // grid[2] % grid[1] * columns
    batch = batch_index(writer, block // (grid[1] * grid[2]), problem.batch)
    lambdas.fixed[nest.batch.variable] = batch

    access = lambdas.access(nest.left, element, nest.row, nest.depth, True)
    access = replace(access, finished=_reduce_rows(nest, emitter, lambdas, access.width))
    lambdas.loader("load_left", access, (rows, 1))
    lambdas.loader("load_right", right, (columns, 0))
    lambdas.finisher(nest.stores, (nest.row, nest.column), block=(rows, columns))
    shape = f"{dtypes.memory_type(element)}, {rows}, {columns}, {str(along_depth).lower()}"
    corner = ", ".join(map(writer.size, (top, left, problem.depth)))
    writer.line(f"multiply_thin<{shape}>({corner}, load_left, load_right, finish);")
    return Scheduled("thin.cuh", sizes.product(grid), less(problem.rows, THIN + 1))


def thin_columns(
    nest: ProductNest, batch: int, depth: int, at_typical: Callable[[Size], int]
) -> list[int]:
    """A block's, filling their sectors. First the most that leave each multiprocessor a block."""
    columns, item = at_typical(nest.column.extent), dtypes.item_bytes(nest.left.dtype)
    least = _SECTOR_BYTES / item
    if runs_along(nest.right, nest.column, nest.depth, at_typical):
        least = BLOCK_THREADS * WIDEST_ACCESS / item / max(depth, 1)  # No thread without a vector.
    allowed = [count for count in _THIN_COLUMNS if count >= least] or [_THIN_COLUMNS[0]]
    count = nest.target.gpu.multiprocessors
    return sorted(allowed, key=lambda n: -min(batch * math.ceil(columns / n), count))


def statistics(nest: ProductNest) -> list[Reduce]:
    """Those of a norm in the left operand."""
    column = column_index(nest.depth.extent)
    return [v for v in walk([nest.left]) if isinstance(v, Reduce) and v.variable == column]


def _reduce_rows(
    nest: ProductNest, emitter: Emitter, lambdas: Lambdas, width: int
) -> dict[Value, str]:
    """The statistics of a norm in the left operand, which every block computes for itself."""
    writer, rows, length = emitter.writer, nest.row.extent, nest.depth.extent
    if not (found := statistics(nest)):
        return {}
    assert isinstance(rows, int), "the planner takes a norm only if the rows are fixed"
    threads = BLOCK_THREADS >> (max(rows, 1) - 1).bit_length()
    team = writer.index(f"threadIdx.x / {threads}", BLOCK_THREADS // threads)
    row = writer.index(writer.size(minimum(team, rows - 1)), rows)
    member = writer.index(f"threadIdx.x % {threads}", threads)
    point = {**lambdas.fixed, nest.row.variable: row}
    kept: dict[Value, str] = {}
    for number, value in enumerate(found):
        kind, vectors = dtypes.register_type(value.dtype), length // width
        share = writer.variable(kind, dtypes.spell(value.identity, value.dtype))
        with writer.loop(vectors, vectors, member, threads) as vector:
            lanes = Lanes([{**point, value.variable: vector * width + n} for n in range(width)])
            for name in emitter.value(value.body, lanes):
                writer.line(f"{share} = {value.combine}({share}, {name});")
        combine = f"[]({kind} a, {kind} b) {{ return {value.combine}(a, b); }}"
        total = writer.variable(kind, f"across_row<{threads}, {number}>({share}, {combine})")
        emitter.finished[value], name = total, writer.name("statistic")
        writer.line(f"__shared__ {kind} {name}[{BLOCK_THREADS // threads}];")
        writer.line(f"if ({writer.size(member)} == 0) {name}[{writer.size(team)}] = {total};")
        kept[value] = f"{name}[{{0}}]"
    writer.line("__syncthreads();")
    return kept
