"""Unusual ways to write a model that ORT accepts."""

import numpy as np

from tests.helpers import fuse, normal, parse


def test_the_long_name_of_the_domain_a_functions_own_opset_and_a_name_of_ours(tmp_path):
    model = parse("""<ir_version: 9, opset_import: ["ai.onnx": 17, "local": 1]>
        g (float[N] x) => (float[N] y) { a = local.F(x)  y = Einsum<equation="i->i">(a) }
        <domain: "local", opset_import: ["": 16]> F (u) => (v) { t = Neg(u)  v = Abs(t) }""")
    model.graph.node[1].name = "onnxweave_group_0"
    fused = fuse(model, tmp_path)
    assert list(map(len, fused.groups)) == [2]
    fused.check(x=normal(5))


def test_shape_arithmetic_on_empty_axes_and_from_before_the_start(tmp_path):
    text = """g (float[N, M, 4] x) => (float[?, ?, ?, ?] y, int64[?] z) {
        lead = Shape<end=2>(x)
        target = Concat<axis=0>(lead, rest)
        a = Neg(x)
        b = Reshape<allowzero=1>(a, target)
        y = Abs(b)
        first = Slice(lead, far, far, zero, back)
        z = Neg(first)
    }"""
    numbers = {"rest": [2, -1], "far": [-9], "zero": [0], "back": [-1]}
    fused = fuse(parse(text, **{name: np.int64(n) for name, n in numbers.items()}), tmp_path)
    assert fused.groups == [{"a", "b", "y"}]
    fused.check(x=normal(0, 3, 4))
