"""Wave utilisation of hybrid tiles against the best single tile: python -m benchmarks.waves

It is arithmetic on the schedules, and the times come from a model. Nothing here is measured.
"""

from __future__ import annotations

import functools
import itertools
import statistics
from dataclasses import dataclass

from onnxweave.cost.gpus import target_of
from onnxweave.kernels.matrix import tiles
from onnxweave.kernels.matrix.tiles import Core, Problem

ROWS = range(512, 8193, 128)
COLUMNS = (1024, 2304, 4096)
DEPTH = 1024


@dataclass(frozen=True)
class Point:
    """Each side has the schedule with the least estimated time."""

    single: float
    hybrid: float
    estimated_gain: float


def compare(problem: Problem, core: Core, multiprocessors: int) -> Point:
    cycles = functools.partial(tiles.estimated_cycles, core)
    ranked = tiles.candidates(problem, multiprocessors, cycles)
    both = next(schedule for schedule in ranked if schedule.small is None), ranked[0]
    single, hybrid = (tiles.utilisation(schedule, problem) for schedule in both)
    before, after = (tiles.duration(schedule, problem, cycles) for schedule in both)
    return Point(single, hybrid, before / after)


def main() -> None:
    problems = [Problem(1, *sides, DEPTH) for sides in itertools.product(ROWS, COLUMNS)]
    print(f"{len(problems)} shapes. Utilisation is the mean, then the worst.")
    print(f"{'':14}{'single tile':>14}{'hybrid':>14}   estimated gain (mean, best)")
    for arch, core in itertools.product(("sm_80", "sm_90"), (Core.HALF, Core.FP32)):
        points = [compare(problem, core, target_of(arch).multiprocessors) for problem in problems]
        shares = ([p.single for p in points], [p.hybrid for p in points])
        cells = "".join(f"{statistics.mean(s):9.1%}{min(s):5.0%}" for s in shares)
        gains = [point.estimated_gain for point in points]
        print(
            f"{arch:7}{core.name.lower():7}{cells}"
            f"   {statistics.geometric_mean(gains):.2f}x, {max(gains):.2f}x"
        )


if __name__ == "__main__":
    main()
