"""Our fp32 products follow the session's `use_tf32`, and both forms are verified."""

from itertools import product

import numpy as np
import pytest

import onnxweave
from onnxweave.build import kernels
from onnxweave.options import Options
from onnxweave.pipeline import planned
from onnxweave.planner import rivals
from onnxweave.verification.whole import Original
from tests.helpers import fuse, normal, parse, save, spoiled, stock

DENSE = "g (float[M,K] x) => (float[M,N] y) { p = MatMul(x, w)  s = Add(p, b)  y = Relu(s) }"
SMALL = {"dims": {"M": 24}, "matmul": "own"}


def dense(depth=64, width=32):
    text = DENSE.replace(",K", f",{depth}").replace(",N", f",{width}")
    return parse(text, w=normal(depth, width), b=normal(width))


def error_in(fused, rows, **provider_options):
    model, feeds = spoiled(fused.model).SerializeToString(), {"x": normal(rows, 64)}
    session = onnxweave.session(model, "emulator", provider_options=provider_options)
    (actual,), (expected,) = session.run(None, feeds), stock(fused.original).run(None, feeds)
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def plans(model, folder, **options):
    with planned(save(model, folder), Options(**options)) as result:
        return [call.plan for call in result.calls]


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return fuse(dense(), tmp_path_factory.mktemp("both"), **SMALL)


@pytest.mark.parametrize("rows", [24, 9000])
def test_the_session_chooses(fused, rows):
    assert 1e-4 < error_in(fused, rows, use_tf32=1) < 1e-3
    assert error_in(fused, rows, use_tf32="0") == error_in(fused, rows) < 1e-6


def test_each_form_is_verified_at_its_own_tolerance(fused):
    again = onnxweave.verify(fused.original, fused.path, dims={"M": 24}, tf32=True)
    assert fused.report["matmul"]["tf32"] and again["passed"]
    for checks in (fused.report["verification"]["checks"], again["checks"]):
        subjects = {check["subject"] for check in checks} - {"fallback"}
        for subject, (tf32, tolerance) in product(subjects, [(False, 2e-4), (True, 1e-2)]):
            own = [c for c in checks if (c["subject"], c["tf32"]) == (subject, tf32)]
            assert {check["tolerance"] for check in own} == {tolerance}
            assert (max(check["relative_error"] for check in own) > 1e-5) == tf32


@pytest.mark.parametrize(("core", "factor"), [("ScalarCore", 1.002), ("TensorCore", 1.05)])
def test_a_fault_in_one_form_is_caught(core, factor, monkeypatch, tmp_path):
    def faulty(text, arch, compiled=kernels.compile_ptx):
        head, entry, body = text.partition('extern "C"')
        if core in body:
            body = body.replace("add(", f"{factor}f * add(")
        return compiled(head + entry + body, arch)

    monkeypatch.setattr(kernels, "compile_ptx", faulty)
    options = {"static": True, "arch": ["sm_90"], "tune_seconds": 0, **SMALL}
    report = onnxweave.optimize(save(dense(), tmp_path), tmp_path / "out.onnx", **options)
    assert not report["groups"] and "failed a check" in report["skipped"][0]["reason"]


def test_a_model_that_cannot_take_tf32_does_without(monkeypatch, tmp_path):
    def failing(self, *arguments, real=Original.check_tf32):
        return ({**c, "passed": False, "problem": "y is off"} for c in real(self, *arguments))

    monkeypatch.setattr(Original, "check_tf32", failing)
    report = fuse(dense(), tmp_path, static=True, **SMALL).report
    assert report["matmul"]["own"] == 1 and not report["matmul"]["tf32"]
    assert "never round to TF32" in report["verification"]["notes"][0]


def test_a_close_decision_may_fall_either_way_in_tf32(tmp_path):
    text = """g (float[2048,64] x) => (bool[2048,32] y) { p = MatMul(x, w)  y = Greater(p, b) }"""
    model = parse(text, w=normal(64, 32), b=normal(32))
    assert fuse(model, tmp_path, matmul="own").report["matmul"]["tf32"]


def test_no_tf32_leaves_one_form_and_other_kernels_as_they_are(tmp_path):
    (exact,), (both,) = (
        plans(dense(), tmp_path, tf32=t, static=True, **SMALL) for t in (False, True)
    )
    assert [launch.needs_tf32 for launch in both.launches()] == [True, False]
    assert both.without_tf32() == exact

    def kind(tf32):
        with planned(save(dense(), tmp_path), Options(matmul="library", tf32=tf32)) as result:
            return result.calls[0].sites[0].kind

    assert kind(False) == kind(True)


def test_a_thin_product_has_one_form(tmp_path):
    report = onnxweave.analyze(save(dense(), tmp_path), dims={"M": 2}, static=True)
    assert report["matmul"]["own"] == 1 and not report["matmul"]["tf32"]


def test_a_t4_takes_the_fp32_form(tmp_path):
    (plan,) = plans(dense(), tmp_path, **SMALL)
    assert all((launch.capability == 80) == launch.needs_tf32 for launch in plan.launches())


@pytest.mark.parametrize("static", [True, False])
def test_without_tf32_the_libraries_take_over_where_our_fp32_form_would_lose(
    static, monkeypatch, tmp_path
):
    def kinds_without_tf32():
        (plan,) = plans(dense(64, 256), tmp_path, dims={"M": 2048}, static=static, target="A100")
        assert plan.has_tf32
        return [type(step).__name__ for step in plan.without_tf32().branches[0].steps]

    assert kinds_without_tf32() == ["tuple"]
    monkeypatch.setattr(rivals, "SLACK", 0.1)
    assert kinds_without_tf32() == ["Invoke", "tuple"]


def test_an_estimate_follows_the_option_on_both_sides(fused):
    for path in (fused.original, fused.path):
        on, off = (
            onnxweave.estimate(path, provider_options={"use_tf32": n}, dims={"M": 4096})
            for n in (1, 0)
        )
        assert on["microseconds"] < off["microseconds"]
