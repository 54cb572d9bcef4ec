"""The settings of the matrix kernels, in the order of their estimated times."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace

from onnxweave.cost.work import Work
from onnxweave.kernels import dtypes
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.emit import WIDEST_ACCESS, Emitter
from onnxweave.kernels.matrix import gemm, ranking
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.thin import AtTypical, thin_candidates
from onnxweave.kernels.matrix.work import Code, tiled_work
from onnxweave.kernels.writer import BLOCK_THREADS, Writer

_Option = tuple[Mapping[str, int], Work, int]  # A setting, and the results that a thread holds.


def product_choices(nest: ProductNest, chunks: int, at_typical: AtTypical) -> list[Choice]:
    """`nest` is the whole sum, which by default is split into `chunks`."""
    gpu, typical = nest.target.gpu, nest.problem.map_sizes(at_typical)
    may_split = isinstance(nest.depth.extent, int) and not nest.is_only_thin
    thin, ranked = gemm.thin_form(nest, at_typical, may_be_thin=True), []
    for count in dict.fromkeys(
        [chunks, *(ranking.chunk_counts(typical, gpu) if may_split else [1])]
    ):
        total = ranking.total_time(typical, count, dtypes.item_bytes(nest.left.dtype), gpu)
        options = _thin(thin, count, at_typical) if thin else _tiled(nest, count, at_typical)
        for setting, work, held in options:
            choice = choice_of({**setting, "chunks": count}, work, held, at_typical)
            ranked.append((ranking.microseconds(work, gpu) + total, choice))
    return [ranked[0][1], *(choice for _, choice in sorted(ranked[1:], key=lambda item: item[0]))]


def _tiled(nest: ProductNest, chunks: int, at_typical: AtTypical) -> Iterator[_Option]:
    gpu, unit = nest.target.gpu, nest.target.unit(nest.left.dtype)
    problem = nest.problem.split(chunks)
    typical = problem.map_sizes(at_typical)
    code = Code.plain(nest.problem.map_sizes(at_typical), unit.item_bytes)
    for schedule in ranking.candidates(typical, unit, gpu, problem.is_fixed):
        large = schedule.large
        for stages in large.stage_counts():
            staged = replace(schedule, large=replace(large, stages=stages))
            work = tiled_work(staged, typical, unit, gpu, code)
            yield staged.setting, work, large.area * large.slices // BLOCK_THREADS


def _thin(nest: ProductNest, chunks: int, at_typical: AtTypical) -> Iterator[_Option]:
    lambdas = Lambdas(Emitter(Writer(32), WIDEST_ACCESS), nest, at_typical)
    for tile, work in thin_candidates(nest, lambdas, at_typical, chunks).items():
        yield {"thin_columns": tile.columns}, work, tile.rows * tile.each


def choice_of(setting: Mapping[str, int], work: Work, held: int, at_typical: AtTypical) -> Choice:
    figures = work.operations, work.traffic, work.shared_traffic, work.shared_bytes
    return Choice(dict(setting), at_typical(work.blocks), held, *map(at_typical, figures))
