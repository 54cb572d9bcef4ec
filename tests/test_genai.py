"""A decoder's folder with default options, through onnxruntime-genai itself."""

import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

import onnxweave
from benchmarks.decoding import agreement, by_genai, in_the_emulator
from benchmarks.launch_count.standins import environment
from models.decoders import FAMILIES, write_decoder
from tests.helpers import spoiled

DECODER, PROMPT, TOKENS = FAMILIES["qwen2"], range(3, 19), 32


@pytest.fixture(scope="module", params=[0, 4], ids=["fp16", "int4"])
def original(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("decoder") / "original"
    return write_decoder(replace(DECODER, bits=request.param), folder).parent


@pytest.fixture(scope="module")
def fused(original):
    onnxweave.optimize(original, first := original.with_name("first"), arch=["sm_90"])
    return first.rename(original.with_name("moved é"))


@pytest.fixture(scope="module")
def kernels_only(fused):
    folder = shutil.copytree(fused, fused.with_name("kernels"))
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    onnx.save(spoiled(model), folder / "model.onnx")
    return folder


def test_our_kernels_give_the_originals_tokens_on_a_shared_cache(original, kernels_only):
    found = in_the_emulator(kernels_only, PROMPT, TOKENS)
    assert agreement(original, found).holds and len(set(found.tokens)) > 8
    wrong = replace(found, tokens=[*found.tokens[:-1], int(found.logits[-1].argmin())])
    assert not agreement(original, wrong).holds
    assert not agreement(original, replace(found, logits=found.logits * 1.02)).holds


def test_genai_generates_with_our_kernels(original, kernels_only):
    found = agreement(original, by_genai(kernels_only, PROMPT, TOKENS, emulate=True))
    assert found.holds and found.tokens == TOKENS


@pytest.mark.skipif(onnxweave.local_gpu() is not None, reason="needs a machine without a GPU")
def test_genai_generates_without_a_driver(original, fused, monkeypatch, capfd):
    monkeypatch.chdir(fused.parent)
    found = agreement(original, by_genai(Path(fused.name), PROMPT, TOKENS, emulate=False))
    assert found.holds and found.tokens == TOKENS
    assert "runs its original operators" in capfd.readouterr().err


def test_a_token_is_five_launches_a_layer_and_no_copy_in_genais_cuda_graph(fused):
    command = [sys.executable, "-m", "tests.genai_on_cuda", fused]
    checkout, variables = Path(__file__).parents[1], os.environ | environment()
    done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    captured, replays = json.loads(done.stdout)
    assert replays == 4 and set(captured) <= {"driver_launches", "cublas_calls", "ort_kernels"}
    assert sum(captured.values()) <= 5 * DECODER.layers + 5
