"""Merging products that share an input, and splitting off biases."""

import math

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.passes import merge
from tests.helpers import fuse, normal, parse
from tests.passes.rewriting import rewritten

THREE = """g (float[N, 5, 32] x) => (float[N, 5, 40] q, float[N, 5, 8] k, float[N, 5, 16] v) {
    a = MatMul(x, wa)  q = Add(a, bias)
    b = MatMul(x, wb)  k = Relu(b)
    v = MatMul(x, wc)
}"""
WEIGHTS = {"wa": normal(32, 40), "wb": normal(32, 8), "wc": normal(32, 16), "bias": normal(40)}


def stored_floats(model):
    return sum(math.prod(t.dims) for t in model.graph.initializer if t.data_type == t.FLOAT)


@pytest.mark.parametrize("opset", [7, 11, 17])
def test_matmuls_that_share_an_input_become_one(tmp_path, opset):
    result = rewritten(parse(THREE, opset, **WEIGHTS), tmp_path)
    assert result.operators["MatMul"] == 1 and result.kept == {"merge"}
    assert stored_floats(result.model) == stored_floats(result.original)
    result.check(x=normal(3, 5, 32))


def test_a_bias_with_more_rows_than_the_result_is_still_refused(tmp_path):
    text = """g (float[N, 32] x, float[M, 8] c) => (float[N, 8] y) {
        a = Gemm(x, w, c)  y = Relu(a)
    }"""
    fused = fuse(parse(text, w=normal(32, 8)), tmp_path, matmul="library")
    fused.check(x=normal(3, 32), c=normal(3, 8))
    with pytest.raises(Exception, match="Invalid bias shape"):
        fused.emulated.run(None, {"x": normal(1, 32), "c": normal(3, 8)})


@pytest.mark.parametrize("opset", [9, 17])
def test_gemms_and_transposed_weights_merge(tmp_path, opset):
    text = """g (float[N, 32] x) => (float[N, 40] a, float[N, 8] b, float[N, 32] c) {
        a = Gemm<transB = 1>(x, wa, ba)
        b = Gemm(x, wb, bb)
        t = Transpose(wc)  c = MatMul(x, t)
    }"""
    weights = {"wa": normal(40, 32), "wb": normal(32, 8), "wc": normal(32, 32)}
    result = rewritten(parse(text, opset, ba=normal(40), bb=normal(1, 8), **weights), tmp_path)
    assert result.operators["Gemm"] + result.operators["MatMul"] == 1
    assert stored_floats(result.model) == stored_floats(result.original)
    result.check(x=normal(3, 32))


@pytest.mark.parametrize(
    ("attributes", "window", "convs"),
    [
        ("<pads = [1, 1, 1, 1], strides = [1, 1]>", (4, 3, 3), 1),
        ("<pads = [1, 1, 1, 1], strides = [2, 2]>", (4, 3, 3), 2),
        ("<pads = [1, 1, 1, 1], dilations = [2, 2]>", (4, 3, 3), 2),
        ("<pads = [1, 1, 1, 1], group = 2>", (2, 3, 3), 2),
        ("<pads = [1, 1, 1, 1]>", (4, 1, 1), 2),
        ("<pads = [1, 0, 1, 0]>", (4, 3, 3), 2),
    ],
)
def test_convs_merge_only_with_the_same_geometry(tmp_path, attributes, window, convs):
    text = f"""g (float[N, 4, 9, W] x) => (float[N, 6, ?, ?] y, float[N, 2, ?, ?] z) {{
        a = Conv<pads = [1, 1, 1, 1]>(x, wa, ba)  y = Relu(a)
        b = Conv{attributes}(x, wb)  z = Tanh(b)
    }}"""
    model = parse(text, wa=normal(6, 4, 3, 3), ba=normal(6), wb=normal(2, *window))
    result = rewritten(model, tmp_path)
    assert result.operators["Conv"] == convs
    result.check(x=normal(2, 4, 9, 6))


def test_layers_that_share_weights_share_the_merged_one(tmp_path):
    text = """g (float[3, 32] x) => (float[3, 32] z) {
        a = MatMul(x, wa)  b = MatMul(x, wb)  sum = Add(a, b)  y = Tanh(sum)
        c = MatMul(y, wa)  d = MatMul(y, wb)  z = Sub(c, d)
    }"""
    result = rewritten(parse(text, wa=normal(32, 32), wb=normal(32, 32, seed=1)), tmp_path)
    assert result.operators["MatMul"] == 2
    assert stored_floats(result.model) == stored_floats(result.original)
    result.check(x=normal(3, 32))


@pytest.mark.parametrize(
    ("more_inputs", "body"),
    [
        ("", "b = MatMul(x, wb)  c = Add(a, b)  y = MatMul(c, wb)"),
        (", float[8, 8] wb", "b = MatMul(x, wb)  y = Add(a, b)"),
        ("", "b = Gemm<alpha = 2.0>(x, wb)  y = Add(a, b)"),
        ("", "b = Gemm<transA = 1>(x, wb)  y = Add(a, b)"),
    ],
    ids=["weight read elsewhere", "weight can be fed", "alpha", "transA"],
)
def test_products_that_must_stay_apart(tmp_path, more_inputs, body):
    text = f"g (float[8, 8] x{more_inputs}) => (float[8, 8] y) {{ a = MatMul(x, wa) {body} }}"
    result = rewritten(parse(text, wa=normal(8, 8), wb=normal(8, 8, seed=1)), tmp_path)
    assert not result.rewrites and not result.operators["Split"]


def test_large_results_that_would_have_to_be_copied_stay_apart(tmp_path):
    text = """g (float[65536, 8] x) => (float[65536, 128] a, float[65536, 128] b) {
        a = MatMul(x, wa)  b = MatMul(x, wb)
    }"""
    result = rewritten(parse(text, wa=normal(8, 128), wb=normal(8, 128, seed=1)), tmp_path)
    assert not result.rewrites


def test_a_merge_is_bounded_in_bytes(tmp_path, monkeypatch):
    monkeypatch.setattr(merge, "_MOST_BYTES", 8000)
    result = rewritten(parse(THREE, **WEIGHTS), tmp_path)
    assert result.operators["MatMul"] == 2
    result.check(x=normal(1, 5, 32))


@pytest.mark.parametrize(
    ("product", "x", "w", "opset"),
    [
        ("Conv<group = 2>", (2, 4, 7), (4, 2, 3), 17),
        ("Conv", (2, 3, 4, 4, 4), (4, 3, 1, 1, 1), 17),
        ("ConvTranspose<strides = [2, 2]>", (2, 3, 4, 4), (3, 4, 2, 2), 17),
        ("Gemm<transA = 1, alpha = 0.5>", (3, 2), (3, 4), 17),
        ("Gemm<transB = 1>", (2, 3), (4, 3), 9),
    ],
)
def test_a_bias_is_split_off_for_the_next_kernel(tmp_path, product, x, w, opset):
    text = f"""g (float{list(x)} x) => (float[?, ?] y) {{
        p = {product}(x, w, b)  flat = Flatten(p)  y = Relu(flat)
    }}"""
    result = rewritten(parse(text, opset, w=normal(*w), b=normal(4)), tmp_path)
    assert result.kept == {"split bias"} and result.operators["Add"] == 1
    assert all(len(node.input) < 3 for node in result.model.graph.node)
    result.check(x=normal(*x))


@pytest.mark.parametrize(
    "body", ["p = Gemm(x, w, b)  y = MatMul(p, w)", "p = Gemm<beta = 2.0>(x, w, b)  y = Relu(p)"]
)
def test_a_bias_stays_if_it_is_scaled_or_no_kernel_follows(tmp_path, body):
    text = f"g (float[2, 4] x) => (float[2, 4] y) {{ {body} }}"
    assert not rewritten(parse(text, w=normal(4, 4), b=normal(4)), tmp_path).rewrites


def test_slices_and_biases_join_the_next_kernel(tmp_path):
    text = """g (float[N, 4, 6, 6] x) => (float[N, 8, 6, 6] y) {
        a = Conv(x, wa, ba)  b = Conv(x, wb, bb)  gate = Sigmoid(b)  y = Mul(a, gate)
    }"""
    weights = {"wa": normal(8, 4, 1, 1), "wb": normal(8, 4, 1, 1, seed=1)}
    fused = fuse(parse(text, ba=normal(8), bb=normal(8, seed=1), **weights), tmp_path)
    assert fused.report["launches"]["after"] == 2
    fused.check(x=normal(2, 4, 6, 6))


@pytest.mark.parametrize("per_axis", [False, True])
def test_a_dequantised_bias_joins_the_quantisation_after_its_convolution(per_axis, tmp_path):
    rng, count = np.random.default_rng(0), (8,) * per_axis
    weights = {"s": np.array(0.05, np.float32), "z": np.array(3, np.int8)}
    weights["w"] = rng.integers(-127, 128, (8, 4, 3, 3), np.int8)
    weights["ws"] = np.asarray(rng.uniform(0.001, 0.002, count), np.float32)
    weights["b"] = rng.integers(-9000, 9000, 8, np.int32)
    weights["bs"] = np.asarray(weights["ws"] * weights["s"])
    text = """g (int8[N,4,6,6] q) => (float[N,8,4,4] y) {
        x = DequantizeLinear(q, s, z)  fw = DequantizeLinear<axis=0>(w, ws)
        fb = DequantizeLinear<axis=0>(b, bs)  c = Conv(x, fw, fb)
        r = QuantizeLinear(c, s, z)  y = DequantizeLinear(r, s, z)
    }"""
    fused = fuse(parse(text, **weights), tmp_path, matmul="library", dims={"N": 1})
    assert fused.report["launches"]["after"] == 3  # Before cuDNN, cuDNN, and after it.
    fused.check(q=rng.integers(-128, 128, (2, 4, 6, 6), np.int8))


def test_a_merge_that_pays_only_once_attention_is_folded_is_kept(tmp_path):
    text = """g (float[1, 1500, 384] x) => (float[1, 1500, 384] y) {
        heads = Constant<value = int64[4] {1, 1500, 6, 64}>()
        whole = Constant<value = int64[3] {1, 1500, 384}>()
        q0 = MatMul(x, wq)  q1 = Reshape(q0, heads)  q = Transpose<perm = [0, 2, 1, 3]>(q1)
        k0 = MatMul(x, wk)  k1 = Reshape(k0, heads)  k = Transpose<perm = [0, 2, 3, 1]>(k1)
        v0 = MatMul(x, wv)  v1 = Reshape(v0, heads)  v = Transpose<perm = [0, 2, 1, 3]>(v1)
        s = MatMul(q, k)  p = Softmax(s)  o = MatMul(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(o)  y = Reshape(t, whole)
    }"""
    weights = {name: normal(384, 384) / (20 + n) for n, name in enumerate(("wq", "wk", "wv"))}
    onnx.save(parse(text, **weights), path := tmp_path / "model.onnx")
    report = onnxweave.analyze(path, matmul="library", target="H100")
    assert {r["name"] for r in report["rewrites"] if r["kept"]} >= {"merge", "attention"}
