import numpy as np
import pytest

from tests.helpers import normal, parse
from tests.passes.rewriting import rewritten


def model(batch, tokens, target, projection="MatMul(r, w)", outputs=""):
    text = f"""g (float[{batch}, 2, {tokens}, 5] p, float[{batch}, 2, 5, 4] v)
        => (float[{",".join("abc"[: len(target)])}] y{outputs}) {{
        m = MatMul(p, v)
        t = Transpose<perm = [0, 2, 1, 3]>(m)
        r = Reshape(t, target)
        o = {projection}
        y = Relu(o)
    }}"""
    return parse(text, target=np.array(target), w=normal(8, 8))


@pytest.mark.parametrize(
    ("batch", "tokens", "target", "projection"),
    [
        (1, 12, [1, 12, 8], "MatMul(r, w)"),
        ("N", 128, [0, 0, 8], "MatMul(r, w)"),
        ("N", 128, [-1, 8], "Gemm<transB = 1>(r, w)"),
    ],
)
def test_the_transpose_goes(tmp_path, batch, tokens, target, projection):
    result = rewritten(model(batch, tokens, target, projection), tmp_path)
    assert result.kept == {"join heads"}
    assert not result.operators["Transpose"]
    for size in [1] if batch == 1 else [3, 0]:
        result.check(p=normal(size, 2, tokens, 5), v=normal(size, 2, 5, 4))


@pytest.mark.parametrize(
    ("batch", "tokens", "outputs", "matmul"),
    [
        (1, 13, "", "library"),
        (1, "S", "", "library"),
        (1, 12, ", float[a, b, c] r", "library"),
        (1, 12, "", "own"),
    ],
)
def test_it_stays_where_that_could_be_slower_or_is_needed(tmp_path, batch, tokens, outputs, matmul):
    result = rewritten(model(batch, tokens, [0, 0, 8], outputs=outputs), tmp_path, matmul)
    assert "join heads" not in result.rewrites


@pytest.mark.parametrize(("batch", "typical"), [(512, {}), ("N", {"N": 1})])
def test_it_stays_where_a_product_for_each_item_would_be_slower(tmp_path, batch, typical):
    text = f"""g (float[{batch}, 8, 4, 4] p, float[{batch}, 8, 4, 64] v) => (float[?, 4, 512] y) {{
        m = MatMul(p, v)  t = Transpose<perm = [0, 2, 1, 3]>(m)
        r = Reshape(t, target)  y = MatMul(r, w)
    }}"""
    original = parse(text, target=np.array([0, 0, 512]), w=normal(512, 512))
    assert not rewritten(original, tmp_path, dims=typical).kept
