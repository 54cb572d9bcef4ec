"""GridSample, ScatterND and Range of floats, in the forms that ONNX's own cases leave out."""

import itertools

import numpy as np
import pytest

from tests.helpers import assert_same, fuse, normal, planned, stock
from tests.kernels.exact import assert_exact, fused_nodes, model_of, type_name
from tests.kernels.lifted import Lifted

PADDINGS = ("zeros", "border", "reflection")
ODD = [np.nan, np.inf, -np.inf, 1e30, -1e30, 1e5, -1e5, -1, 1, 0, -0.5, 0.5, 3, -3]


def sampler(mode, padding, aligned, image="H,W", dtype=np.float32, opset=20):
    axes, kind = image.count(",") + 1, type_name(dtype)
    inputs = f"{kind}[N,2,{image}] x, {kind}[N,{'1,' * (axes - 1)}P,{axes}] g"
    form = f'mode="{mode}", padding_mode="{padding}", align_corners={aligned}'
    return Lifted(inputs, f"y = GridSample<{form}>(x, g)", opset, N=1, D=2, H=4, W=4, P=8)


@pytest.mark.parametrize(
    ("mode", "padding", "aligned", "image"),
    [
        *itertools.product(["linear", "nearest", "cubic"], PADDINGS, [0, 1], ["H,W"]),
        *(("linear", padding, n % 2, "D,H,W") for n, padding in enumerate(PADDINGS)),
        ("nearest", "reflection", 1, "D,H,W"),
    ],
)
def test_grid_sample_anywhere(mode, padding, aligned, image):
    lifted = sampler(mode, padding, aligned, image)
    reference, rng = stock(lifted.model), np.random.default_rng(0)
    for dims in [{"D": 3, "H": 4, "W": 7}, {"D": 2, "H": 1, "W": 2}, {"D": 1, "H": 5, "W": 1}]:
        shapes = lifted.shapes(N=2, P=300, **dims)
        grid = 2 * normal(*shapes["g"])
        grid[0] = np.where(
            rng.random(grid.shape[1:]) < 0.5, rng.choice(ODD, grid.shape[1:]), grid[0]
        )
        feeds = {"x": normal(*shapes["x"]), "g": grid}
        assert_same(lifted.run(feeds, general=True), reference.run(None, feeds))


@pytest.mark.parametrize(
    ("dtype", "mode", "opset"), [(np.float16, "bilinear", 16), (np.float64, "cubic", 20)]
)
def test_grid_sample_of_other_floats(dtype, mode, opset):
    lifted = sampler(mode, "zeros", 0, dtype=dtype, opset=opset)
    feeds = {name: normal(*shape, dtype=dtype) for name, shape in lifted.shapes().items()}
    assert_same(lifted.run(feeds), stock(lifted.model).run(None, feeds))


def test_a_far_coordinate_keeps_its_weight_as_on_the_cuda_provider():
    feeds = {"x": np.float32([1, 2, 3, 4]).reshape(1, 2, 1, 2)}
    feeds["g"] = np.float32([[1e9, 0], [-1e17, 0]]).reshape(1, 1, 2, 2)
    (y,) = sampler("linear", "border", 0).run(feeds)
    assert y.ravel().tolist() == [2, 1, 4, 3]


def test_a_warp_is_one_launch(tmp_path):
    body = "t = Transpose<perm=[0,2,3,1]>(flow) g = Tanh(t) s = GridSample(x, g) y = Relu(s)"
    model = model_of("float[N,3,8,8] x, float[N,2,8,8] flow", body, "y", 20)
    fused = fuse(model, tmp_path, dims={"N": 1})
    assert fused.groups == [set("tgsy")]
    fused.check(x=normal(2, 3, 8, 8), flow=normal(2, 2, 8, 8))


def scattering(reduction, dtype=np.float32):
    kind = type_name(dtype)
    inputs = f"{kind}[A,B,C] x, int64[2,3,2] i, {kind}[2,3,C] u"
    return Lifted(inputs, f'y = ScatterND<reduction="{reduction}">(x, i, u)', 18, A=3, B=4, C=8)


REPEATED = np.int64([[0, 1], [-3, 1], [2, -1], [0, -3], [1, 0], [2, 3]]).reshape(2, 3, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
@pytest.mark.parametrize("reduction", ["none", "add", "mul", "max", "min"])
def test_updates_apply_in_their_order(reduction, dtype):
    lifted = scattering(reduction, dtype)
    x, u = ((9 * normal(*shape)).astype(dtype) for shape in [(3, 4, 8), (2, 3, 8)])
    feeds = {"x": x, "i": REPEATED, "u": u}
    assert_same(lifted.run(feeds), stock(lifted.model).run(None, feeds))


def test_an_index_out_of_range_is_clamped_as_on_the_cuda_provider():
    lifted, feeds = scattering("none"), {"x": normal(3, 4, 5), "u": normal(2, 3, 5)}
    far = np.int64([[9, 1], [-9, 1], [1, 2**62], [1, -(2**63)], [1, 1], [1, 2]]).reshape(2, 3, 2)
    near = np.int64([[2, 1], [0, 1], [1, 3], [1, 0], [1, 1], [1, 2]]).reshape(2, 3, 2)
    assert_same(
        lifted.run({**feeds, "i": far}), stock(lifted.model).run(None, {**feeds, "i": near})
    )


@pytest.mark.parametrize("matmul", ["library", "own"])
def test_a_scatter_joins_its_neighbours(matmul, tmp_path):
    body = "p = MatMul(x, w) n = Neg(u) s = ScatterND(p, i, n) y = Relu(s)"
    inputs = "float[24,16] x, int64[2,1] i, float[2,16] u"
    fused = fuse(model_of(inputs, body, "y", 17, w=normal(16, 16)), tmp_path, matmul=matmul)
    assert fused_nodes(fused) >= set("nsy")
    fused.check(x=normal(24, 16), i=np.int64([[-1], [5]]), u=normal(2, 16))


@pytest.mark.parametrize("count", ["33", "N"])
def test_many_updates_stay_with_ort(count, tmp_path):
    inputs = f"float[64,4] x, int64[{count},1] i, float[{count},4] u"
    _, reasons = planned(model_of(inputs, "s = ScatterND(x, i, u) y = Neg(s)", "y", 17), tmp_path)
    assert "fixed number of updates" in reasons["s"]


def ranging(dtype, *bounds):
    """A bound of None is the length of `x`."""
    constants = {n: np.array(b, dtype) for n, b in zip("abc", bounds, strict=True) if b is not None}
    arguments = ", ".join(name if name in constants else "n" for name in "abc")
    body = f"s = Shape(x) k = Squeeze(s) n = Cast<to={11 if dtype == np.float64 else 1}>(k)"
    body += f" r = Range({arguments}) y = Neg(r)"
    return model_of("uint8[N] x", body, "y", 17, **constants)


@pytest.mark.parametrize(
    ("dtype", "bounds"),
    [(np.float32, (0, None, 1)), (np.float32, (2.5, None, 0.75)), (np.float64, (None, -1, -2))],
)
def test_a_range_of_floats_up_to_a_size(dtype, bounds, tmp_path):
    fused = fuse(ranging(dtype, *bounds), tmp_path, dims={"N": 20})
    assert fused.groups == [{"r", "y"}]
    for length in (0, 1, 3, 4, 1001):
        assert_exact(fused, {"x": np.zeros(length, np.uint8)})
    if bounds[2] == 0.75:
        with pytest.raises(Exception, match="steps would be rounded"):
            fused.emulated.run(None, {"x": np.zeros(2**22 + 1, np.uint8)})


def test_a_range_whose_steps_round_stays_with_ort(tmp_path):
    _, reasons = planned(ranging(np.float32, 0, None, 0.1), tmp_path)
    assert "round its steps" in reasons["r"]


def test_a_range_from_minus_zero_stays_with_ort(tmp_path):
    _, reasons = planned(ranging(np.float32, -0.0, None, 1), tmp_path)
    assert "starts at -0" in reasons["r"]
