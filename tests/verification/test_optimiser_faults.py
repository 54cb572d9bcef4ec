"""Graphs that ORT runs only with ORT_DISABLE_ALL: its optimiser throws on them or errs."""

from pathlib import Path

import numpy as np
import onnx
import onnxruntime as ort
import pytest

import onnxweave
from onnxweave.model import protos
from onnxweave.verification import optimiser_faults
from tests.helpers import assert_same, fuse, normal, parse, planned, save, stock

KEEPDIMS = (Path(__file__).parents[1] / "planner/cases/norm_without_keepdims.onnxtxt").read_text()
NORM = """mu = ReduceMean <axes = [-1]> ({x})  c = Sub({x}, mu)  q = Pow(c, power)
    v = ReduceMean <axes = [-1]> (q)  e = Add(v, eps)  s = Sqrt(e)  n = Div(c, s)
    t = Mul(n, w)  y = Add(t, b)"""
BOUNDS = "double low = {0.25}, double high = {1.5}"


def norm(power=2, width=8, x="x", before=""):
    return parse(
        f"""g (float[N,{width}] x) => (float[N,8] y)
        <float power = {{{power}}}, float eps = {{1e-5}}, float step = {{0.05}}>
        {{ {before} {NORM.format(x=x)} }}""",
        w=normal(8),
        b=normal(8, seed=1),
    )


FUSED = {
    "float64 Relu and Clip": parse(
        f"g (double[N,4] x) => (double[N,4] y) <{BOUNDS}> {{ r = Relu(x)  y = Clip(r, low, high) }}"
    ),
    "a norm without keepdims": parse(KEEPDIMS),
    "a scale that broadcasts outward": norm(width=1),
    "a fourth power": norm(power=4),
    "a quantised model": norm(
        power=4,
        x="d",
        before="i = QuantizeLinear(x, step)  f = DequantizeLinear(i, step)  d = Tanh(f)",
    ),
    "in a body": parse(
        f"""g (double[N,4] x, bool c) => (double[N,4] y) <{BOUNDS}> {{ y = If(c) <
            then_branch = a () => (double[N,4] p) {{ r = Relu(x)  p = Clip(r, low, high) }},
            else_branch = b () => (double[N,4] q) {{ s = Relu(x)  q = Clip(s, high, high) }}> }}"""
    ),
    "in a function": parse(
        f"""<ir_version: 9, opset_import: ["": 17, "own": 1]>
        g (double[N,4] x) => (double[N,4] y) <{BOUNDS}> {{ y = own.Bounded(x, low, high) }}
        <domain: "own", opset_import: ["": 17]>
        Bounded (x, low, high) => (y) {{ r = Relu(x)  y = Clip(r, low, high) }}"""
    ),
}


def default_level():
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return options


def feeds_for(model, size=4):
    kinds = {value.name: value.type.tensor_type for value in model.graph.input}
    return {
        name: normal(*(d.dim_value or size for d in kind.shape.dim), seed=number).astype(
            onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type)
        )
        for number, (name, kind) in enumerate(kinds.items())
    }


def assert_ort_errs(model):
    feeds = feeds_for(model)
    expected = stock(model).run(None, feeds)
    with pytest.raises(Exception, match=r"Not equal to tolerance|ONNXRuntimeError"):
        assert_same(stock(model, default_level()).run(None, feeds), expected, 1e-2)


def assert_right_by_default(fused, size=4):
    feeds = feeds_for(onnx.load(fused.original), size)
    expected = stock(fused.original).run(None, feeds)
    assert_same(onnxweave.session(fused.path, "emulator").run(None, feeds), expected, 1e-4)
    assert_same(stock(fused.path, default_level()).run(None, feeds), expected, 1e-4)


def barriers_in(model):
    return [n for n in protos.all_nodes(model) if "onnxweave_barrier" in n.output[0]]


@pytest.mark.parametrize("name", FUSED)
def test_what_ort_gets_wrong_is_fused_and_right_at_its_default_level(name, tmp_path):
    assert_ort_errs(FUSED[name])
    fused = fuse(FUSED[name], tmp_path)
    assert_right_by_default(fused)
    assert_right_by_default(fused, size=0)
    assert [reason for reason in fused.reasons.values() if "control flow" not in reason] == []
    (note,) = fused.report["verification"]["notes"]
    assert "optimiser gets the original wrong" in note
    assert b"onnxweave.barrier" not in fused.path.read_bytes()


def test_analyze_and_estimate_take_a_model_that_the_optimiser_throws_on(tmp_path):
    model = FUSED["float64 Relu and Clip"]
    assert planned(model, tmp_path) == ([{"r", "y"}], {})
    assert len(onnxweave.estimate(save(model, tmp_path))["launches"]) == 2


def test_nodes_that_stay_with_ort_are_kept_apart_too(tmp_path):
    model = parse(
        """g (float[4,4] x, float[4] v) => (float[4] y, float[4] z)
        { t = Transpose(x)  y = MatMul(t, v)  z = Einsum <equation = "ii->i"> (x) }"""
    )
    assert_ort_errs(model)
    fused = fuse(model, tmp_path, matmul="library")
    assert_right_by_default(fused)
    assert not fused.groups and len(barriers_in(fused.model)) == 1


def test_a_fault_that_only_our_own_simplifying_exposes_is_mended(tmp_path):
    model = parse(
        f"""g (double[4,4] x) => (double[4,4] y) <{BOUNDS}, int64[2] same = {{4, 4}}>
        {{ r = Relu(x)  s = Reshape(r, same)  y = Clip(s, low, high) }}"""
    )
    stock(model, default_level())
    fused = fuse(model, tmp_path)
    assert fused.groups == [{"r", "y"}]
    assert_right_by_default(fused)


def test_a_large_model_is_mended_once_it_is_fused(tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser_faults, "is_large", lambda _: True)
    assert_right_by_default(fuse(norm(power=4), tmp_path))


def test_only_the_wrong_rewrite_is_prevented(tmp_path):
    right = NORM.format(x="x").replace("power", "two").replace("y =", "h =")
    wrong = NORM.format(x="h")
    for name in ("mu", "c", "q", "v", "e", "s", "n", "t"):
        for before, after in ((" ", " ="), ("(", ","), ("(", ")"), (" ", ")")):
            wrong = f" {wrong}".replace(f"{before}{name}{after}", f"{before}{name}2{after}")
    text = f"""g (float[4,8] x) => (float[4,8] y)
        <float two = {{2}}, float power = {{4}}, float eps = {{1e-5}}> {{ {right} {wrong} }}"""
    fused = fuse(parse(text, w=normal(8), b=normal(8, seed=1)), tmp_path)
    assert_right_by_default(fused)
    assert len(barriers_in(fused.model)) == 1
    assert fused.report["launches"]["before"] < 18


def test_a_sound_model_gets_no_barrier(tmp_path):
    fused = fuse(norm(), tmp_path)
    assert not barriers_in(fused.model) and not fused.report["verification"]["notes"]


def test_fp16_is_held_against_the_rewrites_that_only_a_gpu_gives_it(tmp_path):
    text = """g (float16[4,4] x) => (float16[4,4] y) {
        q = Pow(x, two)  v = ReduceMean <axes = [-1], keepdims = 0> (q)
        e = Add(v, eps)  s = Sqrt(e)  n = Div(x, s)  y = Mul(n, w) }"""
    constants = {"two": np.float16(2), "eps": np.float16(1e-3), "w": normal(4, dtype=np.float16)}
    fused = fuse(parse(text, **{k: np.asarray(v) for k, v in constants.items()}), tmp_path)
    assert not fused.reasons and barriers_in(fused.model)


def test_verify_fails_a_model_that_is_wrong_at_the_default_level(tmp_path):
    fused = fuse(KEEPDIMS, tmp_path)
    assert onnxweave.verify(fused.original, fused.path)["passed"]
    checks = onnxweave.verify(fused.original, fused.original)["checks"]
    (problem,) = (check["problem"] for check in checks if not check["passed"])
    assert "default level" in problem


def test_nothing_is_written_if_no_barrier_helps(tmp_path, monkeypatch):
    monkeypatch.setattr(optimiser_faults.barriers, "edges", lambda _: [])
    with pytest.raises(onnxweave.Error, match="optimiser gets this model wrong"):
        fuse(KEEPDIMS, tmp_path)
    assert not (tmp_path / "fused.onnx").exists()


def in_a_branch(condition):
    return parse(
        f"""g (float[N,8] x, int64 rate) => (float[N,8] z)
        <float power = {{4}}, float eps = {{1e-5}}, int64 usual = {{16000}}, int64 many = {{99}}> {{
          {condition}
          z = If(is_usual) <then_branch = a () => (float[N,8] p) {{ p = Neg(x) }},
                            else_branch = o () => (float[N,8] y) {{ {NORM.format(x="x")} }}> }}""",
        w=normal(8),
        b=normal(8, seed=1),
    )


OTHER_RATE = {"x": normal(200, 8), "rate": np.array(8000)}


@pytest.mark.parametrize(
    ("model", "options", "feeds"),
    [
        (in_a_branch("is_usual = Equal(rate, usual)"), {}, OTHER_RATE),
        (in_a_branch("k = Size(x)  is_usual = Less(k, many)"), {}, OTHER_RATE),
        (parse(KEEPDIMS.replace("[4,4]", "[N,4]")), {"dims": {"N": 1}}, {"x": normal(4, 4)}),
        (norm(width="C"), {}, {"x": normal(2, 1)}),
    ],
    ids=["another rate", "a longer input", "a square input", "a width of 1"],
)
def test_a_fault_that_the_plain_samples_miss_is_kept_out_too(model, options, feeds, tmp_path):
    fused, expected = fuse(model, tmp_path, **options), stock(model).run(None, feeds)
    ours = onnxweave.session(fused.path, "emulator")
    for session in (ours, stock(fused.path, default_level())):
        assert_same(session.run(None, feeds), expected, 1e-4)
