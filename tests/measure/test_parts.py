"""Timing, inputs, candidates and the unfused rival, each alone."""

import pickle

import numpy as np
import onnx_ir as ir
import pytest

from onnxweave.errors import InvalidInput
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.measure.candidates import Candidates
from onnxweave.measure.inputs import rotation
from onnxweave.measure.replay import results_of, times_of
from onnxweave.measure.timing import in_turn
from onnxweave.measure.unfused import unfused_program
from onnxweave.planner.groups import find_groups
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import lift, scheduled
from tests.helpers import assert_same, normal, parse, stock
from tests.measure.doubles import GPU, MadeUpSetup


def site_of(model):
    graph = ir.from_proto(model).graph
    facts = KernelFacts.under(graph, {}, MatrixOptions())
    (group,) = find_groups(graph, facts, {}).groups
    return lift(group, facts), facts


def stored(inputs, folder):
    (path := folder / "inputs.pickle").write_bytes(pickle.dumps(inputs))
    return path


def test_timers_take_turns_and_warm_up_and_outliers_do_not_count():
    order, a, b = [], iter([900, 5, 5, 70, 5, 5]), iter([900, 6, 8, 7, 9, 10])
    timers = [lambda: order.append("a") or next(a), lambda: order.append("b") or next(b)]
    first, second = in_turn(timers, warm_up=1, rounds=5)
    assert "".join(order) == "abbaabbaabba"
    assert (first.median, first.spread, second.median, second.spread) == (5, 0, 8, 1)
    assert first.beats(second)
    assert not second.beats(first)


def test_rotating_inputs_differ_but_stay_valid(tmp_path):
    given = {"x": abs(normal(100)), "indices": np.arange(100), "speed": normal(3)}
    first, second, third = rotation(stored(given, tmp_path), 3)
    assert (first["x"] == given["x"]).all()
    assert not (second["x"] == third["x"]).all()
    assert (np.sort(second["x"]) == np.sort(given["x"])).all()
    assert all((second[name] == given[name]).all() for name in ("indices", "speed"))


def test_candidates_vary_tiles_strategy_and_registers():
    site, _ = site_of(
        parse("""g (float[512, 256] a, float[256, 768] b, float[4096] x)
            => (float[512, 768] p, float[4096] r) { p = MatMul(a, b) r = Relu(x) }""")
    )
    candidates = Candidates(site.region, "auto", GPU)
    default, *others = candidates.settings
    varied = {key.rpartition(".")[2] for s in others for key in s if s[key] != default.get(key)}
    assert varied >= {"rows", "columns", "stages", "width", "vectors", "strategy", "max_registers"}
    features = np.array(list(map(candidates.features, candidates.settings)))
    assert features.shape[1] == 8
    assert (np.ptp(features, axis=0) > 0).all()
    assert {s["strategy"] for s in Candidates(site.region, "weave", GPU).settings} == {0}
    with pytest.raises(InvalidInput, match="a setting that no kernel has"):
        scheduled(site, {"0.width": 3})


@pytest.mark.parametrize(
    ("a", "b", "product"),
    [
        ((3, 9, 5), (5, 7), "MatMul(a, b)"),
        ((3, 9, 5), (3, 5, 7), "MatMul(a, b)"),
        ((9, 5), (3, 5, 7), "MatMul(a, b)"),
        ((5, 9), (5, 7), "Gemm<transA = 1, alpha = 0.5>(a, b)"),
        ((9, 5), (7, 5), "Gemm<transB = 1>(a, b)"),
    ],
)
def test_the_unfused_rival_computes_the_group_in_a_launch_for_each_operator(
    tmp_path, a, b, product
):
    model = parse(
        f"""g (float{list(a)} a, float{list(b)} b) => (float[n] y) {{
            p = {product}
            flat = Reshape(p, shape)
            y = Tanh(flat)
        }}""",
        shape=np.array([-1]),
    )
    site, facts = site_of(model)
    inputs, setup = {"a": normal(*a), "b": normal(*b)}, MadeUpSetup(library_us=7)
    program, path = unfused_program(site, inputs, facts, GPU.arch), stored(inputs, tmp_path)
    assert_same(results_of(setup, path, program), stock(model).run(None, inputs))
    assert times_of(setup, path, [program])[0].median == pytest.approx(17)
