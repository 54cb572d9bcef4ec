"""Function calls are written out as ORT would."""

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from tests.helpers import assert_same, fuse, normal, parse, save, stock

IMPORTS = 'opset_import: ["": 18, "l": 1]'
HEAD = f'<domain: "l", {IMPORTS}>'
CASES = {
    "attributes, given and by default": f"""
        {{ a = l.outer <slope = 0.5> (x)  b = l.inner(a)  y = l.bare(b) }}
        {HEAD} outer <slope> (x) => (y) {{ a = l.inner <k: float = @slope> (x)  y = Neg(a) }}
        {HEAD} inner <k: float = 0.25> (x) => (y) {{ y = LeakyRelu <alpha: float = @k> (x) }}
        {HEAD} bare <k> (x) => (y) {{ a = Neg(x)  y = Elu <alpha: float = @k> (a) }}""",
    "omitted inputs": f"""
        {{ top = Constant <value = float {{0.5}}> ()  a, n = l.f(x, "", top)  b, y = l.f(a) }}
        {HEAD} f (x, low, high) => (y, z) {{ y = Clip(x, low, high)  z = Neg(y) }}""",
    "names that bodies have too": f"""
        {{ a = l.f(x, c)  t = l.f(a, c)
           y = If (c) <then_branch = p () => (r) {{ u = Neg(t)  r = l.f(u, c) }},
                       else_branch = q () => (r) {{ r = Abs(t) }}> }}
        {HEAD} f (v, w) => (y) {{ u = Sin(v)
           y = If (w) <then_branch = p () => (s) {{ k = Exp(u)  s = Add(k, v) }},
                       else_branch = q () => (s) {{ s = Neg(u) }}> }}""",
}


def with_graph(text):
    return parse(f"<ir_version: 10, {IMPORTS}> g (float[8] x, bool c) => (float[8] y) {text}")


@pytest.mark.parametrize("name", CASES)
def test_the_result_is_that_of_ort(name, tmp_path):
    model, workspace = with_graph(CASES[name]), Workspace(tmp_path)
    plain = workspace.serialize(normalise(model, workspace))
    assert len(plain.functions) == len(model.functions)
    plain.ClearField("functions")
    for choice in (True, False):
        feeds = {"x": normal(8), "c": np.array(choice)}
        assert_same(stock(plain).run(None, feeds), stock(model).run(None, feeds))


def test_a_function_may_return_its_input(tmp_path):
    model = with_graph(
        f"{{ a, b = l.f(x)  y = Add(a, b) }} {HEAD} f (v) => (v, w) {{ w = Exp(v) }}"
    )
    workspace, x = Workspace(tmp_path), normal(8)
    (plain := workspace.serialize(normalise(model, workspace))).ClearField("functions")
    assert_same(stock(plain).run(None, {"x": x, "c": np.array(True)}), [x + np.exp(x)])


def test_the_nodes_of_two_calls_are_fused(tmp_path):
    text = f"{{ a = l.f(x)  y = l.f(a) }} {HEAD} f (x) => (y) {{ a = Sin(x)  y = Exp(a) }}"
    fused = fuse(with_graph(text), tmp_path)
    assert [len(group) for group in fused.groups] == [4]
    fused.check(x=normal(8), c=np.array(True))
    onnx.checker.check_model(fused.model)


@pytest.mark.parametrize(
    ("call", "body", "cause"),
    [("l.f(x, x)", "Neg(v)", "more inputs or outputs"), ("l.f(x)", "Neg(x)", "produces .*'x'")],
)
def test_a_broken_call_is_named(call, body, cause, tmp_path):
    model = with_graph(f"{{ y = {call} }} {HEAD} f (v) => (w) {{ w = {body} }}")
    with pytest.raises(onnxweave.InvalidInput, match=cause):
        onnxweave.analyze(save(model, tmp_path))
