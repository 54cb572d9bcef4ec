import numpy as np
import onnx
import pytest

from benchmarks import encoders, peer_steps, setups
from benchmarks.encoders import IN_THE_MEAN, PEER, goals
from benchmarks.setups import GPUS, SetUp, estimates_of, fastest
from onnxweave.cost.launch import Time
from onnxweave.forecast.provider import ProviderOptions
from onnxweave.forecast.step import FUSED, Step
from tests.helpers import parse

NET = """g (float[1,32,28,28] x) => (float[1,32,28,28] y) {
    a = Conv<pads = [1, 1, 1, 1]>(x, w, b)  r = Relu(a)  c = Conv<pads = [1, 1, 1, 1]>(r, v, b)
    s = Add(c, r)  y = Relu(s) }"""


@pytest.fixture
def net(tmp_path):
    rng, shapes = np.random.default_rng(0), {"w": (32, 32, 3, 3), "v": (32, 32, 3, 3), "b": (32,)}
    weights = {name: rng.normal(0, 0.06, size).astype(np.float32) for name, size in shapes.items()}
    onnx.save(parse(NET, 17, **weights), path := tmp_path / "net.onnx")
    return path


def taking(*launches):
    steps = [Step(("n",), FUSED, Time(us, 0, "launch"), blocks=blocks) for us, blocks in launches]
    return dict.fromkeys(GPUS, SetUp((), ProviderOptions(), steps, ()))


def test_a_peer_is_converted_to_fp16_and_gets_the_best_provider_options(net, tmp_path):
    peer_steps.apply("fp16", net, half := tmp_path / "half.onnx")
    assert onnx.load(half).graph.initializer[0].data_type == onnx.TensorProto.FLOAT16
    (found,) = estimates_of({("fp16",): half})
    for setup in found.values():
        assert setup.provider.fuse_conv_bias and "fuse_conv_bias=1" in str(setup)
    assert fastest([taking((1e6, 1)), found, taking((2e6, 1))]) == found


def test_an_optimiser_that_fails_leaves_its_error_and_nothing_else(tmp_path):
    (source := tmp_path / "bad.onnx").write_bytes(b"\xff no model")
    peer_steps.apply("fp16", source, tmp_path / "result.onnx")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["bad.onnx", "result.failed"]


def test_a_peers_time_is_kept_until_the_model_of_time_changes(net, tmp_path, monkeypatch):
    asked = []
    monkeypatch.setattr(setups, "peer_folder", lambda _: tmp_path)
    monkeypatch.setattr(setups, "half_peer_models", lambda name: asked.append(name) or {(): net})
    first = setups.best_peer("net")
    assert setups.best_peer("net") == first and len(asked) == 1
    monkeypatch.setattr(setups, "_source_hash", lambda: "changed")
    assert setups.best_peer("net", is_quick=True) == first and len(asked) == 1
    assert setups.best_peer("net") == first and len(asked) == 2


def test_our_launches_have_their_blocks_and_their_operators(net, monkeypatch):
    monkeypatch.setattr(encoders, "fetch", lambda _: net)
    monkeypatch.setattr(encoders, "options", lambda _: {})
    found = encoders.ours_for_each_gpu("net", "own", is_static=True)["H100"]
    steps, calls = found.steps, found.calls
    assert all(step.operator == FUSED and step.blocks for step in steps)
    assert sum("Conv" in calls[step.nodes[0]] for step in steps) == 2


def test_the_goals_are_judged_over_all_the_models():
    rows = {name: {PEER: taking((200, 0)), "own": taking((100, 100))} for name in IN_THE_MEAN}
    rows["resnet50"]["own"] = taking(*[(50, 99)] * 6, (100, 100))
    found = {goal.what: (goal.value, goal.is_met) for goal in goals(rows, "own")}
    assert found["geometric mean, A100"] == (pytest.approx(2 ** (5 / 7)), True)
    assert found["the worst, H100"] == (0.5, False)
    assert found["ResNet-50's launches under 100 blocks"] == (6, False)
    assert not any("mean" in goal.what for goal in goals({"vit": rows["vit"]}, "own"))
