"""A call takes our kernels at the sizes where they win, and ORT's operators at all others."""

import numpy as np
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from tests.helpers import fuse, normal, parse, save

WIDTH = 512
DENSE = f"""g (float[M,{WIDTH}] x) => (float[M,{WIDTH}] y) {{
    n = Neg(x)  p = MatMul(n, w)  s = Add(p, b)  y = Relu(s)
}}"""


def dense():
    return parse(DENSE, w=normal(WIDTH, WIDTH) / 16, b=normal(WIDTH))


def kinds(fused, **keywords):
    counts = count_launches(fused.path, library=onnxweave.runtime_library(), **keywords)
    return counts["driver_launches"], counts["cublas_calls"], counts["launches"]


@pytest.fixture(scope="module")
def one_row(tmp_path_factory):
    return fuse(dense(), tmp_path_factory.mktemp("dense"), dims={"M": 1}, arch=())


@pytest.mark.parametrize("cuda_graph", [False, True])
def test_one_row_is_one_launch_and_many_go_to_cublas(one_row, cuda_graph):
    assert kinds(one_row, dims={"M": 1}, cuda_graph=cuda_graph) == (1, 0, 1)
    assert kinds(one_row, dims={"M": 512}, cuda_graph=cuda_graph) == (2, 1, 3)


@pytest.mark.parametrize("rows", [0, 1, 2, 9, 70])
def test_either_branch_gives_the_original_results(one_row, rows):
    assert one_row.report["groups"][0]["has_library_branch"]
    one_row.check(x=normal(rows, WIDTH))


@pytest.mark.parametrize("target", ["T4", "A100", "L40S", "H100"])
def test_no_size_is_estimated_to_be_slower(one_row, target):
    sizes = {"M": [1, 2, 3, 4, 5, 8, 9, 16, 64, 512, 4096, 100_000]}
    before, after = (
        [
            case["microseconds"]
            for case in onnxweave.estimate(path, dims=sizes, target=target)["cases"]
        ]
        for path in (one_row.original, one_row.path)
    )
    assert np.all(np.array(after) <= 1.03 * np.array(before))


def test_a_later_typical_size_can_earn_a_product_its_kernel(tmp_path):
    path = save(dense(), tmp_path)
    alone, both = (onnxweave.analyze(path, dims={"M": sizes}) for sizes in (2048, [2048, 1]))
    assert (alone["matmul"]["own"], both["matmul"]["own"]) == (0, 1)
    assert both["launches"]["after"] == alone["launches"]["after"] == 3
    assert both["latency"]["cases"][1]["after_us"] < 0.7 * both["latency"]["cases"][1]["before_us"]


def test_own_has_no_other_branch(tmp_path):
    report = onnxweave.analyze(save(dense(), tmp_path), dims={"M": 1}, matmul="own")
    assert not report["groups"][0]["has_library_branch"]


@pytest.mark.parametrize(
    ("outputs", "body"),
    [
        ("float[M,4,16] y", "p = Gemm<transB = 1>(x, w, b)  y = Reshape(p, split)"),
        ("float[M,64] p, float[M,4,16] y", "p = MatMul(x, w)  r = Reshape(p, split)  y = Exp(r)"),
        ("float[M,64] y", "t = Transpose<perm = [1, 0]>(u)  p = MatMul(x, t)  y = Add(p, b)"),
        ("float[M,64] y", "p = MatMul(x, w)  d = Div(p, three)  y = Add(d, x)"),
        ("float[M,64] y", "p = MatMul(x, w)  e = Add(p, b)  q = MatMul(e, u)  y = Mul(three, q)"),
        ("float[M,64] y", "p = Gemm(x, w, one)  y = Tanh(p)"),
        ("float[M,128] y", "p = MatMul(x, w)  q = MatMul(x, u)  y = Concat<axis = 1>(p, q)"),
    ],
)
def test_views_transposes_and_scalars_reach_the_library(outputs, body, tmp_path):
    text = f"g (float[M,64] x, float[64,64] u) => ({outputs}) {{ {body} }}"
    weights = {"w": normal(64, 64) / 8, "b": normal(64), "one": normal(1)}
    model = parse(text, **weights, split=np.array([-1, 4, 16]), three=np.float32(3))
    fused = fuse(model, tmp_path, dims={"M": 1})
    assert fused.report["groups"][0]["has_library_branch"]
    for rows in (1, 40):
        fused.check(x=normal(rows, 64), u=normal(64, 64, seed=1))


def test_a_convolution_goes_to_cudnn_beyond_the_sizes_that_were_tried(tmp_path):
    text = """g (float[N,8,6,6] x) => (float[N,8,4,4] y) {
        c = Conv<group = 8>(x, w, b)  y = Relu(c)
    }"""
    fused = fuse(parse(text, w=normal(8, 1, 3, 3), b=normal(8)), tmp_path)
    library = onnxweave.runtime_library()
    few, many = (count_launches(fused.path, dims={"N": n}, library=library) for n in (1, 70_000))
    assert (few["launches"], few["cudnn_calls"]) == (1, 0) and many["cudnn_calls"]


def test_a_softmax_over_a_vocabulary_is_taken_alone(tmp_path):
    text = "g (float[1,50257] x) => (float[1,50257] y) { y = Softmax(x) }"
    fused = fuse(text, tmp_path, arch=())
    assert kinds(fused) == (2, 0, 2)
