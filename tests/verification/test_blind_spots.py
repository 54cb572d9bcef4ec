"""Pairs of models that differ only where plain samples, or a plain norm, do not look."""

import numpy as np
import onnx
import pytest

import onnxweave
from tests.helpers import fuse, normal, parse


def verified(folder, text, right, wrong, opset=17, options=None, **weights):
    paths = [folder / "original.onnx", folder / "other.onnx"]
    for path, part in zip(paths, (right, wrong), strict=True):
        onnx.save(parse(text.replace("@", part), opset, **weights), path)
    return onnxweave.verify(*paths, **(options or {}))


def problems(result):
    assert not result["passed"]
    return " ".join(check["problem"] for check in result["checks"])


@pytest.mark.parametrize(
    ("kind", "low", "shown", "masking"),
    [
        ("float", -1e4, 0.5, "y = Where(keep, t, low)"),
        ("float", -1e4, 0.02, "m = Where(keep, zero, low)  y = Add(t, m)"),
        ("float", 1e7, 0.5, "m = Mul(x, low)  y = Where(keep, t, m)"),
        ("float16", -1e4, 0.5, "y = Where(keep, t, low)"),
        ("float16", -300, 0.5, "m = Where(keep, zero, low)  y = Add(t, m)"),
    ],
)
def test_masked_values_hide_no_error(tmp_path, kind, low, shown, masking):
    dtype = np.float32 if kind == "float" else np.float16
    keep = np.random.default_rng(0).random((16, 64)) < shown
    text = f"g ({kind}[16, 64] x) => ({kind}[16, 64] y) {{ t = @(x)  {masking} }}"
    weights = {"keep": keep, "low": dtype(low), "zero": dtype(0)}
    result = verified(tmp_path, text, "Tanh", "Neg", **weights)
    assert not result["passed"] and not result["checks"][0]["passed"]


def test_a_mask_of_floats_makes_no_noise_that_excuses_an_error(tmp_path):
    text = """g (float[4, 64] x, float[4, 64] mask) => (float[4, 64] y)
    <float one = {1}, float low = {-3e38}> {
        t = @(x)  hide = Sub(one, mask)  bias = Mul(hide, low)  s = Add(t, bias)  y = Softmax(s)
    }"""
    assert not verified(tmp_path, text, "Tanh", "Sin")["checks"][0]["passed"]


def test_large_values_may_cancel_to_small_ones(tmp_path):
    text = "g (float[256, 64] x) => (float[256, 1] y) { a = Mul(x, gain)  @ }"
    weights = {"gain": np.float32(1e6), "ones": np.ones((64, 1), np.float32), "axis": np.int64([1])}
    right, other = "s = MatMul(a, ones)  y = Relu(s)", "s = ReduceSum(a, axis)  y = Relu(s)"
    assert verified(tmp_path, text, right, other, **weights)["passed"]


NAN = "e = Exp(x)  a = Add(e, one)  n = Neg(a)  s = Sqrt(n)"


@pytest.mark.parametrize(
    ("shape", "first"),
    [("8", NAN), ("0", "s = Identity(x)"), ("N", "c = Less(x, x)  s = Compress(x, c)")],
    ids=["NaN", "empty input", "nothing selected"],
)
def test_a_reference_that_shows_nothing_verifies_nothing(tmp_path, shape, first):
    text = f"g (float[{shape}] x) => (float[M] y) <float one = {{1}}> {{ {first}  y = @(s) }}"
    result = verified(tmp_path, text, "Tanh", "Neg")
    assert not result["passed"] and not result["checks"]
    assert "output 'y' is empty, NaN or infinite on every sample" in result["unchecked"]


def test_one_output_that_shows_does_not_vouch_for_another(tmp_path):
    text = f"""g (float[8] x) => (float[8] y, float[8] z) <float one = {{1}}> {{
        {NAN}  y = @(s)  z = Sin(x)
    }}"""
    assert not verified(tmp_path, text, "Tanh", "Neg")["passed"]


def test_values_are_sought_that_give_numbers(tmp_path):
    text = "g (float[64] x) => (float[1] y) { a = Log(x)  m = ReduceMean(a)  y = @(m) }"
    assert "relative error" in problems(verified(tmp_path, text, "Tanh", "Neg"))
    assert verified(tmp_path, text, "Tanh", "Tanh")["passed"]


def test_a_group_that_never_gives_a_number_stays_unfused(tmp_path):
    text = f"g (float[8] x) => (float[8] s) <float one = {{1}}> {{ {NAN} }}"
    onnx.save(parse(text), tmp_path / "m.onnx")
    report = onnxweave.optimize(tmp_path / "m.onnx", tmp_path / "out.onnx", arch="sm_90")
    assert not report["groups"] and "NaN or infinite" in report["summary"]
    assert not report["verification"]["passed"] and report["verification"]["unchecked"]


BOUNDS = """g (float[4, 16] x) => (float[4, 16] y)
<float zero = {0}, float small = {0.001}, float six = {6}, float big = {50000}> { @ }"""


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("y = Clip(x, zero, six)", "y = Relu(x)"),
        ("y = Relu(x)", "y = Clip(x, zero, six)"),
        ("y = Clip(x, zero, big)", "y = Relu(x)"),
        ("a = Mul(x, small)  y = Min(a, six)", "y = Mul(x, small)"),
        ("a = Add(x, big)  y = Relu(a)", "y = Add(x, big)"),
        ("y = HardSigmoid<alpha = 0.001>(x)", "a = Mul(x, small)  h = Constant<value_float = 0.5>()"
         "  y = Add(a, h)"),
        ("c = Greater(x, six)  y = Where(c, zero, x)", "c = GreaterOrEqual(x, six)"
         "  y = Where(c, zero, x)"),
        ("c = IsNaN(x)  y = Where(c, zero, x)", "y = Identity(x)"),
    ],
)  # fmt: skip
def test_samples_reach_the_bounds_of_both_models(tmp_path, right, wrong):
    assert problems(verified(tmp_path, BOUNDS, right, wrong)).strip()


def test_a_bound_out_of_reach_is_unchecked(tmp_path):
    clip, relu = "a = Tanh(x)  y = Clip(a, zero, six)", "a = Tanh(x)  y = Relu(a)"
    same, different = (verified(tmp_path, BOUNDS, clip, other) for other in (clip, relu))
    line = "Clip 'y': no sample takes its input well above 6"
    assert same["passed"] and same["unchecked"] == [line]
    assert not different["passed"]
    assert different["unchecked"] == [f"{line}, and the models differ there"]


BRANCHES = """g (float[N] x, int64 mode) => (float[N] y)
<float far = {1000}, float two = {2}, int64 code = {1234}, int64 few = {5},
 int64[2] odd = {7, 11}> {
    CONDITION
    y = If(c) <
        then_branch = a () => (float[N] p) { @ },
        else_branch = b () => (float[N] q) { q = Abs(x) }
    >
}"""
NEVER = "t = Tanh(x)  m = ReduceMax<keepdims = 0>(t)  c = Greater(m, two)"


@pytest.mark.parametrize(
    ("condition", "sample"),
    [
        ("m = ReduceMin<keepdims = 0>(x)  c = Greater(m, far)", "values that reach a test"),
        ("c = Equal(mode, code)", "typical inputs"),
        ("e = Equal(mode, code)  c = Not(e)", "widely spread values"),
        ("k = Neg(mode)  m = Neg(k)  c = Equal(m, code)", "values that reach a test"),
        ("n = Size(x)  c = Equal(n, few)", "sizes that reach a test"),
        (NEVER, "a forced branch of 'y'"),
    ],
)
def test_both_branches_are_checked(tmp_path, condition, sample):
    text = BRANCHES.replace("CONDITION", condition)
    result = verified(tmp_path, text, "p = Tanh(x)", "p = Neg(x)")
    assert sample in {check["sample"] for check in result["checks"] if not check["passed"]}
    assert verified(tmp_path, text, "p = Tanh(x)", "p = Tanh(x)")["passed"]


def test_a_branch_that_cannot_run_is_unchecked(tmp_path):
    text = BRANCHES.replace("CONDITION", NEVER)
    right, wrong = (f"r = Reshape(x, odd)  s = Neg(r)  p = {op}(x, s)" for op in ("Add", "Sub"))
    right, wrong = (part.replace("Neg(r)", "ReduceSum<keepdims = 0>(r)") for part in (right, wrong))
    same, different = (verified(tmp_path, text, right, other) for other in (right, wrong))
    assert same["passed"] and "If 'y': no sample takes its then branch" in same["unchecked"]
    assert not different["passed"] and all(check["passed"] for check in different["checks"])


def test_a_fused_branch_that_no_sample_takes_is_checked(tmp_path):
    text = BRANCHES.replace("CONDITION", NEVER).replace("@", "r = Sin(x)  p = Neg(r)")
    fused = fuse(text, tmp_path)
    assert len(fused.groups) == 2
    again = onnxweave.verify(fused.original, fused.path)
    assert again["passed"] and again["unchecked"] == ["Greater 'c': no sample makes it true"]


def test_a_test_in_a_later_pass_of_a_loop_counts(tmp_path):
    text = """g (float[4] x) => (float[4] y) <int64 n = {4}, int64 late = {2}> {
        y = Loop(n, , x) <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
            on = Identity(go)  c = Greater(i, late)  t = @(v)  w = Where(c, t, v)
        }>
    }"""
    result = verified(tmp_path, text, "Tanh", "Tanh")
    assert result["passed"] and not result["unchecked"]


@pytest.mark.parametrize("rows", [1, 4])
def test_a_row_that_hides_everything_is_tried(tmp_path, rows):
    text = f"""g (float[{rows}, 32] x, bool[{rows}, 32] keep) => (float[{rows}, 32] y)
    <float zero = {{0}}, float low = {{-10000}}> {{ @  y = Softmax(s) }}"""
    replaced, added = "s = Where(keep, x, low)", "b = Where(keep, zero, low)  s = Add(x, b)"
    failed = [c for c in verified(tmp_path, text, replaced, added)["checks"] if not c["passed"]]
    assert "whole rows of a mask alike" in {check["sample"] for check in failed}


def test_an_overridable_input_must_stay_and_be_read(tmp_path):
    weights = {"w": normal(4), "frozen": normal(4)}
    text = "g (float[4] x@) => (float[4] y) { y = Add(x, w) }"
    with pytest.raises(onnxweave.Error, match=r"different overridable inputs: \['w: float'\]"):
        verified(tmp_path, text, ", float[4] w", "", **weights)
    text = "g (float[4] x, float[4] w) => (float[4] y) { y = Add(x, @) }"
    assert problems(verified(tmp_path, text, "w", "frozen", **weights)).strip()


def test_an_input_must_take_the_shapes_that_it_did(tmp_path):
    text = "g (float[@, M] x) => (float[N, M] y) { y = Neg(x) }"
    with pytest.raises(onnxweave.Error, match=r"has the shape \[-1, -1\] in the original"):
        verified(tmp_path, text, "N", "1")


@pytest.mark.parametrize(
    "start",
    [
        "a = Identity(x)  z = Neg(x)",
        "wide = Cast<to = 1>(half)  a = Add(x, wide)  z = Neg(x)",
        "a = Identity(x)  h = Cast<to = 10>(x)  m = Mul(h, half)  z = Cast<to = 1>(m)",
    ],
    ids=["unused", "only stored", "in another output"],
)
def test_fp16_elsewhere_does_not_widen_the_tolerance(tmp_path, start):
    text = f"g (float[64] x) => (float[64] y, float[64] z) {{ {start}  y = Mul(a, @) }}"
    weights = {
        "half": normal(64, dtype=np.float16),
        "two": np.float32(2),
        "near": np.float32(2.004),
    }
    first = verified(tmp_path, text, "two", "near", **weights)["checks"][0]
    assert not first["passed"] and first["tolerance"] == 2e-4


def test_a_sample_without_one_right_answer_is_not_used(tmp_path):
    """Large inputs make NaN here, which ORT's MaxPool keeps or drops by its position."""
    text = """g (float[1, 2, 16, 16] x) => (float[1, 2, 8, 8] y) <float nine = {9}> {
        a = Sub(nine, x)  r = Sqrt(a)  y = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r)
    }"""
    assert "y" in set().union(*fuse(text, tmp_path).groups)


@pytest.mark.parametrize(
    ("right", "wrong", "sample"),
    [
        ("y = LayerNormalization(x, w)", "y = LayerNormalization<epsilon = 2e-5>(x, w)", "tiny"),
        ("y = Softplus(x)", "n = Min(x, far)  y = Softplus(n)", "huge"),
    ],
)
def test_guards_for_extreme_values_are_exercised(tmp_path, right, wrong, sample):
    text = "g (float[8, 64] x) => (float[8, 64] y) <float far = {500}> { @ }"
    checks = verified(tmp_path, text, right, wrong, w=normal(64))["checks"]
    assert checks[0]["passed"]
    assert f"{sample} values" in {c["sample"] for c in checks if not c["passed"]}


@pytest.mark.parametrize("size", [1, 4, 400])
def test_both_zeros_are_tried(tmp_path, size):
    text = f"""g (float[{size}] x) => (float[{size}] y) <float zero = {{0}}> {{
        t = @  r = Reciprocal(t)  y = Atan(r)
    }}"""
    assert problems(verified(tmp_path, text, "Add(x, zero)", "Identity(x)")).strip()


def test_an_unreached_bound_needs_its_own_twin(tmp_path):
    text = BOUNDS.replace("@", "c = Clip(x, zero, six)  t = Tanh(x)  b = @  y = Add(b, c)")
    assert not verified(tmp_path, text, "Clip(t, zero, six)", "Relu(t)")["passed"]


def test_what_an_unreached_where_would_give_must_be_alike(tmp_path):
    chain = "a = @(x)  b = Sin(a)  d = Sin(b)  e = Sin(d)  f = Sin(e)  g = Sin(f)"
    text = BOUNDS.replace("@", f"t = Tanh(x)  c = Greater(t, six)  {chain}  y = Where(c, g, x)")
    assert not verified(tmp_path, text, "Neg", "Abs")["passed"]
    assert verified(tmp_path, text, "Neg", "Neg")["passed"]


def test_a_rewrite_before_an_unreached_test_is_no_difference(tmp_path):
    text = """g (float[4, 64] x) => (float[4, 64] y) <float six = {6}> {
        p = MatMul(x, u)  q = MatMul(x, w)  t = Tanh(p)  c = Greater(t, six)  y = Where(c, q, t)
    }"""
    fused = fuse(
        parse(text, u=normal(64, 64), w=normal(64, 64, seed=1)), tmp_path, matmul="library"
    )
    assert [rewrite["name"] for rewrite in fused.report["rewrites"]] == ["merge"]
    again = onnxweave.verify(fused.original, fused.path)
    assert again["passed"] and again["unchecked"]


def test_a_mask_that_the_model_makes_itself_hides_everything_once(tmp_path):
    text = """g (float[4, 32] x, int64[4, 32] ids) => (float[4, 32] y)
    <float zero = {0}, float low = {-10000}, int64 pad = {1}> {
        hide = Equal(ids, pad)  @  y = Softmax(s)
    }"""
    replaced, added = "s = Where(hide, low, x)", "b = Where(hide, low, zero)  s = Add(x, b)"
    assert problems(verified(tmp_path, text, replaced, added)).strip()


@pytest.mark.parametrize(
    ("kind", "right", "wrong"),
    [
        ("uint8", "y = Cast<to = 1>(x)", "s = Cast<to = 3>(x)  y = Cast<to = 1>(s)"),
        ("int64", "m = Mod(x, three)  y = Cast<to = 1>(m)", "m = Mod<fmod = 1>(x, three)"
         "  y = Cast<to = 1>(m)"),
        ("float", "y = Identity(x)", "y = Slice(x, start, end)"),
    ],
)  # fmt: skip
def test_integers_and_lengths_go_past_their_usual_range(tmp_path, kind, right, wrong):
    text = f"""g ({kind}[N] x) => (float[M] y)
    <int64 three = {{3}}, int64[1] start = {{0}}, int64[1] end = {{512}}> {{ @ }}"""
    assert problems(verified(tmp_path, text, right, wrong)).strip()


@pytest.mark.parametrize(
    ("output", "last"),
    [("int64[4, 5] y", "v, y = TopK(s, five)"), ("float[4, 64] y", "y = Log(s)")],
    ids=["TopK", "Log"],
)
def test_digits_that_orts_sigmoid_lacks_are_not_asked_for(tmp_path, output, last):
    text = f"""g (float[4, 64] x) => ({output}) <int64[1] five = {{5}}> {{
        a = Neg(x)  s = Sigmoid(a)  {last}
    }}"""
    assert {"a", "s"} <= fuse(text, tmp_path).groups[0]


def test_an_approximate_operator_excuses_no_gross_error(tmp_path):
    text = BOUNDS.replace("@", "s = Sigmoid(x)  a = Mul(x, s)  @")
    assert problems(verified(tmp_path, text, "y = Min(a, big)", "y = Identity(a)")).strip()


def test_tiny_probabilities_are_held_to_their_exact_values(tmp_path):
    text = """g (float[4,64] x) => (float[4,64] y) <float far = {-13}, float off = {1.05}> {
      t = Tanh(x)  a = Add(t, far)  @ }"""
    fused = fuse(text.replace("@", "y = Sigmoid(a)"), tmp_path)
    (ours,) = fused.emulated.run(None, {"x": (x := normal(4, 64))})
    np.testing.assert_allclose(ours, 1 / (1 + np.exp(13 - np.tanh(x.astype(float)))), 1e-5)
    assert not verified(tmp_path, text, "y = Sigmoid(a)", "b = Mul(a, off)  y = Sigmoid(b)")[
        "passed"
    ]


def test_models_in_the_wrong_order_are_refused(tmp_path):
    result = fuse("g (float[4] x) => (float[4] y) { a = Neg(x)  y = Exp(a) }", tmp_path)
    with pytest.raises(onnxweave.InvalidInput, match="give the original first"):
        onnxweave.verify(tmp_path / "fused.onnx", result.original)
