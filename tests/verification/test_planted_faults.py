"""Verification must catch a wrong kernel, wherever it hides."""

import random

import numpy as np
import pytest

import onnxweave
from benchmarks.faults.__main__ import outcomes, subjects
from onnxweave.build import kernels as build
from onnxweave.model.choose_inputs import resolve_inputs
from onnxweave.model.workspace import Workspace
from onnxweave.verification.compare import Verdict
from onnxweave.verification.samples import other_samples, typical_sample
from tests.helpers import Fused, normal, parse, save

# The last layer multiplies the first group's result by zero, so the output cannot show its fault.
MODEL = """g (float[N,8] x) => (float[N,8] y) {
    a = Tanh(x)  b = Abs(a)  p = MatMul(b, zeros)  c = Sub(p, x)  y = Neg(c)
}"""


def optimize_with(change, folder, monkeypatch):
    compile_ptx = build.compile_ptx
    monkeypatch.setattr(
        build,
        "compile_ptx",
        lambda text, arch: compile_ptx(change(text) if "= tanh(" in text else text, arch),
    )
    path = save(parse(MODEL, zeros=np.zeros((8, 8), np.float32)), folder)
    report = onnxweave.optimize(
        path, folder / "fused.onnx", arch="sm_90", dims={"N": 5}, matmul="library"
    )
    return Fused(path, folder / "fused.onnx", report)


@pytest.mark.parametrize(
    ("change", "symptom"),
    [
        (lambda text: text.replace("= tanh(", "= sin("), "relative error"),
        (
            lambda text: text.replace("= tanh(", "= sin(") if "u64(blockIdx" in text else text,
            "relative error",
        ),
        (lambda text: text.replace("(t0 + ", "(t0 + 4 + "), "out of bounds"),
    ],
    ids=["wrong", "wrong in the general variant", "out of bounds"],
)
def test_a_faulty_group_stays_unfused_and_the_report_says_so(
    change, symptom, tmp_path, monkeypatch
):
    fused = optimize_with(change, tmp_path, monkeypatch)
    assert fused.groups == [{"c", "y"}]
    assert "failed a check" in fused.reasons["a"] and symptom in fused.reasons["a"].replace(
        "-", " "
    )
    assert fused.report["verification"]["notes"]
    fused.check(x=normal(3, 8))


def test_a_fault_outside_the_groups_writes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxweave.passes.simplify._NEUTRAL_OPERANDS", {"Add": (1, (1,))})
    path = save(
        "g (float[4] x) => (float[4] y) <float one = {1}> { a = Add(x, one)  y = Neg(a) }", tmp_path
    )
    with pytest.raises(onnxweave.Error, match="failed its check"):
        onnxweave.optimize(path, tmp_path / "fused.onnx")
    assert list(tmp_path.iterdir()) == [path]


def test_samples_have_padded_masks_valid_indices_and_another_size(tmp_path):
    text = """g (int64[B,S] ids, int64[B,"S + 1"] attention_mask) => (float[B,S] y) {
        y = Gather(table, ids)
    }"""
    graph = Workspace(tmp_path).deserialize(parse(text, table=normal(50))).graph
    inputs = resolve_inputs(graph, onnxweave.Options(dims={"S": 99}))
    first, second = typical_sample(inputs), next(other_samples(inputs))
    assert 40 < first["ids"].max() < 50
    (mask,) = first["attention_mask"]
    assert len(mask) == 100 and not mask[:25].any() and 0 < mask[25:].mean() < 1
    assert second["ids"].shape == (3, 59) and second["attention_mask"].shape == (3, 60)


def test_the_benchmark_plants_faults_and_can_see_a_miss(tmp_path, monkeypatch):
    def run():
        source, options = subjects()["independent_pair"]
        return [outcome for _, outcome in outcomes(source, options, 1, random.Random(0), tmp_path)]

    monkeypatch.setattr("benchmarks.faults.__main__.KINDS", ["sign"])
    assert set(run()) == {"caught"}
    monkeypatch.setattr("onnxweave.verification.reference.compare", lambda *_: Verdict())
    assert set(run()) == {"missed"}
