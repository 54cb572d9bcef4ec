"""What the kernels of attention ask of a GPU, and the tiles in the order of their times."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import geometric_mean
from typing import NamedTuple

from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.matrix.band import Band
from onnxweave.kernels.matrix.ranking import microseconds
from onnxweave.kernels.matrix.tiles import SHARED_BYTES, Problem
from onnxweave.kernels.matrix.work import DRAIN_INSTRUCTIONS, FIXED_TRIPS, Code
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, evaluate, less, maximum, minimum

# Of a thread, as the machine code has them.
_WEIGHT_INSTRUCTIONS = 5  # From a score to its packed weight.
_ROW_INSTRUCTIONS = 8  # For each row in each step.
_STEP_INSTRUCTIONS = 24
_VECTOR_INSTRUCTIONS = 9  # To copy 16 bytes.
_SURVEY_INSTRUCTIONS = 24  # To load 16 bytes and find the largest number in them.
_SOFTMAX_INSTRUCTIONS = 12  # For a score of the kernel for one row.

_MOST_REGISTERS = 224
_PARTS = (2, 3, 4, 6, 8)
_COMPARED = 8  # The candidates that are also timed on the other targets.
_IN_FLIGHT = 128  # Bytes of a thread.


class Side(NamedTuple):
    """Something that the score loads, such as a mask."""

    item: int
    by_row: bool
    by_key: bool


@dataclass(frozen=True)
class Heads:
    """All that a tile's time depends on, beside the code. `problem` is the second product."""

    problem: Problem
    size: int  # Of a key.
    value_size: int
    unit: Unit
    keys_along_depth: bool = True
    computed: int = 0  # Elements of a key and its value that are no plain copies.
    sides: tuple[Side, ...] = ()
    zeroes: bool = False
    is_one_length: bool = False  # Whether the number of keys is fixed.
    band: Band | None = None
    surveys_keys: bool = True
    surveys_rows: bool = True  # Whether each row has a bound of its own on its hidden scores.

    @property
    def padded(self) -> tuple[int, int]:
        return -(-self.size // 16) * 16, -(-self.value_size // 16) * 16


@dataclass(frozen=True)
class AttentionTile:
    """attention_tile.cuh explains the fields."""

    rows: int
    keys: int
    stacks: int = 1
    threads: int = BLOCK_THREADS
    stages: int = 2
    parts: int = 1

    @property
    def slices(self) -> int:
        return self.threads // 2 * self.stacks // self.rows

    @property
    def scores(self) -> int:
        """Of a thread."""
        return self.rows * self.keys // self.threads

    def strip(self, heads: Heads) -> int:
        """The columns of the results that pass through shared memory at once."""
        return 64 if heads.value_size > 32 and self.slices * self.rows <= 128 else 32

    def holds_queries(self, heads: Heads) -> bool:
        """In registers."""
        unit = heads.unit
        return unit is not Unit.FP32 and self.stacks * heads.padded[0] * unit.item_bytes <= 320

    def shared_bytes(self, heads: Heads, is_roomy: bool = True) -> int:
        item, (size, value_size) = heads.unit.item_bytes, heads.padded
        line = size * item + 16
        keys = self.keys * line if heads.keys_along_depth else size * (self.keys + 8) * item
        queries, stage = self.rows * line, keys + self.keys * (value_size + 8) * item
        operands = queries + self.stages * stage
        if not is_roomy:
            operands = max(queries, stage) if self.holds_queries(heads) else queries + stage
        partial_rows = self.slices * self.rows
        return 8 * partial_rows + max(operands, 4 * partial_rows * self.strip(heads))

    def share_bytes(self, heads: Heads) -> int:
        """What a block leaves for the one that joins the parts."""
        return (self.parts > 1) * self.rows * 4 * (heads.padded[1] + 2)

    def registers(self, heads: Heads) -> int:
        item, (size, value_size) = heads.unit.item_bytes, heads.padded
        sides = sum(
            (2 * self.stacks if side.by_row else 1)
            * (self.scores // (2 * self.stacks)) ** side.by_key
            for side in heads.sides
        )
        waiting = self.keys * heads.computed * item // 4 // self.threads
        held = self.stacks * size * item // 8 if self.holds_queries(heads) else 8
        return 40 + self.stacks * (value_size // 2 + 8) + self.scores + held + sides + 2 * waiting

    def is_one_step(self, heads: Heads) -> bool:
        return heads.is_one_length and evaluate(heads.problem.depth, {}) <= self.keys

    def skips(self, heads: Heads) -> bool:
        """Whether the kernel has the code for that."""
        if heads.band is None or self.parts > 1:
            return False
        steps, _ = _visited(heads, self)
        return steps != _steps(heads, self) * ceil_div(heads.problem.rows, self.rows)


@functools.lru_cache(256)
def attention_tiles(heads: Heads, gpu: Target, *others: Target) -> dict[AttentionTile, Work]:
    """For fixed sizes: those that fit, the best first."""
    problem, item = heads.problem, heads.unit.item_bytes
    row_bytes = problem.batch * (heads.size + heads.value_size) * item
    moved, cache = row_bytes * (problem.rows + problem.depth), row_bytes * problem.depth
    code = Code(moved, cache, left=2 * len(heads.sides), right=3 * bool(heads.computed))
    room = min(target.chip.block_shared_bytes for target in (gpu, *others))
    works = {tile: tiled_attention_work(heads, tile, code) for tile in _tiles(heads, gpu, room)}
    ranked = sorted(works, key=lambda tile: microseconds(works[tile], gpu))

    def everywhere(tile: AttentionTile) -> float:
        return geometric_mean(microseconds(works[tile], one) or 1 for one in (gpu, *others))

    ranked[:_COMPARED] = sorted(ranked[:_COMPARED], key=everywhere)
    return {tile: works[tile] for tile in ranked}


def smallest_tile(heads: Heads) -> AttentionTile | None:
    """The one with the least code. It fits any GPU."""
    each = 8 if heads.unit is Unit.FP32 else 16
    shapes = ((64, 256), (32, 256), (64, 128), (32, 128))
    tiles = (AttentionTile(r, each * n // 2 // r, threads=n, stages=1) for r, n in shapes)
    return next((t for t in tiles if t.keys >= 16 and t.shared_bytes(heads) <= SHARED_BYTES), None)


def _tiles(heads: Heads, gpu: Target, room: int) -> Iterator[AttentionTile]:
    problem, smallest = heads.problem, smallest_tile(heads)
    batch, rows, keys = (evaluate(n, {}) for n in (problem.batch, problem.rows, problem.depth))
    if smallest:
        yield smallest
    stackings = (1,) if heads.unit is Unit.FP32 else (1, 2)
    for high, stacks, threads in itertools.product((16, 32, 64, 128), stackings, (256, 128)):
        slices, units = threads // 2 * stacks // high, batch * -(-rows // high)
        if not slices or high < 16 * stacks or high >= 2 * max(rows, 16):
            continue
        for each in _keys_of_a_warp(heads, -(-keys // slices)):
            one = AttentionTile(high, slices * each, stacks, threads, stages=1)
            if one.keys % 16 or one.shared_bytes(heads, is_roomy=False) > SHARED_BYTES:
                continue
            if one.registers(heads) > _MOST_REGISTERS or one.shared_bytes(heads) > room:
                continue
            two, steps = replace(one, stages=2), -(-keys // one.keys)
            tile = two if steps > 1 and two.shared_bytes(heads) <= room else one
            may_split = units < 2 * gpu.multiprocessors
            for parts in (1, *(n for n in _PARTS if may_split and 2 * n <= steps)):
                # One warp on a scheduler cannot hide its own waits, which the model does not know.
                if threads == BLOCK_THREADS or 2 * units * parts >= 3 * gpu.multiprocessors:
                    yield replace(tile, parts=parts)


def _keys_of_a_warp(heads: Heads, share: int) -> Sequence[int]:
    """Among them, the fewest that take all of its `share` in one step, or in two."""
    usual = (8, 16, 32) if heads.unit is Unit.FP32 else (16, 32, 64)
    fitted = (-(-share // (16 * steps)) * 16 for steps in (1, 2))
    return sorted({*usual, *(n for n in fitted if 0 < n <= usual[-1] * 3 // 2)})


def tiled_attention_work(heads: Heads, tile: AttentionTile, code: Code) -> Work:
    problem, unit, item = heads.problem, heads.unit, heads.unit.item_bytes
    both, given = sum(heads.padded), heads.size + heads.value_size
    down = ceil_div(problem.rows, tile.rows)
    blocks, every = problem.batch * down * tile.parts, _steps(heads, tile)
    # All steps of one batch, and those of the longest block.
    steps, longest = down * every * tile.parts, every
    if tile.skips(heads):
        steps, longest = _visited(heads, tile)
    hidden = down * every * tile.parts - steps

    area, stage_bytes = tile.rows * tile.keys, tile.keys * both * item
    reads = stage_bytes * tile.rows // (4 if unit is Unit.FP32 else 16 * tile.stacks)
    if not tile.holds_queries(heads):
        reads += tile.slices * tile.rows * heads.padded[0] * item
    # One instruction reads 512 bytes for a warp. TF32 rounds each number, and reads V singly.
    fetching = {Unit.HALF: reads // 16, Unit.TF32: reads * 2 // 3, Unit.FP32: reads // 8}[unit]
    stepping = area * (_WEIGHT_INSTRUCTIONS + heads.zeroes + code.left) + fetching
    stepping += tile.threads * (_STEP_INSTRUCTIONS + 2 * tile.stacks * _ROW_INSTRUCTIONS)
    stepping += stage_bytes // 16 * _VECTOR_INSTRUCTIONS + tile.keys * heads.computed * code.right
    # Rescaling, which the first step always does, then the slices' shares and their way out.
    results = tile.rows * heads.padded[1]
    finishing = 2 * area + results * (code.finish + (3 + DRAIN_INSTRUCTIONS) * tile.slices)
    finishing += tile.threads * tile.stacks * (40 + 12 * tile.slices) + 4 * tile.share_bytes(heads)

    side_bytes = sum(s.item * tile.rows**s.by_row * tile.keys**s.by_key for s in heads.sides)
    surveyed = tile.keys * (given if heads.surveys_keys else heads.value_size) * item
    surveying = surveyed // 16 * _SURVEY_INSTRUCTIONS + heads.surveys_rows * area * (code.left + 2)
    surveyed += heads.surveys_rows * side_bytes
    step_bytes = tile.keys * given * item + side_bytes
    # The last tile may be partly empty.
    spare = (every * tile.parts * tile.keys - problem.depth) * given * item
    traffic = problem.batch * (steps * step_bytes + hidden * surveyed - down * spare)
    traffic += blocks * (tile.rows * given * item + 2 * tile.share_bytes(heads))

    lead = FIXED_TRIPS + code.lead_trips
    if tile.parts > 1:  # For its stores, for the counter, and for all the parts.
        lead += 2 + ceil_div(tile.parts * tile.share_bytes(heads), tile.threads * _IN_FLIGHT)
    waits = code.inner_trips + bool(heads.sides and not tile.is_one_step(heads))
    trips = ceil_div(longest, 1 if heads.computed else tile.stages) + longest * waits
    survey_trips = ceil_div((every - longest) * surveyed, tile.threads * _IN_FLIGHT)
    # The model knows blocks of two sizes. A quarter are taken to be as long as the longest.
    is_uneven = less(0, hidden)
    percent = (400 * steps // maximum(down * longest, 1) - 100) // 3
    return Work(
        unit,
        blocks,
        tile.threads,
        code.bytes,
        2
        * problem.batch
        * problem.rows
        * problem.depth
        * given
        * steps
        // maximum(steps + hidden, 1)
        if hidden != 0
        else 2 * problem.batch * problem.rows * problem.depth * given,
        round_trips=lead + trips + survey_trips + is_uneven,
        traffic=traffic,
        registers=tile.registers(heads),
        shared_bytes=tile.shared_bytes(heads),
        weights=code.weights,
        lead_trips=lead + 1 + is_uneven,
        issued=problem.batch * steps * 2 * area * both,
        shared_traffic=problem.batch * steps * (stage_bytes + reads)
        + blocks * (8 * tile.slices * results + (1 + tile.slices) * tile.rows * heads.size * item),
        small_blocks=is_uneven * (blocks * 3 // 4),
        small_percent=minimum(maximum(percent, 10), 100) if hidden != 0 else 100,
        ordinary=problem.batch * (steps * stepping + hidden * surveying) + blocks * finishing,
    )


def _steps(heads: Heads, tile: AttentionTile) -> Size:
    """Of a block that skips nothing."""
    return ceil_div(heads.problem.depth, tile.keys * tile.parts)


def visible_tiles(heads: Heads, tile: AttentionTile, top: Size) -> tuple[Size, Size]:
    """For the rows from `top` on: the first tile of keys that any sees, and how many."""
    band, rows, keys = heads.band, heads.problem.rows, heads.problem.depth
    assert band is not None

    def clamped(key: Size) -> Size:
        return minimum(maximum(key, 0), keys)

    first = clamped(top + band.first.diagonal(rows, keys)) // tile.keys if band.first else 0
    end = clamped(top + tile.rows + band.last.diagonal(rows, keys)) if band.last else keys
    return first, maximum(ceil_div(end, tile.keys) - first, 0)


def _visited(heads: Heads, tile: AttentionTile) -> tuple[Size, Size]:
    """The steps of all tiles of rows, and the most that one has. Both come from a few samples."""
    down = ceil_div(heads.problem.rows, tile.rows)
    count = min(down, 16) if isinstance(down, int) else 4
    if not count:
        return 0, 0
    last = maximum(down - 1, 0)
    places = ((last * n + (count - 1) // 2) // max(count - 1, 1) for n in range(count))
    found = [visible_tiles(heads, tile, place * tile.rows)[1] for place in places]
    return ceil_div(sum(found) * down, count), functools.reduce(maximum, found)


def row_attention_work(
    problem: Problem, size: int, value_size: int, item: int, width: int, code: Code
) -> Work:
    blocks, keys, both = problem.batch * problem.rows, problem.depth, size + value_size
    lanes = row_lanes(size, value_size, width)
    teams, in_flight = BLOCK_THREADS // lanes, 4 if max(size, value_size) <= lanes * width else 1
    steps, lead = ceil_div(keys, in_flight * teams), FIXED_TRIPS + code.lead_trips
    each = both * (1 + code.right + (item == 2)) + lanes * (2 * _SOFTMAX_INSTRUCTIONS + code.left)
    joining = value_size * (teams * _SOFTMAX_INSTRUCTIONS + code.finish)
    return Work(
        Unit.FP32,
        blocks,
        BLOCK_THREADS,
        code.bytes,
        2 * blocks * keys * both,
        # Nothing is in flight while a step computes, which takes about as long as a trip.
        round_trips=lead + steps * (1 + maximum(code.inner_trips, 1)),
        traffic=blocks * (keys + 1) * both * item,
        registers=80,
        shared_bytes=4 * width * BLOCK_THREADS,
        weights=code.weights,
        lead_trips=lead,
        issued=2 * blocks * (steps * in_flight * teams * each + joining),
    )


def row_lanes(size: int, value_size: int, width: int) -> int:
    """The threads that share a key."""
    return min(max(32, 1 << (max(size, value_size) - 1).bit_length()) // width, 32)
