"""Programmatic dependent launch is used where a made-up GPU has checked it, and found it faster."""

import pytest

from onnxweave.build import early
from onnxweave.cuda.driver import Gpu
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
    assert started(tmp_path) == {False}
    machine(early_us=7)
    assert started(tmp_path) == {True}
    record = trials()[0]
    assert (record["median_us"], record["rival_us"], record["version"]) == pytest.approx((7, 10, 1))
    machine(None)
    assert started(tmp_path) == {True}
    assert started(tmp_path, early_launch=False) == {False}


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
