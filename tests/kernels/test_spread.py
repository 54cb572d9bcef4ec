"""Few long rows fill the GPU, and no size makes a row's kernel slower than ORT's."""

import numpy as np
import pytest

from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.cost.launch import launch_time
from onnxweave.cost.libraries import stream_time
from tests.helpers import assert_same, fuse, normal, parse, stock
from tests.kernels.exact import wrong_places
from tests.kernels.lifted import Lifted

MULTIPROCESSORS = max(gpu.multiprocessors for gpu in DEFAULT_TARGETS)
LAST = "last = Constant<value_ints = [-1]>()"
# With the launches that each takes when it is spread.
ROWS = {
    "softmax": ("a = Mul(x, x)  y = Softmax(a)", 2),
    "log softmax": ("y = LogSoftmax(x)", 2),
    "log sum exp": (f"{LAST}  y = ReduceLogSumExp(x, last)", 2),
    "arg max": ("y = ArgMax<axis = 1>(x)  z = ArgMin<axis = 1, select_last_index = 1>(x)", 2),
    "softmax spelled out": (
        f"""{LAST}  z = ReduceMax(x, last)  d = Sub(x, z)  e = Exp(d)
        s = ReduceSum(e, last)  y = Div(e, s)""",
        2,
    ),
    "norm spelled out": (
        f"""{LAST}  m = ReduceMean(x, last)  d = Sub(x, m)  q = Mul(d, d)
        v = ReduceMean(q, last)  s = Sqrt(v)  y = Div(d, s)""",
        2,
    ),
    "mean deviation": (
        f"""{LAST}  m = ReduceMean(x, last)  d = Sub(x, m)  q = Abs(d)
        s = ReduceMean(q, last)  y = Div(d, s)""",
        3,
    ),
    "variance of squared deviations": (
        f"""{LAST}  m = ReduceMean(x, last)  d = Sub(x, m)  q = Mul(d, d)
        v = ReduceMean(q, last)  e = Sub(q, v)  r = Mul(e, e)  y = ReduceMean(r, last)""",
        3,
    ),
}
TORCH_GROUP_NORM = """
    groups = Constant<value_ints = [0, 32, -1]>()  shape = Shape(a)  r = Reshape(a, groups)
    i = InstanceNormalization(r, ones, zeros)  back = Reshape(i, shape)
    m = Mul(back, scale)  n = Add(m, shift)
"""
IMAGE_NORMS = {
    "group": (
        "{T}[{C}] scale, {T}[{C}] shift",
        "n = GroupNormalization<num_groups = 32>(a, scale, shift)",
    ),
    "instance": ("{T}[{C}] scale, {T}[{C}] shift", "n = InstanceNormalization(a, scale, shift)"),
    "torch": (
        "{T}[32] ones, {T}[32] zeros, {T}[{C},1,1] scale, {T}[{C},1,1] shift",
        TORCH_GROUP_NORM,
    ),
}


def blocks(lifted, **dims):
    return [sum(work.blocks for work in launch) for launch in lifted.work(**dims)]


def check(lifted, general=False, feeds=None, **dims):
    shapes = lifted.shapes(**dims).items()
    feeds = feeds or {name: normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes)}
    results = lifted.run(feeds, general)
    for ours, theirs in zip(results, stock(lifted.model).run(None, feeds), strict=True):
        scale = min(np.abs(theirs).max(), 1)  # Probabilities are small.
        assert_same([ours / scale], [theirs / scale], 1e-4)
    return results


def image_norm(spelling, kind, shape, **dims):
    weights, body = IMAGE_NORMS[spelling]
    channels = shape.split(",")[1]
    inputs = f"{{T}}[{shape}] x, {{T}}[{shape.split(',')[0]},{{C}},1,1] time, {weights}"
    body = f"a = Add(x, time)  {body}  s = Sigmoid(n)  y = Mul(n, s)"
    return Lifted(inputs.format(T=kind, C=channels), body, **dims)


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("operator", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize("shape", ["1,50257", "1,151936", "4,32000"])
def test_a_vocabulary_fills_the_gpu(shape, operator, kind):
    lifted = Lifted(f"{kind}[{shape}] x, {kind}[1] t", f"a = Div(x, t)  y = {operator}(a)")
    first, second = blocks(lifted)
    assert first == second >= MULTIPROCESSORS


@pytest.mark.parametrize("spelling", IMAGE_NORMS)
@pytest.mark.parametrize(("kind", "shape"), [("float", "1,{},{},{}"), ("float16", "N,{},H,W")])
@pytest.mark.parametrize(("channels", "side"), [(320, 64), (128, 512)])
def test_an_image_fills_the_gpu(spelling, kind, shape, channels, side):
    lifted = image_norm(spelling, kind, shape.format(channels, side, side), N=1, H=side, W=side)
    found = blocks(lifted)
    assert len(found) <= 2 and min(found) >= MULTIPROCESSORS


@pytest.mark.parametrize("spelling", ["group", "torch"])
def test_a_group_norm_is_right_spread_or_not(spelling):
    lifted = image_norm(spelling, "float", "N,64,H,W", N=1, H=96, W=96)
    for dims, launches in [({}, 2), ({"H": 99, "W": 97}, 2), ({"N": 2, "H": 3, "W": 5}, 1)]:
        assert len(blocks(lifted, **dims)) == launches
        check(lifted, **dims)


@pytest.mark.parametrize("case", ROWS)
def test_chunks_join_to_the_result_of_the_whole_row(case):
    body, launches = ROWS[case]
    lifted = Lifted("float[N,S] x", body, N=2, S=40_000)
    assert len(blocks(lifted)) == launches and blocks(lifted)[0] >= MULTIPROCESSORS
    check(lifted)
    check(lifted, general=[True] * (launches - 1) + [False])
    check(lifted, general=[False] * (launches - 1) + [True])
    assert len(blocks(lifted, N=300, S=5)) == 1
    check(lifted, general=True, N=300, S=5)


@pytest.mark.parametrize("case", ["log softmax", "arg max", "softmax spelled out", "log sum exp"])
def test_special_values_do_not_depend_on_the_chunks(case):
    x = normal(8, 30_000)
    x[0, :20_000] = x[1] = -np.inf
    x[2, 7] = x[3, 0] = np.nan
    x[4, 9_000] = np.inf
    x[5] = np.round(x[5].clip(-2, 2))
    x[6, 100:] -= 1e4
    x[7] -= 3e38
    x[7, 5_000:] = -np.inf
    lifted = Lifted("float[8,30000] x", ROWS[case][0])
    assert len(blocks(lifted)) == 2
    ours, again = (lifted.run({"x": x}) for _ in range(2))
    assert [a.tobytes() for a in ours] == [a.tobytes() for a in again]
    # In ORT, a maximum keeps or drops a NaN by its position.
    rows = slice(None) if case == "arg max" else [0, 1, 4, 5, 6, 7]
    for mine, theirs in zip(ours, stock(lifted.model).run(None, {"x": x}), strict=True):
        assert not wrong_places(mine[rows], theirs[rows], 1e-4).any()
        assert case == "arg max" or np.isnan(mine[2:4]).all()


def test_a_variance_far_from_zero_keeps_its_digits():
    lifted = Lifted("float[1,60000] x", ROWS["norm spelled out"][0])
    x = normal(1, 60_000) + np.linspace(3000, 3004, 60_000, dtype=np.float32)
    exact = (x - x.mean(dtype=float)) / x.std(dtype=float)
    np.testing.assert_allclose(lifted.run({"x": x})[0], exact, atol=5e-4)


def test_rows_that_lie_across_memory():
    lifted = Lifted("float[S,N] x", "y = Softmax<axis = 0>(x)", S=20_000, N=5)
    assert len(blocks(lifted)) == 2 and len(blocks(lifted, S=20, N=5000)) == 1
    for dims in [{}, {"S": 19_999, "N": 3}, {"S": 20, "N": 5000}, {"S": 1, "N": 1}]:
        check(lifted, **dims)


SIZES = [(1, 150_000), (260_000, 4096), (50_000, 1), (5000, 17), (128, 128), (40, 1 << 20)]


@pytest.mark.parametrize("planned", [(128, 128), (1, 150_000), (50_000, 4), (4096, 4096)])
def test_no_size_is_estimated_slower_than_separate_operators(planned):
    lifted = Lifted("float[N,S] x", "a = Neg(x)  y = Softmax(a)", N=planned[0], S=planned[1])
    assert sum(map(len, lifted.launches)) <= (6 if planned[0] == 1 else 4)
    for rows, length in SIZES:
        launches, moved = lifted.work(N=rows, S=length), 8 * rows * length
        assert len(launches) == 1 + (length > 100_000)
        for gpu in DEFAULT_TARGETS:
            ours = sum(launch_time(launch, gpu).microseconds for launch in launches)
            # ORT holds a row of up to 1,024 in a warp. It gives a longer one a block.
            long = {"blocks": rows, "passes": 3} if length > 1024 else {}
            theirs = stream_time(moved, gpu), stream_time(moved, gpu, **long)
            assert ours <= sum(time.microseconds for time in theirs), (rows, length, gpu)


def test_pytorchs_group_norm_is_fused_and_verified(tmp_path):
    model = parse(
        f"""g (float[N,64,H,W] x, float[N,64,1,1] time) => (float[N,64,H,W] y) {{
            a = Add(x, time)  {TORCH_GROUP_NORM}  s = Sigmoid(n)  y = Mul(n, s)
        }}""",
        ones=np.ones(32, np.float32),
        zeros=np.zeros(32, np.float32),
        scale=normal(64, 1, 1),
        shift=normal(64, 1, 1, seed=1),
    )
    fused = fuse(model, tmp_path, dims={"H": 8, "W": 8})
    assert len(fused.groups) == 1 and {"a", "i", "y"} <= fused.groups[0]
    fused.check({"x": normal(1, 64, 100, 101), "time": normal(1, 64, 1, 1)}, 1e-4)
