"""Kernels that have counters or ask for much shared memory, through the whole pipeline."""

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave.cost.gpus import target_named
from onnxweave.forecast.calls import steps_taken
from onnxweave.pipeline import planned
from onnxweave.sizes import Evaluator
from tests.helpers import parse

TWO = """g (float16[40,2048] x, float16[3,8192] z) => (float16[40,32] y, float16[3,16] v) {
    p = MatMul(x, w)  y = Relu(p)  q = MatMul(z, u)  v = Tanh(q) }"""
LARGE = """g (float16[512,512] x, float16[64] z) => (float16[512,1024] y, float16[64] v) {
    p = MatMul(x, w)  y = Relu(p)  s = Softmax(z)  v = Neg(s) }"""


def saved(text, tmp_path, **shapes):
    rng = np.random.default_rng(0)
    weights = {n: (rng.normal(size=s) / s[0] ** 0.5).astype(np.float16) for n, s in shapes.items()}
    onnx.save(parse(text, 17, **weights), path := tmp_path / "model.onnx")
    return path


@pytest.mark.parametrize(
    "options", [{"preemptible": True, "early_launch": True}, {"strategy": "sequential"}]
)
def test_two_split_products_share_a_launch(options, tmp_path):
    path = saved(TWO, tmp_path, w=(2048, 32), u=(8192, 16))
    given = {"matmul": "own", "target": "H100", **options}
    with planned(path, onnxweave.Options(**given)) as result:
        (call,) = result.calls
        ((kernel, *_),) = call.code.kernels[0]
        assert all(source.counters for source in kernel.variant.sources)
    report = onnxweave.optimize(path, tmp_path / "fused.onnx", **given)
    assert report["verification"]["passed"] and report["launches"]["after"] == 1


def test_a_gpu_with_little_shared_memory_runs_the_same_kernel(tmp_path):
    path = saved(LARGE, tmp_path, w=(512, 1024))
    given = {"matmul": "own", "target": "A100"}
    with planned(path, onnxweave.Options(**given)) as result:
        (call,) = result.calls
        roomy, tight = (
            steps_taken(call.plan, Evaluator({}), target_named(n))[0] for n in ("A100", "T4")
        )
    assert roomy.shared_bytes > 64 << 10 > tight.shared_bytes and roomy.grid == tight.grid
    report = onnxweave.optimize(path, tmp_path / "fused.onnx", **given)
    assert report["verification"]["passed"] and report["launches"]["after"] == 1
