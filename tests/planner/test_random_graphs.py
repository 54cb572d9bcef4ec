import os

import pytest

from tests.helpers import fuse
from tests.planner.random_graphs import RandomGraph, RandomProducts


@pytest.mark.parametrize("seed", range(int(os.environ.get("ONNXWEAVE_TEST_SEEDS", "12"))))
def test_a_random_graph_is_fused_and_computes_the_same(seed, tmp_path):
    graph, static = RandomGraph(seed), seed % 3 == 0
    typical = {"B": 2, "S": [12, 7, 40, 1][seed % 4]}
    fused = fuse(graph.model(), tmp_path, dims=typical, static=static, matmul="library")
    assert fused.groups
    assert not [reason for reason in fused.reasons.values() if "cannot be fused" in reason]
    for sizes in [typical] if static else [typical, {"B": 1, "S": 1}, {"B": 3, "S": 133}]:
        fused.check(graph.feeds(**sizes), 2e-4)


@pytest.mark.parametrize("seed", range(8, 8 + int(os.environ.get("ONNXWEAVE_TEST_SEEDS", "3"))))
def test_so_is_one_with_products(seed, tmp_path):
    graph, static = RandomProducts(seed, steps=10), seed % 3 != 1
    typical = {"B": 1 + seed % 2, "S": [12, 7, 40, 1][seed % 4]}
    fused = fuse(graph.model(), tmp_path, dims=typical, static=static, matmul="own")
    has_products = any(node.op_type in ("MatMul", "Conv") for node in graph.nodes)
    assert (fused.report["matmul"]["own"] > 0, fused.report["matmul"]["library"]) == (
        has_products,
        0,
    )
    assert not [reason for reason in fused.reasons.values() if "cannot be fused" in reason]
    for sizes in [typical] if static else [typical, {"B": 1, "S": 1}, {"B": 3, "S": 37}]:
        fused.check(graph.feeds(**sizes), 2e-4)
