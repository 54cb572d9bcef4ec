"""The schedules of attention: tiles of rows, or a block for each row when there are few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels import dtypes
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.matrix.gemm import Scheduled, batch_index
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import AttentionNest
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.sizes import Size, ceil_div, less

LARGEST_HEAD = 128

_SHARED_BYTES = 48 << 10
_WARP_ROWS = 128  # Of all warps together, if they did not divide the keys.


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int

    def shared_bytes(self, size: int, value_size: int, item: int) -> int:
        size, value_size = _padded(size), _padded(value_size)
        operands = ((self.rows + self.keys) * size + self.keys * value_size) * item
        return max(operands, self.rows * value_size * 4 + 1024)


def element_of(nest: AttentionNest) -> DataType:
    """The type of the operands in shared memory."""
    is_half = nest.values.dtype in dtypes.HALVES and nest.target.has_mma
    return nest.values.dtype if is_half else DataType.FLOAT


def attention_candidates(
    nest: AttentionNest, at_typical: Callable[[Size], int]
) -> list[AttentionTile]:
    """Those that fit. The first has the most rows that leave a block for every multiprocessor."""
    batch, rows, value_size, size = (at_typical(a.extent) for a in (*nest.axes, nest.feature))
    item, multiprocessors = dtypes.item_bytes(element_of(nest)), nest.target.gpu.multiprocessors
    keys_of_a_warp = 16 if item == 2 else 8
    fitting = [
        tile
        for tile in (AttentionTile(high, keys) for high in (128, 64, 32) for keys in (64, 32))
        if tile.shared_bytes(size, value_size, item) <= _SHARED_BYTES
        and tile.keys * tile.rows // _WARP_ROWS >= keys_of_a_warp
    ]
    return sorted(fitting, key=lambda t: -min(batch * -(-rows // t.rows), multiprocessors))


def schedule_attention(
    nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int], may_be_thin: bool
) -> Scheduled:
    rows = nest.row.extent
    is_thin = at_typical(rows) <= THIN and (may_be_thin or isinstance(rows, int))
    return (_by_row if is_thin else _tiled)(nest, emitter, at_typical)


def _tiled(nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    writer, lambdas = emitter.writer, Lambdas(emitter, nest, at_typical)
    element = element_of(nest)
    kind, item = dtypes.memory_type(element), dtypes.item_bytes(element)
    size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
    found = attention_candidates(nest, at_typical)
    tile = next((tile for tile in found if vars(tile) == nest.setting), found[0])
    if emitter.alignment == 1:  # The general variant seldom runs, so it is kept short.
        tile = min(found, key=lambda tile: tile.rows * tile.keys)
    blocks, top = _place(nest, emitter, lambdas, tile.rows)

    along = runs_along(nest.keys, nest.key, nest.feature, at_typical)
    queries = lambdas.access(nest.queries, element, nest.row, nest.feature, True)
    lambdas.loader("load_q", queries, (tile.rows, _padded(size)))
    keys = lambdas.access(nest.keys, element, nest.key, nest.feature, along)
    lambdas.loader("load_k", keys, (tile.keys, _padded(size)))
    values = lambdas.access(nest.values, element, nest.column, nest.key, False)
    lambdas.loader("load_v", values, (_padded(value_size), tile.keys))
    scored = lambdas.scorer(nest.score, nest.row, nest.key, 2)
    patch = lambdas.patch_shape(nest.stores, nest.row, nest.column)
    lambdas.finisher(nest.stores, (nest.row, nest.column), patch, (tile.rows, _padded(value_size)))

    core = f"{'Tensor' if element in dtypes.HALVES else 'Scalar'}Attention<{kind}>"
    heads = (ceil_div(extent, 16) * 16 for extent in (size, value_size))
    settings = kind, core, tile.rows, tile.keys, *heads, str(along).lower(), scored, *patch
    writer.line(
        f"__shared__ __align__(128) char arena[{tile.shared_bytes(size, value_size, item)}];"
    )
    writer.line(
        f"attend_tile<{', '.join(map(str, settings))}>(arena, {_arguments(nest, emitter, top)});"
    )
    return Scheduled("attention.cuh", blocks, uses_mma=nest.target.has_mma)


def _by_row(nest: AttentionNest, emitter: Emitter, at_typical: Callable[[Size], int]) -> Scheduled:
    lambdas, element = Lambdas(emitter, nest, at_typical), nest.values.dtype
    size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
    blocks, row = _place(nest, emitter, lambdas, 1)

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

    lanes = min(_padded(max(size, value_size)) // keys.width, 32)
    settings = f"{dtypes.memory_type(element)}, {lanes}, {size}, {value_size}"
    emitter.writer.line(f"attend_row<{settings}>({_arguments(nest, emitter, row)});")
    return Scheduled("attention.cuh", blocks, less(nest.row.extent, THIN + 1))


def _place(nest: AttentionNest, emitter: Emitter, lambdas: Lambdas, rows: int) -> tuple[Size, Size]:
    """The blocks, and this one's first row. Neighbouring blocks share their keys."""
    down = ceil_div(nest.row.extent, rows)
    block = emitter.writer.index("blockIdx.x", nest.batch.extent * down)
    batch = batch_index(emitter.writer, block // down, nest.batch.extent)
    lambdas.fixed[nest.batch.variable] = batch
    return sizes.product((nest.batch.extent, down)), block % down * rows


def _arguments(nest: AttentionNest, emitter: Emitter, top: Size) -> str:
    extents = ", ".join(map(emitter.writer.size, (top, nest.key.extent)))
    return f"{extents}, {str(nest.zeroes_nan).lower()}, load_q, load_k, load_v, score, finish"


def _padded(size: int) -> int:
    return max(32, 1 << (size - 1).bit_length())
