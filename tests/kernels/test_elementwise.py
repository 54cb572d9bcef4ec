"""Every elementwise operator against ORT. test_special_values.py runs those on floats."""

import numpy as np
import onnx
import pytest

from onnxweave.kernels.operators import OPERATORS
from onnxweave.kernels.operators.base import Kind
from tests.helpers import assert_same, fuse, normal, parse, stock

FLOATS = """
    Abs(a) Acos(a) Acosh(a) Asin(a) Asinh(a) Atan(a) Atanh(a) Ceil(a) Cos(a) Cosh(a) Erf(a) Exp(a)
    Floor(a) Log(a) Neg(a) Reciprocal(a) Relu(a) Round(a) Sigmoid(a) Sign(a) Sin(a) Sinh(a) Sqrt(a)
    Tan(a) Tanh(a) Add(a,b) Sub(a,b) Mul(a,b) Div(a,b) Pow(a,b) Max(a,b) Min(b,a) Sum(a,b,a)
    Mean(a,b,b) Mod<fmod=1>(a,b) Equal(a,b) Less(a,b) LessOrEqual(a,b) Greater(a,b)
    GreaterOrEqual(a,b) IsNaN(a) IsInf(a) IsInf<detect_negative=0>(a) Cast<to=9>(a) Cast<to=10>(a)
    Cast<to=11>(a)
"""
ACTIVATIONS = """
    Celu<alpha=2.0>(a) Elu(a) Gelu(a) Gelu<approximate="tanh">(a) HardSigmoid<alpha=0.3>(a)
    HardSwish(a) LeakyRelu<alpha=0.2>(a) Mish(a) PRelu(a,b) Selu(a) Shrink<bias=0.1>(a) Softplus(a)
    Softsign(a) Swish(a) ThresholdedRelu(a) Clip(a,low,high) Clip(a,high,low) Pow(a,two)
    com.microsoft.Gelu(a) com.microsoft.BiasGelu(a,b) com.microsoft.FastGelu(a,b)
    com.microsoft.QuickGelu(a)
"""
CASTS = "Cast<to=6>(a) Cast<to=3>(a)"
INTEGERS = """
    Abs(a) Add(a,b) Sub(a,b) Mul(a,b) Div(a,b) Mod(a,b) Max(a,b) Min(a,b) Sign(a) Equal(a,b)
    Less(a,b) BitwiseAnd(a,b) BitwiseOr(a,b) BitwiseXor(a,b) BitwiseNot(a) Cast<to=1>(a)
    Cast<to=2>(a) Cast<to=7>(a) Cast<to=9>(a)
"""
SHIFTS = 'BitShift<direction="LEFT">(a,b) BitShift<direction="RIGHT">(a,b)'
LOGIC = "Not(a) And(a,b) Or(a,b) Xor(a,b) Equal(a,b) Where(a,low,high) Cast<to=1>(a)"
CUDA_ONLY = " com.microsoft.BiasAdd"  # test_contrib.py has it.
AWKWARD = [0.0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, 20, -20, 1e-30, np.inf, -np.inf, np.nan]


def check(calls, a, b, folder):
    calls = calls.split()
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(a.dtype)).lower()
    model = parse(
        f"""g ({kind}[N] a, {kind}[N] b) => ()
        <float low = {{-0.5}}, float high = {{1}}, float two = {{2}}>
        {{ {" ".join(f"y{n} = {call}" for n, call in enumerate(calls))} }}""",
        opset=24,
    )
    model.graph.output.extend(
        onnx.helper.make_empty_tensor_value_info(f"y{n}") for n in range(len(calls))
    )
    fused = fuse(model, folder)
    assert set().union(*fused.groups) == {node.name for node in model.graph.node}, fused.reasons
    feeds = {"a": a, "b": b}
    for call, actual, expected in zip(
        calls, fused.emulated.run(None, feeds), stock(model).run(None, feeds), strict=True
    ):
        try:
            assert_same([actual], [expected])
        except AssertionError as error:
            pytest.fail(f"{call}: {error}")


def test_every_registered_operator_is_covered():
    tested = {
        call.split("(")[0].split("<")[0]
        for call in (FLOATS + ACTIVATIONS + INTEGERS + LOGIC + " " + SHIFTS + CUDA_ONLY).split()
    }
    assert tested == {
        name for name, operator in OPERATORS.items() if operator.kind is Kind.POINTWISE
    }


def test_doubles(tmp_path):
    calls = (
        "Exp(a) Log(a) Sqrt(a) Tanh(a) Sigmoid(a) Sin(a) Div(a,b) Pow(a,b) Max(a,b) Cast<to=1>(a)"
    )
    check(calls, normal(99, dtype=np.float64), normal(99, dtype=np.float64, seed=1), tmp_path)


def test_casts_to_integers(tmp_path):
    a = np.append(normal(500) * 3, np.float32(AWKWARD[:11]))
    check(CASTS, a, a, tmp_path)


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int32, np.uint32, np.int64, np.uint64])
def test_integers_over_their_whole_range(dtype, tmp_path):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)
    a, b = rng.integers(limits.min + 1, limits.max, (2, 203), dtype)
    b[::2] >>= limits.bits - 4
    check(INTEGERS, a, np.where(b == 0, 3, b).astype(dtype), tmp_path)


def test_integer_powers(tmp_path):
    check("Pow(a,b) Pow(a,two) Neg(a)", np.arange(-9, 9), np.arange(18) % 7, tmp_path)


def test_shifts(tmp_path):
    check(SHIFTS, np.arange(1000, 1032, dtype=np.uint32), np.arange(32, dtype=np.uint32), tmp_path)


def test_logic(tmp_path):
    check(LOGIC, normal(77) > 0, normal(77, seed=1) > 0, tmp_path)


def test_bfloat16_rounds_to_nearest_even(tmp_path):
    text = """g (float[N] x) => (float[N] y, bfloat16[N] z) {
        h = Cast<to = 16>(x)  y = Cast<to = 1>(h)  z = Neg(h)
    }"""
    fused = fuse(text, tmp_path)
    assert fused.groups == [{"h", "y", "z"}]
    x = np.append(normal(1000), np.float32([1 + 2**-8, 1 + 3 * 2**-8, 3.4e38, *AWKWARD]))
    expected = x.astype(onnx.helper.tensor_dtype_to_np_dtype(16)).astype(np.float32)
    np.testing.assert_array_equal(fused.emulated.run(["y"], {"x": x})[0], expected)
