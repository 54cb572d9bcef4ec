"""The schedule for nests with rows: a team of threads reduces each row, or each chunk, together.

A row that fits is loaded once and kept in registers. A longer one is read again for each pass.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, reduce

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import (
    LOADS_IN_FLIGHT,
    bytes_read,
    bytes_written,
    in_sectors,
    round_trips,
    unconditional_loads,
)
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.loops import (
    Apply,
    Axis,
    Choose,
    Literal,
    Nest,
    Reduce,
    SizeValue,
    Value,
)
from onnxweave.kernels.pointwise import nest_work, point
from onnxweave.kernels.teams import MOST_HELD, WARP, Team, choose_team
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Expr, Size, ceil_div, less, maximum, minimum, product, promised, select

CACHED_BYTES = 16 << 10  # A block's share of L1, if eight share a multiprocessor.


def schedule_rows(
    nest: Nest, emitter: Emitter, at_typical: Callable[[Size], int], may_bound: bool
) -> tuple[Work, Size]:
    """Writes the kernel's body. Returns its work, and the condition under which it applies.

    That is always met unless `may_bound`, which lets it hold a row of unknown length in registers.
    """
    assert nest.column is not None
    writer, count = emitter.writer, product(axis.extent for axis in nest.axes)
    team, suits = choose_team(nest, emitter.alignment, at_typical, may_bound)
    teams = BLOCK_THREADS // team.threads
    thread = writer.index("threadIdx.x", BLOCK_THREADS)
    # Neighbouring threads take neighbouring addresses: of one row, or of adjacent strided rows.
    run = teams if nest.strided else team.threads
    place, slot = (thread // run, thread % run) if nest.strided else (thread % run, thread // run)
    member = writer.index(writer.size(place), team.threads)
    number = writer.index("blockIdx.x", blocks := ceil_div(count, teams)) * teams + slot
    wanted = writer.index(writer.size(number), blocks * teams)
    # A team past the last row repeats that row and stores nothing: all reach every barrier.
    exists = 1 if sizes.exact_quotient(count, teams) is not None else less(wanted, count)
    row = writer.index(writer.size(wanted if exists == 1 else minimum(wanted, count - 1)), count)
    at = point(nest.axes, row)
    elements = _Walk(emitter, nest, nest.column, at, team, member)
    walks = [elements]
    if nest.chunks:
        held = ceil_div(nest.chunks.most, team.threads)
        is_held = isinstance(held, int) and held <= LOADS_IN_FLIGHT and nest.chunks.is_certain
        joining = Team(team.threads, 1, at_typical(held) if is_held else 0)
        walks.append(_Walk(emitter, nest, nest.chunks.axis, at, joining, member))

    for walk in walks:
        walk.load_early()
    by_variable = {walk.variable: walk for walk in walks}
    numbers = itertools.count()  # Each reduction has shared memory of its own.
    for value in nest.values():
        if isinstance(value, Reduce) and value.variable in by_variable:
            emitter.finished[value] = by_variable[value.variable].reduce(value, next(numbers))
        elif _follows_from(value, emitter.finished):  # Once for the row, not for each element.
            (emitter.finished[value],) = emitter.value(value, Lanes([at]))
    if nest.stores:
        with elements.vectors() as vectors:
            for lanes, valid in vectors:
                emitter.stores(nest.stores, lanes, valid * exists)
    if nest.row_stores:
        emitter.stores(nest.row_stores, Lanes([at]), less(member, 1) * exists)

    trips, traffic = elements.cost(blocks)
    traffic = in_sectors(nest, traffic + bytes_written(nest.stores))
    for walk in walks[1:]:
        trips += 0 if walk.is_early and elements.is_early else walk.cost(blocks)[0]
        traffic += count * walk.partial_bytes
    instructions = blocks * BLOCK_THREADS * writer.instructions
    work = nest_work(nest, blocks, BLOCK_THREADS, instructions, trips)
    registers = maximum(work.registers, 16 + 2 * team.held * team.width)
    work = replace(work, traffic=traffic, registers=registers)
    return work, suits if elements.passes else 1


def _follows_from(value: Value, finished: Mapping[Value, str]) -> bool:
    def is_uniform(operand: Value) -> bool:
        if isinstance(operand, SizeValue):
            return not sizes.indices(operand.size)
        return operand in finished or isinstance(operand, Literal)

    if isinstance(value, Choose) and sizes.indices(value.condition):
        return False
    return isinstance(value, Apply | Choose) and all(map(is_uniform, value.operands))


class _Walk:
    """One thread's share of its team's elements, or of the results of its row's chunks."""

    def __init__(
        self,
        emitter: Emitter,
        nest: Nest,
        along: Axis,
        row: Mapping[Expr, Size],
        team: Team,
        member: Expr,
    ) -> None:
        self.variable = along.variable
        self._emitter, self._nest, self._row = emitter, nest, row
        self._team, self._member = team, member
        self._chunks = nest.chunks if along is nest.column else None
        self._total = along.extent // team.width  # Vectors, as is the next.
        self._span = self._chunks.size // team.width if self._chunks else self._total
        self._longest = minimum(self._span, self._total)
        # The values of each pass, with the condition under which it runs.
        self.passes: list[tuple[list[Value], Size]] = [
            ([value.body], value.only_if)
            for value in nest.values()
            if isinstance(value, Reduce) and value.variable == along.variable
        ]
        if nest.stores and along is nest.column:
            self.passes.append(([store.value for store in nest.stores], 1))
        self.is_early = 0 < team.held * team.width <= MOST_HELD // 2
        # The general kernel is kept small, unless it is the only one that there is for chunks.
        is_general = emitter.alignment == 1 and not (nest.chunks and nest.chunks.is_certain)
        self._unroll = 1 if is_general else LOADS_IN_FLIGHT
        self._first, self._count = self._range()

    def load_early(self) -> None:
        """So that no load waits for a reduction."""
        certain = [value for values, runs in self.passes if runs == 1 for value in values]
        for lanes, _ in self._held if self.passes else ():
            for load in unconditional_loads(certain) if self.is_early else ():
                self._emitter.value(load, lanes)

    @contextmanager
    def vectors(self) -> Iterator[Sequence[tuple[Lanes, Size]]]:
        """The lanes of each vector, with the condition that it lies in the row."""
        if self._held:
            yield self._held
        else:
            bounds = self._count, self._longest, self._member, self._team.threads
            with self._emitter.writer.loop(*bounds, self._unroll) as vector:
                yield [(self._lanes(vector), 1)]

    def reduce(self, value: Reduce, number: int) -> str:
        writer, kind = self._emitter.writer, dtypes.register_type(value.dtype)
        share = writer.variable(kind, dtypes.spell(value.identity, value.dtype))
        with writer.repeated(value.only_if), writer.when(value.only_if):
            with self.vectors() as vectors:
                for lanes, valid in vectors:
                    names = self._emitter.value(value.body, lanes)
                    with writer.when(valid):
                        for name in names:
                            writer.line(f"{share} = {value.combine}({share}, {name});")
            threads, strided = self._team.threads, self._nest.strided
            arguments = f"{share}, []({kind} a, {kind} b) {{ return {value.combine}(a, b); }}"
            if not isinstance(threads, int):
                arguments += f", {writer.size(threads)}"
            across = "across_strided_row" if strided else "across_row"
            fixed = threads if isinstance(threads, int) else 0
            writer.line(f"{share} = {across}<{fixed}, {number}>({arguments});")
            shuffles = sizes.apply("ceil_log2", minimum(threads, WARP))
            writer.instructions += 2 * (threads if strided else shuffles + threads // WARP)
        return share

    def cost(self, blocks: Size) -> tuple[Size, Size]:
        """The round trips of one block, and the bytes that all of them fetch from L2."""
        known = self._emitter.finished
        waits = [runs * round_trips(values, known) for values, runs in self.passes]
        longest = reduce(maximum, [0, *waits])
        if self._team.held:
            once = bytes_read((value for values, _ in self.passes for value in values), known)
            return longest + (not self.is_early and bool(self._nest.stores)), once
        reads = [runs * bytes_read(values, known) for values, runs in self.passes]
        once = reduce(maximum, [0, *reads])
        is_evicted = less(blocks * CACHED_BYTES, once)
        trips = ceil_div(self._longest, self._team.threads * self._unroll)
        return trips * select(is_evicted, sum(waits), longest), select(is_evicted, sum(reads), once)

    @property
    def partial_bytes(self) -> Size:
        """What one team reads of the chunks' results."""
        return sum(runs * self._total * dtypes.item_bytes(v.dtype) for (v,), runs in self.passes)

    def _range(self) -> tuple[Size, Size]:
        """The team's first vector, and how many it has."""
        if self._chunks is None or (chunk := sizes.substitute(self._chunks.own, self._row)) == 0:
            return 0, self._total
        writer = self._emitter.writer
        first = writer.index(writer.size(chunk * self._span), self._total)
        if sizes.exact_quotient(self._total, self._span) is not None:
            return first, self._span
        return first, writer.index(
            writer.size(minimum(self._total - first, self._span)), self._span + 1
        )

    @cached_property
    def _held(self) -> list[tuple[Lanes, Size]]:
        """Past the end of the row it repeats the last vector, so that no load has a condition."""
        held = []
        for wanted in (self._member + n * self._team.threads for n in range(self._team.held)):
            valid = less(wanted, self._count)
            vector = wanted if valid == 1 else promised(minimum(wanted, self._count - 1))
            held.append((self._lanes(vector), valid))
        return held

    def _lanes(self, within: Size) -> Lanes:
        writer, width = self._emitter.writer, self._team.width
        vector = writer.index(writer.size(self._first + within), self._total)
        return Lanes([{**self._row, self.variable: vector * width + n} for n in range(width)])
