"""Fusion inside If, Loop and Scan."""

import numpy as np
import onnx
import pytest

from tests.helpers import fuse, normal, parse

BRANCHES = """g (float[N,8] x, bool c) => (float[N,8] y) {
    a = Neg(x)  b = Exp(a)
    r = If(c) <
        then_branch = t () => (float[N,8] o) {
            k = Constant<value = float {2}>()  p = Mul(b, k)  q = Add(p, w)  o = Tanh(q)
        },
        else_branch = e () => (float[N,8] o) { p = Sub(a, w)  o = Softmax(p) }
    >
    s = Relu(r)  y = Add(s, x)
}"""


def operators(fused):
    return sorted(group["operators"] for group in fused.report["groups"])


def test_both_branches_are_fused_and_so_is_what_surrounds_them(tmp_path):
    fused = fuse(parse(BRANCHES, w=normal(8)), tmp_path)
    expected = [["Mul", "Add", "Tanh"], ["Neg", "Exp"], ["Relu", "Add"], ["Sub", "Softmax"]]
    assert operators(fused) == expected
    assert (fused.report["launches"]["before"], fused.report["launches"]["after"]) == (9, 4)
    checked = {check["subject"] for check in fused.report["verification"]["checks"]}
    assert checked >= {group["name"] for group in fused.report["groups"]}
    onnx.checker.check_model(fused.model)
    for condition in (True, False):
        fused.check(x=normal(5, 8), c=np.array(condition))


def test_a_model_with_fused_bodies_can_be_optimised_again(tmp_path):
    first = fuse(parse(BRANCHES, w=normal(8)), tmp_path)
    (again := tmp_path / "again").mkdir()
    second = fuse(first.path, again)
    assert operators(second) == operators(first)
    assert len(second.model.functions) == len(first.model.functions)
    second.check(x=normal(3, 8), c=np.array(False))


def test_a_loop_whose_state_grows(tmp_path):
    text = """g (float[N,4] x, int64 trips) => (float[?,4] y, float[?,4] sums) {
        y, sums = Loop(trips, "", x) <body = b (int64 i, bool go, float[?,4] state)
            => (bool more, float[?,4] next, float[4] sum) <int64[1] rows = {0}> {
            more = Identity(go)  f = Cast<to = 1>(i)  a = Add(x, f)  t = Tanh(a)
            next = Concat<axis = 0>(state, t)  sum = ReduceSum<keepdims = 0>(t, rows)
        }>
    }"""
    fused = fuse(text, tmp_path, dims={"N": 3})
    assert {"Cast", "Add", "Tanh", "Concat"} <= set(operators(fused)[0])
    for trips in (1, 4):
        fused.check(x=normal(2, 4), trips=np.array(trips))


@pytest.mark.parametrize("axis", [0, 1])
def test_a_scan_with_products_that_share_their_input(axis, tmp_path):
    model = parse(
        f"""g (float[3,8] h0, float[{"T,3" if axis == 0 else "3,T"},8] xs)
            => (float[3,8] h, float[?,3,8] hs) {{
            h, hs = Scan(h0, xs) <num_scan_inputs = 1, scan_input_axes = [{axis}],
                body = b (float[3,8] s, float[3,8] x) => (float[3,8] n, float[3,8] out) {{
                p = MatMul(s, u)  q = MatMul(s, v)  a = Add(p, x)  z = Sigmoid(a)  t = Tanh(q)
                n = Mul(z, t)  out = Neg(n)
            }}>
        }}""",
        u=normal(8, 8),
        v=normal(8, 8, seed=1),
    )
    fused = fuse(model, tmp_path, dims={"T": 4}, matmul="library")
    assert fused.report["launches"]["after"] == 2
    fused.check(h0=normal(3, 8), xs=normal(*[(6, 3, 8), (3, 6, 8)][axis]))


def test_a_body_inside_a_body_uses_shapes_from_the_top(tmp_path):
    text = """g (float[N,4] x, float[N,4] u, bool c) => (float[N,4] y) <int64 two = {2}> {
        a = Neg(u)  b = Abs(a)  size = Shape(b)
        y = Loop(two, "", x) <body = l (int64 i, bool go, float[N,4] s)
            => (bool more, float[N,4] n) {
            more = Identity(go)
            n = If(c) <
                then_branch = t () => (float[N,4] o) {
                    e = Expand(w, size)  m = Mul(e, s)  o = Sin(m)
                },
                else_branch = e () => (float[N,4] o) { o = Cos(s) }
            >
        }>
    }"""
    fused = fuse(parse(text, w=normal(4)), tmp_path)
    assert ["Expand", "Mul", "Sin"] in operators(fused)
    for condition in (True, False):
        fused.check(x=normal(5, 4), u=normal(5, 4), c=np.array(condition))


def test_a_branch_that_fixed_sizes_decide_is_inlined(tmp_path):
    text = """g (float[N,4] x) => (float[N,4] y, float[N,4] r) <int64[1] one = {1}> {
        n = Shape<end = 1>(x)  c = Equal(n, one)  a = Neg(x)
        r = If(c) <
            then_branch = t () => (float[N,4] o) <float k = {3}> { o = Mul(a, k) },
            else_branch = e () => (float[N,4] o) { o = Cos(a) }
        >
        y = Relu(r)
    }"""
    fused = fuse(text, tmp_path, dims={"N": 1}, static=True)
    assert fused.report["launches"]["after"] == 1
    assert "If" not in {node.op_type for node in fused.model.graph.node}
    fused.check(x=normal(1, 4))


def test_a_branch_that_cannot_be_checked_stays_unfused(tmp_path):
    text = """g (float[A] x, float[B] u) => (float[?] y) {
        a = Shape(x)  b = Shape(u)  c = Equal(a, b)
        y = If(c) <
            then_branch = t () => (float[?] o) { s = Add(x, u)  o = Relu(s) },
            else_branch = e () => (float[?] o) { o = Neg(x) }
        >
    }"""
    fused = fuse(text, tmp_path, dims={"A": 20, "B": 30})
    assert not fused.groups
    assert sum("no inputs to check it with" in reason for reason in fused.reasons.values()) == 2
