"""Without our library, a fused model takes no more launches than the original."""

import numpy as np
import onnx
import pytest

from benchmarks.launch_count import count_launches
from onnxweave.build.inject import inject
from onnxweave.options import Options
from onnxweave.pipeline import planned
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import normal, parse, save
from tests.passes import test_unfold_attention as contrib
from tests.passes.attention_models import GUARDED, attention
from tests.passes.exported_layers import decoder, encoder
from tests.passes.rewriting import rewritten

pytestmark = pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)

PRODUCTS = """g (float[N, 40, 32] x) => (float[N, 40, 32] y) {
    a = MatMul(x, wa)  b = MatMul(x, wb)  c = MatMul(x, wc)
    gate = Tanh(a)  d = Mul(gate, b)  y = Add(d, c)
}"""
CONVOLUTIONS = """g (float[N, 32, 6, 6] x) => (float[N, 96, 6, 6] y) {
    a = Conv(x, wa, bias)  b = Conv(x, wb, bias)  c = Conv(x, wc, bias)
    d = Relu(a)  e = Relu(b)  f = Relu(c)  y = Concat<axis = 1>(d, e, f)
}"""
BLOCK = """g (float[N, 32] x) => (float[N, 32] y) {
    a = Gemm(x, w, bias)  r = Div(a, root)  e = Erf(r)  p = Add(e, one)  m = Mul(a, p)
    g = Mul(m, half)  b = Gemm(g, w, bias)  s = Add(b, x)  y = LayerNormalization(s, bias, bias)
}"""
RESIDUAL = """g (float[B, S, 32] x, float[B, S, 1] keep) => (float[B, S, 32] y) {
    a = Mul(x, keep)  b = Tanh(a)  c = MatMul(b, w)
    s = Add(c, x)  y = LayerNormalization(s, bias, bias)
}"""
NUMBERS = {"root": np.float32(2**0.5), "one": np.float32(1), "half": np.float32(0.5)}


def weights(*shape):
    return {f"w{name}": normal(*shape, seed=ord(name)) for name in "abc"}


CASES = {
    "products": (parse(PRODUCTS, **weights(32, 32)), {"N": 8}, "merge"),
    "convolutions": (
        parse(CONVOLUTIONS, 9, bias=normal(32), **weights(32, 32, 1, 1)),
        {"N": 1},
        "merge",
    ),
    "biases": (parse(BLOCK, w=normal(32, 32), bias=normal(32), **NUMBERS), {"N": 64}, "split bias"),
    "named sizes": (parse(RESIDUAL, w=normal(32, 32), bias=normal(32)), {"B": 1, "S": 4096}, None),
    "decoder": (decoder(), {"B": 1, "S": 16, "P": 48, "T": 64}, "split bias"),
    "mask": (attention(), {}, "attention"),
    "guarded mask": (attention(softmax=GUARDED), {}, None),
    "operator": (contrib.model(*contrib.FORMS[-1]), {"B": 1, "S": 1, "P": 63}, None),
}


@pytest.mark.parametrize("name", CASES)
def test_stock_ort_launches_no_more(name, tmp_path):
    model, dims, rewrite = CASES[name]
    path = save(model, tmp_path)
    matmul = "library" if name in ("mask", "guarded mask", "convolutions") else "auto"
    # With a forced strategy, the plan stands even if it would lose at some other size.
    with planned(path, Options(dims=dims, matmul=matmul, strategy="partition")) as result:
        kept = {item.source.name for item in result.prepared.rewrites if item.kept}
        assert rewrite in kept if rewrite else result.calls
        fused = inject(result.prepared.proto, result.calls, result.plan.facts)
        for tensor in fused.graph.initializer:  # Its weights lie in the job's folder.
            if onnx.external_data_helper.uses_external_data(tensor):
                value = result.prepared.graph.initializers[tensor.name].const_value
                tensor.CopyFrom(onnx.numpy_helper.from_array(value.numpy(), tensor.name))
    onnx.save(fused, tmp_path / "fused.onnx")
    before, after = (count_launches(p, dims=dims) for p in (path, tmp_path / "fused.onnx"))
    assert after["launches"] <= before["launches"]


def test_a_merge_that_would_hide_attention_from_ort_is_not_kept(tmp_path):
    result = rewritten(encoder(), tmp_path, dims={"B": 1, "S": 16})
    assert not result.kept and "stock ORT's launches" in result.rewrites["merge"].detail
