"""Wave utilisation of hybrid tiles against the best single tile: python -m benchmarks.waves

It is arithmetic on the schedules, and the times come from a model. Nothing here is measured.
"""

from __future__ import annotations

import itertools
import statistics
from dataclasses import dataclass

from onnxweave.cost.gpus import Target, target_named
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.tiles import Problem, Schedule
from onnxweave.sizes import evaluate

ROWS = range(512, 8193, 128)
COLUMNS = (1024, 2304, 4096)
DEPTH = 1024


@dataclass(frozen=True)
class Point:
    """Each side has the schedule with the least estimated time."""

    single: float
    hybrid: float
    estimated_gain: float


def utilisation(schedule: Schedule, problem: Problem) -> float:
    """The results, over those that the waves have room for."""
    count, tiles = schedule.multiprocessors, (schedule.large, schedule.small or schedule.large)
    waves = (-(-evaluate(blocks, {}) // count) for blocks in schedule.blocks(problem))
    room = sum(number * count * tile.area for number, tile in zip(waves, tiles, strict=True))
    return evaluate(problem.batch * problem.rows * problem.columns, {}) / room


def compare(problem: Problem, unit: Unit, gpu: Target) -> Point:
    ranked = ranking.candidates(problem, unit, gpu)
    both = next(schedule for schedule in ranked if schedule.small is None), ranked[0]
    single, hybrid = (utilisation(schedule, problem) for schedule in both)
    before, after = (ranking.duration(schedule, problem, unit, gpu) for schedule in both)
    return Point(single, hybrid, before / after)


def main() -> None:
    problems = [Problem(1, *sides, DEPTH) for sides in itertools.product(ROWS, COLUMNS)]
    print(f"{len(problems)} shapes. Utilisation is the mean, then the worst.")
    print(f"{'':14}{'single tile':>14}{'hybrid':>14}   estimated gain (mean, best)")
    for name, unit in itertools.product(("A100", "H100"), (Unit.HALF, Unit.FP32)):
        points = [compare(problem, unit, target_named(name)) for problem in problems]
        shares = ([p.single for p in points], [p.hybrid for p in points])
        cells = "".join(f"{statistics.mean(s):9.1%}{min(s):5.0%}" for s in shares)
        gains = [point.estimated_gain for point in points]
        print(
            f"{name:7}{unit.name.lower():7}{cells}"
            f"   {statistics.geometric_mean(gains):.2f}x, {max(gains):.2f}x"
        )


if __name__ == "__main__":
    main()
