"""The whole loop on a made-up GPU, where ORT has no CUDA provider."""

import json
import time

import pytest

import onnxweave
from onnxweave.build import compiled
from onnxweave.measure import candidates
from onnxweave.tuning import Database
from tests.helpers import fuse, normal, parse

CHAIN = """g (float[16, 1024] x) => (float[16, 1024] y) {
    r = Relu(x)
    y = Mul(r, x)
}"""
LAYER = """g (float[2, 32, 32] x) => (float[2, 32, 48] y) {
    p = MatMul(x, w)
    b = Add(p, bias)
    y = Relu(b)
}"""
DEFAULT_BLOCKS = 16


def layer(depth=32, width=48):
    text = LAYER.replace("32] x", f"{depth}] x").replace("48", str(width))
    return parse(text, w=normal(depth, width), bias=normal(width))


def blocks_launched(fused):
    """At the model's fixed size, every thread has as much to do."""
    (record,) = Database().export()
    setting = record["setting"]
    assert fused.groups == [{"r", "y"}]
    if not setting:
        return DEFAULT_BLOCKS
    return 16 * 1024 // (setting["0.threads"] * setting["0.width"] * setting["0.vectors"])


@pytest.fixture(autouse=True)
def few_candidates(monkeypatch):
    monkeypatch.setattr(candidates, "_REGISTER_CAPS", (0,))


def test_the_fastest_setting_is_found_and_shipped(machine, tmp_path):
    default = fuse(CHAIN, tmp_path).code().ptx
    machine(block_us=5)
    stages = []
    fused = fuse(CHAIN, tmp_path, tune_seconds=600, progress=stages.append)
    assert blocks_launched(fused) < DEFAULT_BLOCKS
    assert fused.code().ptx != default
    fused.check(x=normal(16, 1024))
    (record,) = Database().export()
    assert record["wins"]
    assert record["gain"] > 1.5
    assert "unfused kernels and cuBLAS" in record["rival"]
    assert len({step.fraction for step in stages if step.stage == "measure"}) > 2
    assert [step.fraction for step in stages] == sorted(step.fraction for step in stages)


def test_a_made_up_clock_never_reaches_a_report(machine, tmp_path):
    machine(launch_us=1234.5)
    report = fuse(CHAIN, tmp_path, tune_seconds=0.001).report
    assert Database().export()[0]["median_us"] == pytest.approx(1234.5)
    assert (report["tuning"]["basis"], report["tuning"]["kernels"]) == ("estimated", [])
    assert "CUDA provider needs libcublas" in report["tuning"]["statement"]
    assert "1234." not in json.dumps(report)


def test_candidates_that_crash_hang_fault_or_are_wrong_lose(machine, tmp_path, monkeypatch):
    def refusing(site, facts, setting, *others):
        if setting.get("0.width") == 2:
            raise onnxweave.Error("it does not compile")
        return compiles(site, facts, setting, *others)

    compiles = compiled.typical_call
    monkeypatch.setattr(compiled, "typical_call", refusing)
    troubles = (1, "wrong"), (2, "hang"), (4, "wrong"), (8, "wrong"), (32, "crash"), (64, "fault")
    machine(block_us=5, troubles=troubles, patience_seconds=8)
    fused = fuse(CHAIN, tmp_path, tune_seconds=600)
    assert blocks_launched(fused) == DEFAULT_BLOCKS
    assert Database().export()[0]["tried"] > 4


def test_a_default_kernel_that_crashes_is_left_out_and_reported(machine, tmp_path):
    machine(troubles=((DEFAULT_BLOCKS, "crash"),))
    model = tmp_path / "m.onnx"
    model.write_bytes(parse(CHAIN).SerializeToString())
    report = onnxweave.optimize(model, tmp_path / "f.onnx", tune_seconds=1)
    assert not report["groups"]
    assert "crashed" in report["verification"]["notes"][0]


def test_the_search_stops_at_its_time(machine, tmp_path, monkeypatch):
    now = iter(range(10**6))
    machine(block_us=5)
    for module in ("measure.tuner", "tuning.descent"):
        clock = type("Clock", (), {"monotonic": staticmethod(lambda: next(now)), "time": time.time})
        monkeypatch.setattr(f"onnxweave.{module}.time", clock)
    fuse(CHAIN, tmp_path, tune_seconds=12)
    assert 1 < Database().export()[0]["tried"] < 8


def test_a_group_that_is_no_faster_than_its_operators_goes(machine, tmp_path):
    machine(launch_us=0, block_us=0)
    fused = fuse(CHAIN, tmp_path, tune_seconds=0.001)
    assert fused.groups == []
    assert "no faster than onnxweave's own unfused kernels" in fused.reasons["r"]


@pytest.mark.parametrize(
    ("library_us", "matmul", "groups"),
    [(50, "auto", [{"p", "b", "y"}]), (-25, "auto", [{"b", "y"}]), (-25, "own", [{"p", "b", "y"}])],
)
def test_auto_takes_a_product_only_if_ours_is_faster(machine, tmp_path, library_us, matmul, groups):
    machine(library_us=library_us)
    fused = fuse(layer(), tmp_path, tune_seconds=0.001, matmul=matmul)
    assert fused.groups == groups
    fused.check(x=normal(2, 32, 32))


def test_measurements_serve_a_machine_with_no_gpu(machine, tmp_path):
    deep = layer(depth=1024, width=512)  # By the estimate, this is left to cuBLAS.
    unmeasured = fuse(deep, tmp_path)
    assert unmeasured.groups == [{"b", "y"}]
    machine(library_us=50, block_us=-0.01)
    on_gpu = fuse(deep, tmp_path, tune_seconds=4, tuning_db=tmp_path / "there").code().ptx
    Database().merge(json.loads(json.dumps(Database(tmp_path / "there").export())))

    machine(None)
    here = fuse(deep, tmp_path)
    assert (here.groups, here.code().ptx) == ([{"p", "b", "y"}], on_gpu)
    assert fuse(deep, tmp_path, arch=["sm_80"]).groups == [{"b", "y"}]
    other = layer(depth=1024, width=528)
    assert fuse(other, tmp_path).groups == [{"b", "y"}]

    # As if they came from hardware.
    later = {"is_hardware": True, "written": time.time(), "median_us": 3.25}
    Database().merge({**record, **later} for record in Database().export())
    tuning = fuse(deep, tmp_path).report["tuning"]
    assert (tuning["basis"], tuning["gpu"]) == ("measured", "Made-up GPU")
    assert [(k["median_us"], k["from_database"]) for k in tuning["kernels"]] == [(3.25, True)]
    assert "1 of 1 kernels were measured on Made-up GPU (1 by earlier jobs)" in tuning["statement"]
    assert "The whole model was not timed" in tuning["statement"]


def test_a_kernel_is_measured_again_only_with_more_time(machine, tmp_path):
    machine()
    written = []
    for seconds in (0.002, 0.001, 0.003):
        fuse(CHAIN, tmp_path, tune_seconds=seconds)
        written += (record["written"] for record in Database().export())
    assert written[0] == written[1] < written[2]
