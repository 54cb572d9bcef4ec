"""The schedule of a product with few rows. See thin.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, round_trips, unconditional_loads
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.indexing import column_index
from onnxweave.kernels.loops import Reduce, walk
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.lambdas import Access, Lambdas, runs_along
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.scheduled import Scheduled, batch_index, code_of
from onnxweave.kernels.matrix.tiles import THIN, Streams, ThinTile
from onnxweave.kernels.matrix.work import STAGED_VECTORS, Code, thin_work
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Expr, Size, ceil_div, less, minimum, promised

AtTypical = Callable[[Size], int]


def schedule_thin(nest: ProductNest, emitter: Emitter, at_typical: AtTypical) -> Scheduled:
    """A block takes as many rows as are typical. More rows have further blocks."""
    writer, problem, lambdas = emitter.writer, nest.problem, Lambdas(emitter, nest, at_typical)
    rights = _accesses(nest, lambdas, at_typical)
    offered = [*thin_candidates(nest, lambdas, at_typical)]
    tile = next((t for t in offered if t.columns == nest.setting.get("thin_columns")), offered[0])
    grid = problem.batch, ceil_div(problem.columns, tile.columns), ceil_div(problem.rows, tile.rows)
    block = writer.index("blockIdx.x", sizes.product(grid))
    top, left = block % grid[2] * tile.rows, block // grid[2] % grid[1] * tile.columns
    batch = batch_index(writer, block // (grid[1] * grid[2]), problem.batch)
    lambdas.fixed[nest.batch.variable] = batch

    names = ["load_right", "load_partner"][: len(rights)]
    for name, access in zip(names, rights, strict=True):
        lambdas.loader(name, access, (tile.columns, 0))
    staging, before = _Staging(nest, emitter, lambdas, tile), writer.instructions
    kind, streams = dtypes.memory_type(nest.left.dtype), _streams(rights)
    memory = f"Staged<{kind}, {tile.rows}, {tile.chunk}, {streams.vector[1]}>"
    with writer.scope(f"auto stage = [&](Index start, {memory}& staged) LAMBDA", closing="};"):
        staging.write(top)
    staged = max(tile.rows * at_typical(problem.depth), 1)
    lambdas.instructions["load_left"] = (
        at_typical(writer.instructions - before) * BLOCK_THREADS // staged
    )
    lambdas.finisher(nest.stores, (nest.row, nest.column), block=(tile.rows, tile.columns))

    numbers = tile.rows, tile.columns, tile.each, tile.ahead, tile.chunk, int(rights[0].along_depth)
    shape = ", ".join([kind, *map(str, numbers)])
    arguments = *map(writer.size, (top, left, problem.depth)), "stage", "finish", *names
    writer.line(f"multiply_thin<{shape}>({', '.join(arguments)});")
    code = _code(nest, lambdas, at_typical)
    code = replace(code, lead_trips=code.lead_trips + staging.reductions)
    work = thin_work(problem, tile, streams, code)
    condition = 1 if nest.is_only_thin else less(problem.rows, THIN + 1)
    # Left alone, ptxas unpacks all of a thread's codes before it multiplies any.
    return Scheduled("thin.cuh", work, condition, least_resident=2 * streams.is_quantised)


def thin_candidates(
    nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical, chunks: int = 1
) -> dict[ThinTile, Work]:
    """At the typical sizes, the best first. `chunks` blocks share each sum."""
    code = _code(nest, lambdas, at_typical)
    typical = Code(
        at_typical(code.bytes),
        at_typical(code.weights),
        left=sum(1 for _ in walk([nest.left])),
        left_bytes=code.left_bytes,
    )
    streams = _streams(_accesses(nest, lambdas, at_typical))
    return ranking.thin_choices(
        nest.problem.split(chunks).map_sizes(at_typical), streams, typical, nest.target.gpu
    )


def _accesses(nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical) -> list[Access]:
    element, axes = nest.left.dtype, (nest.column, nest.depth)
    along_depth = runs_along(nest.right, *axes, at_typical)
    return [
        lambdas.packed_access(right, *axes) or lambdas.access(right, element, *axes, along_depth)
        for right in nest.rights
    ]


def _streams(rights: Sequence[Access]) -> Streams:
    first, item = rights[0], dtypes.item_bytes(rights[0].element)
    return Streams(item, first.packed_bits or 8 * item, first.width, first.along_depth, len(rights))


def _code(nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical) -> Code:
    code, problem = code_of(nest, lambdas, at_typical), nest.problem
    count = at_typical(problem.batch * problem.rows * problem.depth)
    return replace(
        code,
        left_bytes=-(-at_typical(bytes_read([nest.left])) // max(count, 1)),
        lead_trips=code.lead_trips
        + sizes.maximum(round_trips([nest.left], nest.statistics), 1)
        - 1,
    )


class _Staging:
    """A team of threads computes each row of the left operand, with the norms that it has."""

    def __init__(
        self, nest: ProductNest, emitter: Emitter, lambdas: Lambdas, tile: ThinTile
    ) -> None:
        self.reductions = 0
        self._nest, self._emitter, self._tile, self._point = (
            nest,
            emitter,
            tile,
            dict(lambdas.fixed),
        )
        access = lambdas.access(nest.left, nest.left.dtype, nest.row, nest.depth, True)
        self._width = math.gcd(access.width, tile.chunk)
        self._vectors = nest.depth.extent // self._width
        self._threads = BLOCK_THREADS >> (tile.rows - 1).bit_length()
        self._held: list[tuple[Lanes, Size, Size]] = []

    def write(self, top: Size) -> None:
        """A team without a row repeats the last one, since all must reach every barrier."""
        nest, emitter, writer, tile = self._nest, self._emitter, self._emitter.writer, self._tile
        team = writer.index(f"threadIdx.x / {self._threads}", BLOCK_THREADS // self._threads)
        self._member = writer.index(f"threadIdx.x % {self._threads}", self._threads)
        row = top if tile.rows == 1 else minimum(top + team, nest.row.extent - 1)
        self._point[nest.row.variable] = batch_index(writer, row, nest.row.extent)
        self._hold()
        for value in nest.statistics:
            emitter.finished[value] = self._reduce(value)
        kind, first = dtypes.memory_type(nest.left.dtype), writer.index("start", nest.depth.extent)
        end = minimum(first + tile.chunk, nest.depth.extent) // self._width
        with self._each(first // self._width, end) as vectors:
            for lanes, vector, valid in vectors:
                elements = ", ".join(f"{kind}({name})" for name in emitter.value(nest.left, lanes))
                place = f"{writer.size(team)}, {writer.size(vector * self._width)} - start"
                with writer.when(valid * less(team, tile.rows)):
                    writer.line(
                        f"put(staged.at({place}), Pack<{kind}, {self._width}>{{{{{elements}}}}});"
                    )

    def _hold(self) -> None:
        """A row that fits the team's registers is loaded at once, and no load waits for a norm."""
        count, writer = self._vectors, self._emitter.writer
        most = min(STAGED_VECTORS * self._threads, self._tile.chunk // self._width)
        for first in (
            range(0, count, self._threads) if isinstance(count, int) and count <= most else ()
        ):
            valid = less(wanted := self._member + first, count)
            vector = wanted if valid == 1 else promised(minimum(wanted, count - 1))
            vector = writer.index(writer.size(vector), count)
            self._held.append((self._lanes(vector), vector, valid))
            for load in unconditional_loads([self._nest.left]):
                self._emitter.value(load, self._held[-1][0])

    @contextmanager
    def _each(self, first: Size, end: Size) -> Iterator[Sequence[tuple[Lanes, Size, Size]]]:
        """The lanes and the number of each vector, with the condition that it lies in the row."""
        if self._held:
            yield self._held
            return
        bounds = end, self._vectors, first + self._member, self._threads
        with self._emitter.writer.loop(*bounds, STAGED_VECTORS if self._width > 1 else 1) as vector:
            yield [(self._lanes(vector), vector, 1)]

    def _lanes(self, vector: Size) -> Lanes:
        along = self._nest.depth.variable, column_index(self._nest.depth.extent)
        variables = [variable for variable in along if isinstance(variable, Expr)]
        places = (vector * self._width + n for n in range(self._width))
        return Lanes([{**self._point, **dict.fromkeys(variables, place)} for place in places])

    def _reduce(self, value: Reduce) -> str:
        """A norm inside another is traced twice, and reduced once."""
        emitter, writer, kind = (
            self._emitter,
            self._emitter.writer,
            dtypes.register_type(value.dtype),
        )
        terms = tuple(name for lanes, *_ in self._held for name in emitter.value(value.body, lanes))
        if terms and (value.combine, terms) in writer.known:
            return str(writer.known[value.combine, terms])
        share = writer.variable(kind, dtypes.spell(value.identity, value.dtype))
        with self._each(0, self._vectors) as vectors:
            for lanes, _, valid in vectors:
                names = emitter.value(value.body, lanes)
                with writer.when(valid):
                    for name in names:
                        writer.line(f"{share} = {value.combine}({share}, {name});")
        combine = f"[]({kind} a, {kind} b) {{ return {value.combine}(a, b); }}"
        writer.line(
            f"{share} = across_row<{self._threads}, {self.reductions}>({share}, {combine});"
        )
        writer.instructions += 2 * (5 + self._threads // 32)
        self.reductions += 1
        writer.known[value.combine, terms] = share
        return share
