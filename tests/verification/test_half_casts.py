"""A Cast to fp16 rounds and overflows, also where ORT's CPU provider drops it."""

import numpy as np
import pytest

from onnxweave.model.workspace import temporary_workspace
from onnxweave.verification.runner import Runner
from tests.helpers import assert_same, fuse, normal, parse, stock

HEAD = '<ir_version: 9, opset_import: ["": 17, "own": 1]> g (float[2] x) => (float[2] y)'
ROOT = "r = Sqrt(h)  y = Cast <to = 1> (r)"
FORMS = {
    "Cast": f"{{ h = Cast <to = 10> (x)  {ROOT} }}",
    "CastLike": f"<float16 like = {{0}}> {{ h = CastLike(x, like)  {ROOT} }}",
    "in a function": f"""{{ h = own.Narrow(x)  {ROOT} }}
        <domain: "own", opset_import: ["": 17]> Narrow (a) => (b) {{ b = Cast <to = 10> (a) }}""",
    "in a body": f"""<bool c = {{1}}> {{ z = If(c) <
        then_branch = a () => (float[2] w) {{ h = Cast <to = 10> (x)  {ROOT.replace("y", "w")} }},
        else_branch = b () => (float[2] q) {{ q = Neg(x) }}>  y = Identity(z) }}""",
}


def run(model, x, optimised=False):
    with temporary_workspace() as workspace:
        return Runner(model, workspace, optimised=optimised).run({"x": x})[0]


@pytest.mark.parametrize("optimised", [False, True])
@pytest.mark.parametrize("form", FORMS)
def test_the_reference_keeps_the_cast(form, optimised):
    model, x = parse(HEAD + FORMS[form]), np.array([1e6, 4], np.float32)
    assert stock(model).run(None, {"x": x})[0].tolist() == [1000, 2]
    assert run(model, x, optimised).tolist() == [np.inf, 2]


def test_a_cast_of_what_is_fp16_already_rounds_nothing():
    text = f"g (float16[1] x) => (float[1] y) {{ m = Mul(x, x)  h = Cast <to = 10> (m)  {ROOT} }}"
    assert run(parse(text), np.array([300], np.float16)).tolist() == [300]


def test_a_mask_that_overflows_in_its_cast_stays_fused(tmp_path):
    fused = fuse(
        """g (float16[N,8] x, int64[N,8] mask) => (float16[N,8] y)
        <float lowest = {-3.4e38}, float one = {1}> {
            f = Cast <to = 1> (mask)  i = Sub(one, f)  a = Mul(i, lowest)
            h = Cast <to = 10> (a)  t = Add(x, h)  y = Softmax(t) }""",
        tmp_path,
    )
    assert fused.groups == [set("fiahty")]
    x, mask = normal(2, 8, dtype=np.float16), np.array([[1] * 5 + [0] * 3, [0] * 8])
    weights = np.exp(x[0].astype(float)) * mask[0]
    expected = np.array([weights / weights.sum(), [np.nan] * 8], np.float16)
    assert_same(fused.emulated.run(None, {"x": x, "mask": mask}), [expected])
