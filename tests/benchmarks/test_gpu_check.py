"""The GPU check's own logic, on the emulator."""

import time
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from benchmarks.gpu_checks import agreement, gpu_tests, speed
from benchmarks.gpu_checks.bandwidth import share_of_copy
from benchmarks.gpu_checks.checks import CHECKS
from benchmarks.gpu_checks.compare import close, identical
from benchmarks.gpu_checks.device import Device
from benchmarks.gpu_checks.outcome import Check
from benchmarks.gpu_checks.results import Results
from benchmarks.gpu_checks.runner import Runner
from benchmarks.gpu_checks.samples import sample_models
from benchmarks.gpu_checks.speed import time_workloads
from benchmarks.gpu_checks.workloads import MEMBERS, UNFUSED, workload
from onnxweave.options import STRATEGIES
from tests.benchmarks import helpers

SAMPLES = {model.graph.name: model for model in sample_models()}


@pytest.fixture(scope="module")
def target():
    return helpers.emulator_target()


def test_every_check_lists_its_parts(target):
    assert all(check.parts(target) for check in CHECKS if check.name != "tests")


def test_a_gpu_test_that_faults_does_not_fail_the_next(target, tmp_path):
    (tmp_path / "test_broken.py").write_text("import absent_module\n")
    (tmp_path / "test_some.py").write_text(
        "import pytest\n"
        "spoiled = []\n"
        "def test_faults(): spoiled.append(1); assert 1 == 2\n"
        "@pytest.mark.parametrize('n', ['(1, 2)'])\n"
        "def test_good(n): assert not spoiled\n"
        "def test_absent(): pytest.skip('no provider')\n"
    )
    (tmp_path / "pytest.ini").touch()  # Or the names depend on where the checkout lies.
    checks = [Check("tests", partial(gpu_tests.parts, folder=tmp_path))]
    results = Results(checks, target, tmp_path / "results.json")
    assert not Runner(target, results, time.monotonic() + 600).run(checks)
    outcome = results.of["tests"].outcome
    assert {f.subject: f.passed for f in outcome.findings} == {
        "test_broken.py": False,
        "test_some.py::test_faults": False,
        "test_some.py::test_good[(1, 2)]": True,
    }
    assert "absent_module" in outcome.findings[0].detail and "1 == 2" in outcome.findings[1].detail
    assert outcome.skipped == ["test_some.py::test_absent: no provider"]


@pytest.mark.parametrize("name", SAMPLES)
def test_every_form_is_checked_then_timed(target, name):
    work, device = workload(SAMPLES[name], 3), Device(target)
    outcome = time_workloads(device, [work], repeats=2, rounds=2)
    assert outcome.passed
    launches = {timing.candidate: timing.launches for timing in outcome.timings}
    more = {"lookups": -3, "contrib": 1}  # Arithmetic on shapes, and the kernel for the lengths.
    assert launches == {
        UNFUSED: len(SAMPLES[name].graph.node) + more.get(name, 0),
        MEMBERS: len(work.outputs),
        **dict.fromkeys(STRATEGIES, 1),
    }
    for timing in outcome.timings:
        assert timing.median_us == pytest.approx(timing.launches * helpers.TICK_US)


def test_each_family_is_checked_and_takes_turns_with_a_copy(target, monkeypatch):
    def counted(timers, *rest):
        entrants.append(len(timers))
        return real(timers, *rest)

    real, entrants, device, shares = speed.samples_in_turn, [], Device(target), {}
    monkeypatch.setattr(speed, "samples_in_turn", counted)
    for model in sample_models("families"):
        outcome = share_of_copy(device, model, 4, repeats=1, rounds=1)
        assert outcome.passed and entrants.pop() == 2
        shares[model.graph.name] = outcome.timings[1].share_of_copy
    # Every launch takes one tick of this clock, so a share is a ratio of bytes.
    assert (shares["transpose"], shares["half"], shares["reduction"]) == (1, 0.75, 0.5)


def test_wrong_kernel_fails_and_is_not_timed(target):
    work = workload(SAMPLES["arithmetic"], 3)
    forms = {MEMBERS: work.forms[MEMBERS], "half done": lambda: work.forms[MEMBERS]()[:1]}
    outcome = time_workloads(Device(target), [replace(work, forms=forms)], repeats=1, rounds=1)
    assert not outcome.passed
    assert [timing.candidate for timing in outcome.timings] == [MEMBERS]


def test_nothing_is_timed_if_the_members_are_wrong(target):
    work = workload(SAMPLES["arithmetic"], 3)
    wrong = replace(work, expected=[1.01 * array for array in work.expected])
    outcome = time_workloads(Device(target), [wrong], repeats=1, rounds=1)
    assert (outcome.passed, outcome.timings) == (False, [])


def test_agreement_notices_one_wrong_bit(target, monkeypatch):
    def flipped(model, device, options=None):
        opened = real(model, device, options)
        run = opened.run

        def spoiled(names, feeds):
            outputs = run(names, feeds)
            outputs[0].view(np.uint32)[36:37, 0] ^= 1
            return outputs

        opened.run = spoiled if options else run
        return opened

    real = agreement.device_session
    monkeypatch.setattr(agreement, "device_session", flipped)
    findings = agreement.compare_model(target, SAMPLES["arithmetic"], "weave").findings
    assert {f.subject.split(", ")[-1]: f.passed for f in findings} == {
        "128 rows": False,
        "1 rows": True,
        "37 rows": False,
    }


@pytest.mark.parametrize(
    ("found", "is_identical", "is_close"),
    [
        ([1, -np.nan, 0], True, True),
        ([1.0000001, np.nan, 0], False, True),
        ([1, np.nan, -0.0], False, True),
        ([1.0001, np.nan, 0], False, False),
        ([1, 5, 0], False, False),
        ([1, np.nan], False, False),
    ],
)
def test_comparisons(found, is_identical, is_close):
    pair = [np.float32(found)], [np.float32([1, np.nan, 0])]
    assert (identical("", *pair).passed, close("", *pair).passed) == (is_identical, is_close)
