from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxweave
from models.decoders import FAMILIES, write_decoder
from onnxweave.cost.gpus import target_named
from onnxweave.forecast.timeline import Forecast
from onnxweave.model.choose_inputs import resolve_inputs
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import temporary_workspace
from onnxweave.verification import pieces, runner
from onnxweave.verification.effort import affordable
from onnxweave.verification.noise import nudged_models
from onnxweave.verification.presents import filled_rows
from onnxweave.verification.whole import Original
from tests.helpers import assert_same, fuse

KEYS = "past_key_values.1.key"


@pytest.fixture
def loaded(tmp_path):
    with temporary_workspace() as workspace:

        def loaded(decoder):
            model = load(write_decoder(decoder, tmp_path), workspace).proto
            inputs = resolve_inputs(normalise(model, workspace).graph, onnxweave.Options())
            return model, inputs, workspace

        yield loaded


def test_caches_are_those_that_the_model_filled(loaded):
    """All of a layer's keys then have about one size, and its values are not its keys."""
    model, inputs, workspace = loaded(replace(FAMILIES["qwen3"], head_size=64))
    (norm,) = (n.input[15] for n in model.graph.node if KEYS in n.input)
    (weights,) = (t for t in model.graph.initializer if t.name == norm)
    weights.CopyFrom(onnx.numpy_helper.from_array(np.full(64, 3, np.float16), norm))
    for sample in Original(model, inputs, workspace).samples:
        keys, values = sample.feeds[KEYS], sample.feeds["past_key_values.1.value"]
        np.testing.assert_allclose(np.linalg.norm(keys.astype(float), axis=-1), 24, rtol=0.01)
        assert values.std() < 2
        assert not (keys[:, :, 1:] == keys[:, :, :1]).all(-1).any()


def test_the_rows_that_a_sliding_cache_has_filled():
    assert filled_rows(np.array([3, 4, 5, 90]), 4, window=4).tolist() == [3, 4, 4, 4]
    assert filled_rows(np.arange(5, 11), 6, window=4).tolist() == [5, 6, 4, 5, 6, 4]


def test_a_large_model_gets_a_shorter_prompt(loaded):
    model, inputs, workspace = loaded(FAMILIES["llama"])
    given = inputs, Forecast(model, inputs.shapes, workspace), target_named("H100")
    assert affordable(*given, 10**6) == (inputs, [])
    verified, notes = affordable(*given, 10**9)
    assert [case["input_ids"] for case in verified.cases] == [(1, 1), (1, 1), (1, 65)]
    assert notes == ["the whole model was run on 65 tokens in place of 512"]


@pytest.mark.parametrize("dtype", [onnx.TensorProto.FLOAT, onnx.TensorProto.BFLOAT16])
def test_a_model_in_pieces_gives_what_it_gives_whole(dtype, loaded, monkeypatch):
    model, inputs, workspace = loaded(replace(FAMILIES["gemma3"], dtype=dtype))
    sample = Original(model, inputs, workspace).samples[1]
    monkeypatch.setattr(pieces, "LARGE_BYTES", 1 << 20)
    opened, open_session = [], runner.open_session
    monkeypatch.setattr(runner, "open_session", lambda *a: opened.append(a) or open_session(*a))
    assert_same(runner.Runner(model, workspace).run(sample.feeds), sample.results)
    assert len(opened) > 4


def test_a_fused_model_is_verified_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(pieces, "LARGE_BYTES", 1 << 18)
    path = write_decoder(replace(FAMILIES["llama"], layers=1, context=40), tmp_path)
    checks = fuse(path, tmp_path, static=True, target="H100").report["verification"]["checks"]
    assert {"model", "fallback"} < {check["subject"] for check in checks}


def test_the_noise_of_a_bf16_model_is_found_by_moving_its_scales(loaded):
    model, inputs, workspace = loaded(replace(FAMILIES["llama"], dtype=onnx.TensorProto.BFLOAT16))
    sample = Original(model, inputs, workspace).samples[0]
    nudged = next(nudged_models(model, workspace, np.random.default_rng(0)))
    moved = runner.Runner(nudged, workspace).run(sample.feeds)[0] - sample.results[0]
    assert 0.002 < np.linalg.norm(moved) / np.linalg.norm(sample.results[0]) < 0.05
