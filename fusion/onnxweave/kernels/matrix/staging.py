"""The left operand of the thin kernel, on its way to shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext

from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import unconditional_loads
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.indexing import column_index
from onnxweave.kernels.loops import Reduce
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.scheduled import batch_index
from onnxweave.kernels.matrix.tiles import ThinTile
from onnxweave.kernels.matrix.work import STAGED_VECTORS
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Expr, Size, less, minimum, promised


class Staging:
    """A team of threads computes each row, with the norms that it has."""

    def __init__(
        self, nest: ProductNest, emitter: Emitter, lambdas: Lambdas, tile: ThinTile
    ) -> None:
        self.reductions = 0
        self._nest, self._tile, self._point = nest, tile, dict(lambdas.fixed)
        self._emitter, self._writer = emitter, emitter.writer
        access = lambdas.access(nest.left, nest.left.dtype, nest.row, nest.depth, True)
        self._width = math.gcd(access.width, tile.chunk)
        self._vectors = nest.depth.extent // self._width
        self._threads = BLOCK_THREADS >> (tile.rows - 1).bit_length()
        self._member = self._writer.index(f"threadIdx.x % {self._threads}", self._threads)
        self._held: list[tuple[Lanes, Size, Size]] = []

    def write(self, top: Size, memory: str) -> None:
        """The lambda `stage`. A team without a row repeats the last: all must reach a barrier."""
        nest, writer, tile = self._nest, self._writer, self._tile
        team = writer.index(f"threadIdx.x / {self._threads}", BLOCK_THREADS // self._threads)
        row = top if tile.rows == 1 else minimum(top + team, nest.row.extent - 1)
        self._point[nest.row.variable] = batch_index(writer, row, nest.row.extent)
        kept = {v: writer.variable(dtypes.register_type(v.dtype)) for v in nest.statistics}
        with writer.scope(f"auto stage = [&](Index start, {memory}& staged) LAMBDA", closing="};"):
            self._hold()
            with nullcontext() if self._held else writer.scope("if (start == 0)"):
                for value, name in kept.items():
                    self._emitter.finished[value] = self._reduce(value, name)
            self._store(team)

    def _store(self, team: Size) -> None:
        nest, writer, width = self._nest, self._writer, self._width
        kind, first = dtypes.memory_type(nest.left.dtype), writer.index("start", nest.depth.extent)
        end = minimum(first + self._tile.chunk, nest.depth.extent)
        with self._each(first // width, end // width) as vectors:
            for lanes, vector, valid in vectors:
                elements = (f"{kind}({name})" for name in self._emitter.value(nest.left, lanes))
                pack = f"Pack<{kind}, {width}>{{{{{', '.join(elements)}}}}}"
                place = f"{writer.size(team)}, {writer.size(vector * width)} - start"
                with writer.when(valid * less(team, self._tile.rows)):
                    writer.line(f"put(staged.at({place}), {pack});")

    def _hold(self) -> None:
        """A row that fits the team's registers is loaded at once, and no load waits for a norm."""
        count, writer = self._vectors, self._writer
        most = min(STAGED_VECTORS * self._threads, self._tile.chunk // self._width)
        if not isinstance(count, int) or count > most or self._tile.filled:
            return
        for first in range(0, count, self._threads):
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
        with self._writer.loop(*bounds, STAGED_VECTORS if self._width > 1 else 1) as vector:
            yield [(self._lanes(vector), vector, 1)]

    def _lanes(self, vector: Size) -> Lanes:
        along = self._nest.depth.variable, column_index(self._nest.depth.extent)
        variables = [variable for variable in along if isinstance(variable, Expr)]
        places = (vector * self._width + n for n in range(self._width))
        return Lanes([{**self._point, **dict.fromkeys(variables, place)} for place in places])

    def _reduce(self, value: Reduce, share: str) -> str:
        """A norm inside another is traced twice. If the row is held, it is reduced only once."""
        emitter, writer, kind = self._emitter, self._writer, dtypes.register_type(value.dtype)
        terms = tuple(name for lanes, *_ in self._held for name in emitter.value(value.body, lanes))
        if terms and (value.combine, terms) in writer.known:
            return str(writer.known[value.combine, terms])
        writer.line(f"{share} = {dtypes.spell(value.identity, value.dtype)};")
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
