"""ORT's operators for diffusion models and embeddings, against their definitions in NumPy.

The CPU provider lacks most of them, so this also holds the reference that verification uses.
"""

import math

import numpy as np
import onnx
import pytest

from onnxweave.verification.expansions import expand
from tests.helpers import assert_same, fuse, normal, parse, stock
from tests.kernels.exact import fused_nodes, model_of, type_name
from tests.kernels.lifted import Lifted


def reference(model, feeds):
    model = onnx.ModelProto.FromString(model.SerializeToString())
    expand(model)
    return stock(model).run(None, feeds)


def normalised(x, axes, epsilon):
    x = x.astype(np.float64)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


def group_norm(x, groups, scale, shift, activation):
    rows = x.reshape(len(x), -1, groups, x.shape[-1] // groups)
    y = normalised(rows, (1, 3), 1e-5).reshape(x.shape) * scale + shift
    return y / (1 + np.exp(-y)) if activation else y


@pytest.mark.parametrize(
    ("dtype", "groups", "skip", "activation"),
    [
        (np.float32, 4, None, 0),
        (np.float16, 2, "N,H,W,20", 1),
        (np.float32, 20, "N,20", 1),
        (np.float32, 1, "N,1,1,20", 0),
    ],
)
def test_a_group_norm_with_channels_last(dtype, groups, skip, activation):
    kind, form = type_name(dtype), f"<groups={groups}, activation={activation}>"
    inputs = f"{kind}[N,H,W,20] x, float[20] g, float[20] b"
    body = f"y = com.microsoft.GroupNorm{form}(x, g, b)"
    if skip:
        inputs += f", {kind}[{skip}] s, {kind}[20] bias"
        body = f"y, z = com.microsoft.SkipGroupNorm{form}(x, g, b, s, bias)"
    lifted = Lifted(inputs, body, opset=14, N=2, H=4, W=6)
    assert len(lifted.region.parts) == 1
    for dims in [{}, {"N": 3, "H": 1, "W": 5}, {"N": 1, "H": 90, "W": 91}]:
        shapes = lifted.shapes(**dims)
        types = {name: np.float32 if name in "gb" else dtype for name in shapes}
        feeds = {n: normal(*shapes[n], dtype=types[n], seed=ord(n[-1])) for n in shapes}
        total = feeds["x"].astype(np.float64)
        if skip:
            total = (
                total
                + feeds["bias"]
                + feeds["s"].reshape(len(total), *(total.shape[1:] if "H" in skip else (1, 1, -1)))
            )
        expected = group_norm(total, groups, feeds["g"], feeds["b"], activation), total
        expected = [result.astype(dtype) for result in expected[: 1 + bool(skip)]]
        assert_same(reference(lifted.model, feeds), expected)
        assert_same(lifted.run(feeds), expected)
        assert_same(lifted.run(feeds, general=True), expected)


def test_scattered_rows_are_charged_for_whole_sectors():
    def traffic(channels):
        inputs = f"float16[64,8,8,{channels}] x, float[{channels}] g, float[{channels}] b"
        norm = Lifted(inputs, "y = com.microsoft.GroupNorm<groups=32, activation=0>(x, g, b)")
        ((work,),) = norm.work()
        return work.traffic / work.bytes

    assert traffic(320) == pytest.approx(2.4, 0.01)  # 20 bytes lie in 1.5 sectors on average.
    assert traffic(512) == pytest.approx(1, 0.01)


@pytest.mark.parametrize("target", ["0, 0, -1", "0, -1"])
def test_a_spelled_norm_over_axes_that_are_apart(target, tmp_path):
    model = f"""g (float[N,6,4,5] x) => (float[?] y) <int64[1] flat = {{-1}},
        int64[{target.count(",") + 1}] target = {{{target}}}> {{
        m = ReduceMean<axes=[1, 3]>(x)  c = Sub(x, m)  q = Mul(c, c)
        v = ReduceMean<axes=[1, 3]>(q)  d = Sqrt(v)  n = Div(c, d)
        r = Reshape(n, target)  t = Tanh(r)  y = Reshape(t, flat)
    }}"""
    fused = fuse(model, tmp_path, dims={"N": 2})
    assert any(group >= set("mcqvdn") for group in fused.groups), fused.groups
    fused.check(x=normal(3, 6, 4, 5))


def test_a_block_from_the_diffusion_optimiser(tmp_path):
    """With every operator that only the CUDA provider runs, and nothing declared between them."""
    text = """g (float16[N,4,4,8] x, float16[N,3,2,2,8] kv) => (float16[N,16,16] y)
        <int64[3] tokens = {0, 16, -1}, int64[5] heads = {0, 0, 2, 3, 8}> {
        c = com.microsoft.NhwcConv<pads=[1,1,1,1]>(x, w, cb)
        n = com.microsoft.GroupNorm<groups=4, activation=1>(c, g, b)
        t = Reshape(n, tokens)  p = MatMul(t, qkv)  packed = Reshape(p, heads)
        own = com.microsoft.MultiHeadAttention<num_heads=2>(packed)
        cross = com.microsoft.MultiHeadAttention<num_heads=2>(own, kv)
        u = MatMul(cross, up)
        gated = com.microsoft.BiasSplitGelu(u, ub)
        y = com.microsoft.BiasAdd(gated, cb, t)
    }"""
    shapes = {"w": (16, 3, 3, 8), "cb": (16,), "qkv": (16, 48), "up": (16, 32), "ub": (32,)}
    weights = {name: normal(*shape, dtype=np.float16) / 4 for name, shape in shapes.items()}
    weights |= {"g": normal(16, seed=1), "b": normal(16, seed=2)}
    fused = fuse(parse(text, 14, **weights), tmp_path, dims={"N": 1}, matmul="library")
    assert fused_nodes(fused) >= {"n", "gated", "y"}, fused.reasons
    (conv,) = (node for node in fused.model.graph.node if node.op_type == "NhwcConv")
    assert len(conv.input) == 2  # Its bias has joined the norm.
    assert any("BiasSplitGelu, GroupNorm" in note for note in fused.report["verification"]["notes"])

    def attention(q, k, v):
        scores = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k) / math.sqrt(8))
        return np.einsum("bhqk,bkhd->bqhd", scores / scores.sum(-1, keepdims=True), v)

    feeds = {"x": normal(2, 4, 4, 8, dtype=np.float16), "kv": normal(2, 3, 2, 2, 8, dtype="f2")}
    a = {name: array.astype(np.float64) for name, array in (weights | feeds).items()}
    padded = np.pad(a["x"], [(0, 0), (1, 1), (1, 1), (0, 0)])
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (1, 2))
    c = np.einsum("nyxcij,mijc->nyxm", windows, a["w"]) + a["cb"]
    t = group_norm(c, 4, a["g"], a["b"], True).reshape(2, 16, 16)
    own = attention(*np.moveaxis((t @ a["qkv"]).reshape(2, 16, 2, 3, 8), 3, 0))
    cross = attention(own, *np.moveaxis(a["kv"], 3, 0)).reshape(2, 16, 16)
    values, gates = np.split(cross @ a["up"] + a["ub"], 2, -1)
    y = values * gates * (1 + np.vectorize(math.erf)(gates / math.sqrt(2))) / 2 + a["cb"] + t
    for model in (onnx.load(fused.original), fused.model):
        assert_same(reference(model, feeds), [y.astype(np.float16)], 5e-3)


TABLES = {"words": normal(50, 24), "places": normal(40, 24), "segments": normal(2, 24)}
NORM = {"g": normal(24, seed=1), "b": normal(24, seed=2)}


@pytest.mark.parametrize(
    ("dtype", "kinds", "mask", "positions"),
    [
        (np.float32, "kinds", "mask", ""),
        (np.float16, "", "", "positions"),
        (np.float32, "", "mask", "positions"),
    ],
)
def test_embeddings_with_their_norm(dtype, kinds, mask, positions, tmp_path):
    names = [name for name in ("ids", kinds, mask, positions) if name]
    arguments = f"ids, {kinds}, words, places, {kinds and 'segments'}, g, b, {mask}, {positions}"
    body = f"y, n, s = com.microsoft.EmbedLayerNormalization({arguments.rstrip(', ')}) z = Neg(y)"
    weights = {name: array.astype(dtype) for name, array in (TABLES | NORM).items()}
    inputs = ", ".join(f"int32[B,S] {name}" for name in names)
    model = model_of(inputs, body, "zns", 14, **weights)
    fused = fuse(model, tmp_path, dims={"B": 2, "S": 16})
    assert fused.groups == [{"y", "z"}], fused.reasons
    rng = np.random.default_rng(0)
    for batch, length, position_rows in [(4, 37, 4), (4, 5, 1), (1, 1, 1)]:
        given = {"ids": rng.integers(50, size=(batch, length))}
        given["kinds"] = rng.integers(2, size=(batch, length))
        given["positions"] = rng.integers(40, size=(position_rows, length))
        given["mask"] = np.ones((batch, length))
        given["mask"][1:2, 3:] = given["mask"][2:3, :2] = given["mask"][3:, 2:3] = 0
        feeds = {name: given[name].astype(np.int32) for name in names}
        total = weights["words"][given["ids"]].astype(np.float64)
        total += weights["places"][given["positions"] if positions else np.arange(length)]
        total += weights["segments"][given["kinds"]] if kinds else 0
        y = normalised(total, -1, 1e-12) * weights["g"] + weights["b"]
        lengths = np.int32([length, 3, 0, 2][:batch]) * bool(mask)
        expected = [-y.astype(dtype), lengths, total.astype(dtype)]
        assert_same(fused.emulated.run(None, feeds), expected)
        assert_same(reference(model, feeds), expected)
    if not positions:
        with pytest.raises(Exception, match="longer than its table of positions"):
            fused.emulated.run(None, {name: np.zeros((1, 41), np.int32) for name in names})
