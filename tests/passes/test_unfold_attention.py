"""ORT's attention operators become plain ones, and those one kernel of ours."""

import numpy as np
import pytest

import onnxweave
from tests.helpers import fuse, normal, parse, save
from tests.passes.rewriting import rewritten

SIZES = {"B": 2, "S": 9, "L": 11, "P": 3}
SHAPES = {
    "x": "B,S,16",
    "k": "B,S,16",
    "v": "B,S,24",
    "far_k": "B,L,16",
    "far_v": "B,L,24",
    "head_k": "B,2,L,8",
    "head_v": "B,2,L,8",
    "past_k": "B,2,P,8",
    "past_v": "B,2,P,8",
    "short": "B,S,16",
    "past": "2,B,2,P,8",
    "scores": "1,2,S,S",
    "keys": "B,S",
    "pairs": "B,S,S",
    "ends": "B",
}
MASKS = ("keys", "pairs", "ends")
WEIGHTS = {"w": normal(16, 48) / 4, "b": normal(48), "wide": normal(16, 56) / 4, "c": normal(56)}


def model(operator, inputs, attributes="", outputs=(3,), opset=17):
    names = inputs.replace("_,", '"",').split(", ")
    given = [n for n in names if n in SHAPES]
    declared = ", ".join(f"{'int32' if n in MASKS else 'float'}[{SHAPES[n]}] {n}" for n in given)
    results = {f"y{n}": ",".join("?" * rank) for n, rank in enumerate(outputs)}
    call = f"com.microsoft.{operator}<num_heads = 2{attributes}>({', '.join(names)})"
    typed = ", ".join(f"float[{shape}] {name}" for name, shape in results.items())
    text = f"g ({declared}) => ({typed}) {{ {', '.join(results)} = {call} }}"
    return parse(text, opset, **{name: WEIGHTS[name] for name in names if name in WEIGHTS})


def feeds(model, **sizes):
    found = {}
    for seed, name in enumerate(value.name for value in model.graph.input):
        shape = [int({**SIZES, **sizes}.get(d, d)) for d in SHAPES[name].split(",")]
        found[name] = normal(*shape, seed=seed)
        if name == "ends":
            found[name] = np.int32(range(3, 3 + shape[0]))
        elif name in MASKS:
            found[name] = np.int32((found[name] > 0) | (np.arange(shape[-1]) == 0))
    return found


CAUSAL = ", unidirectional = 1"
FORMS = [
    ("Attention", "x, w, b, keys", CAUSAL, (3,), 11),
    ("Attention", "x, wide, c, pairs, _, scores", ", qkv_hidden_sizes = [16, 16, 24], scale = 0.5"),
    ("Attention", "x, w, b, ends", ", mask_filter_value = -3.0"),
    ("Attention", "x, w, b, _, past", CAUSAL, (3, 5)),
    ("MultiHeadAttention", "x, k, v, c, keys, scores", CAUSAL),
    ("MultiHeadAttention", "x, far_k, far_v", CAUSAL),
    ("MultiHeadAttention", "x, head_k, head_v, b"),
    ("MultiHeadAttention", "x, k, short, b, _, _, past_k, past_v", CAUSAL, (3, 4, 4)),
]


@pytest.mark.parametrize("form", FORMS, ids=lambda form: f"{form[0]}({form[1]})")
def test_each_form(form, tmp_path):
    original, static = model(*form), "ends" in form[1]
    result = rewritten(original, tmp_path, matmul="own", dims=_dims(original), static=static)
    assert "unfold attention" in result.kept, result.rewrites
    assert not result.operators[form[0]]
    for sizes in [{}] if static else [{}, {"B": 1, "S": 1}]:
        result.check(**feeds(original, **sizes))


@pytest.mark.parametrize("matmul", ["auto", "library"])
def test_only_own_unfolds_the_graph(matmul, tmp_path):
    original = model(*FORMS[-1])
    result = rewritten(original, tmp_path, matmul=matmul, dims={**_dims(original), "S": 1})
    assert result.operators == {"MultiHeadAttention": 1}


def test_a_step_with_a_cache_is_one_launch(tmp_path):
    original = model(*FORMS[-1])
    fused = fuse(original, tmp_path, dims={**_dims(original), "S": 2}, static=True)
    assert fused.report["launches"]["after"] == 1
    fused.check(feeds(original, S=2))


@pytest.mark.parametrize(
    ("kind", "hidden"), [("float16", -65504), ("float", -np.inf), ("float", -3.4e38)]
)
def test_left_padding_does_not_uncover_the_future(kind, hidden, tmp_path):
    call = f'com.microsoft.MultiHeadAttention<num_heads = 2{CAUSAL}>(x, x, x, "", "", b)'
    text = f"g ({kind}[1,9,16] x, {kind}[1,2,9,9] b) => ({kind}[1,9,16] y) {{ y = {call} }}"
    result = rewritten(parse(text), tmp_path, matmul="own")
    assert "unfold attention" in result.kept, result.rewrites
    dtype = np.float16 if kind == "float16" else np.float32
    bias = np.zeros((1, 2, 9, 9), dtype)
    bias[..., :3] = hidden
    result.check(x=normal(1, 9, 16, dtype=dtype), b=bias)


@pytest.mark.parametrize("form", [FORMS[0], FORMS[-1]], ids=lambda form: form[0])
def test_an_operator_that_stays_is_not_reported_to_save_launches(form, tmp_path):
    original = model(*form)
    report = onnxweave.analyze(save(original, tmp_path), dims=_dims(original), matmul="library")
    assert report["launches"]["after"] == report["launches"]["before"] >= 6


def _dims(model):
    used = {d.dim_param for value in model.graph.input for d in value.type.tensor_type.shape.dim}
    return {name: size for name, size in SIZES.items() if name in used}
