import pytest

from benchmarks.gpu_checks import race, whole_model
from benchmarks.gpu_checks.encoder import Encoder
from tests.benchmarks.helpers import TICK_US, emulator_target


def test_the_encoders_launch_plans_replay_in_one_graph(monkeypatch):
    monkeypatch.setattr(race, "WARM_UP_ROUNDS", 0)
    encoder = Encoder(layers=2, tokens=16, width=64, heads=2)
    outcome = whole_model.parts(emulator_target(), encoder, rounds=1)[whole_model.TORCH_GRAPH]()
    assert outcome.passed, outcome.findings
    assert [timing.weights_in for timing in outcome.timings] == ["L2", "DRAM"]
    for timing in outcome.timings:  # Emptying the cache is not timed.
        assert 0 < timing.launches <= 2 * 7
        assert timing.median_us == pytest.approx(timing.launches * TICK_US)
    assert "PyTorch" in outcome.skipped[0]
