"""The model of a launch has the shape that docs/concepts/time.md describes."""

import random
from dataclasses import replace

import pytest

from onnxweave.cost.gpus import GPUS, target_named
from onnxweave.cost.launch import launch_time
from onnxweave.cost.libraries import stream_time
from onnxweave.cost.work import Unit, Work

H100 = target_named("H100")
STRATEGIES = ("partition", "weave", "sequential", "split")


def streaming(size):
    return Work(Unit.FP32, -(-size // 8192), 256, size, size // 8, 1)


def time(*members, gpu=H100, strategy="partition"):
    return launch_time(members, gpu, strategy).microseconds


@pytest.mark.parametrize("gpu", GPUS, ids=repr)
@pytest.mark.parametrize("size", [100, 10**5, 10**7, 10**9])
def test_ort_s_kernel_and_ours_stream_equally_fast(gpu, size):
    assert time(streaming(size), gpu=gpu) == pytest.approx(stream_time(size, gpu).microseconds)


def test_each_limit_is_named():
    small = streaming(8192)
    works = (
        small,
        streaming(10**9),
        replace(small, operations=10**8),
        replace(small, round_trips=99),
    )
    bounds = [launch_time([work], H100).bound for work in works]
    assert bounds == ["launch", "memory", "arithmetic", "latency"]


def test_few_blocks_are_slow():
    work = streaming(10**7)
    assert time(replace(work, blocks=1)) > 20 * time(work)


def test_a_block_past_a_full_wave_costs_a_wave():
    def waves(blocks):
        return time(Work(Unit.FP32, blocks, 256, 0, blocks * 10**8, 1))

    assert waves(132) == pytest.approx(waves(1)) and waves(133) > 1.9 * waves(132)


def test_registers_limit_how_many_blocks_wait_at_once():
    work = Work(Unit.FP32, 132 * 8, 256, 0, 0, 100)
    assert time(replace(work, registers=128)) > 3.5 * time(work)


def test_weights_come_from_dram_unless_the_whole_model_is_small():
    work = replace(streaming(2 << 20), weights=2 << 20)
    small, large = (H100.with_resident_weights(size) for size in (2 << 20, 200 << 20))
    assert time(work, gpu=small) == time(streaming(2 << 20)) < time(work, gpu=large) == time(work)


def test_weaving_overlaps_waits_that_a_sequence_adds_up():
    waiting = Work(Unit.FP32, 132 * 64, 256, 0, 0, 20, registers=16)
    partition, weave, sequential, _ = (time(waiting, waiting, strategy=s) for s in STRATEGIES)
    assert weave < 0.6 * partition and sequential == pytest.approx(partition)


def test_a_partition_hides_loads_behind_arithmetic_only_within_one_wave():
    def times(blocks):
        loading = streaming(blocks * 8192)
        computing = replace(loading, bytes=0, operations=blocks * 10**5)
        return [time(loading, computing, strategy=s) for s in ("partition", "split")]

    (few, few_split), (many, many_split) = times(132), times(132 * 16)
    assert few == pytest.approx(few_split) and many > 1.3 * many_split


def test_empty_tensors_take_no_time():
    nothing = Work(Unit.HALF, 0, 256, 0, 0, 0)
    assert time(nothing) == 0
    assert time(nothing, streaming(100), strategy="weave") == time(streaming(100))
    assert time(replace(nothing, blocks=1)) >= H100.reach.launch


@pytest.mark.parametrize("seed", range(4))
def test_more_work_never_takes_less_time_nor_less_than_the_floor(seed):
    rng = random.Random(seed)

    def drawn():
        blocks, moved, operations, trips = (int(10 ** rng.uniform(0, top)) for top in (5, 9, 11, 2))
        weights = rng.choice([0, moved // 2])
        return Work(rng.choice(list(Unit)), blocks, 256, moved, operations, trips, weights=weights)

    for _ in range(100):
        gpu, strategy, (first, other) = rng.choice(GPUS), rng.choice(STRATEGIES), (drawn(), drawn())
        before = launch_time([first, other], gpu, strategy)
        assert before.microseconds >= max(before.floor, time(first, gpu=gpu) * 0.999)
        for name in ("bytes", "operations", "round_trips", "traffic", "registers"):
            more = replace(first, **{name: 2 * getattr(first, name) + 1000 * (name == "traffic")})
            assert time(more, other, gpu=gpu, strategy=strategy) >= before.microseconds * 0.999, (
                name
            )
