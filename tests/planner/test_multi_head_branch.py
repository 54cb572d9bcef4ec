"""Plain attention with dynamic sizes: MultiHeadAttention where that is right, else two products."""

import numpy as np
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import fuse
from tests.passes.attention_models import ADDED, GUARDED, PLAIN, UNMASKED, attention, feeds

BIASED = "s = MatMul(q, kt)  scores = Mul(s, half)  masked = Add(scores, bias)"
TYPICAL = {"B": 2, "S": 256, "L": 256}
FORMS = {
    "unmasked": (UNMASKED, PLAIN, np.float32),
    "biased": (BIASED, PLAIN, np.float32),
    "guarded": (ADDED, GUARDED, np.float16),
}


@pytest.fixture(scope="module", params=FORMS)
def case(request, tmp_path_factory):
    form = FORMS[request.param]
    model = attention(*form, size=64, sizes=tuple(TYPICAL))
    return form, fuse(model, tmp_path_factory.mktemp("attention"), dims=TYPICAL)


@pytest.mark.parametrize(
    "sizes", [(2, 256, 256), (1, 264, 272), (2, 256, 77), (3, 1, 5), (0, 8, 8)]
)
def test_every_size_is_right(case, sizes):
    form, fused = case
    fused.check(
        feeds(attention(*form, size=64, sizes=sizes)), 4e-3 if form[2] == np.float16 else 2e-5
    )


def test_stock_ort_never_sees_the_operator(case):
    model = case[1].model
    nodes = [*model.graph.node, *(node for function in model.functions for node in function.node)]
    assert "MultiHeadAttention" not in {node.op_type for node in nodes}


def test_the_report_does_not_call_its_products_ours(case):
    form, fused = case
    (group,) = fused.report["groups"]
    assert fused.report["matmul"]["own"] == (2 if form[2] == np.float16 else 0)
    assert all(set() < set(member) <= set(group["nodes"]) for member in group["members"])


@pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("keys", [1024, 1023])
def test_cublas_multiplies_only_where_the_operator_would_throw(case, keys):
    form, fused = case
    dims, library = {"B": 8, "S": 1024, "L": keys}, onnxweave.runtime_library()
    count = count_launches(fused.path, dims=dims, library=library, cuda_graph=True)
    assert count["cublas_calls"] == (2 if keys % 8 and form[0] != UNMASKED else 0)
