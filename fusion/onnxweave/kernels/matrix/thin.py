"""The schedule of a product with few rows. See thin.cuh."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from onnxweave import sizes
from onnxweave.cost.work import Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.accesses import bytes_read, round_trips
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.loops import walk
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.lambdas import Access, Lambdas, runs_along
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.scheduled import Scheduled, batch_index, code_of, place_stretch
from onnxweave.kernels.matrix.staging import Staging
from onnxweave.kernels.matrix.tiles import THIN, Streams, ThinTile
from onnxweave.kernels.matrix.work import Code, thin_work
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less

AtTypical = Callable[[Size], int]


def schedule_thin(
    nest: ProductNest, emitter: Emitter, at_typical: AtTypical, may_be_thin: bool
) -> Scheduled:
    """A block takes as many rows as are typical. More rows have further blocks.

    Where no tiled kernel can take over, a second variant has blocks for a batch of rows.
    """
    writer, problem, lambdas = emitter.writer, nest.problem, Lambdas(emitter, nest, at_typical)
    rights = _accesses(nest, lambdas, at_typical)
    streams, kind = _streams(nest, rights), dtypes.memory_type(nest.left.dtype)
    has_batch_form = nest.is_only_thin and streams.suits_mma and not isinstance(problem.rows, int)
    rows = THIN if has_batch_form and not may_be_thin else 0
    offered = [*thin_candidates(nest, lambdas, at_typical, rows=rows)]
    tile = next((t for t in offered if not rows and t.setting == nest.setting), offered[0])
    grid = problem.batch, ceil_div(problem.columns, tile.columns), ceil_div(problem.rows, tile.rows)
    block, stretch = place_stretch(writer, split := tile.split(problem), problem.depth)
    top, left = block % grid[2] * tile.rows, block // grid[2] % grid[1] * tile.columns
    batch = batch_index(writer, block // (grid[1] * grid[2]), problem.batch)
    lambdas.fixed[nest.batch.variable] = batch

    names = ["load_right", "load_partner"][: len(rights)]
    for name, access in zip(names, rights, strict=True):
        lambdas.loader(name, access, (tile.columns, 0))
    staging, before = Staging(nest, emitter, lambdas, tile), writer.instructions
    layout = tile.rows, tile.chunk, streams.vector[1], int(tile.uses_mma)
    staging.write(top, f"Staged<{kind}, {', '.join(map(str, layout))}>")
    issued = at_typical(writer.instructions - before) * BLOCK_THREADS
    lambdas.instructions["load_left"] = issued // max(tile.rows * at_typical(problem.depth), 1)
    lambdas.finisher(nest.stores, (nest.row, nest.column), block=(tile.rows, tile.columns))

    numbers = tile.rows, tile.columns, tile.each, tile.ahead, tile.chunk
    shape = ", ".join(
        [kind, *(str(int(n)) for n in (*numbers, streams.along_depth, tile.uses_mma))]
    )
    arguments = *map(writer.size, (top, left, problem.depth)), stretch, "stage", "finish", *names
    writer.line(f"multiply_thin<{shape}>({', '.join(arguments)});")
    code = _code(nest, lambdas, at_typical)
    code = replace(code, lead_trips=code.lead_trips + staging.reductions)
    work = thin_work(problem, tile, streams, code)
    condition = 1 if nest.is_only_thin else less(problem.rows, THIN + 1)
    if has_batch_form and not tile.uses_mma:
        condition = less(problem.rows, tile.rows + 1)
    # Left alone, ptxas unpacks all of a thread's codes before it multiplies any.
    return Scheduled(
        "thin.cuh",
        work,
        condition,
        tile.uses_mma,
        least_resident=2 * streams.is_quantised,
        counters=0 if split.parts == 1 else tile.filled // 2,
        scratch_bytes=split.scratch_bytes(tile.rows * tile.columns),
    )


def thin_candidates(
    nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical, rows: int = 0
) -> Mapping[ThinTile, Work]:
    """The best first, at the typical sizes or for that many `rows`."""
    code, problem = _code(nest, lambdas, at_typical), nest.problem.map_sizes(at_typical)
    moved, weights, steps = at_typical(code.bytes), at_typical(code.weights), [*walk([nest.left])]
    typical = Code(moved, weights, left=len(steps), left_bytes=code.left_bytes)
    streams = _streams(nest, _accesses(nest, lambdas, at_typical))
    problem = replace(problem, rows=rows or problem.rows)
    targets = nest.target.gpu, *nest.target.others
    return ranking.thin_choices(problem, streams, typical, not nest.is_only_thin, *targets)


def _accesses(nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical) -> list[Access]:
    element, axes = nest.left.dtype, (nest.column, nest.depth)
    along_depth = runs_along(nest.right, *axes, at_typical)
    return [
        lambdas.packed_access(right, *axes) or lambdas.access(right, element, *axes, along_depth)
        for right in nest.rights
    ]


def _streams(nest: ProductNest, rights: Sequence[Access]) -> Streams:
    first, item = rights[0], dtypes.item_bytes(rights[0].element)
    is_stored = first.along_depth and (first.is_copy or bool(first.packed_bits))
    suits_mma = (
        nest.target.has_mma and item == 2 and is_stored and first.width * item >= WIDEST_ACCESS
    )
    bits = first.packed_bits or 8 * item
    return Streams(item, bits, first.width, first.along_depth, len(rights), suits_mma)


def _code(nest: ProductNest, lambdas: Lambdas, at_typical: AtTypical) -> Code:
    code, problem = code_of(nest, lambdas, at_typical), nest.problem
    count = max(at_typical(problem.batch * problem.rows * problem.depth), 1)
    lookups = sizes.maximum(round_trips([nest.left], nest.statistics), 1) - 1
    left_bytes = -(-at_typical(bytes_read([nest.left])) // count)
    return replace(code, left_bytes=left_bytes, lead_trips=code.lead_trips + lookups)
