"""A norm that the tiled kernel applies to its results must be as exact as one in two passes."""

import numpy as np
import pytest

import onnxweave
from onnxweave.kernels.matrix.tiles import TILES
from tests.kernels.matrix.helpers import Kernels, force_tile, graph
from tests.kernels.matrix.test_machine_code import hold

LAYER, RMS = "LayerNormalization<epsilon = 1e-12>", "RMSNormalization<epsilon = 1e-6>"


def normed(norm, rows, columns, depth, kind="float16", **given):
    body = f"n = {norm}(x, ones)  p = MatMul(n, w)  y = Add(p, c)"
    text = graph(f"x[{rows},{depth}] w[{depth},{columns}] c[{columns}]", body, y=2)
    kernels = Kernels(text, kind, opset=23, weights={"ones": np.ones(depth)}, **given)
    assert "RowNorm" in kernels.text and len(kernels.site.region.parts) == 1
    assert kernels.text.count("return Copy<") == 2
    return kernels


def check_rows(kernels, rows, depth):
    """Against NumPy in fp64: ORT's own norm in fp32 is no match for such rows."""
    feeds, rng = kernels.feeds({"M": len(rows)}), np.random.default_rng(1)
    x = np.array([mean + spread * rng.normal(size=depth) for mean, spread in rows])
    x[-1, 3] = -x[-1, 3]
    feeds["x"] = x.astype(np.float16)
    (call,), results = kernels.calls(feeds)
    onnxweave.emulate(*call)
    x, w, c = (feeds[name].astype(np.float64) for name in "xwc")
    centred = x - x.mean(1, keepdims=True)
    right = centred / np.sqrt((centred**2).mean(1, keepdims=True) + 1e-12) @ w + c
    np.testing.assert_allclose(results["y"], right, 1e-3, 1e-3 * depth**0.5)


@pytest.mark.parametrize("number", [2, 4, 7, 9, 12])
def test_tiles(number, monkeypatch):
    tile = TILES[number]
    force_tile(monkeypatch, tile)
    kernels = normed(LAYER, tile.rows, tile.columns, 208).check()
    check_rows(kernels, [(50 * (n % 3), 1) for n in range(tile.rows)], 208)
    assert not hold(kernels, {"LDGSTS", "HMMA"}, "sm_90").wasteful


@pytest.mark.parametrize(("norm", "kind"), [(RMS, "float16"), (LAYER, "bfloat16")])
def test_any_number_of_rows(norm, kind):
    kernels = normed(norm, "M", 40, 75, kind, dims={"M": 20}, multiprocessors=2)
    kernels.check(M=0).check(M=1).check().check(M=700).check(general=True)


def test_rows_that_are_far_from_zero_tiny_huge_or_constant():
    rows = [(0, 1), (3.9, 1), (4.1, 1), (300, 1), (-2000, 1), (0.01, 1e-5), (0, 1e-6), (0, 9000)]
    rows += [(0, 0), (0.1, 0), (-777, 0), (65504, 0), (50000, 100)]
    check_rows(normed(LAYER, len(rows), 48, 520), rows, 520)


def test_nan_and_infinity_stay_in_their_rows():
    kernels = normed(LAYER, 12, 16, 64)
    feeds = kernels.feeds({})
    feeds["x"][2, 5], feeds["x"][9, 60] = np.nan, np.inf
    kernels.check(feeds=feeds)
