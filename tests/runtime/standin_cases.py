"""Checks that read the stand-ins' log of what the library asked of the driver."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto

from benchmarks.launch_count.calls import check, launches, take_calls
from onnxweave.runtime.operators import can_invoke
from onnxweave.runtime.ort import ort
from onnxweave.runtime.plan import HostOperand
from onnxweave.runtime.sessions import device_session
from tests.runtime.cuda_cases import on_cuda, open_on_cuda
from tests.runtime.helpers import (
    FLOAT,
    choice_plan,
    code,
    early_code,
    early_sum_code,
    early_sum_plan,
    expected_sum,
    fused_model,
    store,
    sum_feeds,
    sum_plan,
    tally_plan,
)
from tests.runtime.operator_models import (
    BFLOAT16,
    EXAMPLES,
    FLOAT16,
    choosing_feeds,
    choosing_plan,
    convolution_feeds,
    convolution_plan,
    expected_choice,
)


def images_loaded(architectures):
    """The kinds of image that two sessions try. The emulator refuses cubins, as a driver may."""
    take_calls()
    model = fused_model(sum_plan(), code(*architectures)).SerializeToString()
    for _ in range(2):
        device_session(model, "gpu").run(None, sum_feeds(4))
    return [call.detail for call in take_calls() if call.kind == "module_loads"]


def _launched(model, feeds):
    """None if the CUDA provider has no kernel for it."""
    try:
        session = open_on_cuda(model)
        for _ in range(2):
            take_calls()
            session.run(None, feeds)
    except Exception as error:
        if any(sign in str(error) for sign in ("cannot make", "cannot open the model")):
            return None
        raise RuntimeError(str(error)) from None  # ORT's errors cannot be pickled.
    check(calls := take_calls())
    return [(call.function, call.detail) for call in launches(calls)]


def operator_launches_what_its_node_does(name):
    """In exactly the types and opsets for which `can_invoke` promises it."""
    given = EXAMPLES[name]
    opsets = {"MatMul": (7, 12, 22), "Softmax": (7, 22), "Gemm": (7, 12, 22), "Conv": (7, 21, 22)}
    for opset in opsets.get(name, [given.opset]):
        example = replace(given, opset=opset)
        for dtype in (FLOAT, FLOAT16, BFLOAT16, TensorProto.DOUBLE):
            (step,) = example.plan(dtype).branches[0].steps
            types = [operand and operand.tensor.element_type for operand in step.inputs]
            on_host = [n for n, item in enumerate(step.inputs) if isinstance(item, HostOperand)]
            promised = can_invoke(step.op_type, step.domain, step.version, types, on_host)
            ours = _launched(example.fused(dtype), example.feeds())
            assert promised == bool(ours), (opset, dtype)
            if promised:
                assert ours == _launched(example.native(dtype), example.feeds()), (opset, dtype)


def _captured(session, feeds, graph=0):
    """The kinds of launch in the graph, and its binding."""
    binding, options = session.io_binding(), ort.RunOptions()
    options.add_run_config_entry("gpu_graph_id", str(graph))
    for name, array in feeds.items():
        binding.bind_ortvalue_input(name, ort.OrtValue.ortvalue_from_numpy(array, "cuda"))
    binding.bind_output("out0", "cuda")
    take_calls()
    for _ in range(4):
        session.run_with_iobinding(binding, options)
    check(calls := take_calls())
    return [call.kind for call in launches(calls) if call.during_capture], binding


def each_captured_graph_takes_its_own_branch():
    session, few = on_cuda(choosing_plan(), enable_cuda_graph="1"), choosing_feeds(1)
    kinds, binding = _captured(session, few)
    assert kinds == ["driver_launches"]
    np.testing.assert_array_equal(binding.copy_outputs_to_cpu()[0], expected_choice(few))
    kinds, _ = _captured(session, choosing_feeds(512), graph=1)
    assert kinds == ["driver_launches", "cublas_calls", "driver_launches"]


def a_convolution_is_captured_after_another_shape():
    session = on_cuda(convolution_plan(), enable_cuda_graph="1")
    for graph, length in enumerate((5, 40)):
        assert _captured(session, convolution_feeds(length), graph)[0] == ["cudnn_calls"]


def counters_need_no_memset_in_a_replayed_graph():
    session = on_cuda(tally_plan(), enable_cuda_graph="1")
    kinds, binding = _captured(session, {"in0": np.ones(200, np.float32)})
    assert kinds == ["driver_launches"]
    (result,) = binding.get_outputs()
    for _ in range(2):
        result.update_inplace(np.zeros((), np.float32))
        session.run_with_iobinding(binding)
        assert result.numpy() == 200


def only_code_for_sm_90_starts_early():
    plan = choice_plan(store(5, starts_early=True))
    for packed, early in [(code(), 0), (early_code(store=[]), 1)]:
        session = open_on_cuda(fused_model(plan, packed))
        take_calls()
        assert session.run(None, {})[0] == 5
        assert [call.function for call in take_calls()].count("programmatic") == early


def a_late_wait_races_with_the_call_before():
    feeds = sum_feeds(200)
    for is_right in (True, False):
        model = fused_model(early_sum_plan(), early_sum_code(first_waits=is_right))
        second = model.graph.node.add()
        second.CopyFrom(first := model.graph.node[0])
        first.output[:], second.input[2] = ["between", "unused"], "between"
        for name, output in zip(first.output, model.graph.output, strict=True):
            model.graph.value_info.add(name=name, type=output.type)
        session = open_on_cuda(model)
        if is_right:
            expected = expected_sum({**feeds, "in0": expected_sum(feeds)})
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected)
        else:
            with pytest.raises(Exception, match="while kernel twice_reversed may still"):
                session.run(None, feeds)


def an_operator_that_the_provider_lacks_is_named():
    example = replace(EXAMPLES["Conv"], opset=17)
    session = open_on_cuda(example.fused(BFLOAT16))
    with pytest.raises(Exception, match="Conv, which its CUDA provider cannot make"):
        session.run(None, example.feeds())


LOGGED_CASES = (
    each_captured_graph_takes_its_own_branch,
    a_convolution_is_captured_after_another_shape,
    counters_need_no_memset_in_a_replayed_graph,
    only_code_for_sm_90_starts_early,
    a_late_wait_races_with_the_call_before,
    an_operator_that_the_provider_lacks_is_named,
)
