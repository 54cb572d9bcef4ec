"""A decoder's products, with the norms and the activation around them."""

from dataclasses import replace

import numpy as np
import pytest
from onnx_ir import AttrInt64, from_proto

import onnxweave
from benchmarks.launch_count import count_launches
from models.decoders import FAMILIES, write_decoder
from onnxweave.analysis.facts import Facts
from tests.helpers import fuse, normal, parse, planned
from tests.kernels.matrix.test_thin import GATE, NORM, product


def feed_forward(**form):
    (gate, first), (up, second) = (product(name, 64, 128, **form) for name in ("gate", "up"))
    weights = {**first, **second, "scale": normal(128)}
    weights = {n: a if a.dtype == np.uint8 else a.astype(np.float16) for n, a in weights.items()}
    text = f"""g (float16[1, N, 128] x, float16[1, N, 128] skip)
        => (float16[1, N, 64] y, float16[1, N, 128] sum) {{ {NORM}  {gate}  {up}  {GATE} }}"""
    return parse(text, **weights)


def tokens(count):
    return {name: normal(1, count, 128, dtype=np.float16, seed=len(name)) for name in ("x", "skip")}


@pytest.mark.parametrize(
    ("family", "bits"), [("llama", 0), ("qwen2", 4), ("mistral", 8), ("gemma3", 0)]
)
def test_a_token_takes_five_launches_a_layer(family, bits, tmp_path):
    report = onnxweave.analyze(write_decoder(replace(FAMILIES[family], bits=bits), tmp_path))
    assert report["launches"]["after"] == 5 * 2 + 1
    assert all(case["after_us"] < case["before_us"] for case in report["latency"]["cases"])


def test_a_wide_quantised_layer_takes_five_although_one_target_loses_on_a_product(tmp_path):
    sizes = {"hidden": 2304, "inner": 256, "heads": 8, "kv_heads": 4}
    report = onnxweave.analyze(
        write_decoder(replace(FAMILIES["gemma2"], bits=4, **sizes), tmp_path)
    )
    assert report["launches"]["after"] == 5 * 2 + 1


@pytest.mark.parametrize(
    "form", [{}, {"zero": "packed", "bias": True}], ids=["plain", "zero points"]
)
def test_a_prompt_leaves_the_quantised_kernel(form, tmp_path):
    """ORT's CUDA kernel crashes if it is created with zero points, so ours unpacks those."""
    fused = fuse(feed_forward(bits=4, **form), tmp_path, dims={"N": [1, 512]})
    for count in (1, 5, 300):
        fused.check(tokens(count), 1e-2)
    options = {"library": onnxweave.runtime_library(), "cuda_graph": True}
    token, prompt = (count_launches(fused.path, dims={"N": n}, **options) for n in (1, 4096))
    assert token["launches"] == 1
    assert (prompt["cublas_calls"], prompt["ort_kernels"]) == (2, 0 if form else 3)


def test_own_kernels_cut_a_gate_apart_for_many_rows(tmp_path):
    fused = fuse(feed_forward(), tmp_path, dims={"N": 1}, matmul="own")
    fused.check(tokens(40), 1e-2)
    counted = count_launches(fused.path, dims={"N": 40}, library=onnxweave.runtime_library())
    assert fused.report["launches"]["after"] == 1
    assert counted["launches"] == counted["driver_launches"] == 3


@pytest.mark.parametrize(
    ("change", "reason"), [({"bits": 2}, "2 bits"), ({"weight_prepacked": 1}, "ORT's own kernels")]
)
def test_other_packings_stay_with_ort(change, reason):
    graph = from_proto(feed_forward(bits=4)).graph
    for name, value in change.items():
        graph.node("gate").attributes.add(AttrInt64(name, value))
    assert reason in Facts.of(graph, {}).obstacles[graph.node("gate")]


def test_products_of_different_inputs_are_no_pair(tmp_path):
    text = """g (float[1, 64] p, float[1, 64] q) => (float[1, 64] y) {
        a = MatMul(p, v)  b = MatMul(q, w)  y = Mul(a, b) }"""
    groups, _ = planned(parse(text, v=normal(64, 64), w=normal(64, 64)), tmp_path, matmul="own")
    assert {"a", "b", "y"} not in groups
