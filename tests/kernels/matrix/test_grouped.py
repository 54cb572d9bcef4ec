"""The kernel for GroupQueryAttention with few queries."""

import numpy as np
import pytest
from onnx_ir import DataType

from tests.helpers import stock
from tests.kernels.matrix.grouped import Step, form, model

SMOL = form(9, 3, 64, rotary=64)
QWEN = form(7, 1, 128, DataType.BFLOAT16, rotary=128, epsilons=(1e-6, 0.5), is_packed=False)
PHI = form(20, 1, 96, rotary=48, is_interleaved=True, window=200)
GEMMA = form(4, 2, 256, rotary=64, window=100, evicts=True, softcap=3.0)
SHORT = form(12, 1, 80, window=40, evicts=True)
STEPS = [
    Step(SMOL, (0,)),
    Step(SMOL, (128,)),
    Step(SMOL, (0, 15, 143, 144, 700), rows=1024),
    Step(SMOL, (4095,), rows=4096),
    Step(SMOL, (300,) * 50, rows=320),  # Too many for parts, so each block takes several tiles.
    Step(SMOL, (140,), queries=8, rows=160),
    Step(QWEN, (0, 79, 333), rows=400),
    Step(QWEN, (200,), queries=3),
    Step(PHI, (10, 199, 200, 450), rows=512),
    Step(PHI, (300,), queries=5),
    Step(GEMMA, (0, 31, 98, 99, 100, 4000)),
    Step(GEMMA, (500,) * 40),
    Step(SHORT, (3, 39, 40, 77)),
]


def name(step):
    return f"{step.form.head_size}-{step.queries}-on-{max(step.cached)}"


@pytest.mark.parametrize("step", STEPS, ids=name)
def test_a_cache_is_copied_or_updated_in_place(step):
    step.check(copied := step.run(is_shared=False), rest=0)
    if step.extents.past_rows == step.extents.present_rows:
        step.check(in_place := step.run(is_shared=True), rest=np.nan)
        assert in_place[0].tobytes() == copied[0].tobytes()


@pytest.mark.parametrize("step", [s for s in STEPS if not s.form.epsilons], ids=name)
def test_the_reference_is_what_ort_computes(step):
    step.check(stock(model(step.form)).run(None, step.feeds()))


@pytest.mark.parametrize("is_shared", [False, True])
@pytest.mark.parametrize("step", [STEPS[n] for n in (2, 5, 8, 10)], ids=name)
def test_no_length_leads_out_of_bounds(step, is_shared):
    for length in (-(2**31), -1, step.extents.present_rows, 10**6, 2**31 - 1):
        lengths = np.int32([length, *step.inputs["last_positions"][1:]])
        result, *_ = step.run(is_shared, last_positions=lengths)
        assert np.isfinite(result[1:]).all()
