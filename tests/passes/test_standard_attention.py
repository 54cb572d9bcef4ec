"""ONNX's own Attention becomes one kernel of ours, with the answers that ORT gives."""

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import onnxweave
from benchmarks.launch_count import count_launches
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import assert_same, fuse, normal, parse, save, stock
from tests.passes.rewriting import rewritten

SIZES = {"B": 2, "S": 9, "L": 11}
SHAPES = {
    "q": "B,4,S,8",
    "k": "B,4,L,8",
    "v": "B,4,L,16",
    "few_k": "B,2,L,8",
    "few_v": "B,2,L,8",
    "flat_q": "B,S,32",
    "flat_k": "B,L,8",
    "flat_v": "B,L,24",
    "own": "B,4,S,8",
    "past": "B,4,5,8",
    "keep": "B,1,S,L",
    "keep_short": "S,3",
    "bias": "S,L",
    "head_bias": "4,S,L",
    "counts": "S,L",
    "ends": "B",
}
TYPES = {"keep": "bool", "keep_short": "bool", "counts": "int32", "ends": "int64"}
CAUSAL = "is_causal = 1"
CACHED = 'own, own, own, "", past, past'


def model(inputs, attributes="", opset=23, kind="float", more=0):
    names = dict.fromkeys(name for name in inputs.split(", ") if name in SHAPES)
    declared = ", ".join(f"{TYPES.get(n, kind)}[{SHAPES[n]}] {n}" for n in names)
    ranks = [3 if "flat" in inputs else 4] + [4] * (more or 2 * ("past" in inputs))
    typed = ", ".join(f"{kind}[{','.join('?' * rank)}] y{n}" for n, rank in enumerate(ranks))
    results = ", ".join(f"y{n}" for n in range(len(ranks)))
    call = f"Attention{f'<{attributes}>' if attributes else ''}({inputs})"
    return parse(f"g ({declared}) => ({typed}) {{ {results} = {call} }}", opset)


def feeds(model, dtype=np.float32, **sizes):
    found = {}
    for seed, name in enumerate(value.name for value in model.graph.input):
        shape = [int({**SIZES, **sizes}.get(d, d)) for d in SHAPES[name].split(",")]
        array = normal(*shape, dtype=dtype, seed=seed)
        found[name] = array > 0 if TYPES.get(name) == "bool" else array
    return found


def dims(model):
    used = {d.dim_param for value in model.graph.input for d in value.type.tensor_type.shape.dim}
    return {name: size for name, size in SIZES.items() if name in used}


def fused(original, folder, **options):
    result = fuse(original, folder, matmul="own", dims=dims(original), **options)
    assert not [node for node in result.model.graph.node if node.op_type in ("Attention", "MatMul")]
    return result


@pytest.mark.parametrize(
    "form",
    [
        ("q, k, v", "scale = 0.5"),
        ("q, few_k, few_v", CAUSAL, 24),
        ("flat_q, flat_k, flat_v", "q_num_heads = 4, kv_num_heads = 1"),
        ("q, k, v, keep", CAUSAL),
        ("q, few_k, few_v, head_bias", "softcap = 1.5"),
        (CACHED, CAUSAL),
        (CACHED, f"{CAUSAL}, left_window_size = 2", 25),
        ("q, k, v", "left_window_size = 1, right_window_size = 2", 25),
    ],
    ids=str,
)
def test_each_form(form, tmp_path):
    original = model(*form)
    result = fused(original, tmp_path)
    for sizes in ({}, {"B": 1, "S": 1}, {"S": 40, "L": 3}):
        result.check(feeds(original, **sizes))


@pytest.mark.parametrize("opset", [23, 25])
@pytest.mark.parametrize(("kind", "dtype"), [("float", np.float32), ("float16", np.float16)])
def test_rows_that_see_no_key(opset, kind, dtype, tmp_path):
    """The lowest number hides a key in ORT's kernel, but not in the definition that it expands."""
    original = model("q, k, v, bias", CAUSAL, opset, kind)
    given = feeds(original, dtype)
    given["q"][:, :, 2] = 0  # Or fp16 and fp32 would round its huge scores differently.
    given["bias"][1], given["bias"][2], given["bias"][3, :4] = -np.inf, np.finfo(dtype).min, -np.inf
    result = fused(original, tmp_path, static=True)
    result.check(given)
    (y,) = result.emulated.run(None, given)
    assert [bool(y[:, :, row].any()) for row in range(5)] == [True, False, opset == 25, False, True]


def test_nan_in_a_query_is_not_taken_for_a_row_without_keys(tmp_path):
    original = model("q, k, v, keep")
    given = feeds(original)
    given["keep"][:], given["q"][0, 0, 0, 0] = True, np.nan
    actual = fused(original, tmp_path).emulated.run(None, given)
    assert np.isnan(actual[0]).sum() == 16
    assert_same(actual, stock(original).run(None, given))


@pytest.mark.parametrize("opset", [23, 25])
def test_numbers_that_are_not_finite_show_where_they_do_in_ort(opset, tmp_path):
    original = model("q, k, v, bias", CAUSAL, opset)
    result = fused(original, tmp_path, static=True)
    for name, place in [("k", 0), ("k", 6), ("v", 6), ("bias", 1), ("bias", 6)]:
        for special in (np.nan, np.inf, -np.inf):
            given = feeds(original)
            given["bias"][2] = -np.inf
            given[name][(4, place) if name == "bias" else (0, 0, place, 0)] = special
            result.check(given)


def test_layers_share_the_reduction_of_their_mask(tmp_path):
    declared = "float[B,4,S,8] q, float[B,4,L,8] k, bool[B,1,S,L] keep"
    layers = "a = Attention(q, k, k, keep) y = Attention(a, k, k, keep)"
    original = parse(f"g ({declared}) => (float[B,4,S,8] y) {{ {layers} }}", 23)
    result = rewritten(original, tmp_path, matmul="own", dims=SIZES)
    assert (result.operators["Softmax"], result.operators["ReduceMax"]) == (2, 1)
    result.check(**feeds(original))


@pytest.mark.parametrize("opset", [23, 25])
def test_a_step_with_a_cache_is_one_launch_under_auto(opset, tmp_path):
    original = model(CACHED, CAUSAL, opset)
    result = fuse(original, tmp_path, dims={"B": 2, "S": 1}, static=True)
    assert "Attention" not in {node.op_type for node in result.model.graph.node}
    assert result.report["launches"]["after"] == 1
    result.check(feeds(original, S=1))


@pytest.mark.parametrize(
    "form",
    [
        ("q, k, v, keep_short", "", 25),
        ("q, k, v, counts",),
        ('q, k, v, "", "", "", ends', "", 24),
        ('q, k, k, "", past, past', CAUSAL),
        ("q, k, v", "softmax_precision = 11"),
        ("q, k, v", "scale = 0.0", 25),
        ("q, k, v", "softcap = -2.0", 25),
        ("q, k, v", "is_causal = 2"),
        (CACHED, "", 23, "float", 3),
    ],
    ids=str,
)
def test_other_forms_stay(form, tmp_path):
    original = model(*form)
    result = rewritten(original, tmp_path, matmul="own", dims=dims(original))
    assert "unfold attention" not in result.rewrites
    assert result.operators["Attention"] == 1


@pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize(
    "form",
    [
        ("flat_q, flat_q, flat_q", "q_num_heads = 4, kv_num_heads = 4"),
        ("q, k, k, keep",),
        ("q, k, k, bias", "", 24, "float16"),
        (CACHED, CAUSAL),
    ],
    ids=str,
)
def test_the_report_estimates_what_ort_launches_at_aligned_lengths(form, tmp_path):
    path, sizes = save(model(*form), tmp_path), dict.fromkeys(dims(model(*form)), 32)
    launches = onnxweave.analyze(path, dims=sizes, matmul="library")["launches"]
    assert launches["before"] == launches["after"] == count_launches(path, dims=sizes)["launches"]


def test_fp16_scores_that_fit_only_once_scaled(tmp_path):
    """A library's product rounds to fp16, as the reference evaluator does and CPU ORT does not."""
    original = model("q, k, v", "scale = 0.1", kind="float16")
    given = feeds(original, np.float16)
    given["q"][:], given["k"][:] = 100, 100
    plain = rewritten(original, tmp_path, matmul="own", dims=SIZES)
    assert plain.operators["Softmax"] == 1
    assert_same(ReferenceEvaluator(plain.model).run(None, given), stock(original).run(None, given))
