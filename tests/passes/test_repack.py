import ml_dtypes
import numpy as np
import pytest

from tests.helpers import fuse, normal, parse
from tests.passes.rewriting import rewritten

TIED = """g (int64[1, N] ids) => (float[1, N, 264] y) {
    table = Transpose<perm = [1, 0]>(w)  x = Gather(table, ids)  r = Relu(x)  y = MatMul(r, w) }"""
TURNED = """g (int64[1, N] ids) => (float[1, N, 264] y) {
    x = Gather(w, ids)  r = Relu(x)  turned = Transpose(w)  y = MatMul(r, turned) }"""
IDS = np.array([[5, 263, 0]])


def stored(model):
    return sorted(tuple(tensor.dims) for tensor in model.graph.initializer)


@pytest.mark.parametrize(("text", "shape"), [(TIED, (2048, 264)), (TURNED, (264, 2048))])
def test_an_embedding_and_its_product_share_one_matrix(text, shape, tmp_path):
    result = rewritten(parse(text, w=normal(*shape) / 16), tmp_path, "auto", dims={"N": 1})
    assert result.kept == {"repack"} and "Transpose" not in result.operators
    assert stored(result.model) == [(264, 2048)]
    result.check(ids=IDS)


@pytest.mark.parametrize("order", [("w", "turned"), ("turned", "w")])
def test_a_matrix_that_is_multiplied_both_ways_stays_as_it_lies(order, tmp_path):
    text = """g (float[1, 512] x) => (float[1, 512] y) {{
        turned = Transpose(w)  p = MatMul(x, {})  r = Relu(p)  y = MatMul(r, {}) }}"""
    result = rewritten(parse(text.format(*order), w=normal(512, 512) / 16), tmp_path, "auto")
    assert result.kept == {"repack"} and [t.name for t in result.model.graph.initializer] == ["w"]
    result.check(x=normal(1, 512))


def test_a_gemm_keeps_its_bias(tmp_path):
    text = "g (float[1, 1024] x) => (float[1, 512] y) { p = Gemm(x, w, b)  y = Relu(p) }"
    result = rewritten(parse(text, w=normal(1024, 512) / 32, b=normal(512)), tmp_path, "auto")
    assert "repack" in result.kept and stored(result.model) == [(512,), (512, 1024)]
    result.check(x=normal(1, 1024))


@pytest.mark.parametrize(
    ("more", "options"),
    [("z = Add(w, u)", {"dims": {"N": 1}}), ("z = Neg(x)", {"dims": {"N": 64}})],
    ids=["it would be held twice", "the rows are many"],
)
def test_a_weight_stays(more, options, tmp_path):
    text = f"""g (float[N, 512] x, float[512] u) => (float[N, 512] y, float[?, ?] z) {{
        y = MatMul(x, w)  {more} }}"""
    assert (
        "repack"
        not in rewritten(parse(text, w=normal(512, 512)), tmp_path, "auto", **options).rewrites
    )


@pytest.mark.parametrize(
    ("kind", "bits", "has_zero_points"),
    [
        ("int4", 4, False),
        ("int4", 4, True),
        ("uint4", 4, False),
        ("uint8", 4, True),
        ("uint8", 8, False),
    ],
)
def test_quantised_embeddings(kind, bits, has_zero_points, tmp_path):
    rng, dtype = np.random.default_rng(0), np.dtype(getattr(ml_dtypes, kind, np.uint8))

    def codes(count):
        count = -(-count * bits // 8) if kind == "uint8" else count
        limits = ml_dtypes.iinfo(dtype)
        return rng.integers(limits.min, limits.max + 1, (50, count)).astype(dtype)

    weights = {"w": codes(80), "s": normal(50, 3), **({"z": codes(3)} if has_zero_points else {})}
    inputs = "w, ids, s" + ", z" * has_zero_points
    text = f"""g (int64[1, N] ids) => (float[1, N, 80] y) {{
        x = com.microsoft.GatherBlockQuantized<bits = {bits}, block_size = 32>({inputs})
        y = Tanh(x) }}"""
    model = parse(text, 21, **weights)
    model.ir_version = 10
    fused = fuse(model, tmp_path, dims={"N": 4})
    assert fused.groups == [{"x", "y"}]
    fused.check(ids=np.array([[0, 49, -1, -50, 7]]))
