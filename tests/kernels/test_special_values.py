"""Every operator that computes, on zeros of both signs, infinities, NaN and the extremes."""

import numpy as np
import pytest

from onnxweave.kernels.operators import OPERATORS, channels_last
from onnxweave.kernels.operators.base import Kind
from tests.helpers import fuse, normal, stock
from tests.kernels.exact import assert_exact, fused_nodes, model_of, type_name, wrong_places
from tests.kernels.test_elementwise import ACTIVATIONS, FLOATS, INTEGERS, LOGIC, SHIFTS

# `a` and `b` hold every pair of values. So do the rows of `p` and the windows of `q`.
OTHERS = """
    ReduceSum(p,last) ReduceSum(q,first) ReduceMean(p,last) ReduceProd(p,last) ReduceL1(p,last)
    ReduceL2(p,last) ReduceSumSquare(p,last) ReduceLogSum(p,last) ArgMax<axis=1>(p) Softmax(p)
    ArgMin<axis=1,select_last_index=1>(p) LogSoftmax(p) CumSum(p,axis) CumSum<exclusive=1>(p,axis)
    GlobalAveragePool(q) AveragePool<kernel_shape=[2]>(q) QuantizeLinear(a,high)
    LpPool<kernel_shape=[2]>(q) Clip(a) Clip(a,zero) Clip(a,nan,high) Pow(a,half) Pow(a,odd)
    RMSNormalization(p,weights) SimplifiedLayerNormalization(p,weights)
    BatchNormalization(q,unit,unit,unit,unit) InstanceNormalization(q,unit,unit)
"""
MAXIMA = "ReduceMax(p,last) ReduceMin(p,last) GlobalMaxPool(q) MaxPool<kernel_shape=[2]>(q)"
# These share their arithmetic with operators above. ORT's order of it overflows in other places.
COMPOSED = """
    LayerNormalization GroupNormalization ReduceLogSumExp com.microsoft.SkipLayerNormalization
    com.microsoft.SkipSimplifiedLayerNormalization GlobalLpPool com.microsoft.BiasAdd
    com.microsoft.GroupNorm com.microsoft.SkipGroupNorm com.microsoft.EmbedLayerNormalization
"""


def floats(dtype):
    limits = np.finfo(dtype)
    sizes = [0, limits.smallest_subnormal, limits.tiny, 0.5, 1, 2.5, 3, 20, limits.max, np.inf]
    return np.array([*sizes, *(-float(size) for size in sizes), np.nan], dtype)


def pairs(values, more=((), ())):
    grids = zip(np.meshgrid(values, values), more, strict=True)
    a, b = (np.append(grid, np.asarray(rest, values.dtype)) for grid, rest in grids)
    p = np.stack([a, b], 1)
    return {"a": a, "b": b, "p": p, "q": p[:, None]}


def run(calls, feeds, folder):
    """Each call with our result and ORT's."""
    dtype = feeds["a"].dtype
    numbers = {"low": -0.5, "high": 1, "two": 2, "zero": 0, "half": 0.5, "nan": np.nan}
    numbers |= {"weights": [1, 2], "unit": [1]}
    integers = {"first": [0], "last": [1], "axis": 1, "odd": 2**24 + 1}
    weights = {k: np.array(v, dtype) for k, v in numbers.items() if dtype.kind == "f"}
    model = model_of(
        ", ".join(f"{type_name(dtype)}{list(x.shape)} {name}" for name, x in feeds.items()),
        " ".join(f"y{n} = {call}" for n, call in enumerate(calls)),
        [f"y{n}" for n in range(len(calls))],
        **weights,
        **{name: np.int64(number) for name, number in integers.items()},
    )
    fused = fuse(model, folder)
    assert fused_nodes(fused) == {node.name for node in model.graph.node}, fused.reasons
    return zip(calls, fused.emulated.run(None, feeds), stock(model).run(None, feeds), strict=True)


def test_every_operator_that_computes_is_covered():
    calls = " ".join((FLOATS, ACTIVATIONS, INTEGERS, LOGIC, SHIFTS, OTHERS, MAXIMA, COMPOSED))
    named = {call.split("(")[0].split("<")[0] for call in calls.split()}
    assert {
        name.removeprefix(f"{channels_last.DOMAIN}.").removeprefix("Grouped")
        for name, op in OPERATORS.items()
        if op.kind in (Kind.POINTWISE, Kind.ROW)
    } <= named


@pytest.mark.parametrize("dtype", [np.float32, np.float16])
def test_floats(dtype, tmp_path):
    calls = (FLOATS + ACTIVATIONS + OTHERS).split()
    if dtype is np.float16:  # ORT has no Celu, and the others round tiny results to either zero.
        calls = [call for call in calls if not call.startswith(("Celu", "Instance", "LogSoft"))]
    feeds = pairs(floats(dtype), normal(2, 301, dtype=dtype) * 2)
    failures = []
    for call, ours, theirs in run(calls, feeds, tmp_path):
        wrong = wrong_places(ours, theirs)
        if call.startswith(("Max", "Min")):  # Of 0 and -0, ORT's choice changes with the position.
            wrong &= feeds["a"] != feeds["b"]
        if wrong.any():
            failures.append(f"{call} of {feeds['p'][np.argwhere(wrong)[:4, 0]].tolist()}")
    assert not failures


def test_integers(tmp_path):
    dtype = np.int32
    limits = np.iinfo(dtype)
    feeds = pairs(np.array([0, 1, -1, 2, -3, limits.max, limits.min, limits.min + 1], dtype))
    a, b = feeds["a"], feeds["b"]
    feeds["d"] = np.where((b == 0) | ((b == -1) & (a == limits.min)), dtype(7), b)
    calls = INTEGERS.replace("Div(a,b) Mod(a,b)", "Div(a,d) Mod(a,d)").split()
    calls += ["Neg(a)", "ReduceSum(p,last)", "ReduceMax(p,last)", "ArgMin<axis=1>(p)"]
    assert not [c for c, ours, theirs in run(calls, feeds, tmp_path) if (ours != theirs).any()]


def test_a_maximum_or_minimum_of_nan_is_nan(tmp_path):
    """ORT's CPU provider keeps or drops it by its position, the length, the axis and the type."""
    feeds = pairs(floats(np.float32))
    has_nan = np.isnan(feeds["p"]).any(1)
    for call, ours, theirs in run(MAXIMA.split(), feeds, tmp_path):
        assert np.isnan(ours[has_nan]).all(), call
        plain = ~has_nan & (feeds["p"] != -np.inf).any(
            1
        )  # Its pools may start from the lowest float.
        assert not wrong_places(ours[plain], theirs[plain], 0).any(), call


def test_an_empty_sum_is_plus_zero(tmp_path):
    body = "s = ReduceSum(x) m = ReduceMean(x)"
    fused = fuse(model_of("float[N] x", body, "sm"), tmp_path)
    assert fused.groups == [{"s", "m"}]
    for length in (0, 1, 700):
        assert_exact(fused, {"x": np.full(length, -0.0, np.float32)})


def test_only_a_neutral_operand_is_removed(tmp_path):
    kept = {"a": "Add(x, plus)", "b": "Add(plus, x)", "c": "Sub(x, minus)", "d": "Sub(plus, x)"}
    removed = {"e": "Add(minus, x)", "f": "Sub(x, plus)", "g": "Mul(one, x)", "h": "Div(x, one)"}
    # Two nodes that differ only in the sign of a zero, and a constant that NumPy folds wrongly.
    kept |= {"i": "Mul(x, plus)", "j": "Mul(x, minus)", "k": "Pow(bases, half)"}
    calls = {**kept, **removed}
    body = " ".join(
        f"{name} = {call} {name}{name} = Div({name}, x2)" for name, call in calls.items()
    )
    numbers = {"plus": 0.0, "minus": -0.0, "one": 1, "half": 0.5, "bases": floats(np.float32)}
    weights = {name: np.float32(number) for name, number in numbers.items()}
    model = model_of(
        "float[21] x, float[21] x2, int32[2] n",
        body + " m = Add(n, none) mm = Neg(m)",
        [name * 2 for name in (*calls, "m")],
        none=np.int32(0),
        **weights,
    )
    fused = fuse(model, tmp_path)
    assert {n for n, why in fused.reasons.items() if "changes nothing" in why} == {*removed, "m"}
    assert fused_nodes(fused) >= set(kept) - {"k"}
    feeds = {"x": floats(np.float32), "x2": np.ones(21, np.float32), "n": np.int32([0, -1])}
    assert_exact(fused, feeds, 1e-6)
