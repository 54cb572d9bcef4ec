"""The model of the libraries. Its errors against measurements come from benchmarks/fit_time.py."""

import itertools
import random

import numpy as np
import pytest

from benchmarks import fit_time
from onnxweave.cost.gpus import DEFAULT_TARGETS, GPUS
from onnxweave.cost.libraries import attention_time, convolution_time, product_time
from onnxweave.cost.work import Unit

H100 = DEFAULT_TARGETS[0]


@pytest.mark.parametrize("seed", range(4))
def test_a_larger_product_takes_no_less_time(seed):
    rng = random.Random(seed)
    for _ in range(50):
        gpu, unit = rng.choice(GPUS), rng.choice(list(Unit))
        sizes = [2, *(int(2 ** rng.uniform(0, 13)) for _ in range(3))]
        before = product_time(*sizes, unit, gpu)
        assert before.microseconds >= before.floor > 0
        sizes[rng.randrange(4)] *= 2
        assert product_time(*sizes, unit, gpu).microseconds >= before.microseconds


def test_a_shared_right_operand_makes_a_batch_more_rows():
    shared = product_time(8, 16, 512, 512, Unit.HALF, H100, shares_right=True)
    assert shared == product_time(1, 128, 512, 512, Unit.HALF, H100)


def test_a_causal_mask_halves_a_long_prompt():
    full, causal = (
        attention_time(1, 32, 8, 128, 8192, 8192, Unit.HALF, H100, causal=flag).microseconds
        for flag in (False, True)
    )
    assert causal == pytest.approx(full / 2, rel=0.1)


def test_only_windows_on_tensor_cores_pay_for_layout():
    def both(depth, channels):
        conv = convolution_time(1, 256, 12544, depth, 2 * channels * 12544, Unit.HALF, H100)
        return conv.microseconds, product_time(1, 12544, 256, depth, Unit.HALF, H100).microseconds

    (plain, product), (windowed, wider) = both(128, 128), both(9 * 128, 128)
    assert plain == product and wider < windowed < 2 * wider


def test_empty_calls_are_free_but_an_empty_sum_still_writes_zeros():
    assert product_time(1, 0, 8, 8, Unit.FP32, H100).microseconds == 0
    assert convolution_time(8, 1, 0, 9, 0, Unit.TF32, H100).microseconds == 0
    assert attention_time(0, 8, 8, 64, 1, 5, Unit.HALF, H100).microseconds == 0
    assert 1 < product_time(1, 8, 8, 0, Unit.FP32, H100).microseconds < 5
    assert 1 < attention_time(1, 8, 8, 64, 1, 0, Unit.HALF, H100).microseconds < 9


def test_the_fit_finds_the_model_again_at_sizes_that_it_has_not_seen():
    """So the fitted function is the one that estimates use."""
    gpu, sides = DEFAULT_TARGETS[2], (64, 256, 1024, 2048, 4096, 8192)
    rows = [
        (
            m,
            n,
            k,
            product_time(1, m, n, k, Unit.HALF, gpu.with_resident_weights(2 * n * k)).microseconds,
        )
        for m, n, k in itertools.product((1, 16, 128, 512, 2048), sides, sides)
    ]
    errors = fit_time.products(np.array(rows), gpu).held_out_errors([1])
    assert np.median(errors) < 0.01
