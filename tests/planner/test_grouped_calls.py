"""GroupQueryAttention as a call: one launch of ours for few queries, and else ORT's operator."""

import functools
from dataclasses import replace

import numpy as np
import onnx
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import fuse, planned, stock
from tests.kernels.matrix.grouped import RESULTS, Step, form, model

LLAMA = form(6, 2, 64, rotary=64)
GEMMA = form(2, 1, 64, rotary=32, window=24, evicts=True, epsilons=(1e-6, 0.25))
SHARES = {"past_": "present_"}
needs_cuda_provider = pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)


def shapes(step):
    return {name: list(array.shape) for name, array in step.feeds().items()}


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    @functools.cache
    def of(f):
        original, given = model(f, has_split=f is GEMMA), shapes(Step(f, (30,), rows=31))
        return fuse(original, tmp_path_factory.mktemp("grouped"), shapes=given)

    return of


def in_place(session, step):
    binding, feeds = session.io_binding(), {n: a.copy() for n, a in step.feeds().items()}
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in feeds.items()}
    for name, value in values.items():
        binding.bind_ortvalue_input(name, value)
    binding.bind_output("result")
    for name in RESULTS[1:]:
        binding.bind_ortvalue_output(name, values[name.replace("present", "past")])
    session.run_with_iobinding(binding)
    return [binding.copy_outputs_to_cpu()[0], feeds["past_key"], feeds["past_value"]]


@pytest.mark.parametrize("f", [LLAMA, GEMMA], ids=["llama", "gemma"])
def test_tokens_and_prompts_are_right_in_an_emulator_session(f, fused):
    result = fused(f)
    assert result.groups == [{"g", "split"} if f is GEMMA else {"g"}]
    for cached, queries in [((0,), 1), ((5, 200), 1), ((30,), 4), ((0, 0), 40), ((7,), 20)]:
        growing, buffered = Step(f, cached, queries), Step(f, cached, queries, rows=256)
        growing.check(result.emulated.run(None, growing.feeds()))
        buffered.check(in_place(result.emulated, buffered))


def test_stock_ort_runs_the_function(fused):
    step = Step(LLAMA, (9, 3))
    step.check(stock(fused(LLAMA).path).run(None, step.feeds()))


@pytest.mark.parametrize(
    ("changed", "complaint"),
    [
        ({"mask": np.ones((1, 12), np.int64)}, "total_sequence_length must equal"),
        ({"past_value": np.ones((1, 2, 8, 64), np.float16)}, "same dimension 2"),
        ({"last_positions": np.int32([9, 9])}, "seqlens_k must"),
    ],
)
def test_ort_names_what_does_not_fit(changed, complaint, fused):
    with pytest.raises(Exception, match=complaint):
        fused(LLAMA).emulated.run(None, {**Step(LLAMA, (9,)).feeds(), **changed})


@needs_cuda_provider
def test_a_captured_token_is_one_launch_on_the_callers_cache(fused, tmp_path):
    step = Step(LLAMA, (300, 17), rows=4096)
    np.savez(tmp_path / "in.npz", **{**step.feeds(), "mask": np.ones((2, 4096), np.int64)})
    files = {"inputs": tmp_path / "in.npz", "emulate": tmp_path / "out.npz"}
    library = onnxweave.runtime_library()
    report = count_launches(
        fused(LLAMA).path, library=library, shares=SHARES, cuda_graph=True, **files
    )
    assert report["launches"] == report["driver_launches"] == 1
    assert report["h2d_copies"] == report["d2h_copies"] == 0
    step.check(list(np.load(files["emulate"]).values()), rest=np.nan)


@needs_cuda_provider
def test_a_prompt_takes_the_operators_launches_without_the_split(fused):
    def launches(path, **more):
        given = shapes(Step(GEMMA, (0,), queries=128))
        report = count_launches(path, shapes=given, shares=SHARES, trace=True, **more)
        return [call["detail"] for call in report["trace"] if call["kind"] == "ort_kernels"]

    split, *theirs = launches(fused(GEMMA).original)
    assert "Split" in split
    assert launches(fused(GEMMA).path, library=onnxweave.runtime_library()) == theirs


def test_a_large_batch_is_ours_only_while_its_caches_are_short(fused):
    def is_ours(batch, length):
        given = {"query": [batch, 1, 640], "last_positions": [batch], "mask": [batch, length]}
        given |= {name: [batch, 2, length, 64] for name in ("past_key", "past_value")}
        return len(onnxweave.estimate(fused(LLAMA).path, shapes=given)["launches"]) == 1

    assert is_ours(1, 4096) and is_ours(8, 128)
    assert not is_ours(65536, 4096)


def with_input(position, array):
    changed = model(LLAMA)
    node = changed.graph.node[-1]
    node.input.extend([""] * (position - len(node.input)) + ["extra"])
    changed.graph.initializer.append(onnx.numpy_helper.from_array(array, "extra"))
    return changed


@pytest.mark.parametrize(
    ("original", "reason"),
    [
        (with_input(11, np.zeros(6, np.float16)), "head_sink"),
        (model(LLAMA, smooth_softmax=1), "smooth_softmax=1"),
        (model(LLAMA, causal=0), "causal=0"),
        (model(replace(LLAMA, heads=2, kv_heads=1, head_size=320)), "heads of 320"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_another_form_stays_with_its_reason(original, reason, tmp_path):
    groups, reasons = planned(original, tmp_path)
    assert not groups and f"our kernel does not take {reason}" in reasons["g"]


def test_a_split_that_is_read_elsewhere_stays(tmp_path):
    original = model(LLAMA, has_split=True)
    original.graph.output.append(onnx.helper.make_tensor_value_info("k", LLAMA.dtype, [None] * 3))
    assert planned(original, tmp_path)[0] == [{"g"}]


def test_the_library_keeps_it_on_request(tmp_path):
    assert not planned(model(LLAMA), tmp_path, matmul="library")[0]
