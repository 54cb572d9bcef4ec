"""Models that are fused by hand, so that the runtime is tested apart from the optimizer."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

import onnxweave
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.runtime.format import (
    DOMAIN,
    DOMAIN_VERSION,
    call_attributes,
    function_name,
    pack_code,
)
from onnxweave.runtime.ort import ort
from onnxweave.runtime.plan import Branch, Launch, LaunchPlan, Pointer, Scalar, Tensor
from onnxweave.sizes import ceil_div, equal, symbol
from onnxweave.weaver.early import Buffers, with_early_start

FLOAT, INT32, UINT64 = TensorProto.FLOAT, TensorProto.INT32, TensorProto.UINT64
OPSETS = [helper.make_opsetid("", 17), helper.make_opsetid(DOMAIN, DOMAIN_VERSION)]
ONE = (1, 1, 1)
N = symbol("n")
X, Y, OUT = Pointer("input", 0), Pointer("input", 1), Pointer("output", 0)


@cache
def ptx():
    return compile_ptx(Path(__file__).with_name("kernels.cu").read_text())


def ptx_for(capability):
    return ptx().replace(".target sm_75", f".target sm_{capability}")


@cache
def code(*architectures):
    return pack_code(ptx(), [assemble(ptx(), arch) for arch in architectures])


def over(count, entry, *arguments, **fields):
    """A launch of `count` threads."""
    return Launch(entry, (ceil_div(count, 64), 1, 1), (64, 1, 1), arguments, **fields)


def only(*steps, scratch_bytes=()):
    """The branches of a plan that has no choice."""
    return (Branch(1, steps, scratch_bytes),)


def sum_plan():
    """out0 = 2 * (in0 + in1)[::-1], through scratch. out1 is the width of the sum's variant."""
    scratch = Pointer("scratch", 0)
    operands = (X, Y, scratch, Scalar(N, 32), Pointer("output", 1))
    vector = over(N // 4, "add_vector", *operands, condition=equal(N % 4, 0), alignment=16)
    return LaunchPlan(
        inputs=(Tensor(FLOAT, (N,)), Tensor(FLOAT, (N,))),
        outputs=(Tensor(FLOAT, (N,)), Tensor(INT32, ())),
        branches=only(
            (vector, over(N, "add_scalar", *operands)),
            (over(N, "twice_reversed", scratch, OUT, Scalar(N, 32)),),
            scratch_bytes=(4 * N,),
        ),
    )


def early_code(**steady):
    """The entries that are named wait, but not before they load through their `steady` places."""
    entries = {name: Buffers(places, places) for name, places in steady.items()}
    return pack_code(ptx(), [], [with_early_start(ptx(), entries)])


def early_sum_code(first_waits=True, second_waits=True):
    first, second = ([] if waits else [0] for waits in (first_waits, second_waits))
    return early_code(add_vector=first, add_scalar=first, twice_reversed=second)


def early_sum_plan():
    return sum_plan().with_variants(lambda step: tuple(replace(v, starts_early=True) for v in step))


def sum_feeds(size, seed=0):
    random = np.random.default_rng([size, seed])
    return {name: random.standard_normal(size, np.float32) for name in ("in0", "in1")}


def expected_sum(feeds):
    return 2 * (feeds["in0"] + feeds["in1"])[::-1]


def shared_memory_plan():
    """out0 = in0[::-1], through dynamic shared memory."""
    arguments = (X, OUT, Scalar(N, 32))
    launch = Launch("reverse_through_shared", ONE, (64, 1, 1), arguments, shared_bytes=4 * N)
    return LaunchPlan((Tensor(FLOAT, (N,)),), (Tensor(FLOAT, (N,)),), only((launch,)))


def store(value, at=0, **fields):
    """A launch that puts `value` into out0."""
    return Launch("store", ONE, ONE, (OUT, Scalar(at, 32), Scalar(value, 64)), **fields)


def choice_plan(*variants):
    """out0 has one element, which the first of these launches of `store` that applies sets."""
    return LaunchPlan((), (Tensor(UINT64, (1,)),), only(variants))


def tally_plan(entry="tally"):
    """out0 = the sum of in0, which the last block to finish adds up."""
    blocks, counter = ceil_div(N, 64), Pointer("counter", 1)
    launch = over(N, entry, X, Pointer("scratch", 0), OUT, Scalar(N, 32), counter)
    branches = only((launch,), scratch_bytes=(4 * blocks,))
    return LaunchPlan((Tensor(FLOAT, (N,)),), (Tensor(FLOAT, ()),), branches, counters=2)


def cache_plan():
    """It writes only a 7 at the front of out0, which must lie in the buffer of in0."""
    step = (over(1, "put", OUT, Scalar(7, 32)),)
    return LaunchPlan((Tensor(INT32, (N,)),), (Tensor(INT32, (N,)),), only(step))


def check_cache(session, device):
    cache = ort.OrtValue.ortvalue_from_numpy(np.int32([1, 2, 3]), device)
    binding = session.io_binding()
    binding.bind_ortvalue_input("in0", cache)
    binding.bind_ortvalue_output("out0", cache)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [7, 2, 3]


def values_plan(sizes, dims, **fields):
    """A plan without tensor inputs, whose output lists the 64 bits of each of `sizes`."""
    steps = [(store(size, index),) for index, size in enumerate(sizes)]
    return LaunchPlan(
        (), (Tensor(UINT64, (len(steps),)),), only(*steps), dims=tuple(dims), **fields
    )


def fused_model(plan, /, packed=None, number=0, **changed_attributes):
    """A model of one call, from `in0`, `in1`... and `dims` to `out0`, `out1`...

    The function's body gives zeros, so only the kernels can be right.
    """
    packed = packed or code("sm_80", "sm_90")
    inputs, outputs = _value_infos("in", plan.inputs), _value_infos("out", plan.outputs)
    operands, results = ["code", "dims", *(i.name for i in inputs)], [o.name for o in outputs]
    initializers = [numpy_helper.from_array(np.frombuffer(packed, np.uint8), "code")]
    if plan.dims:
        inputs.append(helper.make_tensor_value_info("dims", TensorProto.INT64, [None]))
    else:
        initializers.append(numpy_helper.from_array(np.zeros(1, np.int64), "dims"))
    attributes = call_attributes(plan, packed) | changed_attributes
    call = helper.make_node(function_name(number), operands, results, domain=DOMAIN, **attributes)
    body = [
        helper.make_node("Constant", [], [name], value=_zero(tensor))
        for name, tensor in zip(results, plan.outputs, strict=True)
    ]
    function = helper.make_function(DOMAIN, call.op_type, operands, results, body, OPSETS[:1])
    graph = helper.make_graph([call], "fused", inputs, outputs, initializers)
    return helper.make_model(graph, opset_imports=OPSETS, functions=[function], ir_version=8)


def _value_infos(prefix, tensors):
    return [
        helper.make_tensor_value_info(f"{prefix}{index}", t.element_type, [None] * len(t.shape))
        for index, t in enumerate(tensors)
    ]


def _zero(tensor):
    return helper.make_tensor("zero", tensor.element_type, [1] * len(tensor.shape), [0])


def emulated(model):
    options = ort.SessionOptions()
    options.log_severity_level = 4  # ORT would print each error that a test expects.
    return onnxweave.session(model.SerializeToString(), "emulator", sess_options=options)
