"""What the kernels of attention.cuh ask of a GPU, and the tiles in the order of their times."""

from __future__ import annotations

from dataclasses import dataclass

from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.matrix.ranking import microseconds
from onnxweave.kernels.matrix.tiles import SHARED_BYTES, Problem
from onnxweave.kernels.matrix.work import DRAIN_INSTRUCTIONS, FIXED_TRIPS, Code, issue_slot
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import ceil_div, evaluate, maximum

_SOFTMAX_INSTRUCTIONS = 12  # For one score.
_WARP_ROWS = 128  # Of all warps together, if they did not divide the keys.


@dataclass(frozen=True)
class AttentionTile:
    rows: int
    keys: int

    def shared_bytes(self, size: int, value_size: int, item: int) -> int:
        size, value_size = padded_head(size), padded_head(value_size)
        operands = ((self.rows + self.keys) * size + self.keys * value_size) * item
        return max(operands, self.rows * value_size * 4 + 1024)


def padded_head(size: int) -> int:
    return max(32, 1 << (size - 1).bit_length())


def attention_tiles(
    problem: Problem, size: int, unit: Unit, gpu: Target
) -> dict[AttentionTile, Work]:
    """Those that fit, the best first. `problem` is the second product, and `size` that of a key."""
    item, value_size = unit.item_bytes, evaluate(problem.columns, {})
    keys_of_a_warp = 16 if item == 2 else 8
    row_bytes = problem.batch * (size + value_size) * item
    code = Code(row_bytes * (problem.rows + problem.depth), row_bytes * problem.depth)
    works = {
        tile: tiled_attention_work(problem, size, value_size, tile, unit, gpu, code)
        for tile in (AttentionTile(high, keys) for high in (128, 64, 32) for keys in (64, 32))
        if tile.shared_bytes(size, value_size, item) <= SHARED_BYTES
        and tile.keys * tile.rows // _WARP_ROWS >= keys_of_a_warp
    }
    return dict(sorted(works.items(), key=lambda pair: microseconds(pair[1], gpu)))


def tiled_attention_work(
    problem: Problem,
    size: int,
    value_size: int,
    tile: AttentionTile,
    unit: Unit,
    gpu: Target,
    code: Code,
) -> Work:
    """`problem` is the second product: its depth is the keys."""
    item, both = unit.item_bytes, -(-size // 16) * 16 + -(-value_size // 16) * 16
    blocks = problem.batch * ceil_div(problem.rows, tile.rows)
    steps, slot = ceil_div(problem.depth, tile.keys), issue_slot(unit, gpu)
    rescaling = BLOCK_THREADS * (value_size // 2 + 4 * _SOFTMAX_INSTRUCTIONS)
    scalar = tile.rows * tile.keys * (_SOFTMAX_INSTRUCTIONS + code.left) + rescaling
    scalar += tile.keys * both * (code.right + (tile.rows // 8 if unit is Unit.FP32 else 0))
    finishing = tile.rows * value_size * (code.finish + DRAIN_INSTRUCTIONS)
    readers = 1 + tile.rows // (4 if unit is Unit.FP32 else 16)  # Each warp, of the keys it takes.
    lead = FIXED_TRIPS + code.lead_trips
    return Work(
        unit,
        blocks,
        BLOCK_THREADS,
        code.bytes,
        2 * problem.batch * problem.rows * problem.depth * (size + value_size),
        round_trips=lead + steps * (2 + code.inner_trips),
        traffic=blocks * (problem.depth + tile.rows) * (size + value_size) * item,
        registers=64 + value_size // 2 + tile.rows * tile.keys // BLOCK_THREADS,
        shared_bytes=tile.shared_bytes(size, value_size, item),
        weights=code.weights,
        lead_trips=lead,
        issued=blocks
        * (steps * (2 * tile.rows * tile.keys * both + slot * scalar) + slot * finishing),
        shared_traffic=blocks * steps * (tile.keys * both * readers + 128 * size) * item,
    )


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
    return min(padded_head(max(size, value_size)) // width, 32)
