"""The schedules that a tiled product can have, for its typical sizes and for all others."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.lambdas import Lambdas, runs_along
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.matrix.scheduled import code_of
from onnxweave.kernels.matrix.tiles import Problem, Schedule
from onnxweave.kernels.matrix.work import Code
from onnxweave.sizes import Size

_SMALL = 128 * 64  # With more results for each multiprocessor, large tiles fill the GPU.
_TINY = 64 * 32
_DOUBLINGS = 6
_LOADING = 8  # Instructions for an access, as far as can be said before its code is written.


class Offers:
    """With dynamic sizes there are two kernels: a pair of tiles, and one tile for few results.

    The second has no large tile to hold registers for, and may split its sums.
    """

    def __init__(
        self, nest: ProductNest, lambdas: Lambdas, at_typical: Callable[[Size], int]
    ) -> None:
        """It writes none of the `lambdas`."""
        self._setting, self._problem = nest.setting, nest.problem
        self.typical = self._problem.map_sizes(at_typical)
        self.unit, self.gpu = nest.target.unit(nest.left.dtype), nest.target.gpu
        element, depth = nest.left.dtype if self.unit is Unit.HALF else DataType.FLOAT, nest.depth
        self.operands = [
            lambdas.access(
                value, element, outer, depth, runs_along(value, outer, depth, at_typical)
            )
            for value, outer in ((nest.left, nest.row), (nest.right, nest.column))
        ]
        left, right = (_LOADING // (one.width if one.is_copy else 1) for one in self.operands)
        is_async = nest.target.has_mma and all(one.is_copy for one in self.operands)
        known = code_of(nest, lambdas, at_typical)
        code = Code(0, 0, left, right, _LOADING, is_async, norm=nest.norm)
        code = replace(
            code, lead_trips=at_typical(known.lead_trips), has_residual=known.has_residual
        )
        launch = nest.target.others, nest.products, nest.is_alone
        self.around = ranking.Around(*launch, code, self.operands[0].along_depth)
        self._is_single = self._problem.is_fixed or self._is_small(self.typical)

    def for_tuning(self) -> Iterator[Schedule]:
        """Those for the typical sizes, the default first."""
        found = self._ranked(self.typical, self._is_single)
        yield found[0]
        for schedule in found:
            for large in schedule.large.staged(self.gpu.chip.block_shared_bytes):
                if (staged := schedule.with_large(large)) != found[0]:
                    yield staged

    def chosen(self, may_be_small: bool) -> tuple[Schedule, Size]:
        """With the condition that it suits the sizes."""
        if self._problem.is_fixed:
            return self._for_typical(), 1
        if self._is_single:
            near, far = self.typical, self._resized(4 * _SMALL)
            single, pair = self._for_typical(), self._ranked(far, is_single=False)[0]
        else:
            near, single, pair = self._resized(_TINY), None, self._for_typical()
        least = self._problem.map_sizes(
            lambda size: sizes.evaluate(size, dict.fromkeys(sizes.symbols_in(size), 1))
        )
        if not may_be_small or not (single or self._is_small(least)):
            return pair, 1
        single = single or self._ranked(near, is_single=True)[0]
        for _ in range(_DOUBLINGS):
            larger = self._scaled(near, 2)
            given = larger, self.unit, self.gpu, self.around
            if ranking.duration(single, *given) > ranking.duration(pair, *given):
                break
            near = larger
        return single, sizes.less(self._problem.results, near.results * 3 // 2 + 1)

    def _for_typical(self) -> Schedule:
        offered = self.for_tuning()
        default = next(offered)
        if not self._setting or self._setting == default.setting:
            return default
        return next((one for one in offered if one.setting == self._setting), default)

    def _ranked(self, problem: Problem, is_single: bool) -> list[Schedule]:
        found = ranking.candidates(problem, self.unit, self.gpu, is_single, self.around)
        return [one for one in found if self._problem.is_fixed or is_single != bool(one.small)]

    def _is_small(self, problem: Problem) -> bool:
        return sizes.evaluate(problem.results, {}) <= _SMALL * self.gpu.multiprocessors

    def _resized(self, each: int) -> Problem:
        """With about that many results for each multiprocessor."""
        results = max(sizes.evaluate(self.typical.results, {}), 1)
        return self._scaled(self.typical, each * self.gpu.multiprocessors / results)

    def _scaled(self, problem: Problem, factor: float) -> Problem:
        sides = ("rows", "columns", "batch")
        side = next(name for name in sides if not isinstance(getattr(self._problem, name), int))
        return replace(problem, **{side: max(round(getattr(problem, side) * factor), 1)})
