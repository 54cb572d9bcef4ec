"""Exporters add zeros to the scores of attention that has no mask."""

import numpy as np
import pytest

from tests.helpers import normal, parse
from tests.passes.rewriting import rewritten

CHOSEN = "s = Shape(x)  e = Expand({}, s)  m = Where(e, zero, lowest)"
MASKS = {
    "stored": ("m = Identity(zeros)", True),
    "filled": ("s = Shape(x)  m = ConstantOfShape(s)", True),
    "chosen": (CHOSEN.format("all"), True),
    "hiding": (CHOSEN.format("some"), False),
    "not zero": ("m = Identity(lowest)", False),
    "wider": ("m = Identity(deeper)", False),
    "read again": ("m = Identity(zeros)  z = Neg(a)", False),
}
CONSTANTS = {
    "zeros": np.zeros((5, 5), np.float32),
    "deeper": np.zeros((2, 1, 1), np.float32),
    "zero": np.float32(0),
    "lowest": np.float32(-1e9),
    "all": np.ones((5, 5), bool),
    "some": np.tri(5, dtype=bool),
}


@pytest.mark.parametrize("name", MASKS)
def test_only_a_mask_that_changes_nothing_goes(name, tmp_path):
    mask, is_empty = MASKS[name]
    first, _, last = mask.partition("  z =")
    results = "float[?,5,5] y" + ", float[?,5,5] z" * bool(last)
    body = f"{first}  a = Add(x, m)  y = Softmax(a)  {last and 'z =' + last}"
    model = parse(f"g (float[N,5,5] x) => ({results}) {{ {body} }}", **CONSTANTS)
    result = rewritten(model, tmp_path)
    assert (result.operators == {"Softmax": 1}) == is_empty
    result.check(x=normal(2, 5, 5))
