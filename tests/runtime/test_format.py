"""The stored form of a call, and what the library makes of one that is damaged."""

import contextlib
import random
import struct
from dataclasses import replace

import numpy as np
import pytest

import onnxweave
from onnxweave.cuda.assemble import assemble
from onnxweave.runtime.encode import encode_plan
from onnxweave.runtime.format import (
    FORMAT_VERSION,
    MAX_FUNCTIONS,
    call_attributes,
    function_name,
    plan_hash,
    unpack_code,
)
from onnxweave.runtime.plan import Check, LaunchPlan, Scalar, Tensor
from onnxweave.sizes import less, symbol
from tests.runtime.helpers import (
    FLOAT,
    OUT,
    N,
    X,
    code,
    emulated,
    fused_model,
    only,
    over,
    ptx,
    sum_plan,
    values_plan,
)
from tests.runtime.operator_models import choosing_plan

SMALL_PLAN = LaunchPlan(
    inputs=(Tensor(FLOAT, (N,)),),
    outputs=(Tensor(FLOAT, (N,)),),
    checks=(Check(less(N, 64), "too long"),),
    branches=only((over(N, "twice_reversed", X, OUT, Scalar(N, 32)),)),
)
# fmt: off
VERSION_1 = {
    "format_version": 1,
    "plan": [
        1,
        7, 0, 64, 0, 8, 0, 1, 0, 1, 0, 0, 63, 0, 1, 4, 0, 3, 5, 1, 0, 0, 0,
        0,
        1, 1, 1, 0,
        1, 2, 0,
        1, 1, 1, 0,
        0,
        1, 1, 1, 3, 1, 6, 3, 3, 1, 3, 3, 7, 3, 0, 0, 0, 1, 1, 0,
    ],
    "strings": "too long\ntwice_reversed\n",
    "plan_hash": 3315145454,
}
# fmt: on


def rehashed(words, strings, version=1):
    return {
        "format_version": version,
        "plan": words,
        "strings": strings,
        "plan_hash": plan_hash(words, strings),
    }


def test_version_1_still_runs():
    text = ptx().encode()
    packed = struct.pack("<8s4Q8x", b"ONNXWEAV", 1, 0, 48, len(text)) + text + b"\0"
    session = emulated(fused_model(SMALL_PLAN, packed, **VERSION_1))
    assert session.run(None, {"in0": np.float32([1, 2, 3])})[0].tolist() == [6, 4, 2]
    with pytest.raises(Exception, match="too long"):
        session.run(None, {"in0": np.ones(64, np.float32)})


def test_code_round_trip():
    cubins = {arch: assemble(ptx(), arch).image for arch in ("sm_80", "sm_90")}
    assert unpack_code(code("sm_80", "sm_90")) == (ptx(), cubins)


def test_common_subexpressions_are_stored_once():
    size = N
    for _ in range(40):  # As a tree, this has 2 ** 40 leaves.
        size = less(size, 7) + less(3, size)
    assert len(encode_plan(values_plan([size], [N])).words) < 1000


def test_undefined_symbol_is_refused():
    with pytest.raises(onnxweave.Error, match="the size m, which none of its inputs defines"):
        call_attributes(values_plan([symbol("m")], [N]), code())


def test_names_end_with_the_pool():
    with pytest.raises(onnxweave.Unsupported, match="at most 1024"):
        function_name(MAX_FUNCTIONS)


def test_newer_version_asks_for_an_upgrade():
    with pytest.raises(onnxweave.Unsupported, match=r"format version 3.*upgrade onnxweave"):
        emulated(fused_model(sum_plan(), format_version=FORMAT_VERSION + 1))


@pytest.mark.parametrize(
    ("attributes", "message"),
    [
        ({"format_version": 0}, "format version is wrong"),
        ({"format_version": None}, "format_version"),
        ({"plan": None}, "plan"),
        ({"plan": "text"}, "plan"),
        ({"strings": "other\n"}, "does not match the plan's hash"),
        ({"code_hash": 1}, "does not match the code's hash"),
        (rehashed(VERSION_1["plan"][:-1], VERSION_1["strings"]), "ends early"),
        (rehashed([*VERSION_1["plan"], 0], VERSION_1["strings"]), "past its end"),
        (rehashed([*VERSION_1["plan"], 1, 1, 0], VERSION_1["strings"]), "does not have"),
        (rehashed([*VERSION_1["plan"], 1, 0, 1], VERSION_1["strings"]), "does not have"),
        (rehashed([*VERSION_1["plan"], 1, 0, 0, 1], VERSION_1["strings"]), "ends early"),
        (rehashed(VERSION_1["plan"], "too long\n"), "undefined string"),
        (rehashed([0, 1, 1, 0, 0], "\n"), "undefined value"),
        (rehashed([0, 1, 99, 0, 0], "\n"), "unknown operation"),
        (rehashed([0, 2**40], "\n"), "wrong count"),
        (call_attributes(sum_plan(), b"") | {"code_hash": 0}, "do not match its plan"),
    ],
)
def test_damaged_attributes(attributes, message):
    with pytest.raises(onnxweave.InvalidInput, match=f"damaged.*{message}"):
        emulated(fused_model(SMALL_PLAN, **attributes))


@pytest.mark.parametrize(
    "damage",
    [
        lambda packed: packed[:5],
        lambda packed: packed[:-1],
        lambda packed: b"X" + packed[1:],
        lambda packed: packed[:8] + bytes(8) + packed[16:],
        lambda packed: packed[:8] + b"\xff" * 8 + packed[16:],
        lambda packed: packed[:32] + b"\xff" * 8 + packed[40:],
    ],
)
def test_malformed_code(damage):
    packed = damage(code("sm_80"))
    with pytest.raises(onnxweave.InvalidInput, match="code is malformed"):
        unpack_code(packed)
    with pytest.raises(onnxweave.InvalidInput, match="code is malformed"):
        emulated(fused_model(SMALL_PLAN, packed))


def test_output_of_another_type_is_damage():
    model = fused_model(replace(SMALL_PLAN, outputs=(Tensor(11, (N,)),)))
    model.graph.output[0].type.tensor_type.elem_type = FLOAT
    with pytest.raises(Exception, match="an output has the wrong type"):
        emulated(model).run(None, {"in0": np.ones(3, np.float32)})


def mutations(attributes, count):
    """Each has a matching hash, so it gets past the first defence."""
    generator = random.Random(0)
    for _ in range(count):
        words = list(attributes["plan"])
        words[generator.randrange(len(words))] = generator.choice([-1, 0, 1, 2, 5, 2**63 - 1])
        yield rehashed(words, attributes["strings"], attributes["format_version"])


@pytest.mark.parametrize("attributes", [VERSION_1, call_attributes(SMALL_PLAN, b"")], ids="12")
def test_mutated_plans_never_crash(attributes):
    ran = 0
    for mutation in mutations(attributes, 16):
        with contextlib.suppress(Exception):
            emulated(fused_model(SMALL_PLAN, **mutation)).run(None, {"in0": np.ones(3, np.float32)})
            ran += 1
    assert 0 < ran < 16


def test_mutated_operator_steps_never_crash_the_reader():
    plan, opened = choosing_plan("Gemm"), 0
    for mutation in mutations(call_attributes(plan, b""), 16):
        with contextlib.suppress(onnxweave.Error):
            emulated(fused_model(plan, **mutation))
            opened += 1
    assert 0 < opened < 16
