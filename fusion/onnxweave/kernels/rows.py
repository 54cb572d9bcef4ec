"""The schedule for nests with rows: a team of threads reduces each row together.

A row that fits is loaded once and kept in registers. A longer one is read again for each pass.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, bytes_written, round_trips
from onnxweave.kernels.emit import Emitter, Lanes
from onnxweave.kernels.loops import Apply, Axis, Load, Nest, Reduce, Value
from onnxweave.kernels.pointwise import nest_work, point, vector_width
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Expr, Size, ceil_div, less, minimum, product, promised

_WARP = 32
_VECTORS_PER_THREAD = 4  # Enough loads in flight to fill the memory pipeline.
_MOST_HELD = 32  # Elements of a row in one thread's registers.
_MOST_UNROLLED = 1200  # Values, times the elements that a thread holds.
_BUSY_THREADS = 1 << 15  # With fewer than these in all, a row gets as many as it can use.


@dataclass(frozen=True)
class Team:
    threads: int
    width: int  # Elements in a vector.
    held: int  # Vectors that each thread keeps, or 0 if it loops.


def schedule_rows(
    nest: Nest, emitter: Emitter, at_typical: Callable[[Size], int], may_bound: bool
) -> tuple[Work, Size]:
    """Writes the kernel's body. Returns its work, and the condition under which it is right.

    That is always met unless `may_bound`, which lets it hold a row of unknown length in registers.
    """
    assert nest.column is not None
    writer, count = emitter.writer, product(axis.extent for axis in nest.axes)
    offered = possible_teams(nest, emitter.alignment, at_typical, may_bound)
    wanted_team = nest.setting.get("row_threads"), nest.setting.get("width")
    team = next((t for t in offered if (t.threads, t.width) == wanted_team), offered[0])
    teams = BLOCK_THREADS // team.threads
    # Neighbouring threads take neighbouring addresses: of one row, or of adjacent strided rows.
    fast, slow = (f"threadIdx.x {op} {teams if nest.strided else team.threads}" for op in "%/")
    member = writer.index(slow if nest.strided else fast, team.threads)
    number = f"{writer.index_type}(blockIdx.x) * {teams} + {fast if nest.strided else slow}"
    wanted = writer.index(number, ceil_div(count, teams) * teams)
    # A team past the last row repeats that row and stores nothing: all reach every barrier.
    exists = 1 if sizes.exact_quotient(count, teams) is not None else less(wanted, count)
    row = writer.index(writer.size(wanted if exists == 1 else minimum(wanted, count - 1)), count)
    walk = _Walk(emitter, nest.column, point(nest.axes, row), team, member)

    if 0 < team.held * team.width <= _MOST_HELD // 2:  # So that no load waits for a reduction.
        for load in _unconditional_loads([store.value for store in nest.stores]):
            for lanes, _ in walk.held:
                emitter.value(load, lanes)
    for value in nest.values():
        if isinstance(value, Reduce) and value.variable == nest.column.variable:
            emitter.finished[value] = walk.reduce(value, nest.strided)
    if nest.stores:
        with walk.vectors() as vectors:
            for lanes, valid in vectors:
                emitter.stores(nest.stores, lanes, valid * exists)
    if nest.row_stores:
        emitter.stores(nest.row_stores, Lanes([walk.row]), less(member, 1) * exists)

    length, capacity = nest.column.extent, team.held * team.threads * team.width
    blocks = ceil_div(count, teams)
    passes = [
        *([value.body] for value in emitter.finished if isinstance(value, Reduce)),
        [store.value for store in nest.stores],
    ]
    trips = [round_trips(values, emitter.finished) for values in passes]
    waits = (
        trips[0]
        if team.held
        else sum(trips) * ceil_div(length, team.threads * team.width * _VECTORS_PER_THREAD)
    )
    work = nest_work(
        nest, blocks, BLOCK_THREADS, blocks * BLOCK_THREADS * writer.instructions, waits
    )
    if not team.held:
        read = sum(bytes_read(values, emitter.finished) for values in passes)
        work = replace(work, traffic=read + bytes_written(nest.stores))
    return work, less(0, length) * less(length, capacity + 1) if team.held else 1


def possible_teams(
    nest: Nest, alignment: int, at_typical: Callable[[Size], int], may_bound: bool = True
) -> list[Team]:
    """The default is first."""
    column = nest.column
    assert column is not None
    width = (
        1
        if nest.strided
        else math.gcd(vector_width(nest, alignment), sizes.common_factor(column.extent))
    )
    vectors = at_typical(column.extent) // width
    rows = at_typical(product(axis.extent for axis in nest.axes))
    threads = _power_of_two(vectors / _VECTORS_PER_THREAD)
    if nest.strided:
        threads = min(threads, _WARP, _power_of_two(_BUSY_THREADS * 4 / max(rows, 1)))
    else:
        is_fixed = isinstance(column.extent, int)
        threads = max(threads, min(_power_of_two(vectors), _WARP) if is_fixed else _WARP)
        if rows * threads < _BUSY_THREADS:
            threads = max(threads, _power_of_two(vectors))
    threads = min(threads, BLOCK_THREADS)
    room = min(_MOST_HELD, _MOST_UNROLLED // sum(1 for _ in nest.values()))
    is_known = may_bound or (isinstance(column.extent, int) and alignment > 1)

    def team(threads: int, narrower: int) -> Team:
        held = -(-vectors * (width // narrower) // threads)
        return Team(threads, narrower, held if held * narrower <= room and is_known else 0)

    most = _WARP if nest.strided else BLOCK_THREADS
    counts = dict.fromkeys(min(max(int(threads * by), 1), most) for by in (1, 2, 0.5, 4, 0.25))
    return [team(count, width >> n) for n in range(min(width.bit_length(), 2)) for count in counts]


def _power_of_two(least: float) -> int:
    return 1 << (max(math.ceil(least), 1) - 1).bit_length()


def _unconditional_loads(values: Sequence[Value]) -> list[Load]:
    seen = dict.fromkeys(values)
    pending = list(seen)
    while pending:
        if isinstance(value := pending.pop(), Apply):
            pending += (operand for operand in value.operands if operand not in seen)
            seen.update(dict.fromkeys(value.operands))
    return [value for value in seen if isinstance(value, Load)]


class _Walk:
    """One thread's share of its row."""

    def __init__(
        self, emitter: Emitter, column: Axis, row: Mapping[Expr, Size], team: Team, member: Expr
    ) -> None:
        self.row = row
        self._emitter, self._column, self._team, self._member = emitter, column, team, member
        self._count = column.extent // team.width
        self._numbers = itertools.count()  # Each reduction has shared memory of its own.
        self.held = [self._held_vector(member + n * team.threads) for n in range(team.held)]

    @contextmanager
    def vectors(self) -> Iterator[Sequence[tuple[Lanes, Size]]]:
        """The lanes of each vector, with the condition that it lies in the row."""
        if self.held:
            yield self.held
        else:
            unroll = _VECTORS_PER_THREAD if self._emitter.alignment > 1 else 1
            count, step = self._count, self._team.threads
            with self._emitter.writer.loop(count, count, self._member, step, unroll) as vector:
                yield [(self._lanes(vector), 1)]

    def reduce(self, value: Reduce, strided: bool) -> str:
        writer, kind = self._emitter.writer, dtypes.register_type(value.dtype)
        share = writer.variable(kind, dtypes.spell(value.identity, value.dtype))
        with self.vectors() as vectors:
            for lanes, valid in vectors:
                names = self._emitter.value(value.body, lanes)
                with writer.when(valid):
                    for name in names:
                        writer.line(f"{share} = {value.combine}({share}, {name});")
        across = "across_strided_row" if strided else "across_row"
        function = f"{across}<{self._team.threads}, {next(self._numbers)}>"
        combine = f"[]({kind} a, {kind} b) {{ return {value.combine}(a, b); }}"
        return writer.variable(kind, f"{function}({share}, {combine})")

    def _held_vector(self, wanted: Size) -> tuple[Lanes, Size]:
        """Past the end of the row it repeats the last vector, so that no load has a condition."""
        writer, valid = self._emitter.writer, less(wanted, self._count)
        vector = wanted if valid == 1 else promised(minimum(wanted, self._count - 1))
        return self._lanes(writer.index(writer.size(vector), self._count)), valid

    def _lanes(self, vector: Size) -> Lanes:
        width = self._team.width
        return Lanes(
            [{**self.row, self._column.variable: vector * width + n} for n in range(width)]
        )
