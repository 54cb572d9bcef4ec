"""One of ORT's attention operators as a call: our kernels where they win, and else the operator."""

import numpy as np
import pytest

import onnxweave
from benchmarks.launch_count import count_launches
from onnxweave.errors import Unsupported
from onnxweave.planner import plan
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.helpers import fuse, normal, parse, planned
from tests.passes import test_standard_attention as standard
from tests.passes import test_unfold_attention as contrib

HEADS = "float[1,8,1,64] q, float[1,8,L,64] k, float[1,8,L,64] v"
STEPS = {
    "Attention": parse(f"g ({HEADS}) => (float[1,8,1,64] y) {{ y = Attention(q, k, v) }}", 23),
    "MultiHeadAttention": parse(
        """g (float[1,1,512] q, float[1,L,512] k, float[1,L,512] v) => (float[1,1,512] y) {
            y = com.microsoft.MultiHeadAttention<num_heads = 8>(q, k, v)
        }"""
    ),
    "com.microsoft.Attention": parse(
        """g (float[1,1,128] x, float[2,1,2,L,64] past) => (float[1,1,128] y, float[2,1,2,?,64] z) {
            y, z = com.microsoft.Attention<num_heads = 2, unidirectional = 1>(x, w, b, "", past)
        }""",
        w=normal(128, 384) / 16,
        b=normal(384),
    ),
    "plain": parse(
        f"""g ({HEADS}) => (float[1,8,1,64] y) {{
            t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  z = Mul(s, scale)
            p = Softmax(z)  y = MatMul(p, v)
        }}""",
        scale=np.float32(0.125),
    ),
}


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("form", [contrib.FORMS[3], contrib.FORMS[4]], ids=lambda form: form[0])
def test_the_function_is_the_node_and_every_size_is_right(form, static, tmp_path):
    original = contrib.model(*form)
    dims = {**contrib._dims(original), "S": 2}
    result = fuse(original, tmp_path, dims=dims, static=static, dump=tmp_path / "dump")
    (function,), (group,) = result.model.functions, result.report["groups"]
    assert [node.op_type for node in function.node] == [form[0]]
    assert group["has_library_branch"] and group["members"] == [["y0"]]
    assert f"ORT's {form[0]}: y0" in next(tmp_path.glob("dump/*-plan.txt")).read_text()
    for queries in (2,) if static else (1, 2, 70):
        result.check(contrib.feeds(original, S=queries))


def test_keys_of_another_batch_are_refused(tmp_path):
    original = standard.model("q, k, v, keep", standard.CAUSAL)
    result = fuse(original, tmp_path, dims={**standard.dims(original), "S": 1})
    for sizes in ({"S": 1}, {"S": 40, "L": 3}):
        result.check(given := standard.feeds(original, **sizes))
    with pytest.raises(Exception, match="do not belong to its queries"):
        result.emulated.run(None, {**given, "k": given["k"][:1]})


def test_where_ours_does_not_win_the_node_stays(tmp_path):
    groups, reasons = planned(STEPS["MultiHeadAttention"], tmp_path, dims={"L": 6000})
    assert not groups and "stays ORT's own operator" in reasons["y"]
    groups, _ = planned(STEPS["MultiHeadAttention"], tmp_path, dims={"L": [6000, 64]})
    assert groups == [{"y"}]


@pytest.mark.parametrize("matmul", ["auto", "own"])
def test_without_our_kernel_nothing_is_left_decomposed(matmul, tmp_path, monkeypatch):
    def refusing(site, setting, scheduled=plan.scheduled):
        if site.has_attention:
            raise Unsupported("no kernel")
        return scheduled(site, setting)

    monkeypatch.setattr(plan, "scheduled", refusing)
    groups, reasons = planned(STEPS["Attention"], tmp_path, dims={"L": 64}, matmul=matmul)
    assert not groups and reasons == {"y": "no kernel"}


@pytest.mark.skipif(
    CUDA_PROVIDER not in ort.get_available_providers(), reason="needs onnxruntime-gpu"
)
@pytest.mark.parametrize("name", STEPS)
def test_a_long_cache_goes_to_orts_kernels(name, tmp_path):
    result = fuse(STEPS[name], tmp_path, dims={"L": 64})
    for keys, graph in [(64, False), (6000, False), (6000, True)]:
        library = onnxweave.runtime_library()
        count = count_launches(result.path, dims={"L": keys}, library=library, cuda_graph=graph)
        assert (count["launches"] == count["driver_launches"]) == (keys == 64)
