"""ORT's operators as steps of a plan, on the CPU provider with the emulator."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import onnxweave
from onnxweave.runtime.encode import encode_plan
from onnxweave.runtime.operators import CONTRIB, CUDNN, KERNELS, can_invoke
from onnxweave.runtime.plan import Branch, Operand, Pointer, Tensor
from onnxweave.sizes import symbol
from tests.helpers import stock
from tests.runtime.helpers import FLOAT, INT32, OUT, N, X, Y, emulated, fused_model, only
from tests.runtime.operator_models import (
    BFLOAT16,
    EXAMPLES,
    FLOAT16,
    Example,
    choosing_feeds,
    choosing_plan,
    convolution_feeds,
    convolution_plan,
    expected_choice,
    operand,
    operator_plan,
)


def test_every_operator_has_an_example():
    """cuDNN's are no nodes of ORT's, so the tests of channels last run them."""
    operators = {key for key in KERNELS if key[0] != CUDNN}
    assert {(example.domain, example.op_type) for example in EXAMPLES.values()} == operators


@pytest.mark.parametrize("dtype", [FLOAT, FLOAT16, BFLOAT16], ids=["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("name", EXAMPLES)
def test_a_step_gives_the_rounded_result_of_the_node(name, dtype):
    example = EXAMPLES[name]
    expected = stock(example.native(FLOAT)).run(None, example.feeds())
    found = emulated(example.fused(dtype)).run(None, example.feeds())
    narrow = ir.DataType(dtype).numpy()
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs.astype(narrow).astype(np.float32))


def test_each_run_takes_its_own_branch_from_many_threads():
    session = emulated(fused_model(choosing_plan()))

    def run(rows):
        feeds = choosing_feeds(rows)
        for _ in range(10):
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected_choice(feeds))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(run, [0, 1, 7, 8, 9, 300]))


def test_weights_that_are_stored_transposed_need_no_copy():
    session, feeds = emulated(fused_model(choosing_plan("Gemm", transB=1))), choosing_feeds(9)
    (found,) = session.run(None, feeds | {"in1": feeds["in1"].T.copy()})
    np.testing.assert_array_equal(found, expected_choice(feeds))


def test_a_whole_number_serves_as_a_float_attribute():
    session, feeds = emulated(fused_model(choosing_plan("Gemm", alpha=3))), choosing_feeds(9)
    np.testing.assert_array_equal(session.run(None, feeds)[0], 3 * expected_choice(feeds))


@pytest.mark.parametrize(("rows", "depth"), [(0, 3), (3, 0)])
def test_empty_operands(rows, depth):
    k = symbol("k")
    plan = operator_plan("MatMul", operand(X, N, k), operand(Y, k, 2), operand(OUT, N, 2))
    session = emulated(fused_model(plan))
    feeds = {"in0": np.ones((rows, depth), np.float32), "in1": np.ones((depth, 2), np.float32)}
    np.testing.assert_array_equal(session.run(None, feeds)[0], np.zeros((rows, 2)))


def test_a_convolution_follows_the_shape_of_each_run():
    session = emulated(fused_model(convolution_plan()))
    for length in (5, 40, 1, 5):
        (y,), x = session.run(None, convolution_feeds(length)), np.arange(length)
        np.testing.assert_array_equal(y[0, 0], x[:-1] + 2 * x[1:])


def test_an_operator_that_cannot_be_made_fails_only_the_runs_that_need_it():
    plan = choosing_plan("Conv", auto_pad="NEITHER")
    session, few = emulated(fused_model(plan)), choosing_feeds(3)
    with pytest.raises(Exception, match=r"need ONNX Runtime's Conv, .* cannot make: .*AutoPad"):
        session.run(None, choosing_feeds(8))
    np.testing.assert_array_equal(session.run(None, few)[0], expected_choice(few))

    session = emulated(
        fused_model(replace(plan, branches=plan.branches + choosing_plan().branches))
    )
    many = choosing_feeds(8)
    np.testing.assert_array_equal(session.run(None, many)[0], expected_choice(many))


def test_an_operators_own_error_names_it():
    example = Example("MatMul", ((2, 3), (4, 2)), ((2, 2),))
    with pytest.raises(Exception, match=r"ONNX Runtime's MatMul failed: .*dimension mismatch"):
        emulated(example.fused(FLOAT)).run(None, example.feeds())


def test_an_operand_must_lie_in_its_buffer():
    plan = choosing_plan()
    (_, product, _), scratch = plan.branches[1].steps, (16 * N, 16 * N - 4)
    session = emulated(fused_model(replace(plan, branches=(Branch(1, (product,), scratch),))))
    with pytest.raises(Exception, match="an operand overruns its buffer"):
        session.run(None, choosing_feeds(2))


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("MatMul", lambda step: {"op_type": "Einsum"}, "cannot invoke Einsum"),
        ("Attention", lambda step: {"version": 22}, "cannot invoke Attention at opset 22"),
        ("Attention with a cache", lambda step: {"outputs": (None, *step.outputs)}, "the last"),
        (
            "GroupQueryAttention",
            lambda step: {
                "inputs": (*step.inputs[:6], Operand(Pointer("input", 5), Tensor(INT32, ())))
            },
            "reads its input 6 on the CPU",
        ),
    ],
)
def test_a_step_that_ort_would_not_survive_is_refused(name, change, message):
    plan = EXAMPLES[name].plan(FLOAT)
    (step,) = plan.branches[0].steps
    with pytest.raises(onnxweave.Error, match=message):
        encode_plan(replace(plan, branches=only(replace(step, **change(step)))))


def test_an_input_that_is_read_on_the_cpu_must_be_given_there():
    given = "GroupQueryAttention", CONTRIB, 1, [FLOAT16, None, None, None, None, INT32, INT32]
    assert can_invoke(*given, on_host=[6]) and not can_invoke(*given)
    assert not can_invoke("Einsum", "", 17, [FLOAT, FLOAT])
