"""The schedules of a product: tiles, or a thin kernel if one side is at most 8 long."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.work import Unit
from onnxweave.kernels import dtypes
from onnxweave.kernels.emit import Emitter
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.offers import Offers
from onnxweave.kernels.matrix.scheduled import (
    Scheduled,
    batch_index,
    code_of,
    declare_arena,
    place_stretch,
)
from onnxweave.kernels.matrix.thin import schedule_thin
from onnxweave.kernels.matrix.tiles import SHARED_BYTES, THIN, TILES, Problem, Schedule, Tile
from onnxweave.kernels.matrix.work import tiled_work
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Size


def schedule_product(
    nest: ProductNest,
    emitter: Emitter,
    at_typical: Callable[[Size], int],
    may_be_thin: bool,
    may_be_small: bool,
) -> Scheduled:
    if turned := thin_form(nest, at_typical, may_be_thin):
        return schedule_thin(turned, emitter, at_typical, may_be_thin)
    return _tiled(nest, emitter, at_typical, may_be_small)


def thin_form(
    nest: ProductNest, at_typical: Callable[[Size], int], may_be_thin: bool
) -> ProductNest | None:
    """With its short side as the rows. Unless `may_be_thin`, only a fixed side can be short."""
    if nest.is_only_thin:
        return nest
    for turned in () if nest.norm else (nest, nest.transposed()):
        rows = turned.row.extent
        if at_typical(rows) <= THIN and (may_be_thin or isinstance(rows, int)):
            return turned
    return None


def _tiled(
    nest: ProductNest, emitter: Emitter, at_typical: Callable[[Size], int], may_be_small: bool
) -> Scheduled:
    writer, unit, problem = emitter.writer, nest.target.unit(nest.left.dtype), nest.problem
    lambdas = Lambdas(emitter, nest, at_typical)
    offers = Offers(nest, lambdas, at_typical)
    condition: Size = 1
    if emitter.alignment == 1:  # The general variant seldom runs, so it is kept short.
        schedule = Schedule(nest.target.gpu.multiprocessors, TILES[-1])
    else:
        schedule, condition = offers.chosen(may_be_small)
    split = schedule.split(problem)
    number, stretch = place_stretch(writer, split, problem.depth)
    is_large, batch, top, left = _place_tile(writer, schedule, problem, number)

    lambdas.fixed[nest.batch.variable] = batch
    element = offers.operands[0].element
    item, kind = dtypes.item_bytes(element), dtypes.memory_type(element)
    used = [tile for tile in (schedule.large, schedule.small) if tile]
    block = schedule.large.rows, schedule.large.columns
    stage = max(tile.depth_bytes for tile in used) // item
    for side, access, multiple in zip(("left", "right"), offers.operands, block, strict=True):
        lambdas.loader(f"load_{side}", access, (multiple, stage))
    layouts = [str(access.along_depth).lower() for access in offers.operands]
    height, width = lambdas.patch_shape(nest.stores, nest.row, nest.column)
    lambdas.finisher(nest.stores, (nest.row, nest.column), (height, width), block)

    is_roomy = declare_arena(writer, schedule.shared_bytes)

    def multiply(tile: Tile) -> str:
        stages = tile.stages, tile.within(SHARED_BYTES).stages
        numbers = tile.rows, tile.columns, tile.depth_bytes // item, tile.slices, *stages
        shape = f"Tile<{', '.join(map(str, numbers))}>"
        name = "ScalarCore" if unit is Unit.FP32 else "TensorCore"
        multiplier = f"{name}<{kind}, {shape}, {', '.join(layouts)}>"
        norm = "Unnormed{}"
        if nest.norm:
            epsilon = dtypes.spell(nest.norm.epsilon, DataType.FLOAT)
            norm = f"RowNorm<{shape}, {multiplier}, {str(nest.norm.centres).lower()}>{{{epsilon}}}"
        return (
            f"multiply_tile<{shape}, {multiplier}, {height}, {width}>(arena, {is_roomy}, {top}, "
            f"{left}, {stretch}, {norm}, load_left, load_right, finish);"
        )

    if schedule.small:
        writer.line(f"if ({is_large}) {multiply(schedule.large)}")
        inside = f"{top} < {writer.size(problem.rows)} && {left} < {writer.size(problem.columns)}"
        writer.line(f"else if ({inside}) {multiply(schedule.small)}")
    else:
        writer.line(multiply(schedule.large))
    code = replace(code_of(nest, lambdas, at_typical), norm=nest.norm)
    given = problem, unit, code
    return Scheduled(
        "norm.cuh gemm.cuh" if nest.norm else "gemm.cuh",
        tiled_work(schedule, *given),
        condition,
        uses_mma=nest.target.has_mma,
        counters=0 if split.parts == 1 else schedule.filled // 2,
        scratch_bytes=split.scratch_bytes(schedule.large.area),
        tight=None if schedule.tight == schedule else tiled_work(schedule.tight, *given),
    )


def _place_tile(
    writer: Writer, schedule: Schedule, problem: Problem, own: Size
) -> tuple[str, Size, str, str]:
    """Whether the tile of that number is a large one, and its batch, top and left."""
    count = problem.batch * sizes.product(schedule.grid(problem))
    is_large, number, shifts = "true", writer.size(own), ["0", "0"]
    if schedule.small:
        large_blocks, small_blocks = schedule.blocks(problem)
        first = writer.size(large_blocks)
        is_large = writer.let("bool", f"{number} < {first}")
        piece = writer.index(f"{is_large} ? 0 : {number} - {first}", small_blocks + 1)
        tile, *shifts = map(writer.size, schedule.cut(problem, piece))
        number = f"{is_large} ? {number} : {tile}"
    batch, *corner = schedule.corner(problem, writer.index(number, count))
    top, left = (
        writer.let("Index", f"{writer.size(start)} + {shift}")
        for start, shift in zip(corner, shifts, strict=True)
    )
    return is_large, batch_index(writer, batch, problem.batch), top, left
