"""Products on awkward shapes. The emulator also stops at any race or access out of bounds."""

from dataclasses import replace

import numpy as np
import pytest

import onnxweave
from onnxweave.cuda.nvrtc import compile_ptx
from tests.kernels.matrix.helpers import Kernels, graph, ints

MATMUL = "y = MatMul(a, b)"


def gemm(m, n, k, turn_a=0, turn_b=0):
    a, b = (f"{k},{m}" if turn_a else f"{m},{k}"), (f"{n},{k}" if turn_b else f"{k},{n}")
    body = f"y = Gemm<transA = {turn_a}, transB = {turn_b}, alpha = 0.5, beta = 2.0>(a, b, c)"
    return graph(f"a[{a}] b[{b}] c[{n}]", body, y=2)


@pytest.mark.parametrize("turned", [0, 1])
@pytest.mark.parametrize("kind", ["float", "tf32", "float16", "bfloat16"])
def test_each_core_with_each_layout(kind, turned):
    options = {"tf32": True} if kind == "tf32" else {"kind": kind}
    kernels = Kernels(gemm(40, 72, 200, turned, turned), **options).check()
    assert ("TensorCore" in kernels.text) == (kind != "float")


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_odd_sizes(kind):
    Kernels(gemm(33, 35, 67), kind).check()


def test_without_tensor_cores_half_types_are_multiplied_as_floats():
    kernels = Kernels(gemm(24, 40, 72), "float16", has_mma=False).check()
    assert {source.arch for variant in kernels.launches[0] for source in variant.sources} == {
        "sm_75"
    }


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_two_tiles_in_one_kernel_at_any_size(kind):
    text = graph("a[M,72] b[72,136]", MATMUL, y=2)
    kernels = Kernels(text, kind, {"M": 300}, multiprocessors=4)
    assert [v.sources[0].text.count("multiply_tile<Tile") for v in kernels.launches[0]] == [1, 2, 1]
    for rows in (0, 1, 130, 300, 700):
        kernels.check(M=rows)


def test_every_size_may_be_open_or_empty():
    kernels = Kernels(graph("a[M,K] b[K,N]", MATMUL, y=2), dims={"M": 16, "N": 16, "K": 16})
    for m, n, k in [(5, 33, 7), (40, 3, 0), (3, 0, 2), (1, 1, 1)]:
        kernels.check(general=True, M=m, N=n, K=k)


@pytest.mark.parametrize(
    ("inputs", "rank"),
    [("a[2,1,9,5] b[3,5,11]", 4), ("a[7] b[2,7,12]", 2), ("a[3,20,8] b[8]", 2), ("a[9] b[9]", 0)],
)
def test_stacks_broadcast_and_vectors_lose_their_axis(inputs, rank):
    Kernels(graph(inputs, MATMUL, y=rank)).check()


def test_a_batch_that_is_broadcast_only_at_run_time():
    kernels = Kernels(graph("a[A,9,4] b[B,4,12]", MATMUL, y=3), dims={"A": 2, "B": 2})
    kernels.check(A=1, B=3).check(A=3, B=1)


def test_fused_matmul_transposes_batches():
    body = "y = com.microsoft.FusedMatMul<transB = 1, transBatchA = 1, alpha = 0.25>(a, b)"
    Kernels(graph("a[10,3,8] b[3,12,8]", body, y=3)).check()


def test_a_beta_of_zero_hides_nan():
    kernels = Kernels(graph("a[2,4] b[4,3] c[3]", "y = Gemm<beta = 0.0>(a, b, c)", y=2))
    kernels.check(feeds={**kernels.feeds({}), "c": np.full(3, np.nan, np.float32)})


@pytest.mark.parametrize(
    ("kind", "m", "n", "k", "turned"),
    [("float", 1, 100, 520, 0), ("float16", 3, 37, 1400, 1), ("bfloat16", 8, 40, 530, 0)],
)
def test_few_rows_get_the_thin_kernel(kind, m, n, k, turned):
    assert "multiply_thin" in Kernels(gemm(m, n, k, 0, turned), kind).check().text


def test_rows_that_are_only_typically_few():
    kernels = Kernels(graph("a[M,16] b[16,24]", MATMUL, y=2), dims={"M": 2})
    assert "multiply_thin" in kernels.text
    kernels.check(M=1).check(M=7).check(M=50)


@pytest.mark.parametrize("norm", ["LayerNormalization(x, g, g)", "RMSNormalization(x, g)"])
def test_a_norm_is_the_prologue_of_a_thin_product(norm):
    text = graph("x[1,3,72] g[72] b[72,20]", f"a = {norm}  {MATMUL}", y=3)
    assert len(Kernels(text, opset=23).check().site.region.parts) == 1


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_long_depth_is_split_within_one_launch(kind):
    body = ints(half=[8, 12]) + "p = Gemm(a, b, c)  r = Relu(p)  y, z = Split<axis = 1>(r, half)"
    kernels = Kernels(graph("a[12,4100] b[4100,20] c[20]", body, y=2, z=2), kind).check()
    ((kernel, *_),), _ = kernels.calls(kernels.feeds({}))
    assert kernel.grid[0] > 8


@pytest.mark.parametrize(("rows", "turned"), [(1, 0), (5, 1), (40, 0)])
def test_each_run_splits_the_depth_for_its_own_sizes(rows, turned):
    text = gemm("M", 16, "K", 0, turned)
    kernels = Kernels(text, "float16", {"M": rows, "K": 16384}, multiprocessors=20)
    assert "Stretch" in kernels.text
    for m, k in [(rows, 16384), (0, 512), (rows, 0), (1, 8), (7, 1000), (200, 328), (900, 256)]:
        kernels.check(M=m, K=k)


def test_the_order_in_which_blocks_finish_changes_no_bit():
    kernels = Kernels(gemm(32, 32, 2048))
    assert "Stretch" in kernels.text
    found = set()
    for number in ("{}", "(gridDim.x - 1 - {})", "(({} + 3) % gridDim.x)"):
        ((kernel, *arguments),), results = kernels.calls(kernels.feeds({}))
        text = kernels.launches[0][0].sources[0].text
        ptx = compile_ptx(text.replace("blockIdx.x", number.format("blockIdx.x")), "sm_80")
        onnxweave.emulate(replace(kernel, ptx=ptx), *arguments)
        assert np.isfinite(results["y"]).all()
        found.add(results["y"].tobytes())
    assert len(found) == 1


def test_one_kernel_has_more_stages_where_there_is_room():
    kernels = Kernels(gemm(250, 120, 968), "float16", multiprocessors=1)
    (source,) = kernels.launches[0][0].sources
    assert source.shared_bytes > 48 << 10 >= source.tight.shared_bytes
    assert source.tight.text == source.text
    kernels.check().check(tight=True)


def test_prologues_and_epilogues():
    body = """t = Transpose(u)  a = Relu(t)  b = Concat<axis = 0>(v, w)  p = MatMul(a, b)
        q = Add(p, bias)  s = Sigmoid(q)  gated = Mul(s, q)  y = Add(gated, skip)"""
    inputs = "u[24,20] v[8,36] w[16,36] bias[36] skip[20,36]"
    assert len(Kernels(graph(inputs, body, y=2, q=2)).check().site.region.parts) == 1


def test_heads_are_sliced_and_stored_transposed():
    body = ints(start=[16], end=[48], axis=[2], heads=[0, 0, 2, 8], first=[0])
    body += """p = MatMul(a, b)  q = Slice(p, first, start, axis)  r = Reshape(q, heads)
        y = Transpose<perm = [0, 2, 3, 1]>(r)  z = Slice(p, start, end, axis)"""
    kernels = Kernels(graph("a[2,S,8] b[8,50]", body, y=4, z=3), dims={"S": 12})
    kernels.check().check(S=5)


def test_products_are_stored_into_a_concat_beside_a_copy():
    body = "p = MatMul(a, b)  q = MatMul(a, c)  r = Concat<axis = 1>(p, old, q)  y = Relu(r)"
    kernels = Kernels(graph("a[10,8] b[8,12] c[8,9] old[10,5]", body, y=2)).check()
    assert len(kernels.site.region.parts) == 3
