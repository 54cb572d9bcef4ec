"""The verdict, and figures that add up."""

import pytest
from rich.console import Console

import onnxweave
from onnxweave.report.terminal import print_report
from tests.helpers import EXAMPLE, fuse, normal, parse, save


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return fuse(
        EXAMPLE, tmp_path_factory.mktemp("example"), target="h100", dims={"sequence": [64, 1]}
    )


def test_savings_add_up_to_the_headline(fused):
    report, parts = fused.report, [*fused.report["groups"], *fused.report["rewrites"]]
    launches, latency = report["launches"], report["latency"]
    assert sum(part["launches_saved"] for part in parts) == launches["before"] - launches["after"]
    assert sum(launches["saved"].values()) == launches["before"] - launches["after"] > 0
    saved = latency["before_us"] - latency["after_us"]
    assert sum(part["saved_us"] for part in parts) == pytest.approx(saved, abs=0.02)
    assert all(part["launches_saved"] >= 0 for part in parts)


def test_each_typical_size_has_its_times_and_is_verified(fused):
    latency, checks = fused.report["latency"], fused.report["verification"]["checks"]
    assert [case["shapes"]["x"][1] for case in latency["cases"]] == [64, 1]
    assert latency["cases"][0].items() <= latency.items()
    assert (latency["basis"], latency["target"]) == ("estimated", "H100")
    assert all(0 < c["floor_us"] < c["after_us"] < c["before_us"] for c in latency["cases"])
    assert {64, 1} <= {check["shapes"]["x"][1] for check in checks if check["subject"] == "model"}


def test_estimate_and_analyze_agree_with_what_was_written(fused):
    options, latency = {"target": "H100", "dims": {"sequence": [64, 1]}}, fused.report["latency"]
    for path, field in ((EXAMPLE, "before_us"), (fused.path, "after_us")):
        found = [case["microseconds"] for case in onnxweave.estimate(path, **options)["cases"]]
        assert found == pytest.approx([case[field] for case in latency["cases"]], rel=1e-3)
    promised = onnxweave.analyze(EXAMPLE, **options)
    assert promised["launches"] == fused.report["launches"]
    assert promised["latency"]["after_us"] >= latency["after_us"]


def test_the_terminal_leads_with_the_verdict(fused):
    console = Console(width=300, record=True)
    print_report(fused.report, console)
    first, _, *remaining = console.export_text().splitlines()[:5]
    assert all(word in first for word in ("becomes", "H100", "estimated", "times as fast", "floor"))
    assert [" us: " in line for line in remaining] == [True] * 3


def test_a_small_gain_is_called_so(tmp_path):
    text = """g (float[16384,2048] x, float[4] b) => (float[16384,2048] y, float[4] z) {
        y = MatMul(x, w)  n = Neg(b)  z = Exp(n)
    }"""
    latency = onnxweave.analyze(save(parse(text, w=normal(2048, 2048)), tmp_path))["latency"]
    assert latency["after_us"] < latency["before_us"] and "under 3%" in latency["verdict"]
    assert latency["remaining"][0]["what"] == "ORT's MatMul"


def test_an_option_is_advised_only_where_it_helps(tmp_path):
    text = "g (float[1024,1024] x) => (float[1024,1024] y) { p = MatMul(x, w)  y = Relu(p) }"
    path = save(parse(text, w=normal(1024, 1024)), tmp_path)
    auto, own, tf32 = (
        onnxweave.analyze(path, **options)["latency"]
        for options in ({}, {"matmul": "own", "tf32": False}, {"matmul": "own"})
    )
    assert "slower" in own["verdict"] and not auto["remaining"][0]["advice"]
    assert "--tf32" in own["remaining"][0]["advice"] and tf32["after_us"] < own["after_us"]
