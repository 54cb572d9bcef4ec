from dataclasses import replace

import pytest

from benchmarks.gpu_checks import decode, race
from models.decoders import FAMILIES
from tests.benchmarks.helpers import TICK_US, emulator_target


@pytest.fixture(scope="module")
def parts():
    decoder = replace(FAMILIES["llama"], layers=1, context=64, vocabulary=1100)
    return decode.parts(emulator_target(), decoder, lengths=(20,), rounds=1)


@pytest.fixture(autouse=True)
def no_warm_up(monkeypatch):
    monkeypatch.setattr(race, "WARM_UP_ROUNDS", 0)


def test_a_tokens_stored_plans_replay_in_one_graph_with_and_without_early_launches(parts):
    outcome = parts[f"int4 token on 20, against {decode.EARLY}"]()
    assert outcome.passed and len(outcome.findings) == 4, outcome
    assert [timing.candidate for timing in outcome.timings] == [race.OURS, decode.EARLY]
    for timing in outcome.timings:
        assert 5 < timing.launches <= 10 and timing.predicted_us > 0
        assert timing.median_us == pytest.approx(timing.launches * TICK_US)


def test_a_token_with_wrong_logits_fails_and_is_not_timed(parts, monkeypatch):
    real = decode._program

    def without_the_cache(model, feeds):
        program, inputs, shared = real(model, feeds)
        return program, inputs | {name: 0 * inputs[name] for name in shared.values()}, shared

    monkeypatch.setattr(decode, "_program", without_the_cache)
    outcome = parts[f"fp16 token on 20, against {race.TORCH_GRAPH}"]()
    assert outcome.failed and not outcome.timings and "PyTorch" in outcome.skipped[0]
