"""Forecasts of whole models."""

import lzma
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from onnxweave.cost.gpus import target_named
from onnxweave.forecast import optimiser
from onnxweave.forecast.timeline import Forecast
from onnxweave.model.workspace import temporary_workspace
from tests.helpers import EXAMPLE, fuse, normal, parse, save

H100 = target_named("H100")
GELU = """g (TYPE[N, 1024] x) => (TYPE[N, 1024] y) {
    d = Div(x, root)  e = Erf(d)  a = Add(e, one)  m = Mul(x, a)  y = Mul(m, half)
}"""


@pytest.fixture
def workspace():
    with temporary_workspace() as made:
        yield made


@pytest.fixture
def steps(workspace):
    return lambda model, **shapes: Forecast(model, shapes, workspace).steps(shapes, H100)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    return fuse(EXAMPLE, tmp_path_factory.mktemp("fused"))


def gelu(name, dtype):
    constants = {"root": 2**0.5, "one": 1, "half": 0.5}
    return parse(
        GELU.replace("TYPE", name), **{k: np.array(n, dtype) for k, n in constants.items()}
    )


def total(steps):
    return sum(step.time.microseconds for step in steps)


@pytest.mark.parametrize(("name", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_a_gelu_is_the_one_launch_that_ort_makes_of_it(name, dtype, steps):
    (step,) = steps(gelu(name, dtype), x=(4, 1024))
    assert (step.operator, step.nodes) == ("Gelu", ("d", "e", "a", "m", "y"))


def test_half_precision_moves_half_the_bytes(steps):
    text = "g (TYPE[N] x) => (TYPE[N] y) { y = Neg(x) }"
    narrow = steps(parse(text.replace("TYPE", "float16")), x=(1 << 24,))
    assert total(narrow) == total(steps(parse(text.replace("TYPE", "float")), x=(1 << 23,)))


def test_a_cast_gives_what_follows_its_type(steps):
    text = (
        "g (float16[N] x) => (float16[N] y) { w = Cast<to=1>(x)  e = Exp(w)  y = Cast<to=10>(e) }"
    )
    _, wide, _ = steps(parse(text), x=(1 << 24,))
    assert [wide] == steps(parse("g (float[N] x) => (float[N] e) { e = Exp(x) }"), x=(1 << 24,))


def test_a_node_that_a_rewrite_adds_is_named_for_those_that_it_replaces(steps):
    text = "g (float[2,4,8] x) => (float[2,4,8] y) { p = MatMul(x, w)  s = Add(p, b)  y = Exp(s) }"
    found = steps(parse(text, w=normal(8, 8), b=normal(8)), x=(2, 4, 8))
    assert [(s.operator, s.nodes) for s in found] == [("Gemm", ("p", "s"))] * 2 + [("Exp", ("y",))]


def test_nodes_without_a_name_of_their_own_get_a_label(steps):
    model = parse("g (float[4] x) => (float[4] y) { a = Exp(x)  b = Neg(a)  y = Abs(b) }")
    for node, name in zip(model.graph.node, ["", "twice", "twice"], strict=True):
        node.name = name
    assert [step.nodes for step in steps(model, x=(4,))] == [("Exp_0",), ("twice",), ("Abs_2",)]


def test_weights_that_ort_is_not_shown_are_still_weights(steps, monkeypatch):
    text = "g (float[N,512] x) => (float[N,512] y) { n = Neg(w)  y = MatMul(x, n) }"
    model = parse(text, w=normal(512, 512))
    shown = steps(model, x=(1, 512))
    monkeypatch.setattr(optimiser, "_LARGEST_WEIGHTS", 0)
    assert steps(model, x=(1, 512)) == shown
    assert len(shown) == 1


@pytest.mark.parametrize("operator", ["other.Thing", "Plugin", "com.microsoft.BiasAdd"])
@pytest.mark.parametrize("opset", [7, 25])
def test_sizes_pass_through_an_operator_that_the_cpu_provider_lacks(operator, opset, steps):
    text = f"""<ir_version: 9, opset_import: ["": {opset}, "com.microsoft": 1, "other": 1]>
    g (float[1,N,320] x, float[320] b) => (float[1,N,320] y) <float[1,N,320] t> {{
        a = Exp(x)  t = {operator}(a, b, a)  y = Neg(t)
    }}"""
    before, between, after = steps(parse(text), x=(1, 4096, 320), b=(320,))
    assert (between.nodes, after.time) == (("t",), before.time)


def test_the_rewrites_of_the_cuda_provider_count(steps, tmp_path):
    biases = ["2,1,1,16", "2,4,8,16", "1,1,8,16", "2,1,8,16", "16", "2,4,8,1"]
    parts = [
        f"s{n} = Add(x, b{n})  y{n} = Softmax(s{n})  g{n} = com.microsoft.QuickGelu(y{n})"
        f"  z{n} = Mul(b{n}, g{n})"
        for n in range(len(biases))
    ]
    inputs = ", ".join(f"float[{shape}] b{n}" for n, shape in enumerate(biases))
    outputs = ", ".join(f"float[2,4,8,16] z{n}" for n in range(len(biases)))
    model = parse(f"g (float[2,4,8,16] x, {inputs}) => ({outputs}) {{ {' '.join(parts)} }}")
    counted = count_launches(save(model, tmp_path))["launches_by_op"]
    assert Counter(step.operator for step in steps(model)) == counted
    assert {"BiasSoftmax", "SwiGLU", "Softmax", "Mul"} <= set(counted)


def test_a_fused_model_has_the_launches_that_the_counter_finds(fused, workspace):
    shapes, dims = {"x": (1, 48, 64)}, {"batch": 1, "sequence": 48}
    for path, fallback, library in [
        (EXAMPLE, False, None),
        (fused.path, True, None),
        (fused.path, False, onnxweave.runtime_library()),
    ]:
        found = Forecast(onnx.load(path), shapes, workspace, fallback).steps(shapes, H100)
        assert len(found) == count_launches(path, dims=dims, library=library)["launches"]
        names = {node.name for node in onnx.load(path).graph.node}
        assert {name for step in found for name in step.nodes} <= names


def test_any_size_costs_what_it_would_as_the_typical_one(fused, workspace):
    small, large = {"x": (1, 16, 64)}, {"x": (8, 2048, 64)}
    forecast = Forecast(fused.model, small, workspace)
    assert forecast.steps(large, H100) == Forecast(fused.model, large, workspace).steps(large, H100)
    assert total(forecast.steps(large, H100)) > 5 * total(forecast.steps(small, H100))


def test_fusing_does_not_move_the_floor(fused, workspace):
    for shapes in ({"x": (1, 1, 64)}, {"x": (8, 2048, 64)}):
        before, after = (Forecast(m, shapes, workspace) for m in (onnx.load(EXAMPLE), fused.model))
        assert 0 < after.floor(shapes, H100) < total(after.steps(shapes, H100))
        assert after.floor(shapes, H100) == pytest.approx(before.floor(shapes, H100), rel=0.02)


def test_the_floor_counts_inputs_and_outputs_once_and_nothing_between(workspace):
    model = parse("g (float[N] x) => (float[N] y) { a = Exp(x)  b = Neg(a)  y = Add(b, x) }")
    shapes = {"x": (1 << 28,)}
    floor = Forecast(model, shapes, workspace).floor(shapes, H100)
    assert floor == pytest.approx(2 * 4 * (1 << 28) / H100.bandwidth / 1e3)


def test_calls_count_inside_bodies(steps, tmp_path):
    text = """g (float[N,8] x, bool c) => (float[N,8] y) {
        r = If(c) <
            then_branch = t () => (float[N,8] o) { p = Exp(x)  q = Neg(p)  o = Tanh(q) },
            else_branch = e () => (float[N,8] o) { p = Abs(x)  q = Sqrt(p)  o = Sin(q) }
        >
        y = Relu(r)
    }"""
    first, second, last = steps(fuse(text, tmp_path).model, x=(1 << 22, 8), c=())
    assert (first.operator, second.operator, last.operator) == ("Fused", "Fused", "Relu")
    assert first.time.floor == second.time.floor == pytest.approx(last.time.floor)


def test_a_call_of_format_1_is_priced_by_its_function(workspace):
    stored = Path(__file__).parents[1] / "runtime" / "version_1.onnx.xz"
    model = onnx.load_from_string(lzma.decompress(stored.read_bytes()))
    shapes = {"x": (65536, 4096), "w": (4096, 16), "z": (4, 64)}
    product, parts = Forecast(model, shapes, workspace).steps(shapes, H100)
    assert product.time.floor == pytest.approx(4 * 65536 * 4096 / H100.bandwidth / 1e3, rel=0.02)
    assert parts.time.microseconds < product.time.floor < product.time.microseconds


def test_sizes_pass_through_a_reshape_whose_target_might_be_negative(steps):
    text = """g (float[N, M] x) => (float[?, ?] y) {
        s = Shape(x)  t = Sub(s, less)  cut = Slice(x, starts, t)  r = Reshape(cut, t)  y = Exp(r)
    }"""
    model = parse(text, less=np.array([0, 1]), starts=np.array([0, 0]))
    plain = parse("g (float[N, M] x) => (float[N, M] y) { y = Exp(x) }")
    assert steps(model, x=(4096, 4097))[-1:] == steps(plain, x=(4096, 4096))
