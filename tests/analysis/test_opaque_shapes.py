"""The shapes that we state for operators without a kernel of ours are those that ORT gives."""

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from onnxweave.analysis import opaque_shapes
from onnxweave.kernels.loops import TensorType
from onnxweave.sizes import evaluate, symbol
from tests.helpers import fuse, normal, parse, stock

N = 6  # A size that is a symbol to the rules.
MS = "com.microsoft."
X, HEADS = (N, 5, 32), "<num_heads = 2>"
BYTES = np.ones((32, 8), np.int8)


@pytest.mark.parametrize(
    ("call", "inputs"),
    [
        (f"y = {MS}BiasGelu(a, b)", [X, (32,)]),
        (f'y, "", "", z = {MS}SkipLayerNormalization(a, b, c)', [X, (1, 5, 32), (32,)]),
        ("y = SimplifiedLayerNormalization(a, b)", [X, (32,)]),
        (f"y = {MS}FusedMatMul<transB = 1>(a, b)", [X, (7, 32)]),
        (f"y = {MS}FusedMatMul<transA = 1, transBatchA = 1>(a, b)", [(4, N, 3), (N, 4, 7)]),
        (f'y = {MS}FusedGemm<activation = "Relu", transB = 1>(a, b)', [(N, 4), (7, 4)]),
        (f'y = {MS}FusedConv<activation = "Relu">(a, b)', [(N, 3, 9, 9), (4, 3, 2, 3)]),
        (f"y = {MS}DynamicQuantizeMatMul(a, b, c)", [X, BYTES, (1,)]),
        ("y = MatMulInteger(a, b)", [np.ones(X, np.uint8), BYTES]),
        (f"y = {MS}Attention{HEADS}(a, b, c)", [X, (32, 48), (48,)]),
        (
            f"y = {MS}Attention<num_heads = 2, qkv_hidden_sizes = [8, 8, 32]>(a, b, c)",
            [X, (32, 48), (48,)],
        ),
        (f"y = {MS}MultiHeadAttention{HEADS}(a, b, c)", [X, (N, 7, 32), (N, 7, 16)]),
        (f"y = {MS}MultiHeadAttention{HEADS}(a, b, c)", [X, (N, 2, 7, 16), (N, 2, 7, 16)]),
        (
            f'y, z = {MS}EmbedLayerNormalization(a, "", b, c, "", d, e)',
            [np.ones((N, 5), np.int32), (9, 8), (9, 8), (8,), (8,)],
        ),
        ("y = Conv<pads = [1, 4], dilations = [2]>(a, b)", [(1, 3, N), (4, 3, 3)]),
        (
            "y = ConvTranspose<strides = [4], pads = [2, 1], output_padding = [1]>(a, b)",
            [(1, 3, N), (3, 4, 8)],
        ),
    ],
)
def test_shapes_agree_with_ort(call, inputs):
    feeds = {
        n: normal(*x) if isinstance(x, tuple) else x for n, x in zip("abcde", inputs, strict=False)
    }
    model = parse(f"g () => () {{ {call} }}")
    for name, array in feeds.items():
        kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, None))
    for name in filter(None, model.graph.node[0].output):
        model.graph.output.add(name=name)
    graph, n = ir.from_proto(model).graph, symbol("n")
    kinds = {
        name: TensorType(
            ir.DataType.from_numpy(a.dtype), tuple(n if s == N else s for s in a.shape)
        )
        for name, a in feeds.items()
    }
    given = [value and kinds[value.name] for value in graph[0].inputs]
    found = opaque_shapes.infer(graph[0], graph.opset_imports, given, [None] * len(given))
    ours = [
        (partial[0].numpy(), tuple(evaluate(size, {n: N}) for size in partial[1]))
        for partial, value in zip(found, graph[0].outputs, strict=True)
        if value.name
    ]
    assert ours == [(result.dtype, result.shape) for result in stock(model).run(None, feeds)]


def test_fusion_goes_on_after_an_operator_whose_sizes_onnx_cannot_infer(tmp_path):
    text = """g (float[B, N] x) => (float[?, ?, ?, ?] y) {
        s = STFT(x, step, window)  a = Abs(s)  y = Sqrt(a)
    }"""
    fused = fuse(parse(text, step=np.int64(5), window=normal(20)), tmp_path)
    assert fused.groups == [{"a", "y"}]
    fused.check(x=normal(2, 47))


@pytest.mark.parametrize(("new", "past"), [("N", "P"), ("1", "P"), ("N", "3")])
def test_attention_counts_dynamic_keys(tmp_path, new, past):
    text = f"""g (float[B, 2, {new}, 4] x, float[B, 2, {past}, 4] p)
        => (float[?, ?, ?, ?] y, float[?, ?, ?, ?] z) {{
        s, k, v, scores = Attention(x, x, x, "", p, p)
        a = Neg(scores)  y = Tanh(a)  z = Add(k, v)
    }}"""
    fused = fuse(parse(text, 23), tmp_path)
    assert fused.groups == [{"a", "y", "z"}]
    fused.check(x=normal(2, 2, 5 if new == "N" else 1, 4), p=normal(2, 2, 3, 4))


def test_attention_of_a_dynamic_width(tmp_path):
    text = """g (float[B, N, W] x) => (float[?, ?, ?] y) {
        s = Attention<q_num_heads = 2, kv_num_heads = 2>(x, x, x)  a = Neg(s)  y = Tanh(a)
    }"""
    fused = fuse(parse(text, 23), tmp_path, dims={"W": 8})
    assert fused.groups == [{"a", "y"}]
    fused.check(x=normal(2, 5, 12))
