"""The schedules of attention: tiles of rows, or a block for each row when there are few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.loops import Load, Value, walk
from onnxweave.kernels.matrix.attention_work import (
    AttentionTile,
    Heads,
    Side,
    attention_tiles,
    row_attention_work,
    row_lanes,
    smallest_tile,
    tiled_attention_work,
    visible_tiles,
)
from onnxweave.kernels.matrix.choices import choice_of
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import AttentionNest
from onnxweave.kernels.matrix.scheduled import Scheduled, batch_index, declare_arena
from onnxweave.kernels.matrix.scores import ScoreLambdas, Scores, uses_product, varies
from onnxweave.kernels.matrix.tiles import SHARED_BYTES, THIN, Problem
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Size, ceil_div, less

LARGEST_HEAD = 160  # In fp32, the smallest tile of a larger one would not fit in shared memory.
_OFFERED = 12  # To the tuner.
_MANY_ROWS, _MANY_KEYS, _MANY_BATCHES = 1024, 1024, 64
_LOG2_E = 1.4426950408889634

AtTypical = Callable[[Size], int]


def attention_choices(nest: AttentionNest, at_typical: AtTypical) -> list[Choice]:
    batch, rows, value_size, keys, size = (
        at_typical(axis.extent) for axis in (*nest.axes, nest.key, nest.feature)
    )
    if rows <= THIN:
        read = batch * rows * keys * (size + value_size)
        return [Choice({}, batch * rows, 1, 2 * read, read * dtypes.item_bytes(nest.values.dtype))]
    found = _Tiled(nest, Emitter(Writer(32), WIDEST_ACCESS), at_typical).candidates()
    return [
        replace(
            choice_of(vars(tile), work, tile.stacks * value_size // 2 + tile.scores, at_typical),
            threads=tile.threads,
        )
        for tile, work in list(found.items())[:_OFFERED]
    ]


def schedule_attention(
    nest: AttentionNest,
    emitter: Emitter,
    at_typical: AtTypical,
    may_be_thin: bool,
    may_be_small: bool,
) -> Scheduled:
    rows = nest.row.extent
    if at_typical(rows) <= THIN and (may_be_thin or isinstance(rows, int)):
        return _by_row(nest, emitter, at_typical)
    return _Tiled(nest, emitter, at_typical).scheduled(may_be_small)


class _Tiled:
    def __init__(self, nest: AttentionNest, emitter: Emitter, at_typical: AtTypical) -> None:
        self._nest, self._emitter, self._at_typical = nest, emitter, at_typical
        self._lambdas = lambdas = ScoreLambdas(emitter, nest, at_typical)
        self._scores = scores = Scores.of(nest)
        # The general variant seldom runs, so it is kept short.
        self._ceiling = ceiling = scores.ceiling(nest) if emitter.alignment > 1 else None
        unit = nest.target.unit(nest.values.dtype)
        element = nest.values.dtype if unit is Unit.HALF else DataType.FLOAT
        along = runs_along(scores.keys, nest.key, nest.feature, at_typical)
        self._queries = lambdas.access(scores.queries, element, nest.row, nest.feature, True)
        self._keys = lambdas.access(scores.keys, element, nest.key, nest.feature, along)
        self._values = lambdas.access(nest.values, element, nest.column, nest.key, False)
        size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
        computed = sum(
            extent
            for access, extent in ((self._keys, size), (self._values, value_size))
            if not (access.is_copy and nest.target.has_mma and access.width * unit.item_bytes > 2)
        )
        heads = Heads(
            nest.problem,
            size,
            value_size,
            unit,
            along,
            computed,
            tuple(map(self._side, scores.sides)),
            nest.zeroes_nan,
            isinstance(nest.key.extent, int),
            nest.band if ceiling else None,
            surveys_keys=bool(ceiling and uses_product(ceiling)),
            surveys_rows=bool(ceiling and varies(ceiling, nest.row)),
        )
        # TF32 needs more keys at once than fit beside the largest heads.
        self._heads = heads if smallest_tile(heads) else replace(heads, unit=Unit.FP32)

    def candidates(self, problem: Problem | None = None) -> dict[AttentionTile, Work]:
        problem = problem or self._nest.problem.map_sizes(self._at_typical)
        target = self._nest.target
        return attention_tiles(replace(self._heads, problem=problem), target.gpu, *target.others)

    def scheduled(self, may_be_small: bool) -> Scheduled:
        nest, heads, writer = self._nest, self._heads, self._emitter.writer
        tile, most_units = self._chosen(may_be_small)
        units = nest.batch.extent * ceil_div(nest.row.extent, tile.rows)
        top, part = self._place(tile)
        patch = self._write_lambdas(tile)
        is_roomy = declare_arena(writer, tile.shared_bytes(heads))
        others, headers = self._write_tiles(tile, top, part)
        kind = dtypes.memory_type(self._values.element)
        core = f"TensorAttention<{kind}, Form::size, {tile.stacks}>"
        core = "ScalarAttention<Form::size>" if heads.unit is Unit.FP32 else core
        rate = dtypes.spell(self._scores.scale * _LOG2_E, DataType.FLOAT)
        writer.line(
            f"attend_tile<Form, {core}, {patch}>(arena, {is_roomy},"
            f" tiles, {others}, {rate}, {_arguments(nest, writer, top)}, ahead, score, finish);"
        )
        code = self._code()
        tight = tiled_attention_work(heads, replace(tile, stages=1), code)
        tight = replace(tight, shared_bytes=tile.shared_bytes(heads, is_roomy=False))
        return Scheduled(
            f"attention.cuh attention_cores.cuh attention_tile.cuh {headers}",
            tiled_attention_work(heads, tile, code),
            less(units, most_units + 1) if most_units else 1,
            uses_mma=nest.target.has_mma,
            counters=most_units * (tile.parts > 1),
            scratch_bytes=sizes.minimum(units, most_units) * tile.parts * tile.share_bytes(heads),
            tight=tight if tile.shared_bytes(heads) > SHARED_BYTES else None,
        )

    def _chosen(self, may_be_small: bool) -> tuple[AttentionTile, int]:
        """With the most tiles of rows that it is for, or 0 if it takes any number."""
        nest, problem = self._nest, self._nest.problem
        if self._emitter.alignment == 1:
            smallest = smallest_tile(self._heads)
            assert smallest is not None
            return smallest, 0
        found = list(self.candidates())
        tile = next((tile for tile in found if vars(tile) == nest.setting), found[0])
        units = problem.batch * ceil_div(problem.rows, tile.rows)
        if isinstance(units, int):
            return tile, units
        typical, places = self._at_typical(units), 2 * nest.target.gpu.multiprocessors
        if tile.parts == 1 and typical >= places:
            return tile, 0
        if may_be_small:
            return tile, max(2 * typical, places // tile.parts)

        def grown(size: Size, least: int) -> int:
            return size if isinstance(size, int) else max(self._at_typical(size), least)

        batch, rows = grown(problem.batch, _MANY_BATCHES), grown(problem.rows, _MANY_ROWS)
        large = Problem(batch, rows, self._heads.value_size, grown(problem.depth, _MANY_KEYS))
        return next(tile for tile in self.candidates(large) if tile.parts == 1), 0

    def _place(self, tile: AttentionTile) -> tuple[Size, Size]:
        """This block's first row, and its part of the keys."""
        nest, writer, band = self._nest, self._emitter.writer, self._heads.band
        batches, down = nest.batch.extent, ceil_div(nest.row.extent, tile.rows)
        block = writer.index("blockIdx.x", batches * down * tile.parts)
        unit = block // tile.parts
        batch, number = unit // down, unit % down  # Neighbours share their keys.
        if band and tile.skips(self._heads):  # The longest start first.
            read = self._at_typical(bytes_read([nest.keys, nest.values]))
            if not nest.target.gpu.miss_share(read):
                batch, number = unit % batches, unit // batches
            if band.last and not band.first:
                number = writer.index(writer.size(down - 1 - number), down)
        self._lambdas.fixed[nest.batch.variable] = batch_index(writer, batch, batches)
        return number * tile.rows, block % tile.parts

    def _write_lambdas(self, tile: AttentionTile) -> str:
        """And their `Form`. Returns the shape of a patch of results."""
        nest, heads, lambdas, scores = self._nest, self._heads, self._lambdas, self._scores
        (size, value_size), along = heads.padded, heads.keys_along_depth
        lambdas.loader("load_q", self._queries, (tile.rows, size))
        lambdas.loader("load_k", self._keys, (tile.keys, size))
        lambdas.loader("load_v", self._values, (value_size, tile.keys))
        may_permute = along and scores.sides and tile.keys // tile.slices % 16 == 0
        width = lambdas.scorer("score", scores.rest, nest, 4 if may_permute else 2, scores.sides)
        lambdas.looker(scores.sides, nest, width)
        patch, strip = lambdas.patch_shape(nest.stores, nest.row, nest.column), tile.strip(heads)
        block = tile.rows, value_size + -value_size % strip
        lambdas.finisher(nest.stores, (nest.row, nest.column), patch, block)
        form = tile.rows, tile.keys, tile.stacks, size, value_size, int(along), strip, width
        rest = len(scores.sides), tile.stages, int(tile.is_one_step(heads))
        given = ", ".join(map(str, (dtypes.memory_type(self._values.element), *form, *rest)))
        self._emitter.writer.line(f"using Form = AttentionForm<{given}>;")
        return ", ".join(map(str, patch))

    def _write_tiles(self, tile: AttentionTile, top: Size, part: Size) -> tuple[str, str]:
        """Declares this block's `tiles`. Returns what it does about the others, and a header."""
        nest, heads, writer = self._nest, self._heads, self._emitter.writer
        total, skips = ceil_div(nest.key.extent, tile.keys), tile.skips(heads)
        first = part * total // tile.parts
        count = (part + 1) * total // tile.parts - first
        span = (*(visible_tiles(heads, tile, top) if skips else (first, count)), total)
        writer.line(f"const Tiles tiles{{{', '.join(map(writer.size, span))}}};")
        if tile.parts > 1:
            return f"KeysElsewhere<Form, {tile.parts}>{{scratch, counters}}", ""
        if not (skips and self._ceiling):
            return "NoOtherKeys{}", ""
        width = self._lambdas.scorer("hidden", self._ceiling, nest, 8)
        settings = f"Form, {width}, {int(heads.surveys_rows)}, {int(heads.surveys_keys)}"
        given = f"arena, tiles.others(), {writer.size(top)}, load_q, load_k, load_v, hidden"
        return f"survey<{settings}>({given})", "attention_band.cuh"

    def _side(self, value: Value) -> Side:
        loads = [one for one in walk([value]) if isinstance(one, Load)]
        item = max(dtypes.item_bytes(load.dtype) for load in loads)
        return Side(item, *(varies(value, axis) for axis in (self._nest.row, self._nest.key)))

    def _code(self) -> Code:
        counts, scores = self._lambdas.instructions, self._scores
        # A side that all rows share is computed once for a thread's rows.
        shared = 1 if any(side.by_row for side in self._heads.sides) else 2
        loaders = (("load_k", self._keys), ("load_v", self._values))
        computed = [counts[name] for name, access in loaders if not access.is_copy]
        return replace(
            _code(self._nest, self._lambdas),
            left=counts["score"] + counts["ahead"] // shared,
            right=max(computed, default=0),
            inner_trips=round_trips([scores.rest], scores.sides),
        )


def _by_row(nest: AttentionNest, emitter: Emitter, at_typical: AtTypical) -> Scheduled:
    lambdas, element = ScoreLambdas(emitter, nest, at_typical), nest.values.dtype
    size, value_size = at_typical(nest.feature.extent), at_typical(nest.column.extent)
    writer, batches, rows = emitter.writer, nest.batch.extent, nest.row.extent
    block = writer.index("blockIdx.x", batches * rows)
    lambdas.fixed[nest.batch.variable] = batch_index(writer, block // rows, batches)

    widest = WIDEST_ACCESS
    while True:  # Q and K meet element by element, so they need one width.
        queries = lambdas.access(nest.queries, element, nest.row, nest.feature, True, widest)
        keys = lambdas.access(nest.keys, element, nest.key, nest.feature, True, queries.width)
        if (widest := keys.width) == queries.width:
            break
    lambdas.loader("load_q", queries, (1, 0))
    lambdas.loader("load_k", keys)
    lambdas.loader("load_v", lambdas.access(nest.values, element, nest.column, nest.key, False))
    lambdas.scorer("score", nest.score, nest, 1)
    lambdas.finisher(nest.stores, (nest.row, nest.column), block=(1, 1))

    lanes = row_lanes(size, value_size, keys.width)
    settings = f"{dtypes.memory_type(element)}, {lanes}, {size}, {value_size}"
    writer.line(f"attend_row<{settings}>({_arguments(nest, writer, block % rows)}, score, finish);")
    item, code = dtypes.item_bytes(element), _code(nest, lambdas)
    work = row_attention_work(nest.problem, size, value_size, item, keys.width, code)
    return Scheduled("attention.cuh attention_row.cuh", work, less(rows, THIN + 1))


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


def _arguments(nest: AttentionNest, writer: Writer, top: Size) -> str:
    extents = ", ".join(map(writer.size, (top, nest.key.extent)))
    return f"{extents}, {str(nest.zeroes_nan).lower()}, load_q, load_k, load_v"
