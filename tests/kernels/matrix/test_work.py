"""The work of a matrix kernel counts each tensor once, and holds at sizes it was not made for."""

from dataclasses import replace

import pytest

from onnxweave.cost.gpus import DEFAULT_TARGETS, target_of
from onnxweave.cost.launch import launch_time
from onnxweave.cost.libraries import attention_time, product_time
from onnxweave.cost.work import Unit
from onnxweave.kernels.matrix.work import FIXED_TRIPS
from onnxweave.sizes import evaluate
from tests.kernels.matrix.helpers import Kernels, graph

ATTENTION = "t = Transpose<perm = [0, 2, 1]>(k)  s = MatMul(q, t)  p = Softmax(s)  y = MatMul(p, v)"


def works(text, typical, actual=None, kind="float16"):
    """Of each launch's first variant. The model has one dynamic size, N."""
    kernels = Kernels(text, kind, {"N": typical})
    values = dict.fromkeys(kernels.site.region.typical, typical if actual is None else actual)
    found = [launch[0].sources[0].work for launch in kernels.launches]
    return [work.map_sizes(lambda size: evaluate(size, values)) for work in found]


@pytest.mark.parametrize(("typical", "actual"), [(1, 1), (1, 5), (200, 200), (200, 3000)])
def test_a_product_counts_its_prologue_and_epilogue(typical, actual):
    body = "g = Mul(a, gate)  p = MatMul(g, w)  s = Add(p, bias)  y = Mul(s, s)"
    (work,) = works(graph("a[N,96] gate[96] w[96,80] bias[80]", body, y=2), typical, actual)
    assert work.bytes == 2 * (actual * 96 + 96 + 96 * 80 + 80 + actual * 80)
    assert (work.weights, work.operations) == (2 * 96 * 80, 2 * actual * 96 * 80)


def test_a_convolution_counts_its_image_once_and_its_filters_as_weights():
    text = graph("x[N,16,12,12] w[32,16,3,3]", "y = Conv<pads = [1, 1, 1, 1]>(x, w)", y=4)
    (work,) = works(text, 2, 3)
    assert work.weights == 2 * 32 * 16 * 9
    assert work.bytes == work.weights + 2 * 3 * (16 + 32) * 144


def test_the_parts_of_a_split_sum_are_written_and_read():
    (work,) = works(graph("a[N,16384] w[16384,64]", "y = MatMul(a, w)", y=2), 64)
    assert work.bytes == 2 * (2 * 64 * 16384 + 64 * 64)
    assert work.blocks > 32 and work.lead_trips >= FIXED_TRIPS + 3


@pytest.mark.parametrize("queries", [1, 70])
def test_attention_never_stores_its_scores(queries):
    text = graph(f"q[4,{queries},32] k[4,N,32] v[4,N,32]", ATTENTION, y=3)
    (work,) = works(text, 64, 896)
    assert work.bytes == 2 * 4 * 32 * 2 * (queries + 896)
    assert work.operations == 4 * 4 * queries * 896 * 32


def test_a_product_of_nothing_is_free():
    (work,) = works(graph("a[N,96] w[96,80]", "y = MatMul(a, w)", y=2), 200, 0)
    assert launch_time([work], DEFAULT_TARGETS[0]).microseconds == 0


@pytest.mark.parametrize("gpu", DEFAULT_TARGETS, ids=repr)
def test_our_kernels_lose_to_the_libraries_where_those_are_strong(gpu):
    text = graph("a[N,4096] w[4096,4096]", "y = MatMul(a, w)", y=2)
    for typical, actual in ((1, 512), (4096, 4096)):
        library = product_time(1, actual, 4096, 4096, Unit.HALF, gpu).microseconds
        assert launch_time(works(text, typical, actual), gpu).microseconds > library
    cache = works(graph("q[8,1,64] k[8,N,64] v[8,N,64]", ATTENTION, y=3), 64, 8192)
    library = attention_time(1, 8, 8, 64, 1, 8192, Unit.HALF, gpu).microseconds
    assert launch_time(cache, gpu).microseconds > 1.3 * library


@pytest.mark.parametrize(
    "text",
    [
        graph("q[2,32,32] k[2,N,32] v[2,N,32]", ATTENTION, y=3),
        graph("a[N,64] w[64,32]", "p = MatMul(a, w)  y = Tanh(p)", y=2),
    ],
    ids=["attention", "product"],
)
def test_work_does_not_depend_on_the_rates_of_the_gpu_that_it_was_planned_for(text, monkeypatch):
    gpu, found = target_of("sm_90"), []
    for planned in (gpu, replace(gpu, teraflops=(gpu.teraflops[0] * 0.8, *gpu.teraflops[1:]))):
        monkeypatch.setattr("tests.kernels.matrix.helpers.target_of", lambda *_, g=planned, **k: g)
        found.append(works(text, 32))
    assert found[0] == found[1]
