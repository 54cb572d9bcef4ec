"""A stored plan reads back as it was written."""

from dataclasses import replace

import pytest

import onnxweave
from onnxweave.cost.work import Unit, Work
from onnxweave.runtime.decode import decode_plan
from onnxweave.runtime.format import FORMAT_VERSION, call_attributes
from onnxweave.runtime.plan import (
    Branch,
    Check,
    Invoke,
    Launch,
    LaunchPlan,
    Pointer,
    Preemptible,
    Scalar,
    Tensor,
)
from onnxweave.sizes import ceil_div, less, reciprocal
from tests.runtime.helpers import FLOAT, OUT, N, X
from tests.runtime.operator_models import EXAMPLES, FLOAT16, operand


def every_feature(n):
    scratch = Pointer("scratch", 1)
    arguments = X, scratch, Pointer("counter", 2), Scalar(reciprocal(n, 64)[0], 64), Scalar(-n, 32)
    launch = Launch(
        entry="k",
        grid=(ceil_div(n, 8), 2, 3),
        block=(4, 5, 6),
        arguments=arguments,
        shared_bytes=4 * n,
        condition=less(3, n),
        alignment=16,
        preemptible=Preemptible("p", arguments[:2], n // 7, n + 1),
        work=(Work(Unit.HALF, n, 128, 2 * n, n * n, 3), Work(Unit.FP32, 1, 32, 4, 5, 1, 9, 64, n)),
        strategy="weave",
        needs_tf32=True,
        capability=90,
    )
    other = replace(launch, preemptible=None, work=(), needs_tf32=False, starts_early=True)
    attributes = {"axis": -1, "a": 0.25, "b": (1, -2), "c": (0.5, -2.0), "d": "text"}
    step = Invoke("Softmax", "", 13, attributes, (operand(scratch, n),), (operand(OUT, 1, n),))
    branches = (
        Branch(less(n, 9), ((launch, other),), (1, 2)),
        Branch(1, (step, (other,)), (n, 4 * n)),
    )
    tensors = (Tensor(FLOAT, (n,)),)
    return LaunchPlan(tensors, tensors, branches, (Check(less(n, 99), "too long"),), counters=3)


@pytest.mark.parametrize("size", [1, 50])
def test_round_trip(size):
    assert decode_plan(call_attributes(every_feature(N), b""), [(size,)]) == every_feature(size)


@pytest.mark.parametrize("name", ["GroupQueryAttention", "Attention with a cache"])
def test_operands_on_the_host_and_omitted_ones(name):
    plan = EXAMPLES[name].plan(FLOAT16)
    found = decode_plan(call_attributes(plan, b""), [tensor.shape for tensor in plan.inputs])
    (step,), (read,) = plan.branches[0].steps, found.branches[0].steps
    assert replace(read, attributes=step.attributes) == step
    assert read.attributes.items() > step.attributes.items()  # With the defaults.


@pytest.mark.parametrize(
    ("change", "shapes", "error", "message"),
    [
        ({"format_version": FORMAT_VERSION + 1}, [(1,)], onnxweave.Unsupported, "upgrade"),
        ({"plan_hash": 0}, [(1,)], onnxweave.InvalidInput, "damaged"),
        ({"plan": "text"}, [(1,)], onnxweave.InvalidInput, "damaged"),
        ({}, [(1, 2)], onnxweave.InvalidInput, "takes 1 sizes, and got 2"),
    ],
)
def test_refusals(change, shapes, error, message):
    with pytest.raises(error, match=message):
        decode_plan(call_attributes(every_feature(N), b"") | change, shapes)
