"""How many threads share a row.

A team that keeps its row in registers is part of the kernel's code. One that loops over its row is
chosen by the host, for the rows that arrive.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.kernels.accesses import LOADS_IN_FLIGHT
from onnxweave.kernels.loops import Nest
from onnxweave.kernels.pointwise import vector_width
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less, maximum, minimum, product

WARP = 32
MOST_HELD = 32  # Elements of a row in one thread's registers.
_MOST_UNROLLED = 1200  # Values, times the elements that a thread holds.
_NEIGHBOURS = 8  # Threads that together use a whole sector of memory.
_BUSY_THREADS = 1 << 15  # With fewer than these in all, a row gets as many as it can use.


@dataclass(frozen=True)
class Team:
    threads: Size
    width: int  # Elements in a vector.
    held: int  # Vectors that each thread keeps, or 0 if it loops.


def most_threads(strided: bool) -> int:
    """A block keeps enough strided rows side by side to use whole sectors."""
    return BLOCK_THREADS // _NEIGHBOURS if strided else BLOCK_THREADS


@dataclass(frozen=True)
class Demand:
    """What a team is chosen for."""

    rows: Size
    span: Size  # The elements that one team goes over.
    is_spread: Size  # Whether that is only a chunk of its row.
    width: int
    strided: bool
    room: int = MOST_HELD  # The elements that a thread can hold.

    @classmethod
    def of(cls, nest: Nest, alignment: int) -> Demand:
        assert nest.column is not None
        length, chunks = nest.column.extent, nest.chunks
        width = math.gcd(vector_width(nest, alignment), sizes.common_factor(nest.run or length))
        return cls(
            rows=product(axis.extent for axis in nest.axes),
            span=minimum(chunks.size, length) if chunks else length,
            is_spread=(1 if chunks.is_certain else less(1, chunks.axis.extent)) if chunks else 0,
            width=1 if nest.strided else width,
            strided=nest.strided,
            room=min(MOST_HELD, _MOST_UNROLLED // sum(1 for _ in nest.values())),
        )

    def at(self, evaluate: Callable[[Size], int]) -> Demand:
        rows, span, is_spread = map(evaluate, (self.rows, self.span, self.is_spread))
        return replace(self, rows=rows, span=span, is_spread=is_spread)

    def wanted(self, *, holding: bool = False, among_many: bool = False) -> Size:
        """Few threads to a row share out the cost of joining their results, and many its loads."""
        vectors, most = self.span // self.width, most_threads(self.strided)
        idle = 0 if among_many else _BUSY_THREADS // maximum(self.rows, 1)
        if self.strided:
            threads = minimum(ceil_div(vectors, LOADS_IN_FLIGHT), idle * LOADS_IN_FLIGHT)
        else:
            each = LOADS_IN_FLIGHT * (1 if self.width > 1 else 2)
            threads = maximum(ceil_div(vectors, each), minimum(ceil_div(vectors, 2), _NEIGHBOURS))
            threads = maximum(threads, minimum(vectors, idle))
        if holding and (fitting := self.room // self.width):
            least = ceil_div(vectors, fitting)
            threads = maximum(threads, least * less(least, most + 1))
        return minimum(maximum(maximum(threads, 1), self.is_spread * most), most)

    def team(self, threads: Size, width: int) -> Team:
        """It holds its row if that is known to fit."""
        held = ceil_div(self.span // width, threads)
        return Team(
            threads, width, held if isinstance(held, int) and held * width <= self.room else 0
        )

    def fixed_team(self, *, among_many: bool = False) -> Team:
        wanted = self.wanted(holding=True, among_many=among_many)
        return self.team(_power_of_two(wanted), self.width)


def choose_team(
    nest: Nest, alignment: int, at_typical: Callable[[Size], int], may_bound: bool
) -> tuple[Team, Size]:
    """With the condition that it suits the rows, which is always met unless `may_bound`."""
    demand = Demand.of(nest, alignment)
    is_static = isinstance(demand.rows * demand.span, int)
    if may_bound or (is_static and alignment > 1):
        default, *others = possible_teams(nest, alignment, at_typical)
        chosen = nest.setting.get("row_threads"), nest.setting.get("width")
        team = next((t for t in others if (t.threads, t.width) == chosen), default)
        if team.held or team is not default:
            return team, _suits(team, demand, at_typical)
    elif alignment > 1 and (team := demand.fixed_team(among_many=True)).held:
        return team, 1
    among_many = isinstance(demand.span, int) and not nest.strided and not is_static
    return Team(_power_of_two(demand.wanted(among_many=among_many)), demand.width, 0), 1


def possible_teams(nest: Nest, alignment: int, at_typical: Callable[[Size], int]) -> list[Team]:
    """For the typical sizes. The default is first."""
    demand = Demand.of(nest, alignment).at(at_typical)
    threads, most = at_typical(demand.fixed_team().threads), most_threads(nest.strided)
    counts = dict.fromkeys(min(max(int(threads * by), 1), most) for by in (1, 2, 0.5, 4, 0.25))
    widths = (demand.width >> n for n in range(min(demand.width.bit_length(), 2)))
    return [demand.team(count, width) for width in widths for count in counts]


def _suits(team: Team, demand: Demand, at_typical: Callable[[Size], int]) -> Size:
    """Whether the next variant would do no better. That holds at the typical sizes."""
    span, threads = demand.span, at_typical(team.threads)
    if isinstance(span, int):
        wanted = demand.wanted(holding=True)
        fewest = min(threads // 4, at_typical(wanted) - 1)
        always = fewest < at_typical(demand.wanted(holding=True, among_many=True))
        return 1 if always else less(fewest, wanted)
    usual = at_typical(span)
    if not team.held:
        return less(usual // 4, span) * less(span, 4 * usual + 1)
    capacity = team.held * team.width * threads
    is_half_full = less(min(capacity // 2, usual - 1), span)
    # Idle threads do no harm if they have one vector each, and the GPU has room for them.
    has_room = less(0, span) * less(demand.rows * threads, _BUSY_THREADS + 1) * (team.held == 1)
    return maximum(is_half_full, has_room) * less(span, capacity + 1)


def _power_of_two(least: Size) -> Size:
    """Sizes have no shift, but a number times its reciprocal is just over a power of two."""
    return least * sizes.reciprocal(least, 32)[0] // 2**31
