"""If nothing was fused, the summary has the reason."""

import re

import pytest
from rich.console import Console

import onnxweave
from onnxweave.report.terminal import print_report
from tests.helpers import EXAMPLE, normal, parse, save

WEIGHTS = {"w": normal(512, 512), "v": normal(512, 512, seed=1)}


@pytest.mark.parametrize(
    ("nodes", "words"),
    [
        ("y = Exp(x)", ["only one launch"]),
        ("y = MatMul(x, w)", ["only one launch", "For MatMul: it stays with cuBLAS"]),
        ("p = MatMul(x, w)  r = Exp(p)  y = MatMul(r, v)", ["For MatMul x2: it stays with cuBLAS"]),
        ("h = Hardmax(x)  e = Exp(h)  y = Hardmax(e)", ["For Hardmax x2:", "no kernel"]),
    ],
)
def test_the_reason_is_the_planners(nodes, words, tmp_path):
    text = f"g (float[4096,512] x) => (float[4096,512] y) {{ {nodes} }}"
    report = onnxweave.analyze(save(parse(text, **WEIGHTS), tmp_path))
    print_report(report, console := Console(width=500, record=True))
    assert not report["groups"] and all(word in report["summary"] for word in words)
    assert report["summary"] in console.export_text() and "Exp" not in report["summary"]


def test_large_work_side_by_side_is_not_said_to_be_alone(tmp_path):
    text = """g (float[N,8192] a, float[N,8192] b) => (float[N,8192] y, float[N,8192] z) {
        y = Exp(a)  z = Neg(b)
    }"""
    report = onnxweave.analyze(save(text, tmp_path), dims={"N": 8192})
    assert not report["groups"] and "too large" in report["summary"]
    assert ["too large" in node["reason"] for node in report["skipped"]] == [True, True]


def test_one_operator_with_several_launches_is_not_nothing_to_fuse(tmp_path):
    text = "g (float[64,64] x, int64[1] axes) => (float[?,?] y) { y = ReduceL1(x, axes) }"
    report = onnxweave.analyze(save(parse(text, opset=18), tmp_path))
    assert report["launches"]["after"] > 1
    assert report["summary"].startswith("Nothing was fused. For ReduceL1: the shape of its result")


def test_a_group_has_one_name_in_the_report_the_dump_and_the_model(tmp_path):
    output, dump = tmp_path / "fused.onnx", tmp_path / "dump"
    report = onnxweave.optimize(EXAMPLE, output, arch=["sm_90"], tune_seconds=0, dump=dump)
    names = [group["name"] for group in report["groups"]]
    assert names == [f"onnxweave_group_{place}" for place in range(len(names))] != []
    (plan,) = dump.glob("*-plan.txt")
    parts = re.split(r"^(onnxweave_group_\d+):", plan.read_text(), flags=re.MULTILINE)[1:]
    assert parts[::2] == names
    for group, part in zip(report["groups"], parts[1::2], strict=True):
        assert f"kernel: {', '.join(group['members'][0])}" in part
    assert {check["subject"] for check in report["verification"]["checks"]} >= {*names}
    launches = onnxweave.estimate(output)["launches"]
    assert {launch["nodes"][0] for launch in launches if launch["operator"] == "Fused"} == {*names}
