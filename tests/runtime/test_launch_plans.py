"""The C library runs launch plans, on the CPU provider with the emulator as its driver."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto, helper

import onnxweave
from onnxweave.runtime.format import MAX_FUNCTIONS, pack_code
from onnxweave.runtime.plan import Branch, Check, Launch, LaunchPlan, Scalar, Tensor
from onnxweave.sizes import less
from tests.runtime.helpers import (
    FLOAT,
    ONE,
    OUT,
    N,
    X,
    cache_plan,
    check_cache,
    choice_plan,
    code,
    early_sum_code,
    early_sum_plan,
    emulated,
    expected_sum,
    fused_model,
    only,
    over,
    ptx,
    ptx_for,
    shared_memory_plan,
    store,
    sum_feeds,
    sum_plan,
    tally_plan,
    values_plan,
)


@pytest.fixture(scope="module")
def sum_session():
    return emulated(fused_model(sum_plan()))


def dims(*sizes):
    return {"dims": np.array(sizes, np.int64)}


@pytest.mark.parametrize(("size", "width"), [(1, 1), (4, 4), (1000, 4), (1001, 1)])
def test_each_step_runs_its_first_variant_that_applies(sum_session, size, width):
    feeds = sum_feeds(size)
    result, variant = sum_session.run(None, feeds)
    np.testing.assert_array_equal(result, expected_sum(feeds))
    assert variant == width


def test_empty_grid_launches_nothing(sum_session):
    result, variant = sum_session.run(None, sum_feeds(0))
    assert result.shape == (0,)
    assert variant == -1  # What an output holds until a kernel writes it.


def test_eight_concurrent_runs_of_different_shapes():
    session = emulated(fused_model(sum_plan()))

    def run(size):
        for seed in range(20):
            feeds = sum_feeds(size, seed)
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected_sum(feeds))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [1, 4, 63, 64, 257, 1024, 4099, 20000]))


def test_inputs_that_disagree_are_refused_and_the_session_lives_on(sum_session):
    feeds = sum_feeds(8)
    with pytest.raises(Exception, match="input 1 has size 7 on axis 0, not 8"):
        sum_session.run(None, feeds | {"in1": feeds["in1"][:7]})
    np.testing.assert_array_equal(sum_session.run(None, feeds)[0], expected_sum(feeds))


@pytest.mark.parametrize(
    ("element_type", "value", "message"),
    [
        (FLOAT, np.ones((4, 1), np.float32), "input 0 has rank 2, not 1"),
        (TensorProto.INT8, np.ones(4, np.int8), "input 0 has element type 3, not 1"),
    ],
)
def test_input_of_another_rank_or_type_is_refused(element_type, value, message):
    model = fused_model(sum_plan())
    model.graph.input[0].CopyFrom(helper.make_tensor_value_info("in0", element_type, None))
    with pytest.raises(Exception, match=message):
        emulated(model).run(None, sum_feeds(4) | {"in0": value})


def test_input_size_may_depend_on_a_symbol_that_is_defined_later():
    plan = LaunchPlan(
        inputs=(Tensor(FLOAT, (2 * N,)), Tensor(FLOAT, (N,))),
        outputs=(Tensor(FLOAT, (N, 2)),),
        branches=only((over(2 * N, "twice_reversed", X, OUT, Scalar(2 * N, 32)),)),
    )
    session = emulated(fused_model(plan))
    x = np.arange(6, dtype=np.float32)
    (result,) = session.run(None, {"in0": x, "in1": x[:3]})
    np.testing.assert_array_equal(result, 2 * x[::-1].reshape(3, 2))
    with pytest.raises(Exception, match="input 0 has size 6 on axis 0, not 4"):
        session.run(None, {"in0": x, "in1": x[:2]})


def test_failed_check_gives_its_message_as_text():
    check = Check(less(N, 10), "größe %s of 'a\nb\0' must be under 10")
    session = emulated(fused_model(values_plan([N], [N], checks=(check,))))
    assert session.run(None, dims(9))[0].tolist() == [9]
    with pytest.raises(Exception, match=r"größe %s of 'a\\nb\\x00' must be under 10"):
        session.run(None, dims(10))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((1,), "dims must be a list of 2 int64 sizes"),
        ((-1, -1), r"dims\[0\] is negative"),
        ((1, 2), r"dims\[1\] differs"),
    ],
)
def test_wrong_dims_are_refused(given, message):
    with pytest.raises(Exception, match=message):
        emulated(fused_model(values_plan([N], [N, N]))).run(None, dims(*given))


def test_call_needs_neither_tensors_nor_dims():
    model = fused_model(values_plan([7], []), number=MAX_FUNCTIONS - 1)
    assert emulated(model).run(None, {})[0].tolist() == [7]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"condition": less(N, 5)}, "no variant of the fused kernel fits"),
        ({"grid": (1, N, 1)}, r"the grid is out of range \(65536\)"),
        ({"block": (1 - N, 1, 1)}, r"the block is out of range \(-65535\)"),
        ({"shared_bytes": 100 * N}, "needs more shared memory than this GPU has"),
        ({"arguments": (OUT, Scalar(1, 32), Scalar(0, 64))}, "ILLEGAL_ADDRESS"),
    ],
)
def test_launch_that_cannot_run_is_an_error(change, message):
    plan = values_plan([N], [N])
    plan = replace(plan, branches=only((replace(next(plan.launches()), **change),)))
    with pytest.raises(Exception, match=message):
        emulated(fused_model(plan)).run(None, dims(65536))


def test_missing_kernel_is_found_when_the_session_opens():
    plan = replace(values_plan([1], []), branches=only((Launch("absent", ONE, ONE, ()),)))
    with pytest.raises(onnxweave.Error, match="cannot load the kernel absent"):
        emulated(fused_model(plan))


def test_dynamic_shared_memory_grows_past_the_default_limit():
    session = emulated(fused_model(shared_memory_plan()))
    for size in (100, 15_000, 10, 15_000):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(session.run(None, {"in0": x})[0], x[::-1])


def test_a_run_takes_the_first_branch_in_which_every_step_has_a_variant():
    both = (store(1),), (store(2, condition=less(N, 5)),)
    branches = Branch(less(N, 2), ((store(0),),)), Branch(1, both), Branch(N - 9, ((store(3),),))
    session = emulated(fused_model(replace(values_plan([0], [N]), branches=branches)))
    assert [session.run(None, dims(n))[0] for n in (1, 4, 5)] == [0, 2, 3]
    with pytest.raises(Exception, match="no variant of the fused kernel fits"):
        session.run(None, dims(9))


def test_a_variant_with_more_shared_memory_than_the_gpu_has_is_passed_over():
    plan = choice_plan(store(1, shared_bytes=300_000), store(2, shared_bytes=100_000))
    assert emulated(fused_model(plan)).run(None, {})[0] == 2


def test_the_newest_ptx_that_the_gpu_takes_decides_which_kernels_exist():
    absent = Launch("absent", ONE, ONE, (), capability=100)
    plan = choice_plan(absent, store(90, capability=90), store(80, capability=80), store(75))
    for targets, taken in [((), 75), ((80,), 80), ((100, 90, 80), 90)]:
        packed = pack_code(ptx(), [], list(map(ptx_for, targets)))
        assert emulated(fused_model(plan, packed)).run(None, {})[0] == taken
    with pytest.raises(Exception, match="needs a newer GPU"):
        emulated(fused_model(choice_plan(absent), code())).run(None, {})


def test_an_output_in_its_inputs_buffer_is_not_copied():
    check_cache(emulated(fused_model(cache_plan())), "cpu")


def test_counters_start_at_zero_and_must_be_left_there():
    feeds = {"in0": np.ones(200, np.float32)}
    assert emulated(fused_model(tally_plan())).run(None, feeds)[0] == 200
    with pytest.raises(Exception, match="left counter 1 at 4, not 0"):
        emulated(fused_model(tally_plan("careless_tally"))).run(None, feeds)


def test_call_inside_a_branch_finds_its_code_in_the_outer_graph():
    model = fused_model(sum_plan())
    graph = model.graph
    (call,) = graph.node
    call.output[:] = ["sum", "variant"]
    branches = {
        f"{name}_branch": helper.make_graph(
            [node], name, [], [helper.make_tensor_value_info(node.output[0], FLOAT, [None])]
        )
        for name, node in {"then": call, "else": helper.make_node("Neg", ["in0"], ["neg"])}.items()
    }
    branches["then_branch"].value_info.append(
        helper.make_tensor_value_info("variant", TensorProto.INT32, [])
    )
    call.CopyFrom(helper.make_node("If", ["which"], ["out0"], **branches))
    graph.input.append(helper.make_tensor_value_info("which", TensorProto.BOOL, []))
    graph.output.pop()
    feeds = sum_feeds(12) | {"which": np.array(True)}
    np.testing.assert_array_equal(emulated(model).run(None, feeds)[0], expected_sum(feeds))


def test_launches_that_start_early_overlap_in_the_emulator():
    feeds = sum_feeds(200)
    (result, _) = emulated(fused_model(early_sum_plan(), early_sum_code())).run(None, feeds)
    np.testing.assert_array_equal(result, expected_sum(feeds))
    session = emulated(fused_model(early_sum_plan(), early_sum_code(second_waits=False)))
    with pytest.raises(Exception, match="race on global memory in kernel twice_reversed"):
        session.run(None, feeds)
