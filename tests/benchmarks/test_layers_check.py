"""The check's logic in the emulator, and its rivals on the CPU where PyTorch is installed."""

from dataclasses import replace
from functools import partial

import numpy as np
import onnx
import pytest

import onnxweave
from benchmarks.gpu_checks import layer_shapes as shapes
from benchmarks.gpu_checks import layers, race
from benchmarks.gpu_checks.compare import as_original
from benchmarks.gpu_checks.features import ROOMY, SPLIT, TF32
from benchmarks.gpu_checks.stored import Stored
from benchmarks.gpu_checks.torch_layers import prepared
from onnxweave.build.inject import inject
from onnxweave.pipeline import planned
from tests.benchmarks.helpers import TICK_US, emulator_target, run_all

TINY = (
    shapes.dense(40, 32, 2048, SPLIT),
    shapes.dense(64, 64, 64, TF32, dtype="float32"),
    shapes.dense(32, 64, 64, shapes.FOLDED_NORM),
    shapes.conv(16, 8, 16, 3, stride=2),
    shapes.attention(2, 32, 16),
    shapes.attention(2, 32, 16, window=32),
    shapes.attention(2, 32, 16, window=8),
    shapes.attention(2, 32, 16, window=32, is_computed=True, dtype="float32"),
    shapes.group_norm(64, 4),
    shapes.gated_gelu(4, 32),
    shapes.embedding(8, 16, 20),
    shapes.grid_sample(2, 5),
)


def named(layer):
    return layer.name


@pytest.mark.parametrize("layer", shapes.LAYERS, ids=named)
def test_each_layer_reaches_its_kernel(layer, tmp_path):
    onnx.save(layer.model(), path := tmp_path / "layer.onnx")
    with planned(path, onnxweave.Options(**layers.options_for(layer, "sm_90"))) as result:
        fused = inject(result.prepared.proto, result.calls, result.plan.facts)
        for tensor in fused.graph.initializer:  # Their values are in a scratch file.
            if tensor.data_location == onnx.TensorProto.EXTERNAL:
                tensor.CopyFrom(zeros_like(tensor))
        stored, target = Stored.of(fused, layer.feeds), result.policy.targets[0]
    assert target.name == layers.CHOSEN_FOR and layer.features
    assert [feature.name for feature in layer.features if not feature.is_in(stored, target)] == []


def zeros_like(tensor):
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return onnx.numpy_helper.from_array(np.zeros(tensor.dims, dtype), tensor.name)


@pytest.fixture
def timed(monkeypatch):
    monkeypatch.setattr(race, "WARM_UP_ROUNDS", 0)
    target = emulator_target()

    def run(layer, gpu="H100"):
        there = replace(target, gpu=replace(target.gpu, name=gpu, multiprocessors=132))
        return run_all(layers.parts(there, [layer], runs=3, rounds=1))

    return run


@pytest.mark.parametrize("layer", TINY[:2], ids=named)
def test_a_stored_layer_is_checked_and_timed_for_one_run(layer, timed):
    outcome = timed(layer)
    assert outcome.passed and len(outcome.findings) == 3, outcome.findings
    (timing,) = outcome.timings
    assert (timing.launches, timing.median_us) == (1, TICK_US) and timing.predicted_us
    assert len(outcome.skipped) == 2 and all("cuBLASLt" in text for text in outcome.skipped)


def test_a_kernel_that_is_not_reached_fails_only_on_the_gpu_that_it_was_chosen_for(timed):
    layer = replace(shapes.gated_gelu(4, 32), features=[ROOMY])
    assert [f.subject for f in timed(layer).findings if not f.passed] == [
        f"{layer.name}, reaches {ROOMY.name}"
    ]
    elsewhere = timed(layer, "H200")
    assert elsewhere.passed and "another kernel" in elsewhere.skipped[-1]


@pytest.mark.parametrize("layer", TINY, ids=named)
def test_the_rivals_compute_the_layer(layer):
    pytest.importorskip("torch")
    for name, rival in layer.rivals.items():
        if name == "cuDNN, fused":  # The CPU has no such operator, and one kernel for attention.
            continue
        if "attention" in name:
            rival = partial(rival.func, "FLASH")
        (run,) = prepared(rival, layer.feeds, layer.constants, "cpu", 1)
        finding = as_original(layer.name, [run().numpy()], [layers.expected_of(layer)])
        assert finding.passed, finding.detail
