"""A norm's scale and bias move into the weights, and its product's kernel does the rest."""

import numpy as np
import pytest

from tests.helpers import fuse, normal, parse, planned
from tests.passes.rewriting import rewritten

SPELLED = """wide = Cast<to = 1>(x)  mean = ReduceMean<axes = [-1]>(wide)  d = Sub(wide, mean)
    two = Constant<value_float = 2.0>()  epsilon = Constant<value_float = 1e-5>()
    squares = Pow(d, two)  variance = ReduceMean<axes = [-1]>(squares)
    total = Add(variance, epsilon)  deviation = Sqrt(total)  {}
    unit = Cast<to = 10>(quotient)  scaled = Mul(gain, unit)  n = Add(scaled, shift)"""
NORMS = {
    "operator": "n = LayerNormalization(x, gain, shift)",
    "rms": "n = SimplifiedLayerNormalization<epsilon = 0.25>(x, gain)",
    "divided": SPELLED.format("quotient = Div(d, deviation)"),
    "multiplied": SPELLED.format("inverse = Reciprocal(deviation)  quotient = Mul(inverse, d)"),
}
AFTER = "p = MatMul(n, w)  q = Add(c, p)  h = Relu(q)  r = MatMul(h, v)  y = Add(r, {})"


def layer(norm, residual="x", **changes):
    body = f"t = MatMul(given, first)  x = Add(t, given)  {norm}  {AFTER.format(residual)}"
    shapes = {"first": (64, 64), "w": (64, 96), "v": (96, 64), "c": (96,), "shift": (64,)}
    weights = {name: normal(*shape) / 8 for name, shape in shapes.items()}
    weights = {**weights, "gain": 1 + normal(64, seed=1) / 4, **changes}
    text = f"g (float16[1,N,64] given) => (float16[1,N,64] y) {{ {body} }}"
    return parse(text, **{name: array.astype(np.float16) for name, array in weights.items()})


@pytest.mark.parametrize("residual", ["x", "n"])
@pytest.mark.parametrize("norm", NORMS)
def test_each_spelling_leaves_a_launch_for_each_product(norm, residual, tmp_path):
    model = layer(NORMS[norm], residual)
    result = rewritten(model, tmp_path, "own", dims={"N": 32})
    assert "fold norms" in result.kept
    assert sum(len(t.dims) == 2 for t in result.model.graph.initializer) == 3
    result.check(4e-3, given=normal(1, 20, 64, dtype=np.float16))
    groups, _ = planned(model, tmp_path, matmul="own", dims={"N": 32})
    assert len(groups) == 3 and any(group > {"p", "h", "q/Add"} for group in groups)


def test_the_fused_model_is_verified(tmp_path):
    fused = fuse(layer(NORMS["operator"], "n"), tmp_path, matmul="own", dims={"N": 32})
    assert len(fused.groups) == 3 and fused.report["verification"]["passed"]


@pytest.mark.parametrize("gain", [6e4, 1e-5])
def test_weights_that_would_overflow_or_lose_digits_stay(gain, tmp_path):
    model = layer(NORMS["operator"], gain=np.full(64, gain), w=normal(64, 96))
    assert "fold norms" not in rewritten(model, tmp_path, "own", dims={"N": 32}).kept


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("<axes = [-1]>(squares)", "<axes = [1]>(squares)"),
        ("Pow(d, two)", "Pow(wide, two)"),
        ("value_float = 2.0", "value_float = 4.0"),
        ("Div(d, deviation)", "Div(deviation, d)"),
        ("Div(d, deviation)", "Div(wide, deviation)"),
    ],
)
def test_what_only_looks_like_a_norm_stays(right, wrong, tmp_path):
    model = layer(NORMS["divided"].replace(right, wrong))
    assert "fold norms" not in rewritten(model, tmp_path, "own", dims={"N": 32}).rewrites
