"""Planned at one size, a model is no slower at any other."""

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.forecast.step import microseconds
from onnxweave.pipeline import planned
from tests.helpers import fuse, normal, parse, save


def weights(dtype, **shapes):
    return {
        name: normal(*s, dtype=dtype, seed=n) / 16 for n, (name, s) in enumerate(shapes.items())
    }


GATED = parse(
    """g (float16[N,256] x) => (float16[N,256] y) {
        a = MatMul(x, w)  b = MatMul(x, u)  s = Sigmoid(a)  t = Mul(a, s)  z = Mul(t, b)
        y = MatMul(z, d)
    }""",
    **weights(np.float16, w=(256, 512), u=(256, 512), d=(512, 256)),
)
MODELS = {
    "gated": GATED,
    "merged": parse(
        """g (float[N,256] x) => (float[N,256] a, float[N,64] b) {
            a = MatMul(x, w)  b = MatMul(x, u)
        }""",
        **weights(np.float32, w=(256, 256), u=(256, 64)),
    ),
    "vocabulary": parse("g (float16[N,50257] x) => (float16[N,50257] y) { y = LogSoftmax(x) }"),
}


@pytest.mark.parametrize("name", MODELS)
def test_the_gain_at_one_row_costs_nothing_at_many(name, tmp_path):
    path = save(MODELS[name], tmp_path)
    with planned(path, onnxweave.Options(dims={"N": 1})) as result:
        before, after = map(microseconds, result.steps)
        assert after < 0.9 * before
        width = result.policy.cases[0]["x"][1]
        for rows in (3, 40, 300, 3000, 20_000):
            for target in DEFAULT_TARGETS:
                before, after = map(microseconds, result.steps_at({"x": (rows, width)}, target))
                assert after <= 1.03 * before, (rows, target.name)


def test_a_softmax_is_right_in_either_branch(tmp_path):
    text = "g (float[N,4099] x) => (float[N,4099] y) { d = Div(x, t)  y = LogSoftmax(d) }"
    fused = fuse(parse(text, t=np.float32(0.7)), tmp_path)
    assert fused.report["groups"][0]["has_library_branch"]
    for rows in (0, 1, 300):
        fused.check({"x": normal(rows, 4099)})


@pytest.mark.parametrize("infer", [onnx.shape_inference.infer_shapes, lambda model: model])
def test_the_time_before_is_the_estimate_of_the_file(infer, tmp_path):
    path = save(infer(GATED), tmp_path)
    report, estimate = onnxweave.analyze(path), onnxweave.estimate(path)
    assert report["launches"]["before"] == len(estimate["launches"]) == 4
    assert report["latency"]["before_us"] == pytest.approx(estimate["microseconds"], rel=0.01)
