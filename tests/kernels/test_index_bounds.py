"""Indices that follow from the sizes are refused exactly where ORT refuses them."""

import itertools
import re

import numpy as np
import pytest

from tests.helpers import assert_same, fuse, normal, stock
from tests.kernels.exact import fused_nodes, model_of

SIZES = """sx = Shape(x) n = Gather(sx, zero) sp = Shape(past) p = Gather(sp, zero)
    r = Range(zero, n, one) """
INTEGERS = {"zero": 0, "one": 1, "two": 2, "five": 5, "first": [0], "second": [1], "flat": [-1]}
WEIGHTS = {
    **{name: np.int64(number) for name, number in INTEGERS.items()},
    "buffer": np.arange(2, 22)[None],
    "fixed": np.int64([3, -5, 0]),
    "table": normal(6, 2),
    "cube": normal(6, 4, 2),
    "angles": normal(6, 1),
    "zero32": np.int32(0),
    "one32": np.int32(1),
    "start": np.float32(0),
    "step": np.float32(1),
}
ROWS = " g = Gather(table, i)"
GRID = "c = Unsqueeze(r, second) k = Range(zero, p, one) d = Sub(c, k) "
HEADS = "h = Unsqueeze(x, first) "

CASES = {
    "after the past": "e = Add(p, n) i = Range(p, e, one)" + ROWS,
    "offset and expanded": "a = Add(r, p) u = Unsqueeze(a, second) i = Expand(u, sx)" + ROWS,
    "from the end": "a = Mul(r, two) i = Neg(a)" + ROWS,
    "int32": "m = Cast<to=6>(n) i = Range(zero32, m, one32)" + ROWS,
    "floats": "m = Cast<to=1>(n) a = Range(start, m, step) i = Cast<to=7>(a)" + ROWS,
    "sliced buffer": "e = Unsqueeze(n, first) i = Slice(buffer, first, e, second)" + ROWS,
    "gathered buffer": "i = Gather<axis=1>(buffer, r)" + ROWS,
    "relative": GRID + "a = Add(d, two) i = Reshape(a, flat)" + ROWS,
    "clipped and halved": "a = Clip(r, one, five) b = Div(r, two) i = Add(a, b)" + ROWS,
    "joined": "k = Range(zero, p, one) i = Concat<axis=0>(k, first, r)" + ROWS,
    "counted ones": """e = Unsqueeze(n, first) o = ConstantOfShape<value=int64[1] {1}>(e)
        a = CumSum(o, zero) i = Sub(a, one)"""
    + ROWS,
    "places of ones": """e = Unsqueeze(n, first) o = ConstantOfShape<value=int64[1] {1}>(e)
        a = NonZero(o) b = Transpose(a) i = Squeeze(b, second)"""
    + ROWS,
    "a size": "g = Gather(x, p)",
    "constants": "g = Gather(x, fixed)",
    "another input": "g = Gather(past, r)",
    "another launch": """a = Add(r, p) v = Cast<to=1>(a) w = Hardmax(v) s = ReduceSum(w)
        t = Mul(table, s) g = Gather(t, a)""",
    "elements": "i = Unsqueeze(r, second) g = GatherElements(table, i)",
    "tuples": """a = Unsqueeze(r, second) b = Mul(a, zero) c = Add(b, p)
        i = Concat<axis=1>(a, c) g = GatherND(cube, i)""",
    "rotary": HEADS
    + """a = Sub(r, one) b = Add(a, p) i = Unsqueeze(b, first)
        g = RotaryEmbedding<num_heads=1>(h, angles, angles, i)""",
    "rotary offset": HEADS
    + "i = Unsqueeze(p, first) g = com.microsoft.RotaryEmbedding(h, i, angles, angles)",
}
TYPICAL = {name: (5, 5) if name in ("constants", "another input") else (2, 1) for name in CASES}


def feeds_for(sizes):
    return {
        f"{name}_{number}": normal(size, 2)
        for number, pair in enumerate(sizes.values())
        for name, size in zip(("x", "past"), pair, strict=True)
    }


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    """One model for all cases, each with inputs of its own."""
    own = r"\b([a-z]|sx|sp|past)\b"
    body = " ".join(
        re.sub(own, rf"\1_{number}", f"{SIZES} {text} y = Neg(g)")
        for number, text in enumerate(CASES.values())
    )
    shapes = {name: array.shape for name, array in feeds_for(TYPICAL).items()}
    inputs = ", ".join(f"float[?, 2] {name}" for name in shapes)
    model = model_of(inputs, body, [f"y_{number}" for number in range(len(CASES))], **WEIGHTS)
    return fuse(model, tmp_path_factory.mktemp("indices"), shapes=shapes)


@pytest.mark.parametrize("name", CASES)
def test_the_plan_refuses_what_ort_refuses(name, fused):
    assert f"g_{list(CASES).index(name)}" in fused_nodes(fused)
    reference, outcomes = stock(fused.original), set()
    for sizes in itertools.product((1, 3, 4, 5, 6, 7), (0, 1, 3, 4, 6, 7, 9, 10)):
        feeds = feeds_for({**TYPICAL, name: sizes})
        try:
            expected = reference.run(None, feeds)
        except Exception:
            outcomes.add("refused")
            with pytest.raises(Exception, match=r"outside its table|than its tables|empty axis"):
                fused.emulated.run(None, feeds)
        else:
            outcomes.add("ran")
            assert_same(fused.emulated.run(None, feeds), expected)
    assert outcomes == {"ran", "refused"}


def test_an_index_from_data_acts_as_on_the_cuda_provider(tmp_path):
    body = "g = Gather(table, i) y = RotaryEmbedding<num_heads=1>(x, angles, angles, i)"
    model = model_of("float[1, 2, 2] x, int64[1, 2] i", body, "gy", **WEIGHTS)
    fused = fuse(model, tmp_path)
    assert fused.groups == [{"g", "y"}]
    rows, turned = fused.emulated.run(None, {"x": (x := normal(1, 2, 2)), "i": np.int64([[6, -1]])})
    np.testing.assert_array_equal(rows[0], [[0, 0], WEIGHTS["table"][-1]])
    np.testing.assert_array_equal(turned, x)


def test_an_expand_that_only_checks_a_length_stays(tmp_path):
    body = "s = Shape(x) t = Neg(w) e = Expand(t, s) y = Abs(e)"
    fused = fuse(model_of("float[N] x, float[6] w", body, "y"), tmp_path, dims={"N": 6})
    assert fused.groups == [{"t", "e", "y"}]
    fused.check(x=normal(6), w=normal(6))
    with pytest.raises(Exception, match="cannot be broadcast"):
        fused.emulated.run(None, {"x": normal(7), "w": normal(6)})
