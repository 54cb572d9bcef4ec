"""The schedules, as arithmetic. Kernels place their tiles with these same functions."""

import itertools
import random

import numpy as np
import pytest

from benchmarks.waves import compare, utilisation
from onnxweave.cost.gpus import target_named, target_of
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.split import Split
from onnxweave.kernels.matrix.tiles import ROW_TILES, TILES, Order, Problem, Schedule

H100 = target_named("H100")


def coverage(schedule, problem):
    counts = np.zeros((problem.batch, problem.rows, problem.columns), np.int8)
    large, small = schedule.blocks(problem)
    pieces = [(number, 0, 0, schedule.large) for number in range(large)]
    pieces += [(*schedule.cut(problem, number), schedule.small) for number in range(small)]
    for number, down, across, tile in pieces:
        batch, top, left = schedule.corner(problem, number)
        counts[batch, top + down :, left + across :][: tile.rows, : tile.columns] += 1
    return counts


@pytest.mark.parametrize("seed", range(8))
def test_every_element_is_covered_exactly_once(seed):
    rng, hybrids = random.Random(seed), 0
    for _ in range(10):
        problem = Problem(rng.randint(1, 3), rng.randint(1, 900), rng.randint(1, 700), 512)
        gpu = target_of("sm_90", multiprocessors=rng.choice([1, 3, 7, 16, 40, 132]))
        unit = rng.choice([Unit.FP32, Unit.TF32, Unit.HALF])
        other = Problem(1, rng.randint(0, 900), problem.columns, 512)
        for is_fixed, actual in ((True, problem), (False, other)):
            for schedule in ranking.candidates(problem, unit, gpu, is_fixed):
                assert (coverage(schedule, actual) == 1).all(), (schedule, actual)
                hybrids += all(schedule.blocks(actual))
    assert hybrids


def test_a_tile_past_a_full_wave_is_cut_into_small_ones():
    problem = Problem(1, 256 * 19, 128 * 7, 4096)  # 133 of the largest.
    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert (best.large, best.blocks(problem)[0]) == (TILES[0], 132)
    assert best.small and best.shared_bytes > 48 << 10 >= best.tight.shared_bytes
    point = compare(problem, Unit.HALF, H100)
    assert point.hybrid > 0.9 > point.single and point.estimated_gain > 1


def test_row_tiles_need_a_left_operand_in_rows_and_never_split_a_sum():
    def offered(**around):
        given = Problem(1, 96, 64, 8192), Unit.HALF, H100, True, ranking.Around(**around)
        return [one for one in ranking.candidates(*given) if one.large.rows in (16, 96)]

    assert len(offered()) == len(ROW_TILES) and not offered(has_rows=False)
    assert not any(one.filled or one.small for one in offered())


def test_full_waves_need_no_small_tile():
    problem = Problem(1, 256 * 12, 128 * 11, 4096)
    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert best.small is None and utilisation(best, problem) == 1


def test_a_wave_reads_less_in_bands_than_row_by_row():
    problem = Problem(1, 8192, 8192, 1024)

    def read(schedule):
        corners = [schedule.corner(problem, number) for number in range(132)]
        return sum(len({corner[axis] for corner in corners}) for axis in (1, 2))

    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert (read(best), read(Schedule(132, best.large, order=Order()))) == (25, 67)


@pytest.mark.parametrize(
    ("shape", "is_split"),
    [((64, 64, 16384), True), ((64, 64, 256), False), ((2048, 1024, 16384), False)],
)
def test_the_depth_is_split_only_if_that_is_faster(shape, is_split):
    assert bool(ranking.candidates(Problem(1, *shape), Unit.HALF, H100)[0].filled) == is_split


@pytest.mark.parametrize("filled", [2, 37, 264])
def test_the_parts_cover_the_depth_and_fit_the_counters(filled):
    for tiles, depth in itertools.product([0, 1, 5, 18, 19, 500], [0, 1, 255, 256, 1000, 70000]):
        split = Split.of(tiles, depth, filled)
        assert (split.parts - 1) * split.length < max(depth, 1) <= split.parts * split.length
        assert split.parts == 1 or split.blocks <= filled
