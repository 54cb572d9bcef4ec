"""Checks by value on ORT's CUDA provider. They run on a GPU, and on the stand-ins without one."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import onnxweave
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.runtime.helpers import (
    N,
    cache_plan,
    check_cache,
    choice_plan,
    expected_sum,
    fused_model,
    shared_memory_plan,
    store,
    sum_feeds,
    sum_plan,
    tally_plan,
    values_plan,
)


def on_cuda(plan, device="cuda", **provider_options):
    return open_on_cuda(fused_model(plan), device, **provider_options)


def open_on_cuda(model, device="cuda", **provider_options):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    session = onnxweave.session(
        model.SerializeToString(), device, sess_options=options, provider_options=provider_options
    )
    assert session.get_providers()[0] == CUDA_PROVIDER
    return session


def steps_share_scratch():
    session = on_cuda(sum_plan(), "auto")
    for size, width in [(1000, 4), (1001, 1), (4, 4), (100_003, 1)]:
        feeds = sum_feeds(size)
        result, variant = session.run(None, feeds)
        np.testing.assert_array_equal(result, expected_sum(feeds))
        assert variant == width
    assert session.run(None, sum_feeds(0))[0].shape == (0,)


def unaligned_pointers_take_the_general_variant():
    session, size = on_cuda(sum_plan()), 64
    whole = sum_feeds(size + 4)
    on_device = {k: ort.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in whole.items()}
    for skipped, width in [((0, 0), 4), ((1, 0), 1), ((0, 2), 1), ((4, 4), 4)]:
        binding, feeds = session.io_binding(), {}
        for (name, value), skip in zip(on_device.items(), skipped, strict=True):
            binding.bind_input(name, "cuda", 0, np.float32, [size], value.data_ptr() + 4 * skip)
            feeds[name] = whole[name][skip : skip + size]
        for name in ("out0", "out1"):
            binding.bind_output(name, "cuda")
        session.run_with_iobinding(binding)
        result, variant = binding.copy_outputs_to_cpu()
        np.testing.assert_array_equal(result, expected_sum(feeds))
        assert variant == width


def unaligned_pointers_are_copied_for_a_plan_that_has_no_variant_for_them():
    plan, size = sum_plan(), 64
    session = on_cuda(plan.with_variants(lambda variants: variants[:1]))
    whole = {**sum_feeds(size + 4), "out0": np.full(size + 4, 7, np.float32)}
    for skipped in [(1, 0, 0), (0, 2, 3), (4, 0, 1), (1, 1, 1)]:
        on_device = {k: ort.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in whole.items()}
        binding, feeds = session.io_binding(), {}
        for (name, value), skip in zip(on_device.items(), skipped, strict=True):
            bind = binding.bind_output if name == "out0" else binding.bind_input
            bind(name, "cuda", 0, np.float32, [size], value.data_ptr() + 4 * skip)
            feeds[name] = whole[name][skip : skip + size]
        binding.bind_output("out1", "cuda")
        session.run_with_iobinding(binding)
        expected = whole["out0"].copy()
        expected[skipped[2] : skipped[2] + size] = expected_sum(feeds)
        np.testing.assert_array_equal(on_device["out0"].numpy(), expected)


def eight_concurrent_runs_of_different_shapes():
    session = on_cuda(sum_plan())

    def run(size):
        for seed in range(20):
            feeds = sum_feeds(size, seed)
            np.testing.assert_array_equal(session.run(None, feeds)[0], expected_sum(feeds))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [1, 4, 63, 64, 257, 1024, 4099, 20000]))


def dims_are_read_on_the_host():
    session = on_cuda(values_plan([N, N * N], [N]))
    assert session.run(None, {"dims": np.array([12])})[0].tolist() == [12, 144]


def shared_memory_past_the_default_limit():
    x = np.arange(15_000, dtype=np.float32)
    np.testing.assert_array_equal(on_cuda(shared_memory_plan()).run(None, {"in0": x})[0], x[::-1])


def wrong_shapes_fail_without_leaving_the_provider():
    session, feeds = on_cuda(sum_plan()), sum_feeds(8)
    with pytest.raises(Exception, match="input 1 has size 7 on axis 0, not 8"):
        session.run(None, feeds | {"in1": feeds["in1"][:7]})
    assert session.get_providers()[0] == CUDA_PROVIDER
    np.testing.assert_array_equal(session.run(None, feeds)[0], expected_sum(feeds))


def the_sessions_use_tf32_chooses_the_variant():
    plan = choice_plan(store(1, needs_tf32=True), store(0))
    assert on_cuda(plan).run(None, {})[0] == 1
    assert on_cuda(plan, use_tf32="0").run(None, {})[0] == 0
    with pytest.raises(Exception, match="the session has use_tf32=0"):
        on_cuda(choice_plan(store(1, needs_tf32=True)), use_tf32="0").run(None, {})


def an_output_in_its_inputs_buffer_is_not_copied():
    check_cache(on_cuda(cache_plan()), "cuda")


def concurrent_runs_have_counters_of_their_own():
    session = on_cuda(tally_plan())

    def run(size):
        for _ in range(10):
            assert session.run(None, {"in0": np.ones(size, np.float32)})[0] == size

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run, [1, 65, 1000, 4099]))


CASES = (
    the_sessions_use_tf32_chooses_the_variant,
    an_output_in_its_inputs_buffer_is_not_copied,
    concurrent_runs_have_counters_of_their_own,
    steps_share_scratch,
    unaligned_pointers_take_the_general_variant,
    unaligned_pointers_are_copied_for_a_plan_that_has_no_variant_for_them,
    eight_concurrent_runs_of_different_shapes,
    dims_are_read_on_the_host,
    shared_memory_past_the_default_limit,
    wrong_shapes_fail_without_leaving_the_provider,
)
