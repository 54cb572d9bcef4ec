"""Estimates under the provider's options for convolutions, held to the launch counter."""

from collections import Counter

import numpy as np
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from tests.helpers import normal, parse, save

BEST = {"prefer_nhwc": "1", "fuse_conv_bias": "1"}
MODELS = {
    "residual": """g (float[1,8,12,12] x) => (float[1,8,6,6] y, float[1,8,12,12] r) {
        a = Conv<pads = [1,1,1,1]>(x, w, b)  r = Relu(a)  c = Conv<pads = [1,1,1,1]>(r, w, b)
        s = Add(c, x)  y = MaxPool<kernel_shape = [2,2], strides = [2,2]>(s)
    }""",
    "resized": """g (float[1,8,12,12] x) => (float[1,8,400] y) {
        a = Conv(x, w, b)  u = Resize(a, , scales)  g = Sigmoid(u)
        c = Conv<pads = [1,1,1,1]>(g, w)  y = Reshape(c, flat)
    }""",
    "given last": """g (float[1,12,12,8] x) => (float[1,10,10,16] y) {
        t = Transpose<perm = [0,3,1,2]>(x)  a = Conv(t, w, b)  r = Relu(a)
        j = Concat<axis = 1>(a, r)  y = Transpose<perm = [0,2,3,1]>(j)
    }""",
}


def saved(name, folder):
    settings = {"scales": np.float32([1, 1, 2, 2]), "flat": np.array([1, 8, -1])}
    return save(parse(MODELS[name], w=normal(8, 8, 3, 3), b=normal(8), **settings), folder)


@pytest.mark.parametrize("options", [BEST, {"prefer_nhwc": "1"}])
@pytest.mark.parametrize("name", MODELS)
def test_the_launches_are_those_of_the_provider(name, options, tmp_path):
    path = saved(name, tmp_path)
    launches = onnxweave.estimate(path, provider_options=options)["launches"]
    counted = count_launches(path, provider_options=options)["launches_by_op"]
    assert Counter(launch["operator"] for launch in launches) == counted


def test_channels_last_spares_cudnn_its_change_of_layout(tmp_path):
    text = "g (float[8,64,56,56] x) => (float[8,64,54,54] y) { y = Conv(x, w) }"
    path = save(parse(text, w=normal(64, 64, 3, 3)), tmp_path)
    (first,) = onnxweave.estimate(path)["launches"]
    _, last, _ = onnxweave.estimate(path, provider_options={"prefer_nhwc": True})["launches"]
    assert last["microseconds"] < first["microseconds"]


@pytest.mark.parametrize("options", [{"prefer_nchw": "1"}, {"prefer_nhwc": "yes"}])
def test_an_unknown_option_is_refused(options, tmp_path):
    with pytest.raises(onnxweave.InvalidInput, match="provider option"):
        onnxweave.estimate(saved("residual", tmp_path), provider_options=options)
