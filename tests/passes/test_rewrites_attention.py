"""Attention becomes MultiHeadAttention only where the two are equal on every input."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

import onnxweave
from onnxweave.attention import multi_head
from onnxweave.passes import run
from tests.helpers import fuse, parse, save
from tests.passes.attention_models import ADDED, GUARDED, PLAIN, SCALED, UNMASKED, attention, feeds
from tests.passes.rewriting import rewritten

HALF = 4e-3
BIASED = f"{SCALED}  masked = Add(scores, bias)"
WIDENED = f"{SCALED}  wide = Cast<to = 1>(scores)  masked = Add(wide, exact)"


@pytest.fixture
def at_any_cost(monkeypatch):
    """One layer alone does not repay stock ORT for the work on its mask."""
    monkeypatch.setattr(run, "_slower", lambda *_: "")


def is_rewritten(fused):
    return any(node.op_type == "MultiHeadAttention" for node in fused.model.graph.node)


@pytest.mark.parametrize(
    ("scores", "softmax", "opset"),
    [
        (ADDED, PLAIN, 11),
        (ADDED, GUARDED, 18),
        (ADDED, "w = Cast<to = 1>(masked)  r = Softmax(w)  p = Cast<to = 10>(r)", 17),
        ("a = Mul(q, half)  b = Mul(half, kt)  masked = MatMul(a, b)", PLAIN, 17),
        ("s = MatMul(q, kt)  t = Add(s, bias)  masked = Div(t, four)", PLAIN, 17),
    ],
    ids=["added mask", "NaN guard", "fp32 softmax", "no mask", "scaled mask"],
)
@pytest.mark.usefixtures("at_any_cost")
def test_each_spelling_of_attention_becomes_one_operator(tmp_path, scores, softmax, opset):
    model = attention(scores, softmax, opset=opset)
    result = rewritten(model, tmp_path)
    assert "attention" in result.kept
    assert result.operators["MultiHeadAttention"] == 1 and not result.operators["MatMul"]
    result.check(HALF, **feeds(model))


@pytest.mark.parametrize("mask", ["8", "6, 1, 8"])
@pytest.mark.usefixtures("at_any_cost")
def test_heads_may_be_folded_into_the_batch(tmp_path, mask):
    text = f"""g (float16[6, 16, 8] q, float16[6, 8, 8] k, float16[6, 8, 16] v, float16[{mask}] b)
        => (float16[6, 16, 16] y) {{
        kt = Transpose<perm = [0, 2, 1]>(k)
        s = MatMul(q, kt)  t = Add(s, b)  p = Softmax(t)  y = MatMul(p, v)
    }}"""
    result = rewritten(model := parse(text), tmp_path)
    assert result.operators["MultiHeadAttention"] == 1
    result.check(HALF, **feeds(model))


@pytest.mark.parametrize("softmax", [PLAIN, GUARDED], ids=["plain", "guarded"])
@pytest.mark.parametrize(("dtype", "keys"), [(np.float16, 24), (np.float32, 256)])
@pytest.mark.usefixtures("at_any_cost")
def test_hidden_rows_and_numbers_that_are_not_finite(tmp_path, softmax, dtype, keys):
    model = attention(BIASED, softmax, dtype, sizes=(3, 16, keys))
    fused = fuse(model, tmp_path, matmul="library")
    tolerance = HALF if dtype == np.float16 else 2e-5
    assert is_rewritten(fused)
    for name in ("x", "k", "v", "bias"):
        for special in (np.nan, np.inf, -np.inf):
            given = feeds(model)
            given["bias"][:, :, 0], given["bias"][..., :2] = -np.inf, -np.inf
            if dtype == np.float32:
                given["bias"][:, :, 2], given["bias"][:, :, 3, 5] = np.finfo(dtype).min, 3e38
            given[name][0, 0, 1, 3] = special
            fused.check(given, tolerance)


@pytest.mark.parametrize(("dtype", "keys"), [(np.float16, 24), (np.float32, 256)])
def test_a_choice_of_two_numbers_is_made_safe_without_a_launch(tmp_path, dtype, keys):
    result = rewritten(model := attention(dtype=dtype, sizes=(3, 16, keys)), tmp_path)
    assert result.operators.keys() == {"Where", "Transpose", "Reshape", "MultiHeadAttention"}
    given = feeds(model)
    given["keep"][:, :, 1], given["x"][:, 1] = False, 0
    result.check(HALF if dtype == np.float16 else 2e-5, **given)


@pytest.mark.parametrize("hidden", [-1e4, -1e9, np.finfo(np.float32).min, -np.inf, 1e5])
@pytest.mark.usefixtures("at_any_cost")
def test_an_fp32_mask_on_fp16_scores_keeps_its_range(tmp_path, hidden):
    model = attention(WIDENED, "r = Softmax(masked)  p = Cast<to = 10>(r)")
    fused, given = fuse(model, tmp_path, matmul="library"), feeds(model)
    assert is_rewritten(fused)
    given["exact"][0, :, :, :5], given["exact"][1, :, 2] = hidden, hidden
    fused.check(given, 2 * HALF)


@pytest.mark.parametrize("matmul", ["auto", "own"])
def test_scores_that_are_replaced_stay_replaced(tmp_path, matmul):
    model = parse(Path(__file__).with_name("replaced_scores.onnxtxt").read_text())
    fused, is_padding = fuse(model, tmp_path, matmul=matmul), np.arange(32) < 4
    given = feeds(model)
    given["keep"][:, :, is_padding] = False
    fused.check(given, HALF)
    for hidden in (np.nan, 60_000):
        given["keep"][:], given["k"][:, is_padding, ::64] = ~is_padding, hidden
        fused.check(given, HALF)


@pytest.mark.parametrize(
    "model",
    [
        attention(dtype=np.float32),
        attention(dtype=np.float32, sizes=(3, 8, 256)),
        attention(size=12),
        attention(UNMASKED, size=8, sizes=(65536, 1, 2)),
        attention(softmax="p = Softmax<axis = 2>(masked)"),
        attention(softmax="r = Softmax(masked)  p = Mul(r, r)"),
        attention(f"{SCALED}  t = Add(scores, bias)  masked = Add(t, bias)"),
        attention("s = MatMul(q, kt)  t = Add(s, bias)  masked = Mul(t, four)"),
        attention(
            softmax="h = Cast<to = 10>(masked)  r = Softmax(h)  p = Cast<to = 1>(r)",
            dtype=np.float32,
            sizes=(3, 16, 256),
        ),
        attention(WIDENED, "h = Cast<to = 10>(masked)  p = Softmax(h)"),
    ],
    ids=[
        *("short fp32", "few queries", "odd head size", "large batch", "other axis"),
        *("weights changed", "two masks", "mask enlarged", "scores rounded", "mask rounded"),
    ],
)
def test_what_would_not_be_one_launch_or_the_same_stays(tmp_path, model):
    result = rewritten(model, tmp_path)
    assert "attention" not in result.rewrites and result.operators["Softmax"] == 1


def test_a_wrong_rewrite_is_rejected(tmp_path, monkeypatch):
    def misread(*arguments, read=multi_head._read):
        return dataclasses.replace(read(*arguments), mask=None)

    monkeypatch.setattr(multi_head, "_read", misread)
    report = onnxweave.analyze(save(attention(), tmp_path), matmul="library")
    (rewrite,) = (item for item in report["rewrites"] if item["name"] == "attention")
    assert "could not be shown to match" in rewrite["detail"] and not rewrite["kept"]
