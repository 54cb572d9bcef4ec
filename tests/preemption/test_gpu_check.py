"""The GPU check's logic, on the emulator and a made-up clock."""

from dataclasses import replace
from functools import partial

from benchmarks.gpu_checks import preemption
from benchmarks.gpu_checks.samples import sample_models
from tests.benchmarks.helpers import GraphDriver, emulator_target


class WaitingDriver(GraphDriver):
    """Also captures memsets and waits."""

    def __getattr__(self, name):
        if self._capture and name in ("cuMemsetD32Async", "cuStreamWaitValue32_v2"):
            call = getattr(self._emulator, name)
            return lambda *arguments: self._capture[1].append(partial(call, *arguments))
        return super().__getattr__(name)


def compare():
    target = replace(emulator_target(), open_driver=WaitingDriver)
    (model,) = [model for model in sample_models("families") if model.graph.name == "norm"]
    return preemption.compare_forms(target, model, rows=6, trials=2, rounds=1)


def test_each_form_is_checked_and_then_timed_against_its_rival():
    outcome = compare()
    assert outcome.passed and len(outcome.findings) == 3
    ratios = {timing.candidate: timing.ratio for timing in outcome.timings}
    assert [ratios[name] for name in ("plain", "persistent", "session", "alone")] == [1, 1, 2, 1]
    assert [t.candidate for t in outcome.timings if t.p99_us] == ["alone", "streams", "preempting"]


def test_a_form_that_leaves_work_undone_is_not_timed(monkeypatch):
    monkeypatch.setattr(preemption.Lane, "clear", lambda lane, address: None)
    outcome = compare()
    assert not any(finding.passed for finding in outcome.findings) and not outcome.timings
