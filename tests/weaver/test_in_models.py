"""The strategy of a model's groups: what `analyze` promises, and what `optimize` takes."""

import pytest

import onnxweave
from tests.helpers import fuse, normal, parse, save

# One member computes and the other only moves bytes.
MIXED = """g (float[{0}] x, float[{0}] z) => (float[{0}] a, float[{0}] b) {{
    e = Erf(x)  f = Erf(e)  g = Erf(f)  a = Erf(g)
    r = Relu(z)  b = Mul(r, z)
}}"""
COUNT = 2**20
PRODUCTS = """g (float[512, 256] x, float[384, 256] z) => (float[512, 512] a, float[384, 512] b) {
    p = MatMul(x, v)  a = Relu(p)
    q = MatMul(z, w)  b = Relu(q)
}"""


def feeds(count):
    return {"x": normal(count), "z": normal(count, seed=1)}


def test_auto_takes_the_winner_and_analyze_promises_no_more(tmp_path):
    fused = fuse(MIXED.format(COUNT), tmp_path, target="H100")
    promise = onnxweave.analyze(fused.original, target="H100")
    (group,), (promised,) = fused.report["groups"], promise["groups"]
    times = group["strategy_us"]
    assert times == promised["strategy_us"] and "may do better" in promised["reason"]
    assert times[group["strategy"]] < 0.95 * times["partition"], group["reason"]
    assert fused.report["latency"]["after_us"] == pytest.approx(times[group["strategy"]], abs=0.01)
    assert promise["latency"]["after_us"] == pytest.approx(times["partition"], abs=0.01)
    fused.check(feeds(COUNT))


def test_small_sizes_keep_a_partition(tmp_path):
    fused = fuse(MIXED.format("N"), tmp_path, dims={"N": COUNT}, target="H100")

    def after(count, path=fused.path):
        return onnxweave.estimate(path, target="H100", dims={"N": count})["microseconds"]

    (tmp_path / "plain").mkdir()
    plain = fuse(fused.original, tmp_path / "plain", dims={"N": 4096}, target="H100")
    assert fused.report["groups"][0]["strategy"] != "partition", fused.report["groups"][0]["reason"]
    assert plain.report["groups"][0]["strategy"] == "partition"
    assert after(2 * COUNT) < 0.95 * after(2 * COUNT, plain.path)
    assert after(4096) == after(4096, plain.path)
    for count in (4096, 77, COUNT + 3):
        fused.check(feeds(count))


def test_analyze_counts_a_forced_strategy(tmp_path):
    report = onnxweave.analyze(save(MIXED.format(1024), tmp_path), strategy="sequential")
    (group,) = report["groups"]
    assert group["strategy"] == "sequential"
    assert report["latency"]["after_us"] == pytest.approx(
        group["strategy_us"]["sequential"], abs=0.01
    )
    assert group["strategy_us"]["sequential"] > group["strategy_us"]["partition"]


def test_a_forced_strategy_must_fit_the_shared_memory_of_every_target(tmp_path):
    model = save(parse(PRODUCTS, v=normal(256, 512), w=normal(256, 512, seed=1)), tmp_path)
    forced = {"matmul": "own", "strategy": "weave"}
    for report in (
        fuse(model, tmp_path, arch=["sm_75", "sm_90"], **forced).report,
        onnxweave.analyze(model, arch=["sm_75", "sm_90"], **forced),
    ):
        assert not report["groups"] and "and sm_75 has 65536" in report["summary"]
    assert onnxweave.analyze(model, arch=["sm_90"], **forced)["groups"][0]["strategy"] == "weave"
    (group,) = onnxweave.analyze(model, matmul="own")["groups"]
    assert set(group["strategy_us"]) == {"partition", "sequential"}
