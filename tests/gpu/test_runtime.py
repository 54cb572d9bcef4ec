"""The custom-op library on a real driver."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onnxweave.cuda.driver import local_gpu
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER, device_session
from tests.helpers import assert_same
from tests.runtime.cuda_cases import CASES, on_cuda, open_on_cuda
from tests.runtime.helpers import (
    code,
    expected_sum,
    fused_model,
    shared_memory_plan,
    sum_feeds,
    sum_plan,
)
from tests.runtime.operator_models import EXAMPLES, FLOAT16

pytestmark = pytest.mark.gpu
with_cuda_provider = pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)


def between_copies(plan, packed=None):
    return device_session(fused_model(plan, packed).SerializeToString(), "gpu")


@pytest.mark.parametrize("image", ["cubin", "ptx"])
def test_kernels_load_and_run(image):
    session = between_copies(sum_plan(), code(local_gpu().arch) if image == "cubin" else code())
    for size, width in [(1000, 4), (1001, 1), (0, -1)]:
        feeds = sum_feeds(size)
        result, variant = session.run(None, feeds)
        np.testing.assert_array_equal(result, expected_sum(feeds))
        assert variant == width


def test_cpu_provider_warns_of_its_copies(capfd):
    between_copies(sum_plan())
    assert "a fused operator is on the CPU provider" in capfd.readouterr().err


def test_emulator_and_gpu_side_by_side_in_eight_threads():
    model = fused_model(sum_plan()).SerializeToString()
    sessions = [device_session(model, device) for device in ("gpu", "emulator")]

    def run(size):
        for seed in range(20):
            feeds = sum_feeds(size, seed)
            result = sessions[seed % 2].run(None, feeds)[0]
            np.testing.assert_array_equal(result, expected_sum(feeds))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(run, [1, 4, 63, 64, 257, 1024, 4099, 20000]))


def test_shared_memory_past_the_default_limit():
    session = between_copies(shared_memory_plan())
    for size in (100, 15_000, 10):
        x = np.arange(size, dtype=np.float32)
        np.testing.assert_array_equal(session.run(None, {"in0": x})[0], x[::-1])


@with_cuda_provider
@pytest.mark.parametrize("case", CASES)
def test_on_the_cuda_provider(case):
    case()


@with_cuda_provider
@pytest.mark.parametrize("name", EXAMPLES)
def test_an_operator_step_gives_what_its_node_does(name):
    example = EXAMPLES[name]
    models = example.fused(FLOAT16), example.native(FLOAT16)
    found, expected = (open_on_cuda(model).run(None, example.feeds()) for model in models)
    assert_same(found, expected, float(np.finfo(np.float16).eps))


@with_cuda_provider
def test_cuda_graph_replays_on_new_inputs():
    session = on_cuda(sum_plan(), enable_cuda_graph="1")
    binding = session.io_binding()
    inputs = {k: ort.OrtValue.ortvalue_from_numpy(v, "cuda") for k, v in sum_feeds(1000).items()}
    for name, value in inputs.items():
        binding.bind_ortvalue_input(name, value)
    result = ort.OrtValue.ortvalue_from_numpy(np.zeros(1000, np.float32), "cuda")
    binding.bind_ortvalue_output("out0", result)
    binding.bind_output("out1", "cuda")
    for seed in range(5):
        feeds = sum_feeds(1000, seed)
        for name, value in inputs.items():
            value.update_inplace(feeds[name])
        session.run_with_iobinding(binding)
        np.testing.assert_array_equal(result.numpy(), expected_sum(feeds))
