"""Stretches of convolutions, moved to tensors whose channels are the last axis."""

import re

import numpy as np
import onnx
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from tests.helpers import fuse, normal, parse
from tests.passes.rewriting import rewritten

NHWC = {"prefer_nhwc": "1"}
SAME = "pads = [1,1,1,1]"
CONSTANTS = {
    "w": normal(8, 8, 3, 3) / 8,
    "v": normal(8, 8, 1, 1) / 3,
    "wide": normal(8, 16, 3, 3) / 12,
    "first": normal(8, 3, 3, 3) / 5,
    "each": normal(8, 1, 3, 3) / 3,
    "b": normal(8),
    "positive": np.exp(normal(8)),
    "slope": normal(8, 1, 1),
    "two": normal(2),
    "scales": np.float32([1, 1, 2, 2]),
    "edges": np.array([0, 0, 1, 2, 0, 0, 2, 1]),
    "grouped": np.array([0, 2, -1]),
    "tokens": np.array([0, 8, -1]),
    "zero": np.array([0, 1]),
    "six": np.array([8, 6]),
    "both": np.array([1, -1]),
    "step": np.float32(0.05),
    "steps": np.full(8, 0.02, np.float32),
    "codes": np.random.default_rng(0).integers(-20, 20, (8, 8, 3, 3)).astype(np.int8),
}
# Each takes `a` to `c`, between two convolutions.
BETWEEN = {
    "residual": f"p = Conv<{SAME}>(a, w, b)  s = Add(p, a)  c = PRelu(s, slope)",
    "pools": f"p = MaxPool<kernel_shape = [3,3], {SAME}>(a)  q = Conv(p, v)"
    "  c = AveragePool<kernel_shape = [2,3], strides = [2,1]>(q)",
    "neighbours": "c = LRN<size = 3>(a)",
    "concat": "p, q = Split<axis = 1>(a)  j = Concat<axis = -3>(q, a, p)"
    f"  c = Conv<{SAME}>(j, wide)",
    "resize": 'p = Pad<mode = "reflect">(a, edges)  q = Resize<mode = "linear">(p, , scales)'
    "  c = Slice(q, zero, six, both)",
    "norms": "p = BatchNormalization(a, b, b, b, positive)  c = InstanceNormalization(p, b, b)",
    "group norm": "p = Reshape(a, grouped)  q = InstanceNormalization(p, two, two)  s = Shape(a)"
    "  n = Reshape(q, s)  m = Mul(n, slope)  g = Sigmoid(m)  c = Mul(m, g)",
    "gate": "p = GlobalAveragePool(a)  q = Conv(p, v, b)  g = Sigmoid(q)  c = Mul(a, g)",
    "channel norm": "m = ReduceMean<axes = [1]>(a)  p = Sub(a, m)  c = Softmax<axis = 1>(p)",
    "tokens": "p = Reshape(a, tokens)  t = Transpose<perm = [0,2,1]>(p)"
    "  n = LayerNormalization(t, b)  u = Transpose<perm = [0,2,1]>(n)"
    "  s = Shape(a)  q = Reshape(u, s)  c = Add(q, a)",
    "depthwise": f"p = Conv<group = 8, {SAME}>(a, each, b)  c = Relu(p)",
    "quantised": "p = QuantizeLinear(a, step)  q = DequantizeLinear(p, step)"
    f"  k = DequantizeLinear<axis = 0>(codes, steps)  c = Conv<{SAME}>(q, k, b)",
    "spreading": "p = ConvTranspose<strides = [2,2], pads = [1,0,1,0]>(a, w, b)  c = Relu(p)",
}


SHAPES = {"x": [2, 3, 8, 10]}


def model_of(signature, body, dtype=np.float32):
    used = {n: a for n, a in CONSTANTS.items() if n in re.findall(r"\w+(?=[,)])", body)}
    typed = {n: a.astype(dtype) if a.dtype.kind == "f" else a for n, a in used.items()}
    return parse(f"g {signature} {{ {body} }}", **typed)


def stretch(between, sizes="N,3,H,W", outputs="", kind="float"):
    body = f"""i = Conv<{SAME}>(x, first, b)  r = Relu(i)  h = Conv(r, v, b)  a = Relu(h)
        {between}  o = Conv<{SAME}>(c, w, b)  y = Relu(o)"""
    dtype = np.float32 if kind == "float" else np.float16
    return model_of(f"({kind}[{sizes}] x) => ({kind}[?,8,?,?] y{outputs})", body, dtype)


def own_transposes(model):
    """Those that do not merely spell a node that has its channels last."""
    return sum(node.op_type == "Transpose" and not node.doc_string for node in model.graph.node)


def weight_bytes(model):
    tensors = (t for t in model.graph.initializer if len(t.dims) == 4 and t.dims[0] > 1)
    return sum(onnx.numpy_helper.to_array(tensor).nbytes for tensor in tensors)


@pytest.mark.parametrize("name", BETWEEN)
def test_nothing_between_two_convolutions_needs_a_transpose(name, tmp_path):
    """It is kept only if stock ORT cancels those that spell it."""
    result = rewritten(stretch(BETWEEN[name]), tmp_path, shapes=SHAPES, target="H100")
    assert "channels last" in result.kept, result.rewrites["channels last"].detail
    assert own_transposes(result.model) == 2
    assert weight_bytes(result.model) == weight_bytes(result.original)
    result.check(1e-4, x=normal(3, 3, 9, 7))


@pytest.mark.parametrize(
    ("body", "moved"),
    [
        ("a = Conv(x, w, b)  y = Relu(a)", 0),
        ("a = Relu(x)  y = Conv(a, w)", 0),
        ("a = Relu(x)  y = Conv(a, w, b)", 1),
        ("a = Conv(x, w)  r = Relu(a)  c = Conv(r, w)  y = Relu(c)", 0),
        ("a = Relu(x)  c = Conv(a, w, b)  m = ReduceMax(w)  y = Mul(c, m)", 0),
    ],
)
def test_cudnn_keeps_the_layout_if_changing_it_takes_a_launch_or_a_copy(body, moved, tmp_path):
    model = model_of("(float[1,8,9,9] x) => (float[1,8,?,?] y)", body)
    result = rewritten(model, tmp_path, target="H100")
    assert ("channels last" in result.kept) == bool(moved)
    result.check(1e-4, x=normal(1, 8, 9, 9))


def launched(path, shapes, **options):
    library = onnxweave.runtime_library()
    return count_launches(path, shapes=shapes, library=library, trace=True, **options)


@pytest.mark.parametrize(
    ("matmul", "kind", "sizes"),
    [
        ("library", "float16", "N,3,H,W"),
        ("auto", "float", "N,3,8,10"),
        ("own", "float16", "2,3,8,10"),
    ],
)
def test_one_file_adds_no_transpose_in_any_session(matmul, kind, sizes, tmp_path):
    model = stretch(BETWEEN["pools"], sizes, f", {kind}[?,8,?,?] a", kind)
    fused = fuse(model, tmp_path, matmul=matmul, shapes=SHAPES, arch=["sm_90"])
    assert not {"Conv", "MaxPool", "AveragePool"} & {n.op_type for n in fused.model.graph.node}
    fused.check({"x": normal(2, 3, 8, 10, dtype=np.float32 if kind == "float" else kind)}, 5e-3)
    expected = len(onnxweave.estimate(fused.path, shapes=SHAPES, target="H100")["launches"])
    for options in ({}, NHWC):
        report = launched(fused.path, SHAPES, provider_options=options, cuda_graph=True)
        assert "Transpose" not in report["launches_by_op"] and report["launches"] == expected
    before, after = (count_launches(path, shapes=SHAPES) for path in (fused.original, fused.path))
    assert after["launches"] <= before["launches"] and "Transpose" not in after["launches_by_op"]


GEOMETRIES = [
    ("Conv", "2,8,9,7", (12, 4, 3, 2), "group = 2, pads = [1,0,2,1], strides = [2,1]"),
    ("Conv", "1,8,9,7", (8, 8, 3, 3), 'auto_pad = "SAME_LOWER", strides = [2,2]'),
    ("Conv", "3,8,21", (5, 8, 4), "dilations = [2], pads = [3,1]"),
    ("Conv", "1,3,5,6,7", (4, 3, 2, 3, 1), "strides = [1,2,3]"),
    ("ConvTranspose", "1,8,5,4", (8, 3, 3, 4), "strides = [2,3], pads = [1,0,1,0], group = 2"),
    ("ConvTranspose", "2,4,9", (4, 6, 3), "strides = [2], output_padding = [1]"),
]


def test_cudnn_is_told_what_ort_tells_it(tmp_path):
    """Types, sizes, strides and padding, as the stand-in for cuDNN records them."""
    inputs, outputs, body, weights = [], [], "", {}
    for n, (operator, sizes, shape, attributes) in enumerate(GEOMETRIES):
        inputs.append(f"float[{sizes}] x{n}")
        outputs.append(f"float[{','.join('?' * len(shape))}] y{n}")
        body += f"a{n} = Abs(x{n})  c{n} = {operator}<{attributes}>(a{n}, w{n})  y{n} = Neg(c{n})\n"
        weights[f"w{n}"] = normal(*shape)
    model = parse(f"g ({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", **weights)
    fused = fuse(model, tmp_path, matmul="library")
    reports = launched(fused.path, {}), launched(fused.original, {}, provider_options=NHWC)
    ours, theirs = (
        {call["detail"] for call in report["trace"] if call["kind"] == "cudnn_calls"}
        for report in reports
    )
    assert len(ours) == len(GEOMETRIES) and any("902=8,3,3,4 903=36,1,12,3" in c for c in ours)
    # ORT 1.32 repacks the weights of a ConvTranspose in some sessions and not in others.
    weights = re.compile(r"709=\(.*?\)")
    assert {weights.sub("", call) for call in ours} == {weights.sub("", call) for call in theirs}
