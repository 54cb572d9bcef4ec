"""Chains of fp16 operators round where ORT's CPU provider does, and nowhere else."""

import numpy as np

from tests.helpers import fuse, parse
from tests.kernels.exact import assert_exact, fused_nodes, model_of

# Each follows `t = x * y`, and `#` is its number.
CHAINS = [
    "o# = IsInf(t)",
    "o# = Sign(t)",
    "o# = Round(t)",
    "o# = Mod<fmod=1>(t, y)",
    "o# = QuantizeLinear(t, one)",
    "a# = Sub(t, t) o# = IsNaN(a#)",
    "o# = Div(t, x)",
    "o# = Equal(t, x)",
    "o# = Cast<to=1>(t)",
    "o# = Cast<to=9>(t)",
    "a# = Round(t) o# = Sub(a#, t)",
    "a# = Max(t, x) o# = Div(a#, x)",
    "a# = Max(t, one) o# = Cast<to=1>(a#)",
    "a# = Min(t, one) b# = Max(a#, t) o# = Div(b#, x)",
    "a# = Concat<axis=0>(t, x) o# = Sqrt(a#)",
    "a# = Unsqueeze(t, axis) b# = Concat<axis=0>(a#, a#) o# = Div(b#, x)",
    "a# = Mod<fmod=1>(t, x) o# = Greater(a#, y)",
]


def test_chains(tmp_path):
    body = " ".join(chain.replace("#", str(n)) for n, chain in enumerate(CHAINS))
    outputs = [f"o{n}" for n in range(len(CHAINS))]
    inputs, weights = (
        "float16[400] x, float16[400] y",
        {"one": np.float16(1), "axis": np.int64([0])},
    )
    fused = fuse(model_of(inputs, f"t = Mul(x, y) {body}", outputs, **weights), tmp_path)
    assert fused.groups == [{node.name for node in model_of(inputs, body, []).graph.node} | {"t"}]
    edges = np.float16([300, -400, 1e-4, -1e-4, 0, 1, 65504, 0.1, 25, 35])
    rng = np.random.default_rng(0)
    x, y = (
        np.append(grid, rng.uniform(-12, 12, 300)).astype(np.float16)
        for grid in np.meshgrid(edges, edges)
    )
    assert_exact(fused, {"x": x, "y": y})


def test_a_norm_and_a_product_show_their_overflow(tmp_path):
    body = """p = MatMul(x, w) a = IsInf(p)
        t = Mul(x, x) n = LayerNormalization(t, scale) b = IsNaN(n)"""
    weights = {"w": np.full((8, 8), 8, np.float16), "scale": np.ones(8, np.float16)}
    fused = fuse(model_of("float16[2, 8] x", body, "ab", **weights), tmp_path, matmul="own")
    assert fused_nodes(fused) == set("patnb")
    assert_exact(fused, {"x": np.float16([range(2000, 2016, 2), range(8)])})


def test_bfloat16_rounds_alike(tmp_path):
    """ORT's CPU provider has no Mul for it, so the right answer is ONNX's."""
    text = "g (float[N] x) => (bool[N] y) { h = Cast<to=16>(x) t = Mul(h, c) y = IsInf(t) }"
    model = parse(text.replace("{", "<float k = {1.0078125}> { c = Cast<to=16>(k)"), 21)
    fused = fuse(model, tmp_path)
    assert fused.groups == [{"h", "t", "y"}]
    x = np.float32([1.984375, 1.9765625]) * np.float32(2**127)  # Both products fit fp32.
    assert fused.emulated.run(None, {"x": x})[0].tolist() == [True, False]
