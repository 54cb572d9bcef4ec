"""Prefetching the next launch's weights: the kernel, its place in a model, and its estimate."""

import re
from dataclasses import replace

import numpy as np
import pytest
from onnx import helper

import onnxweave
from onnxweave.build import compiled
from onnxweave.cost.gpus import target_named
from onnxweave.cost.prefetch import prefetch_work, time_in_turn
from onnxweave.cost.work import Unit, Work
from onnxweave.runtime.format import DOMAIN
from onnxweave.weaver.prefetch import prefetch_arguments, with_prefetch
from tests.helpers import fuse, normal, save
from tests.weaver.helpers import OWN_WORD, launch, written
from tests.weaver.layers import WIDTH, layers

H100, MIB = target_named("H100"), 1 << 20
WAITING = Work(Unit.HALF, 9, 128, 100_000, 0, round_trips=5)
STREAMING = Work(Unit.HALF, 1024, 128, 32 * MIB, 0, 1, weights=32 * MIB)


def counting(fused):
    """Each prefetch adds 1 to the word that it names."""
    ptx = re.sub(r"prefetch.global.L2 (\S+);", r"red.global.add.u32 \1, 1;", fused.ptx)
    return replace(fused, ptx=ptx)


@pytest.mark.parametrize(("size", "blocks"), [(0, 1), (1, 1), (4097, 3), (50_001, 7), (640, 132)])
def test_each_sector_is_asked_for_once_and_none_beyond(size, blocks):
    host = written(f"{OWN_WORD} st.global.u32 [%y], %r1;")
    fused = with_prefetch(host, 2, blocks, "fused", "sm_90")
    x, y = np.arange(32, dtype=np.uint32), np.zeros(32, np.uint32)
    arguments = [x, y, np.uint32(0)]
    for part in (size, size // 2):
        arguments += [
            np.zeros(size // 4 + 1, np.uint32),
            *np.uint32(prefetch_arguments(part, blocks)),
        ]
    launch(counting(fused), {}, arguments)
    assert y.tolist() == x.tolist()
    for counts, part in ((arguments[3], size), (arguments[6], size // 2)):
        assert np.repeat(4 * np.arange(counts.size), counts).tolist() == list(range(0, part, 32))


@pytest.mark.parametrize(("length", "fetches"), [(99, 2), (100, 0)])
def test_a_length_on_the_gpu_can_turn_it_off(length, fetches):
    fused = with_prefetch(written(""), 1, 1, "fused", "sm_90", is_limited=True)
    x, counts = np.zeros(1, np.uint32), np.zeros(16, np.uint32)
    arguments = [counts, *np.uint32(prefetch_arguments(64, 1)), np.int32([length]), np.int32(100)]
    launch(counting(fused), {}, [x, x, np.uint32(0), *arguments])
    assert counts.sum() == fetches


def microseconds(work, fetched=0, arrived=0):
    members = [work, *([prefetch_work(fetched, 128, H100)] if fetched else [])]
    return time_in_turn(members, H100, "partition", arrived).microseconds


def test_the_bytes_cost_the_launch_that_fetches_them():
    at_peak = 8 * MIB / H100.bandwidth / 1e3
    assert microseconds(WAITING, MIB // 2) == microseconds(WAITING)
    assert microseconds(WAITING, 8 * MIB) > H100.reach.launch + at_peak > microseconds(WAITING)
    cost = microseconds(STREAMING, 8 * MIB) - microseconds(STREAMING)
    assert cost > at_peak
    assert cost + 1e-9 >= microseconds(STREAMING) - microseconds(STREAMING, arrived=8 * MIB) > 0


def test_no_more_arrives_than_stays_in_l2():
    assert microseconds(STREAMING, arrived=32 * MIB) == microseconds(STREAMING, arrived=9 * MIB)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    folder = tmp_path_factory.mktemp("layers")
    return fuse(layers(), folder, target="T4", arch=[])


def test_a_layer_takes_the_next_ones_weights_and_shares_its_code(fused):
    *fetching, last = (node for node in fused.model.graph.node if node.domain == DOMAIN)
    assert len({(node.op_type, node.input[0]) for node in fetching}) == 1
    for node, following in zip(fetching, [*fetching[1:], last], strict=True):
        assert node.input[-1] in following.input[2:]
    stored = [t for t in fused.model.graph.initializer if list(t.dims) == [WIDTH, WIDTH]]
    assert len(stored) == 4
    assert [bool(g["prefetched_bytes"]) for g in fused.report["groups"]] == [1, 1, 1, 0]
    assert "prefetch.global.L2" in fused.code().ptx
    fused.check({"x0": normal(1, WIDTH, dtype=np.float16)}, 0.03)


def test_the_estimate_charges_the_first_launch_and_credits_the_next(fused, monkeypatch):
    estimate = onnxweave.estimate(fused.path, target="T4")
    first, second, *_ = estimate["launches"]
    assert 0 < first["prefetched_bytes"] <= target_named("T4").weight_room
    assert second["microseconds"] < first["microseconds"]
    assert estimate["microseconds"] == pytest.approx(fused.report["latency"]["after_us"], rel=1e-3)
    monkeypatch.setattr(compiled, "prefetches", lambda *_: {})
    plain = onnxweave.analyze(fused.original, target="T4")["latency"]["after_us"]
    assert estimate["microseconds"] < plain <= 4 * first["microseconds"] + 1e-3


@pytest.mark.parametrize("options", [{"target": "H100"}, {"target": "T4", "dims": {"rows": 64}}])
def test_weights_that_stay_in_l2_and_many_rows_get_none(tmp_path, options):
    path = save(layers("rows"), tmp_path)
    groups = onnxweave.analyze(path, matmul="own", **options)["groups"]
    assert groups
    assert not any(group["prefetched_bytes"] for group in groups)


def test_none_is_made_across_a_launch_of_orts(tmp_path):
    model = layers(count=3)
    model.graph.node.insert(3, helper.make_node("Hardmax", ["x1"], ["h"], "h"))
    model.graph.node[4].input[0] = "h"
    groups = onnxweave.analyze(save(model, tmp_path), target="T4")["groups"]
    assert [bool(group["prefetched_bytes"]) for group in groups] == [False, True, False]
