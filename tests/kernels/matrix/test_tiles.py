"""The schedules, as arithmetic. Kernels place their tiles with these same functions."""

import random

import numpy as np
import pytest
from onnx_ir import DataType

from benchmarks.waves import compare, utilisation
from onnxweave.cost.gpus import target_named, target_of
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix import ranking
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import TILES, Order, Problem, Schedule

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
    problem = Problem(1, 128 * 19, 128 * 7, 4096)  # 133 of the largest.
    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert (best.large, best.small, best.blocks(problem)) == (TILES[0], TILES[-1], (132, 16))
    point = compare(problem, Unit.HALF, H100)
    assert point.hybrid > 0.9 > point.single and point.estimated_gain > 1


def test_full_waves_need_no_small_tile():
    problem = Problem(1, 128 * 12, 128 * 11, 4096)
    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert best.small is None and utilisation(best, problem) == 1


def test_a_wave_reads_less_in_bands_than_row_by_row():
    problem = Problem(1, 8192, 8192, 1024)

    def read(schedule):
        corners = [schedule.corner(problem, number) for number in range(132)]
        return sum(len({corner[axis] for corner in corners}) for axis in (1, 2))

    best = ranking.candidates(problem, Unit.HALF, H100)[0]
    assert (read(best), read(Schedule(132, best.large, order=Order()))) == (23, 67)


@pytest.mark.parametrize(
    ("shape", "chunks"), [((64, 64, 16384), 16), ((64, 64, 512), 1), ((1024, 1024, 16384), 1)]
)
def test_the_depth_is_split_only_if_that_is_faster(shape, chunks):
    assert (
        ranking.depth_chunks(Problem(1, *shape), DataType.FLOAT16, MatrixOptions(), int) == chunks
    )
