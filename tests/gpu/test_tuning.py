"""The tuner and `bench` with real clocks."""

import pytest

import onnxweave
from onnxweave.runtime.sessions import CUDA_PROVIDER, provider_obstacle
from onnxweave.tuning import Database
from tests.helpers import normal, parse, save

pytestmark = pytest.mark.gpu

LAYER = """g (float[128, 384] x) => (float[128, 384] y) {
    p = MatMul(x, w)
    b = Add(p, bias)
    t = Tanh(b)
    m = Mul(t, x)
    y = Sigmoid(m)
}"""


def test_kernels_and_their_rivals_are_timed(tmp_path):
    original = save(parse(LAYER, w=normal(384, 384) / 20, bias=normal(384)), tmp_path)
    database = tmp_path / "tuning.sqlite"
    report = onnxweave.optimize(original, tmp_path / "f.onnx", tune_seconds=5, tuning_db=database)
    assert not report["verification"]["notes"]
    records = Database(database).export()
    assert all(record["is_hardware"] and record["median_us"] > 0 for record in records)
    assert any(record["tried"] > 1 for record in records)
    assert any(record["wins"] for record in records), "four kernels should be slower than one"
    assert report["tuning"]["basis"] == "measured"
    if not provider_obstacle():
        rows = [row for row in report["bench"]["rows"] if row["provider"] == CUDA_PROVIDER]
        assert len(rows) == 4
        assert all(0 < row["p50_ms"] <= row["p99_ms"] for row in rows), rows
