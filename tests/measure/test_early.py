"""Programmatic dependent launch is used where a made-up GPU has checked it, and found it faster."""

import pytest

from models.decoders import Decoder, write_decoder
from onnxweave.build import early
from onnxweave.cuda.driver import Gpu
from onnxweave.measure import measurer
from onnxweave.tuning import Database
from tests.helpers import fuse

CHAIN = """g (float[8, 64] x) => (float[8, 64] y) <int64[1] axes = {0}> {
    r = Relu(x)
    s = Softmax(r)
    t = ReduceSum(s, axes)
    u = Tanh(t)
    m = Mul(u, x)
    y = Softmax(m)
}"""
OPTIONS = {"tune_seconds": 1e-6}


def started(folder, **options):
    groups = fuse(CHAIN, folder, **OPTIONS | options).report["groups"]
    assert len(groups) > 1
    return {group["starts_early"] for group in groups}


def trials():
    return [record for record in Database().export() if "early launch" in record["subject"]]


def test_a_win_is_used_and_remembered(machine, tmp_path):
    machine(early_us=7)
    assert started(tmp_path) == {True}
    record = trials()[0]
    assert (record["median_us"], record["rival_us"], record["version"]) == pytest.approx((7, 10, 1))
    machine(None)
    assert started(tmp_path) == {True}


@pytest.mark.parametrize(("arch", "wins"), [("sm_90", [False]), ("sm_80", [])])
def test_without_a_gain_or_the_hardware_it_is_not(machine, tmp_path, arch, wins):
    machine(early_us=10 if wins else 7, gpu=Gpu("Made-up GPU", arch, 4, "13.0"))
    assert started(tmp_path, arch=[arch]) == {False}
    assert {record["wins"] for record in trials()} == {*wins}


def test_a_failure_costs_only_the_early_start(machine, monkeypatch, tmp_path):
    right = early._with_early_start
    monkeypatch.setattr(
        early, "_with_early_start", lambda *a: right(*a).replace("griddepcontrol.wait;", "")
    )
    machine(early_us=7)
    assert started(tmp_path) == {False}
    assert "race on global memory" in trials()[0]["rival"]


def test_a_decoder_is_measured_with_its_counters_lengths_and_caches(
    cuda_provider, machine, monkeypatch, tmp_path
):
    race, raced = measurer.race, []
    monkeypatch.setattr(measurer, "race", lambda *a: raced.append(a[1]) or race(*a))
    machine(launch_us=8, early_us=7)
    path = write_decoder(Decoder(layers=1, inner=128, bits=4), tmp_path / "given")
    dims = {"sequence_length": 1, "total_sequence_length": 200}
    report = fuse(path, tmp_path, dims=dims, **OPTIONS).report
    assert [group["starts_early"] for group in report["groups"]] == [True] * 6
    assert all(record["wins"] for record in Database().export())
    assert {row["problem"] for row in report["bench"]["rows"]} == {
        "this is not a GPU, so it has no times"
    }
    assert raced[0][1].shares == {
        f"present.0.{n}": f"past_key_values.0.{n}" for n in ("key", "value")
    }
