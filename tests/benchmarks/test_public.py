import numpy as np
import pytest

import onnxweave
from benchmarks import public
from models.public import PublicModel
from tests.helpers import save

TEXT = "g (float[n,4] x) => (float[n,4] y) { t = Tanh(x)  y = Neg(t) }"


def judged(text, folder, **use):
    return public.judge(PublicModel("own", "model", save(text, folder), use), folder)


def test_a_model_that_is_fused_and_right_counts_as_optimised(tmp_path):
    assert judged(TEXT, tmp_path) == public.Outcome(public.OPTIMISED, groups=1)


def test_inputs_that_ort_refuses_do_not_count(tmp_path):
    assert judged(TEXT, tmp_path, x=(2, 5)).kind == public.NOT_RUN


@pytest.mark.parametrize("last", ["Identity(t)", "Shrink <lambd = 0.0, bias = 0.01> (m)"])
def test_a_wrong_result_is_seen(last, tmp_path, monkeypatch):
    (folder := tmp_path / "other").mkdir()
    other, optimize = (
        save(TEXT.replace("y = Neg(t)", f"m = Neg(t)  y = {last}"), folder),
        onnxweave.optimize,
    )
    monkeypatch.setattr(onnxweave, "optimize", lambda _, output: optimize(other, output))
    assert judged(TEXT, tmp_path).kind == public.WRONG


@pytest.mark.parametrize(
    ("error", "kind"),
    [(onnxweave.Unsupported("no"), public.REFUSED), (KeyError(1), public.CRASHED)],
)
def test_a_refusal_is_told_from_a_traceback(error, kind, tmp_path, monkeypatch):
    def fail(*_):
        raise error

    monkeypatch.setattr(onnxweave, "optimize", fail)
    assert judged(TEXT, tmp_path).kind == kind


def test_maps_sequences_and_special_values_are_compared():
    right = [[{"a": 0.5}], np.array([1, np.nan], np.float32)]
    assert not any(public.differences(right, right))
    assert any(public.differences([[{"a": 0.6}], right[1]], right))
    assert any(public.differences([[], right[1]], right))
    assert any(public.differences([right[0], np.ones(2, np.float32)], right))
