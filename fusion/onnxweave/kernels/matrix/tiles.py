"""Hybrid tile scheduling (HyTiS): large tiles for the full waves, small ones for the last.

A wave is one tile on every multiprocessor. Everything here is a pure function of the problem and
the GPU, and kernels place their tiles with the same `Schedule` that ranking.py times.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, replace

from onnxweave.kernels.matrix.split import PART_MULTIPLE, Split
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, evaluate, less, select

THIN = 8  # With at most this many rows, a product is bound by reading its other operand.
SHARED_BYTES = 48 << 10  # No GPU needs an opt-in for that much.

_WAVES_COMPARED = 4
_STAGE_COUNTS = (2, 3, 4, 6, 8, 12, 16)
_DRAINED = 8192  # The most sums that go through shared memory at once.
_NORM_BYTES = 6 << 10  # See norm.cuh.


@dataclass(frozen=True)
class Tile:
    """A block's share of the result."""

    rows: int
    columns: int
    depth_bytes: int  # Of one stage of the pipeline.
    slices: int  # Teams of threads that divide the depth, which keeps a small tile's threads busy.
    stages: int

    @property
    def area(self) -> int:
        return self.rows * self.columns

    @property
    def sums(self) -> int:
        """Of a thread."""
        return self.area * self.slices // BLOCK_THREADS

    @property
    def may_split(self) -> bool:
        return self.area * self.slices <= _DRAINED and self.depth_bytes <= 2 * PART_MULTIPLE

    @property
    def shared_bytes(self) -> int:
        """The pipeline's stages, which the results reuse."""
        results = 4 * min(self.area * self.slices, _DRAINED) + _NORM_BYTES
        return max((self.rows + self.columns) * self.depth_bytes * self.stages, results)

    def staged(self, room: int) -> list[Tile]:
        """With each number of stages that fits that much shared memory, the fewest first."""
        found = (replace(self, stages=count) for count in _STAGE_COUNTS)
        return [tile for tile in found if tile.shared_bytes <= room]

    def within(self, room: int) -> Tile:
        return self if self.shared_bytes <= room else self.staged(room)[-1]


# Slices give most warps at least 32 x 32 sums. With fewer, they would wait for shared memory.
TILES = (
    Tile(256, 128, 64, 1, 4),
    Tile(128, 256, 64, 1, 4),
    Tile(128, 128, 64, 1, 3),
    Tile(128, 64, 128, 2, 4),
    Tile(64, 128, 128, 2, 4),
    Tile(128, 64, 64, 1, 4),
    Tile(64, 128, 64, 1, 4),
    Tile(128, 32, 64, 2, 4),
    Tile(32, 128, 64, 2, 4),
    Tile(64, 64, 128, 2, 3),
    Tile(64, 32, 128, 4, 4),
    Tile(32, 64, 128, 4, 4),
    Tile(32, 32, 128, 4, 4),
)
# For tensor cores, if the left operand is stored row by row. They fill waves that others cannot.
ROW_TILES = (Tile(96, 128, 64, 1, 4), Tile(96, 64, 128, 2, 4), Tile(16, 32, 256, 8, 4))


@dataclass(frozen=True)
class Norm:
    """A layer norm or an RMS norm along the depth, with no scale and no bias. See norm.cuh."""

    epsilon: float
    centres: bool


@dataclass(frozen=True)
class Streams:
    """How the thin kernel's right operands arrive, one for each product that it computes."""

    item: int  # The bytes of an element of the left operand.
    bits: int
    width: int  # Elements in a vector.
    along_depth: bool
    count: int = 1
    suits_mma: bool = False

    @classmethod
    def plain(cls, item: int) -> Streams:
        return cls(item, 8 * item, 16 // item, along_depth=False)

    @property
    def is_quantised(self) -> bool:
        return self.bits < 8 * self.item

    @property
    def vector(self) -> tuple[int, int]:
        """Its columns and its depth."""
        return (1, self.width) if self.along_depth else (self.width, 1)


@dataclass(frozen=True)
class ThinTile:
    """A block of the thin kernel. thin.cuh explains the fields."""

    rows: int
    columns: int
    each: int
    ahead: int
    chunk: int
    slices: int
    uses_mma: bool
    filled: int = 0  # See `Split.of`.

    @property
    def setting(self) -> dict[str, int]:
        return {"thin_columns": self.columns, "filled": self.filled}

    def split(self, problem: Problem) -> Split:
        down, across = ceil_div(problem.rows, self.rows), ceil_div(problem.columns, self.columns)
        return Split.of(problem.batch * down * across, problem.depth, self.filled)


@dataclass(frozen=True)
class Problem:
    """`batch` results of `rows` by `columns`, each element a sum of `depth` products."""

    batch: Size
    rows: Size
    columns: Size
    depth: Size

    @property
    def is_fixed(self) -> bool:
        """Whether the shape of its result is."""
        return isinstance(self.results, int)

    @property
    def results(self) -> Size:
        return self.batch * self.rows * self.columns

    @property
    def operations(self) -> Size:
        return 2 * self.batch * self.rows * self.columns * self.depth

    def map_sizes(self, change: Callable[[Size], Size]) -> Problem:
        return Problem(*map(change, (self.batch, self.rows, self.columns, self.depth)))


@dataclass(frozen=True)
class Order:
    """Tiles go in bands of `size` rows, or columns, so that a wave shares its inputs in L2."""

    size: int = 1
    of_rows: bool = True

    def place(self, number: Size, down: Size, across: Size) -> tuple[Size, Size]:
        if not self.of_rows:
            return Order(self.size).place(number, across, down)[::-1]
        band, within = number // (self.size * across), number % (self.size * across)
        row, column = within % self.size, within // self.size
        if (rest := down % self.size) != 0:  # The last band is narrower.
            is_whole = less(band, down // self.size)
            row = select(is_whole, row, within % rest)
            column = select(is_whole, column, within // rest)
        return band * self.size + row, column


@dataclass(frozen=True)
class Schedule:
    """The large tiles left over after the full waves are cut into `small` ones, if the waves of
    those take less time than one of large ones. Large tiles have the first blocks."""

    multiprocessors: int
    large: Tile
    small: Tile | None = None
    small_percent: int = 100  # A small tile's time, beside a large one's.
    order: Order = Order()
    filled: int = 0  # See `Split.of`. Only a schedule without small tiles splits its sums.

    @property
    def pieces(self) -> tuple[int, int]:
        """The small tiles in a large one, down and across."""
        small = self.small or self.large
        return self.large.rows // small.rows, self.large.columns // small.columns

    @property
    def shared_bytes(self) -> int:
        return max(tile.shared_bytes for tile in (self.large, self.small) if tile)

    @property
    def setting(self) -> dict[str, int]:
        """What tells it from the other candidates."""
        return {
            "rows": self.large.rows,
            "columns": self.large.columns,
            "slices": self.large.slices,
            "stages": self.large.stages,
            "small_rows": self.small.rows if self.small else 0,
            "small_columns": self.small.columns if self.small else 0,
            "filled": self.filled,
        }

    def with_large(self, large: Tile) -> Schedule:
        """With other stages. The small tile has as many as fit in their place."""
        small = self.small and (self.small.staged(large.shared_bytes) or [self.small])[-1]
        return replace(self, large=large, small=small)

    @property
    def tight(self) -> Schedule:
        """As it runs on a GPU with little shared memory."""
        small = self.small and self.small.within(SHARED_BYTES)
        return replace(self, large=self.large.within(SHARED_BYTES), small=small)

    def split(self, problem: Problem) -> Split:
        return Split.of(sum(self.blocks(problem)), problem.depth, self.filled)

    def grid(self, problem: Problem) -> tuple[Size, Size]:
        return ceil_div(problem.rows, self.large.rows), ceil_div(
            problem.columns, self.large.columns
        )

    def blocks(self, problem: Problem) -> tuple[Size, Size]:
        """How many have a large tile, and how many a small one."""
        down, across = self.grid(problem)
        tiles, pieces = problem.batch * down * across, math.prod(self.pieces)
        rest = tiles % self.multiprocessors
        room = (99 // self.small_percent) * self.multiprocessors
        cut = rest * less(rest * pieces, room + 1) if self.small else 0
        return tiles - cut, cut * pieces

    def cut(self, problem: Problem, number: Size) -> tuple[Size, Size, Size]:
        """For the small tile of that number: its large tile, and its top and left within that."""
        assert self.small is not None
        down, across = self.pieces
        top, left = number // across % down * self.small.rows, number % across * self.small.columns
        return self.blocks(problem)[0] + number // (down * across), top, left

    def corner(self, problem: Problem, number: Size) -> tuple[Size, Size, Size]:
        """The batch, the top and the left of a large tile."""
        down, across = self.grid(problem)
        row, column = self.order.place(number % (down * across), down, across)
        return number // (down * across), row * self.large.rows, column * self.large.columns


@functools.lru_cache(1024)
def best_order(problem: Problem, tile: Tile, multiprocessors: int, is_fixed: bool) -> Order:
    """Bands that make a wave square in elements, along the axis whose waves read less."""
    down, across = (evaluate(n, {}) for n in Schedule(multiprocessors, tile).grid(problem))
    of_rows = Order(round(math.sqrt(multiprocessors * tile.columns / tile.rows)) or 1)
    of_columns = Order(round(math.sqrt(multiprocessors * tile.rows / tile.columns)) or 1, False)
    if down * across <= multiprocessors:
        return Order() if is_fixed else of_rows

    def read(order: Order) -> int:
        numbers = range(min(down * across, _WAVES_COMPARED * multiprocessors))
        places = [(n // multiprocessors, *order.place(n, down, across)) for n in numbers]
        rows, columns = ({(place[0], place[axis]) for place in places} for axis in (1, 2))
        return len(rows) * tile.rows + len(columns) * tile.columns

    return min(of_rows, of_columns, key=read)
