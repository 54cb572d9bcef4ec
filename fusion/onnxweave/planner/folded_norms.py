"""Whether a tiled product applies the norm before it by itself. See kernels/matrix/norm.cuh."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.analysis.unit_norms import UnitNorm, unit_norm
from onnxweave.cost.libraries import stream_time
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import THIN, Norm, Problem
from onnxweave.kernels.matrix.work import Code
from onnxweave.kernels.operators.products import MatMul


def folded_norm(product: ir.Node, facts: Facts, options: MatrixOptions) -> UnitNorm | None:
    found = unit_norm(left, facts) if (left := product.inputs[0]) else None
    return found if found and can_fold(product, found.form, facts, options) else None


def can_fold(product: ir.Node, norm: Norm, facts: Facts, options: MatrixOptions) -> bool:
    """In fp32 the sums for the norm would take as long as its launch, or lose digits to TF32."""
    operator, left = facts.operators.get(product), product.inputs[0]
    if not (left and isinstance(operator, MatMul) and operator.sums_rows):
        return False
    problem = operator.problem.map_sizes(facts.at_typical)
    alike = [node for node in left.consumers() if node.op_type == product.op_type]
    return (
        options.unit(operator.dtype) is Unit.HALF
        and isinstance(operator.problem.depth, int)
        and min(map(facts.at_typical, (problem.rows, problem.columns, problem.depth))) > THIN
        and _pays(problem, len(alike), norm, options)
    )


@functools.lru_cache(1024)
def _pays(problem: Problem, products: int, norm: Norm, options: MatrixOptions) -> bool:
    """Every block finds the statistics of its rows again, which must cost less than a launch."""

    def time(norm: Norm | None) -> float:
        around = ranking.Around(
            options.others, products, code=Code(0, 0, left=1, right=1, norm=norm)
        )
        best = ranking.candidates(problem, Unit.HALF, options.gpu, True, around)[0]
        return ranking.duration(best, problem, Unit.HALF, options.gpu, around)

    alone = stream_time(2 * Unit.HALF.item_bytes * problem.rows * problem.depth, options.gpu)
    return time(norm) < time(None) + alone.microseconds
