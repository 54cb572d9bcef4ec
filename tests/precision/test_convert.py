import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from benchmarks.launch_count.standins import environment
from onnxweave.precision.accuracy import LIMIT, culprits
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import normal, parse, stock
from tests.precision.helpers import FLOAT, HALF, between, converted, weight

ONE = np.float32(1)
ROWS = {"dims": {"N": 8}}


def test_products_and_what_lies_between_them_become_fp16(tmp_path):
    found = converted(between("c = Add(a, bias)\n b = Relu(c)", bias=normal(16)), tmp_path)
    assert found.weights == {"first": HALF, "last": HALF, "bias": HALF} and not found.causes
    assert [node.op_type for node in found.model.graph.node].count("Cast") == 2
    assert 1e-5 < found.done.errors["y"] < 2e-3
    found.check()


def test_a_value_that_overflows_stays_fp32_with_its_readers(tmp_path):
    nodes = "large = Mul(a, k)\n r = Relu(large)\n back = Div(r, k)\n b = Tanh(back)"
    found = converted(between(nodes, k=np.float32(30_000)), tmp_path)
    assert found.causes == dict.fromkeys(["large", "r", "back"], "overflow")
    assert found.done.kept[0]["value"] == "large" and found.type_of("b") == HALF
    found.check()


def test_a_value_just_below_the_largest_stays_fp32_for_inputs_that_no_sample_showed(tmp_path):
    found = converted(between("c = Mul(a, k)\n b = Div(c, k)", k=ONE * 8000), tmp_path, **ROWS)
    assert found.causes["c"] == "overflow" and "too near" in found.done.kept[0]["reason"]


def test_tiny_weights_and_values_stay_fp32_but_a_tiny_bias_does_not_count(tmp_path):
    nodes = "c = Add(a, bias)\n tiny = MatMul(c, w)\n b = Mul(tiny, k)"
    weights = {"w": weight(16, 16) * 1e-7, "k": ONE * 1e4, "bias": normal(16) * 1e-9}
    found = converted(between(nodes, **weights), tmp_path)
    assert found.causes == {"tiny": "underflow", "b": "underflow"}
    assert (found.weights["w"], found.weights["bias"]) == (FLOAT, HALF)
    found.check()


@pytest.mark.parametrize("square", ["Pow(d, two)", "Mul(d, d)"])
def test_a_norm_that_is_spelled_out_stays_fp32_up_to_its_scale(square, tmp_path):
    nodes = f"""mean = ReduceMean<axes = [-1]>(a)\n d = Sub(a, mean)\n square = {square}
        var = ReduceMean<axes = [-1]>(square)\n e = Add(var, eps)\n s = Sqrt(e)\n n = Div(d, s)
        b = Mul(n, scale)"""
    model = between(nodes, two=ONE * 2, eps=ONE * 1e-12, scale=normal(16))
    found = converted(model, tmp_path)
    assert set(found.causes) == {"mean", "d", "square", "var", "e", "s", "n"}
    assert found.type_of("square") == FLOAT and found.type_of("b") == HALF
    found.check(x=normal(5, 16) * 3000)
    assert not stock(found.model).run(None, {"x": np.zeros((1, 16), np.float32)})[0].any()


def test_an_epsilon_is_not_rounded_away_before_it_is_used(tmp_path):
    nodes = "r = Relu(a)\n e = Add(r, eps)\n s = Sqrt(e)\n b = Mul(s, a)"
    found = converted(between(nodes, eps=ONE * 1e-10), tmp_path)
    assert found.type_of("e") == found.type_of("s") == FLOAT and found.type_of("r") == HALF


@pytest.mark.parametrize("hidden", [np.finfo(np.float32).min, -1e9, -1e4])
@pytest.mark.parametrize("is_input", [False, True], ids=["made", "fed"])
def test_a_row_that_is_wholly_masked_gives_what_fp32_gives(hidden, is_input, tmp_path):
    given, made = (
        (", float[N, 16] m", "") if is_input else (", bool[N, 16] k", "m = Where(k, z, h)")
    )
    nodes = f"{made}\n s = Add(a, m)\n b = Softmax(s)"
    found = converted(between(nodes, given, z=ONE * 0, h=ONE * hidden), tmp_path)
    assert found.type_of("s") == found.type_of("b") == FLOAT
    keep = np.arange(16) < np.array([[0], [3], [16]])
    mask = {"m": np.where(keep, 0, hidden).astype(np.float32)} if is_input else {"k": keep}
    found.check(x=normal(3, 16), **mask)


def test_a_softmax_without_a_mask_needs_no_casts(tmp_path):
    assert not converted(between("b = Softmax(a)"), tmp_path).causes


def test_a_bound_that_fp16_lacks_binds_nothing(tmp_path):
    found = converted(between("b = Clip(a, low, high)", low=ONE * 0, high=ONE * 3e38), tmp_path)
    assert not found.causes
    found.check()


def test_an_operator_without_an_fp16_kernel_stays_fp32(tmp_path):
    model = between("c = Clip(a, low, high)\n b = Atan(c)", opset=11, low=ONE * 0, high=ONE * 6)
    assert converted(model, tmp_path).causes == {"c": "rule", "b": "rule"}


@pytest.mark.skipif(CUDA_PROVIDER not in ort.get_available_providers(), reason="needs the provider")
def test_whatever_is_converted_stays_on_the_cuda_provider():
    command, root = [sys.executable, "-m", "tests.precision.placement"], Path(__file__).parents[2]
    text = subprocess.check_output(command, cwd=root, env=os.environ | environment(), text=True)
    assert text.count("both") > 200 and "fp32" not in text


def test_angles_from_positions_keep_their_digits(tmp_path):
    nodes = """n = Shape<end = 1>(x)\n m = Squeeze(n)\n count = Cast<to = 1>(m)
        p = Range(zero, count, one)\n column = Unsqueeze(p, axis)\n angle = MatMul(column, rate)
        c = Cos(angle)\n turned = Mul(a, c)\n b = Relu(turned)"""
    weights = {"zero": ONE * 0, "one": ONE, "axis": np.array([1]), "rate": normal(1, 16)}
    found = converted(between(nodes, **weights), tmp_path, **ROWS)
    assert found.weights["rate"] == found.type_of("angle") == FLOAT
    found.check(x=normal(5000, 16))


def test_scales_and_box_coordinates_stay_fp32(tmp_path):
    text = """g (float[1, 3, 9, 9] x) => (float[1, 4, 30, 30] boxes) {
        a = Conv(x, w)\n big = Resize(a, , scales)\n c = Conv(big, v)
        s = Sigmoid(c)\n cell = Add(s, grid)\n boxes = Mul(cell, stride) }"""
    weights = {"w": weight(4, 3, 1, 1), "v": weight(4, 4, 1, 1), "stride": ONE * 32}
    weights |= {"scales": np.float32([1, 1, 3.3334, 3.3334]), "grid": np.arange(30, dtype="f")}
    found = converted(parse(text, **weights), tmp_path)
    assert found.type_of("big") == HALF and set(found.causes) == {"s", "cell", "boxes"}
    assert found.weights["scales"] == FLOAT and found.done.errors["boxes"] < 2e-5


def test_quantised_products_and_their_scales_are_left_alone(tmp_path):
    nodes = "q = QuantizeLinear(a, s, z)\n b = DequantizeLinear(q, s, z)"
    found = converted(between(nodes, s=ONE * 1e-3, z=np.int8(0)), tmp_path, **ROWS)
    assert found.weights["s"] == found.weights["last"] == FLOAT


def test_products_whose_results_cancel_are_found_and_kept(tmp_path):
    nodes = "r = Relu(a)\n p = MatMul(r, u)\n q = MatMul(r, v)\n d = Sub(p, q)\n b = Tanh(d)"
    u = weight(16, 16) * 300
    found = converted(between(nodes, u=u, v=u + weight(16, 16, seed=3)), tmp_path, **ROWS)
    assert found.causes == dict.fromkeys("pqd", "accuracy") and found.done.worst < LIMIT
    found.check()


def test_the_search_ends_with_what_it_has_shown_to_be_fine():
    names, tried = list("abcdefghijklmnop"), []

    def is_fine(some):
        tried.append(some)
        return "f" not in some

    assert culprits(names, is_fine, 64) == ["f"] and len(tried) == 8
    assert culprits(names, is_fine, 4) == list("efgh")


def test_a_close_decision_at_the_end_does_not_cost_the_products(tmp_path):
    text = """g (float[N, 16] x) => (int64[N, 512] order) {
        scores = MatMul(x, w)\n sorted, order = TopK(scores, k) }"""
    found = converted(parse(text, w=weight(16, 512), k=np.array([512])), tmp_path, **ROWS)
    assert found.weights["w"] == HALF and found.done.errors["order"] > LIMIT > found.done.worst
    assert "'order' differs" in found.done.summary(found.done.errors)


def test_tied_weights_are_stored_once(tmp_path):
    text = """g (int64[N] ids) => (float[N, 600] y) {
        e = Gather(table, ids)\n r = Relu(e)\n t = Transpose(table)\n y = MatMul(r, t) }"""
    found = converted(parse(text, table=normal(600, 128)), tmp_path)
    assert found.weights == {"table": HALF}
    assert [node.op_type for node in found.model.graph.node].count("Cast") == 1
    found.check(ids=np.array([0, 599]))


def test_weights_that_a_caller_may_replace_keep_their_type(tmp_path):
    found = converted(between("b = Relu(a)", ", float[16, 16] last"), tmp_path)
    assert found.weights == {"first": HALF, "last": FLOAT}
    found.check(x=normal(2, 16), last=normal(16, 16))


def test_bodies_are_converted_where_a_sample_runs_them(tmp_path):
    nodes = """looped = Loop(three, , a) <body = body (int64 i, bool go, float[N, 16] s)
            => (bool on, float[N, 16] next) {
            on = Identity(go)\n p = MatMul(s, w)\n huge = Mul(p, k)\n back = Div(huge, k)
            r = Add(back, a)\n next = MatMul(r, w) }>
        top = ReduceMax<keepdims = 0>(x)\n never = Greater(top, k)
        b = If(never) <then_branch = yes () => (float[N, 16] t) { t = MatMul(looped, rare) },
            else_branch = no () => (float[N, 16] e) { e = MatMul(looped, w) }>"""
    weights = {"w": weight(16, 16), "rare": weight(16, 16, seed=4), "k": ONE * 6e4}
    found = converted(between(nodes, three=np.array(3), **weights), tmp_path, **ROWS)
    causes = {item["value"]: item["cause"] for item in found.done.kept if item["cause"] != "rule"}
    assert causes == {"huge": "overflow", "t": "unreached"}
    assert (found.weights["w"], found.weights["rare"]) == (HALF, FLOAT)
    found.check(5e-3)


def test_the_models_own_functions_are_converted(tmp_path):
    text = """<ir_version: 9, opset_import: ["": 17, "mine": 1]>
        g (float[N, 16] x) => (float[N, 16] y) { a = mine.Layer(x, w)\n y = mine.Layer(a, w) }
        <domain: "mine", opset_import: ["": 17]> Layer (p, q) => (r) {
            m = MatMul(p, q)\n r = Tanh(m) }"""
    found = converted(parse(text, w=weight(16, 16)), tmp_path)
    assert found.weights == {"w": HALF}
    found.check()


def test_an_output_that_is_also_read_keeps_its_name_and_type(tmp_path):
    model = between("b = Relu(a)")
    model.graph.output.append(onnx.helper.make_tensor_value_info("b", FLOAT, ["N", 16]))
    converted(model, tmp_path).check()


def test_weights_that_are_stored_in_fp16_are_read_as_they_are(tmp_path):
    model = between("w = Cast<to = 1>(h)\n c = MatMul(a, w)\n b = MatMul(c, v)")
    extra = {"h": weight(16, 5000).astype(np.float16), "v": weight(5000, 16)}
    model.graph.initializer.extend(onnx.numpy_helper.from_array(a, n) for n, a in extra.items())
    found = converted(model, tmp_path, **ROWS)
    assert [node.op_type for node in found.model.graph.node].count("Cast") == 2
    found.check()


def test_a_model_in_fp16_is_left_as_it_is(tmp_path):
    text = "g (float16[N, 16] x) => (float16[N, 16] y) { y = MatMul(x, w) }"
    found = converted(parse(text, w=normal(16, 16, dtype=np.float16)), tmp_path)
    assert found.done.model is found.done.original
    assert "no node computes in fp32" in found.done.summary({})


def test_the_weights_of_orts_group_norm_stay_fp32(tmp_path):
    text = """g (float[1,4,4,8] x) => (float[1,4,4,8] y) {
        a = com.microsoft.NhwcConv(x, first)
        b = com.microsoft.SkipGroupNorm<groups=2, activation=1>(a, scale, shift, a, bias)
        y = com.microsoft.NhwcConv(b, last)
    }"""
    weights = {name: normal(8, 1, 1, 8, seed=len(name)) for name in ("first", "last")}
    weights |= {name: normal(8, seed=ord(name[1])) for name in ("scale", "shift", "bias")}
    found = converted(parse(text, **weights), tmp_path)
    assert found.weights == dict.fromkeys(weights, HALF) | {"scale": FLOAT, "shift": FLOAT}
