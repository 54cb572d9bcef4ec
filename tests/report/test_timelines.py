"""The launches before and after."""

import pytest

import onnxweave
from tests.helpers import EXAMPLE, normal, parse, save
from tests.report.consistency import assert_consistent


@pytest.mark.parametrize("options", [{}, {"precision": "fp16"}, {"static": True}])
def test_they_are_those_of_the_latency(options):
    lengths = [64] if "static" in options else [64, 1]
    report = onnxweave.analyze(EXAMPLE, target="H100", dims={"sequence": lengths}, **options)
    assert_consistent(report)
    assert [timeline["shapes"]["x"][1] for timeline in report["timelines"]] == lengths
    given = onnxweave.estimate(EXAMPLE, target="H100", dims={"sequence": 64})["launches"]
    before = report["timelines"][0]["before"]
    assert [launch["nodes"] for launch in before] == [launch["nodes"] for launch in given]


def test_a_library_branch_is_of_its_group(tmp_path):
    text = """g (float16[N,1024] x) => (float16[N,1024] y) {
        p = MatMul(x, w)  r = Relu(p)  y = Add(r, x)
    }"""
    path = save(parse(text, w=normal(1024, 1024, dtype="float16")), tmp_path)
    assert_consistent(report := onnxweave.analyze(path, target="H100", dims={"N": [1, 4096]}))
    few, many = ([(x["operator"], x["group"]) for x in t["after"]] for t in report["timelines"])
    assert few == [("Fused", "onnxweave_group_0")]
    assert "MatMul" in many[0][0] and [group for _, group in many] == ["onnxweave_group_0"] * 2


def test_a_bodys_launches_name_its_nodes(tmp_path):
    text = """g (float[N] x, bool c) => (float[N] y) {
        y = If(c) <then_branch = t () => (float[N] r) { [a] e = Exp(x)  [b] r = Neg(e) },
                   else_branch = e () => (float[N] r) { [a] r = Abs(x) }>
    }"""
    assert_consistent(report := onnxweave.analyze(save(text, tmp_path)))
    after = [(launch["operator"], launch["nodes"]) for launch in report["timelines"][0]["after"]]
    assert ("Fused", ["a", "b"]) in after and ("Abs", ["Abs_2"]) in after


def test_what_ort_expands_an_operator_into_names_that_operator(tmp_path):
    text = """g (seq(float[4]) x) => (seq(float[4]) y) {
        y = SequenceMap(x) <body = b (float[4] item) => (float[4] r) { [inner] r = Exp(item) }>
    }"""
    assert_consistent(report := onnxweave.analyze(save(text, tmp_path)))
    before = report["timelines"][0]["before"]
    assert [launch["nodes"] for launch in before if launch["operator"] == "SequenceInsert"] == [
        ["y"]
    ]


def test_what_remains_of_a_node_on_the_cpu_is_its_copies(tmp_path):
    model = save(
        parse("g (float[4, 8] x) => (float[4, 8] y) { a = Neg(x)  y = Hardmax(a) }"), tmp_path
    )
    remaining = onnxweave.analyze(model)["latency"]["remaining"]
    assert {item["what"] for item in remaining} == {"ORT's Neg", "the copies around ORT's Hardmax"}
