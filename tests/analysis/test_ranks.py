import itertools

import numpy as np
import onnx_ir as ir
import pytest

from onnxweave.analysis.ranks import implied_rank, likely_rank
from tests.helpers import normal, parse, stock

WEIGHTS = {
    "w": normal(4, 4, 1),
    "r": normal(1, 4, 4),
    "m": normal(4, 4),
    "pair": np.array([1, 1]),
    "scales": np.ones(2, np.float32),
}


def model_of(nodes):
    weights = {name: array for name, array in WEIGHTS.items() if f" {name}" in nodes}
    return parse(f"g (float[] x) => (float[] y) {{ {nodes} }}", 18, **weights)


def ranks_that_run(model):
    session, found = stock(model), set()
    for rank, size in itertools.product(range(6), (4, 1, 0)):
        try:
            session.run(None, {"x": normal(*[size] * rank)})
            found.add(rank)
        except Exception:
            pass
    return found


@pytest.mark.parametrize(
    ("nodes", "rank"),
    [
        ("y = Conv (x, w)", 3),
        ("y = ConvTranspose (x, w)", 3),
        ("y = MaxPool <kernel_shape = [1, 1]> (x)", 4),
        ("y, i = MaxPool <kernel_shape = [1, 1]> (x)", 4),
        ("y = AveragePool <kernel_shape = [1]> (x)", 3),
        ("y = LpPool <kernel_shape = [1]> (x)", 3),
        ("y = RNN <hidden_size = 4> (x, r, r)", 3),
        ("y = SpaceToDepth <blocksize = 2> (x)", 4),
        ('y = Einsum <equation = "ij,jk->ik"> (x, m)', 2),
        ("y = Pad (x, pair)", 1),
        ("y = Resize (x, , scales)", 2),
        ("y = Tile (x, pair)", 2),
        ("e = Exp (x)  y = Transpose <perm = [1, 0, 2]> (e)", 3),
    ],
)
def test_a_rank_is_implied_only_if_ort_runs_no_other(nodes, rank):
    model = model_of(nodes)
    assert implied_rank(ir.serde.deserialize_graph(model.graph).inputs[0]) == rank
    assert ranks_that_run(model) == {rank}


@pytest.mark.parametrize(
    "nodes",
    [
        "y = Gemm (x, m)",
        "y = Concat <axis = 0> (x, m)",
        "e = Add (x, m)  y = Transpose <perm = [1, 0]> (e)",
    ],
)
def test_where_ort_runs_others_it_is_only_likely(nodes):
    model = model_of(nodes)
    x = ir.serde.deserialize_graph(model.graph).inputs[0]
    assert (implied_rank(x), likely_rank(x)) == (None, 2)
    assert ranks_that_run(model) > {2}
