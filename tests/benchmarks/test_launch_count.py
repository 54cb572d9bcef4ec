import numpy as np
import onnx
import onnx.parser
import pytest

import onnxweave
from benchmarks.launch_count import CountError, count_launches
from benchmarks.launch_count.calls import Call, call_kind, check
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.runtime.helpers import expected_sum, fused_model, sum_feeds, sum_plan

pytestmark = pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)

PLAIN = """<ir_version: 8, opset_import: ["": 17]>
plain (float[n, 8] x, float[8, 8] w) => (float[n, 8] z) { y = MatMul(x, w)  z = Tanh(y) }"""


@pytest.fixture
def plain(tmp_path):
    onnx.save(onnx.parser.parse_model(PLAIN), path := tmp_path / "plain.onnx")
    return path


@pytest.fixture
def fused(tmp_path):
    onnx.save(fused_model(sum_plan()), path := tmp_path / "fused.onnx")
    return path


def test_counts_orts_own_launches(plain):
    report = count_launches(plain, dims={"n": 4})
    assert report["launches_by_op"] == {"MatMul": 1, "Tanh": 1}
    assert (report["launches"], report["cublas_calls"], report["ort_kernels"]) == (2, 1, 1)


def test_fused_call_with_scratch_can_be_captured(fused):
    shapes = {"in0": [512], "in1": [512]}
    library = onnxweave.runtime_library()
    report = count_launches(fused, shapes=shapes, library=library, cuda_graph=True, trace=True)
    assert [call["detail"] for call in report["trace"]] == [
        "grid=2,1,1 block=64,1,1 add_vector",
        "grid=8,1,1 block=64,1,1 twice_reversed",
    ]
    assert (report["streams"], report["cpu_nodes"], report["synchronisations"]) == (1, 0, 0)


@pytest.mark.parametrize(("cuda_graph", "copies"), [(False, 2), (True, 0)])
def test_emulate_saves_the_outputs(fused, tmp_path, cuda_graph, copies):
    inputs, outputs, feeds = tmp_path / "in.npz", tmp_path / "out.npz", sum_feeds(37)
    np.savez(inputs, **feeds)
    report = count_launches(
        fused,
        inputs=inputs,
        library=onnxweave.runtime_library(),
        emulate=outputs,
        cuda_graph=cuda_graph,
    )
    assert report["driver_launches"] == 2
    assert report["h2d_copies"] == report["d2h_copies"] == copies
    with np.load(outputs) as saved:
        np.testing.assert_array_equal(saved["out0"], expected_sum(feeds))


def test_emulate_refuses_kernels_that_it_cannot_run(plain, tmp_path):
    with pytest.raises(CountError, match="cannot run ORT's own MatMul, Tanh"):
        count_launches(plain, dims={"n": 4}, emulate=tmp_path / "out.npz")
    assert not (tmp_path / "out.npz").exists()


def test_unknown_generation_is_named(plain):
    with pytest.raises(CountError, match="cannot pose as sm_70: choose from sm_75"):
        count_launches(plain, dims={"n": 4}, arch="sm_70")


def test_unknown_dimension_is_named(plain):
    with pytest.raises(CountError, match="no such input or dimension: m"):
        count_launches(plain, dims={"m": 4})


@pytest.mark.parametrize(
    ("function", "on_captured_stream", "message"),
    [
        ("cuStreamSynchronize", True, "synchronises during capture"),
        ("cuMemAlloc_v2", True, "allocates or frees during capture"),
        ("cuModuleLoadData", True, "loads a module during capture"),
        ("cuLaunchKernel", False, "is not on the captured stream"),
        ("cuMemcpy3D_v2", True, "do not model"),
    ],
)
def test_faults_in_a_capture(function, on_captured_stream, message):
    with pytest.raises(CountError, match=message):
        check([Call(0, function, 1, True, on_captured_stream, "", call_kind(function, ""))])
