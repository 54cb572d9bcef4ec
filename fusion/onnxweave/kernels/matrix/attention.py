"""The schedules of attention: tiles of rows, or a block for each row when there are few."""

from __future__ import annotations

from collections.abc import Callable

from onnx_ir import DataType

from onnxweave.cost.work import Unit, Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.matrix.attention_work import (
    AttentionTile,
    attention_tiles,
    padded_head,
    row_attention_work,
    row_lanes,
    tiled_attention_work,
)
from onnxweave.kernels.matrix.choices import choice_of
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import AttentionNest
from onnxweave.kernels.matrix.scheduled import Scheduled, batch_index
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less

LARGEST_HEAD = 128


def unit_of(nest: AttentionNest) -> Unit:
    """There is no kernel for TF32."""
    return Unit.HALF if nest.target.unit(nest.values.dtype) is Unit.HALF else Unit.FP32


def attention_candidates(
    nest: AttentionNest, at_typical: Callable[[Size], int]
) -> dict[AttentionTile, Work]:
    problem, size = nest.problem.map_sizes(at_typical), at_typical(nest.feature.extent)
    return attention_tiles(problem, size, unit_of(nest), nest.target.gpu)


def attention_choices(nest: AttentionNest, at_typical: Callable[[Size], int]) -> list[Choice]:
    batch, rows, value_size, keys, size = (
        at_typical(axis.extent) for axis in (*nest.axes, nest.key, nest.feature)
    )
    if rows <= THIN:
        read = batch * rows * keys * (size + value_size)
        return [Choice({}, batch * rows, 1, 2 * read, read * dtypes.item_bytes(nest.values.dtype))]
    return [
        choice_of(
            vars(tile), work, value_size // 2 + tile.rows * tile.keys // BLOCK_THREADS, at_typical
        )
        for tile, work in attention_candidates(nest, at_typical).items()
    ]


def schedule_attention(
    nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int], may_be_thin: bool
) -> Scheduled:
    rows = nest.row.extent
    is_thin = at_typical(rows) <= THIN and (may_be_thin or isinstance(rows, int))
    return (_by_row if is_thin else _tiled)(nest, emitter, at_typical)


def _tiled(nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    writer, lambdas = emitter.writer, Lambdas(emitter, nest, at_typical)
    unit = unit_of(nest)
    element = nest.values.dtype if unit is Unit.HALF else DataType.FLOAT
    kind, item = dtypes.memory_type(element), dtypes.item_bytes(element)
    size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
    found = list(attention_candidates(nest, at_typical))
    tile = next((tile for tile in found if vars(tile) == nest.setting), found[0])
    if emitter.alignment == 1:  # The general variant seldom runs, so it is kept short.
        tile = min(found, key=lambda tile: tile.rows * tile.keys)
    top = _place(nest, emitter, lambdas, tile.rows)

    along = runs_along(nest.keys, nest.key, nest.feature, at_typical)
    queries = lambdas.access(nest.queries, element, nest.row, nest.feature, True)
    lambdas.loader("load_q", queries, (tile.rows, padded_head(size)))
    keys = lambdas.access(nest.keys, element, nest.key, nest.feature, along)
    lambdas.loader("load_k", keys, (tile.keys, padded_head(size)))
    values = lambdas.access(nest.values, element, nest.column, nest.key, False)
    lambdas.loader("load_v", values, (padded_head(value_size), tile.keys))
    scored = lambdas.scorer(nest.score, nest.row, nest.key, 2)
    patch = lambdas.patch_shape(nest.stores, nest.row, nest.column)
    lambdas.finisher(
        nest.stores, (nest.row, nest.column), patch, (tile.rows, padded_head(value_size))
    )

    core = f"{'Tensor' if element in dtypes.HALVES else 'Scalar'}Attention<{kind}>"
    heads = (ceil_div(extent, 16) * 16 for extent in (size, value_size))
    settings = kind, core, tile.rows, tile.keys, *heads, str(along).lower(), scored, *patch
    writer.line(
        f"__shared__ __align__(128) char arena[{tile.shared_bytes(size, value_size, item)}];"
    )
    writer.line(
        f"attend_tile<{', '.join(map(str, settings))}>(arena, {_arguments(nest, emitter, top)});"
    )
    code = _code(nest, lambdas)
    work = tiled_attention_work(nest.problem, size, value_size, tile, unit, nest.target.gpu, code)
    return Scheduled("attention.cuh", work, uses_mma=nest.target.has_mma)


def _by_row(nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    lambdas, element = Lambdas(emitter, nest, at_typical), nest.values.dtype
    size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
    row = _place(nest, emitter, lambdas, 1)

    widest = WIDEST_ACCESS
    while True:  # Q and K meet element by element, so they need one width.
        queries = lambdas.access(nest.queries, element, nest.row, nest.feature, True, widest)
        keys = lambdas.access(nest.keys, element, nest.key, nest.feature, True, queries.width)
        if (widest := keys.width) == queries.width:
            break
    lambdas.loader("load_q", queries, (1, 0))
    lambdas.loader("load_k", keys)
    lambdas.loader("load_v", lambdas.access(nest.values, element, nest.column, nest.key, False))
    lambdas.scorer(nest.score, nest.row, nest.key, 1)
    lambdas.finisher(nest.stores, (nest.row, nest.column), block=(1, 1))

    lanes = row_lanes(size, value_size, keys.width)
    settings = f"{dtypes.memory_type(element)}, {lanes}, {size}, {value_size}"
    emitter.writer.line(f"attend_row<{settings}>({_arguments(nest, emitter, row)});")
    item, code = dtypes.item_bytes(element), _code(nest, lambdas)
    work = row_attention_work(nest.problem, size, value_size, item, keys.width, code)
    return Scheduled("attention.cuh", work, less(nest.row.extent, THIN + 1))


def _code(nest: AttentionNest, lambdas: Lambdas) -> Code:
    results, counts = [store.value for store in nest.stores], lambdas.instructions
    read = bytes_read([nest.queries, nest.keys, nest.score, nest.values, *results])
    return Code(
        read + bytes_written(nest.stores),
        bytes_read([nest.keys, nest.values]),
        left=counts["score"],
        right=(counts["load_k"] + counts["load_v"]) // 2,
        finish=counts["finish"],
        inner_trips=round_trips([nest.score]),
        lead_trips=round_trips(results),
    )


def _place(nest: AttentionNest, emitter: Emitter, lambdas: Lambdas, rows: int) -> Size:
    """This block's first row. Neighbouring blocks share their keys."""
    down = ceil_div(nest.row.extent, rows)
    block = emitter.writer.index("blockIdx.x", nest.batch.extent * down)
    batch = batch_index(emitter.writer, block // down, nest.batch.extent)
    lambdas.fixed[nest.batch.variable] = batch
    return block % down * rows


def _arguments(nest: AttentionNest, emitter: Emitter, top: Size) -> str:
    extents = ", ".join(map(emitter.writer.size, (top, nest.key.extent)))
    return f"{extents}, {str(nest.zeroes_nan).lower()}, load_q, load_k, load_v, score, finish"
