"""The check's logic, on the emulator with a made-up clock. No time here is a measurement."""

import json
from dataclasses import asdict, astuple, replace

import pytest

from benchmarks.gpu_checks import time_model
from benchmarks.gpu_checks.matrix import Contest
from benchmarks.gpu_checks.outcome import Timing
from onnxweave.cost.gpus import Reach, target_named
from onnxweave.cost.work import Unit, Work
from tests.benchmarks import helpers
from tests.benchmarks.test_matrix_check import Libraries


class Driver(helpers.GraphDriver):
    """A graph of the libraries' calls holds no launch here, yet it takes time."""

    def cuGraphLaunch(self, executable, stream):
        self._now_us += 1
        return super().cuGraphLaunch(executable, stream) if self._objects[executable.value] else 0


def test_every_family_is_predicted_beside_its_time():
    cases = [
        time_model.pointwise(2, 64),
        time_model.softmax("rows", 2, 64),
        time_model.softmax("spread rows", 1, 151936),
        time_model.product("thin product", 1, 24, 16),
        time_model.product("tiled product", 16, 24, 16),
        time_model.convolution(3, 5, 4, 3),
        time_model.attention(2, 1, 8, 8),
    ]
    assert [case.family for case in cases] == [each[0].family for each in time_model.FAMILIES]
    target, libraries = replace(helpers.emulator_target(), open_driver=Driver), Libraries()
    contest = Contest(target, libraries, libraries, repeats=1, rounds=1, tunes=False)
    outcome = helpers.run_all(contest.parts(cases, ["fp32"]))
    assert outcome.passed and all(timing.predicted_us > 1 for timing in outcome.timings)

    saved = [Timing(**json.loads(json.dumps(asdict(timing)))) for timing in outcome.timings]
    for timing in (timing for timing in saved if timing.work):
        assert time_model.predicted(timing, target.modelled) == pytest.approx(
            timing.predicted_us, abs=1e-3
        )
    assert [t.launches for t in saved if t.family == "spread rows"] == [2]
    *lines, constants = time_model.conclusions(saved, target)
    families = {line.partition(",")[0] for line in lines}
    assert families == {"cuBLAS", "cuDNN", *(case.family for case in cases)}
    assert "Reach(launch=" in constants


def test_the_refit_finds_the_constants_of_another_gpu():
    gpu, other = target_named("H100"), Reach(launch=2.2, memory=0.6, arithmetic=0.5, round_trip=2.5)
    small = Work(Unit.FP32, 1000, 256, 1000, 1000, 1)
    changes = {}, {"bytes": 10**9}, {"operations": 10**10}, {"round_trips": 200}
    timings = []
    for change in changes:
        timing = Timing("", "", 1, 0, 0, 0, work=[list(astuple(replace(small, **change)))])
        time = time_model.predicted(timing, replace(gpu, reach=other))
        timings.append(replace(timing, median_us=time))
    assert astuple(time_model.refit(timings, gpu)) == pytest.approx(astuple(other), rel=0.02)


def test_without_times_there_is_nothing_to_conclude():
    assert not list(time_model.conclusions([], helpers.emulator_target()))
