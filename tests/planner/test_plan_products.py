"""Which products are ours, and what shares their launch."""

import numpy as np
import pytest

import onnxweave
from tests.helpers import fuse, normal, parse, planned, save

DENSE = "g (float[M,64] x) => (float[M,32] y) { p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }"
DECODE = """g (float[4,1,64] q, float[4,64,L] k, float[4,L,64] v) => (float[4,1,64] y) {
    s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)
}"""


def dense(depth=64, width=32):
    text = DENSE.replace("M,64", f"M,{depth}").replace("M,32", f"M,{width}")
    return parse(text, w=normal(depth, width), b=normal(width))


@pytest.mark.parametrize(
    ("matmul", "rows", "is_ours"),
    [("auto", 1, True), ("auto", 512, False), ("own", 512, True), ("library", 1, False)],
)
def test_auto_takes_only_what_is_estimated_to_win(matmul, rows, is_ours, tmp_path):
    groups, reasons = planned(dense(1024, 1024), tmp_path, matmul=matmul, dims={"M": rows})
    assert groups == [{"p", "s", "y"} if is_ours else {"s", "y"}]
    assert is_ours or "cuBLAS" in reasons["p"]


def test_auto_takes_a_depthwise_convolution_and_no_other(tmp_path):
    text = """g (float[1,4,9,9] x, float[4,1,3,3] u, float[4,4,1,1] w) => (float[1,4,7,7] y) {
        d = Conv<group = 4>(x, u)  r = Relu(d)  y = Conv(r, w)
    }"""
    assert planned(text, tmp_path)[0] == [{"d", "r"}]


def test_the_report_says_what_own_would_add(tmp_path):
    path = save(dense(1024, 1024), tmp_path)
    auto, own = (onnxweave.analyze(path, dims={"M": 64}, matmul=m) for m in ("auto", "own"))
    assert (auto["matmul"]["own"], auto["matmul"]["library"]) == (0, 1)
    assert auto["matmul"]["launches_with_own"] == own["launches"]["after"] == 1
    assert "--matmul own" in auto["matmul"]["advice"] and "GPU" in auto["matmul"]["advice"]


def test_auto_leaves_a_long_cache_to_the_libraries(tmp_path):
    assert planned(DECODE, tmp_path, dims={"L": 16})[0] == [{"s", "p", "y"}]
    assert {"s", "p", "y"} not in planned(DECODE, tmp_path, dims={"L": 4096})[0]
    assert planned(DECODE, tmp_path, dims={"L": 4096}, matmul="own")[0] == [{"s", "p", "y"}]


def test_weights_that_are_an_output_break_up_attention(tmp_path):
    text = DECODE.replace("float[4,1,64] y", "float[4,1,64] y, float[4,1,L] p")
    assert len(planned(text, tmp_path, dims={"L": 128}, matmul="own")[0]) > 1


@pytest.mark.parametrize(("kind", "is_whole"), [(11, True), (10, False), (16, False)])
def test_weights_that_are_rounded_break_up_attention(kind, is_whole, tmp_path):
    casts = f"e = Softmax(s)  r = Cast<to = {kind}>(e)  p = Cast<to = 1>(r)"
    text = DECODE.replace("p = Softmax(s)", casts)
    assert (len(planned(text, tmp_path, dims={"L": 128}, matmul="own")[0]) == 1) == is_whole


def test_what_ort_would_fold_into_a_product_goes_into_ours(tmp_path):
    text = """g (float[2,16,8] x, float[2,16,8] u) => (float[2,16,16] y) <float k = {0.5}> {
        t = Transpose<perm = [0, 2, 1]>(u)  p = MatMul(x, t)  y = Mul(p, k)
    }"""
    assert planned(text, tmp_path, matmul="own")[0] == [{"t", "p", "y"}]


def test_independent_products_share_a_launch(tmp_path):
    text = """g (float16[20,16] x, float16[16,24] w, float[1,3,6,6] u, float[9,3,3,3] f)
        => (float16[20,24] y, float[1,9,4,4] z) { y = MatMul(x, w)  z = Conv(u, f) }"""
    fused = fuse(text, tmp_path, matmul="own")
    assert [group["members"] for group in fused.report["groups"]] == [[["y"], ["z"]]]
    halves = {"x": normal(20, 16, dtype=np.float16), "w": normal(16, 24, dtype=np.float16)}
    fused.check(halves, u=normal(1, 3, 6, 6), f=normal(9, 3, 3, 3))


def test_many_products_into_one_concat_are_cut_into_launches(tmp_path):
    names = [f"p{n}" for n in range(11)]
    inputs = ", ".join(f"float[16,16] x{name}" for name in names)
    body = " ".join(f"{name} = MatMul(x{name}, x{name})" for name in names)
    text = f"""g ({inputs}) => (float[16,176] y) {{
        {body}  c = Concat<axis = 0>({", ".join(names)})  y = Transpose(c)
    }}"""
    groups, _ = planned(text, tmp_path, matmul="own")
    assert set().union(*groups) >= set(names) and 1 < len(groups) < 5
