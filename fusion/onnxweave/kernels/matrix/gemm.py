"""The schedules of a product: tiles, or a thin kernel if one side is at most 8 long."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.indexing import column_index
from onnxweave.kernels.loops import Reduce, Value, walk
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.tiles import THIN, TILES, Schedule, Tile
from onnxweave.kernels.matrix.work import Code, thin_work, tiled_work
from onnxweave.kernels.writer import BLOCK_THREADS, Writer
from onnxweave.sizes import Size, ceil_div, less, minimum


@dataclass(frozen=True)
class Scheduled:
    """A kernel whose body has been written. It is right if `condition` holds."""

    header: str
    work: Work
    condition: Size = 1
    uses_mma: bool = False  # Or cp.async.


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


def choose_schedule(nest: ProductNest, at_typical: Callable[[Size], int]) -> Schedule:
    problem, unit = nest.problem, nest.target.unit(nest.left.dtype)
    found = ranking.candidates(
        problem.map_sizes(at_typical), unit, nest.target.gpu, problem.is_fixed
    )
    staged = (
        replace(schedule, large=replace(schedule.large, stages=stages))
        for schedule in found
        for stages in schedule.large.stage_counts()
    )
    return next((s for s in staged if s.setting.items() <= nest.setting.items()), found[0])


def _tiled(nest: ProductNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    writer, unit, problem = emitter.writer, nest.target.unit(nest.left.dtype), nest.problem
    schedule = choose_schedule(nest, at_typical)
    if emitter.alignment == 1:  # The general variant seldom runs, so it is kept short.
        schedule = Schedule(schedule.multiprocessors, TILES[-1])
    is_large, batch, top, left = _place_tile(writer, schedule, nest)

    lambdas = Lambdas(emitter, nest, at_typical)
    lambdas.fixed[nest.batch.variable] = batch
    element = nest.left.dtype if unit is Unit.HALF else DataType.FLOAT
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
        name = "ScalarCore" if unit is Unit.FP32 else "TensorCore"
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
    work = tiled_work(schedule, problem, unit, nest.target.gpu, _code(nest, lambdas, at_typical))
    return Scheduled("gemm.cuh", work, uses_mma=nest.target.has_mma)


def _code(nest: ProductNest, lambdas: Lambdas, at_typical: Callable[[Size], int]) -> Code:
    results = [store.value for store in nest.stores]
    moved = bytes_read([nest.left, nest.right, *results]) + bytes_written(nest.stores)
    count, norms = sizes.product(axis.extent for axis in nest.axes), len(statistics(nest))
    # A team of threads reads the row for each statistic, and then they meet.
    norm_trips = norms * (1 + ceil_div(nest.row.extent * nest.depth.extent, 16 * BLOCK_THREADS))
    return Code(
        moved,
        bytes_read([nest.weights]) if nest.weights else 0,
        left=lambdas.instructions["load_left"],
        right=lambdas.instructions["load_right"],
        finish=lambdas.instructions["finish"],
        is_async=all(lambdas.copies) and nest.target.has_mma,
        lead_trips=norm_trips + round_trips(results),
        has_residual=at_typical(bytes_read(results)) >= at_typical(count),
    )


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
    item = dtypes.item_bytes(element)
    offered = [
        *ranking.thin_choices(problem.map_sizes(at_typical), item, along_depth, nest.target.gpu)
    ]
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
    code = _code(nest, lambdas, at_typical)
    work = thin_work(problem, (rows, columns), item, right.width, along_depth, code)
    return Scheduled("thin.cuh", work, less(problem.rows, THIN + 1))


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
