import numpy as np
import pytest

import onnxweave
from tests.helpers import fuse, normal, parse, planned, save


def test_pairs_that_would_make_a_cycle_are_not_both_taken(tmp_path):
    groups, _ = planned(
        """g (float[4,4] x, float[4,4] u) => (float[4,4] b, float[4,4] d) {
            a = Relu(x)  p = MatMul(a, a)  d = Neg(p)
            c = Abs(u)   q = MatMul(c, c)  b = Tanh(q)
        }""",
        tmp_path,
        matmul="library",
    )
    assert groups == [{"a", "c"}, {"d", "b"}]


def test_a_path_through_another_node_keeps_two_apart(tmp_path):
    groups, reasons = planned(
        "g (float[4,4] x) => (float[4,4] y) { a = Relu(x)  p = MatMul(a, a)  y = Add(a, p) }",
        tmp_path,
        matmul="library",
    )
    assert groups == []
    assert "nothing to share a launch with" in reasons["a"] and "cuBLAS" in reasons["p"]


def test_a_value_captured_two_branches_deep_is_a_dependence(tmp_path):
    text = """g (float[4] x, bool c) => (float[4] z) {
        t = Relu(x)
        y = If(c) <
            then_branch = a () => (float[4] p) {
                p = If(c) <then_branch = aa () => (float[4] r) { r = Neg(t) },
                           else_branch = ab () => (float[4] s) { s = Abs(x) }>
            },
            else_branch = b () => (float[4] q) { q = Exp(x) }>
        z = Tanh(y)
    }"""
    groups, reasons = planned(text, tmp_path)
    assert not any({"t", "z"} <= group for group in groups)
    assert "control flow" in reasons["y"]


def test_what_ort_fuses_into_a_matrix_product_is_left_to_it(tmp_path):
    text = """g (float[2,8,8] x, float[2,8,8] u) => (float[2,8,8] y) <float k = {0.5}> {
        a = Relu(u)  b = Tanh(a)
        t = Transpose<perm = [0, 2, 1]>(b)
        p = MatMul(x, t)
        s = Mul(p, k)
        e = Exp(s)  y = Neg(e)
    }"""
    groups, reasons = planned(text, tmp_path, matmul="library")
    assert groups == [{"a", "b"}, {"e", "y"}]
    assert "ORT folds it" in reasons["t"] and "ORT folds it" in reasons["s"]


def test_work_waits_until_it_is_needed(tmp_path):
    text = """g (float[4,4] x, float[4,4] u) => (float[4,4] y) {
        early = Exp(u)
        a = Relu(x)  b = Neg(a)  p = MatMul(b, b)
        m = Mul(p, early)  y = MatMul(m, m)
    }"""
    assert planned(text, tmp_path, matmul="library")[0] == [{"a", "b"}, {"early", "m"}]


def test_costly_work_is_not_repeated_for_each_broadcast_element(tmp_path):
    text = "g (float[N,1024] x, float[1024] u) => (float[N,1024] y) { e = Erf(u)  y = Add(x, e) }"
    assert planned(text, tmp_path, dims={"N": 4}, static=True)[0] == [{"e", "y"}]
    assert planned(text, tmp_path, dims={"N": 4096})[0] == []
    groups, reasons = planned(text, tmp_path, dims={"N": 4})
    assert not groups and "slower on" in reasons["e"] and "x [4096, 1024]" in reasons["e"]


def test_a_wide_graph_is_split_to_fit_the_parameter_space(tmp_path):
    names = [f"x{n}" for n in range(100)]
    inputs, outputs = (", ".join(f"float[4] {p}{name}" for name in names) for p in ("", "y"))
    body = " ".join(f"y{name} = Relu({name})" for name in names)
    groups, _ = planned(f"g ({inputs}) => ({outputs}) {{ {body} }}", tmp_path)
    assert sum(map(len, groups)) == 100 and 1 < len(groups) < 10


def test_random_operators_are_neither_merged_nor_fused(tmp_path):
    text = """g (float[64] x) => (float[64] y) {
        a = RandomNormalLike(x)  b = RandomNormalLike(x)  d = Sub(a, b)  y = Abs(d)
    }"""
    fused = fuse(text, tmp_path)
    assert fused.groups == [{"d", "y"}]
    assert [node.op_type for node in fused.model.graph.node].count("RandomNormalLike") == 2


def test_a_model_with_nothing_to_fuse_comes_back_working(tmp_path):
    model = parse("g (float[N,512] x) => (float[N,64] y) { y = MatMul(x, w) }", w=normal(512, 64))
    fused = fuse(model, tmp_path, dims={"N": 64})
    fused.check(x=normal(3, 512))
    assert fused.groups == [] and "Nothing to fuse" in fused.report["summary"]
    assert "cuBLAS" in fused.reasons["y"]


def test_an_unknown_operator_is_left_alone_and_the_report_says_what_was_not_run(tmp_path):
    text = """<ir_version: 8, opset_import: ["": 17, "acme": 1]>
    g (float[N,4] x) => (float[N,4] y) <float[N,4] c> {
        a = Relu(x)  b = Neg(a)  c = acme.Secret(b)  d = Exp(c)  y = Abs(d)
    }"""
    fused = fuse(text, tmp_path)
    assert fused.groups == [{"a", "b"}, {"d", "y"}]
    assert "acme.Secret" in fused.report["verification"]["unchecked"][-1]
    checked = {check["subject"] for check in fused.report["verification"]["checks"]}
    assert checked == {"model", "fallback", *(group["name"] for group in fused.report["groups"])}


def test_a_shape_taken_from_another_tensor_is_followed_at_run_time(tmp_path):
    text = """g (float[K] x, float[N,M] like) => (float[M,N] y) {
        s = Shape(like)  a = Relu(x)  r = Reshape(a, s)  y = Transpose(r)
    }"""
    fused = fuse(text, tmp_path, dims={"K": 12, "N": 3, "M": 4})
    assert fused.groups == [{"a", "r", "y"}]
    fused.check(x=normal(35), like=np.zeros((5, 7), np.float32))


@pytest.mark.parametrize("static", [False, True])
def test_a_layer_that_ort_fuses_by_itself_is_never_made_slower(static, tmp_path):
    def head(name, order):
        return f"""{name}0 = MatMul(n, w{name})  {name}1 = Add({name}0, b{name})
            {name}2 = Reshape({name}1, split)  {name} = Transpose<perm = {order}>({name}2)"""

    text = f"""g (float16[B,S,64] x, int64[B,S] mask) => (float16[B,S,64] y)
    <int64[4] split = {{0, 0, 4, 16}}, int64[3] join = {{0, 0, 64}}> {{
        m0 = Unsqueeze<axes = [1]>(mask)  m1 = Unsqueeze<axes = [2]>(m0)  m2 = Cast<to = 10>(m1)
        m3 = Sub(one, m2)  m = Mul(m3, low)
        n = LayerNormalization(x, bq, bk)
        {head("q", [0, 2, 1, 3])}  {head("k", [0, 2, 3, 1])}  {head("v", [0, 2, 1, 3])}
        s0 = MatMul(q, k)  s1 = Div(s0, root)  s = Add(s1, m)  p = Softmax<axis = 3>(s)
        o0 = MatMul(p, v)  o1 = Transpose<perm = [0, 2, 1, 3]>(o0)  o = Reshape(o1, join)
        d = MatMul(o, wo)  e = Add(d, bo)  r = Add(e, n)  y = LayerNormalization(r, bv, bo)
    }}"""
    weights = {f"w{n}": normal(64, 64, seed=ord(n)) / 8 for n in "qkvo"}
    weights |= {f"b{n}": normal(64, seed=ord(n)) for n in "qkvo"}
    weights |= {"one": np.array(1), "low": np.array(-10000), "root": np.array(4)}
    model = parse(text, 12, **{name: array.astype(np.float16) for name, array in weights.items()})
    path = save(model, tmp_path)
    assert "Attention" in {step["operator"] for step in onnxweave.estimate(path)["launches"]}
    latency = onnxweave.analyze(path, static=static)["latency"]
    for case in (latency, *latency["other_targets"]):
        assert case["after_us"] <= 1.03 * case["before_us"]


@pytest.mark.parametrize("step", ["Mul({}, gain)", "Transpose({})"])
def test_the_longest_chain_of_a_kernel_leaves_its_caller_room_on_the_stack(step, tmp_path):
    links = (f"w{n} = Tanh(v{n})  v{n + 1} = {step.format(f'w{n}')}" for n in range(85))
    text = f"g (float[4,4] v0, float gain) => (float[4,4] v85) {{ {' '.join(links)} }}"

    def from_depth(frames):
        return from_depth(frames - 1) if frames else fuse(text, tmp_path)

    assert max(map(len, from_depth(150).groups)) > 100
