"""The benchmark of pairs: its kernels, and its logic on the emulator with a made-up clock."""

import ctypes
import sys
from collections import defaultdict
from dataclasses import replace

import pytest

from benchmarks.gpu_checks.outcome import Check, Outcome, Timing
from benchmarks.gpu_checks.results import Results
from benchmarks.pairs import __main__ as command
from benchmarks.pairs import forms, kinds, on_gpu, savings, without_gpu
from benchmarks.pairs.bench import Bench
from onnxweave import Error, Unsupported
from tests.benchmarks.helpers import TICK_US, GraphDriver, emulator_target, run_all
from tests.gpu.test_unequal_blocks import BLOCKS, check_partition

PAIR = ("gelu", "inverse_cdf")
QUICK = on_gpu.Effort(repeats=2, rounds=1, warm_up_rounds=0)


class StreamsDriver(GraphDriver):
    """Each stream has its own clock. Launches that are being timed only tick it."""

    needed_hold_us = 200

    def __init__(self):
        super().__init__()
        self._clocks, self._streams = defaultdict(float), 0
        self._names, self._held_us, self._timing = {}, 0, False

    def _submit(self, step):
        return step() if self._capture is None else self._capture[1].append(step)

    def cuStreamCreate(self, stream, flags):
        self._streams += 1
        stream._obj.value = self._streams

    def cuStreamSynchronize(self, stream):
        pass

    def cuModuleGetFunction(self, function, module, name):
        status = self._emulator.cuModuleGetFunction(function, module, name)
        self._names[function._obj.value] = name
        return status

    def cuLaunchKernel(self, function, *rest):
        *shape, stream, addresses, extra = rest

        def tick():
            self._clocks[stream.value] += TICK_US

        if self._names[function.value] == b"hold":
            self._held_us, self._timing = ctypes.c_int.from_address(addresses[0]).value, True
        self._submit(tick)
        if not self._timing and self._capture is None:
            return self._emulator.cuLaunchKernel(function, *shape, None, addresses, extra)
        return 0

    def cuEventRecord(self, event, stream):
        self._submit(lambda: self._objects.__setitem__(event.value, self._clocks[stream.value]))

    def cuStreamWaitEvent(self, stream, event, flags):
        def wait():
            self._clocks[stream.value] = max(self._clocks[stream.value], self._objects[event.value])

        self._submit(wait)

    def cuGraphLaunch(self, executable, stream):
        for step in self._objects[executable.value]:
            step()

    def cuEventQuery(self, event):
        self._timing = False
        return 600 if self._held_us >= self.needed_hold_us else 0


@pytest.fixture(scope="module")
def target():
    emulator = emulator_target()
    return replace(emulator, gpu=replace(emulator.gpu, arch="sm_90"), open_driver=StreamsDriver)


@pytest.fixture(scope="module")
def built():
    return forms.fused(PAIR, "small", "sm_90")


def half_done(form):
    x, y, z = form.kernel.grid
    return replace(form, kernel=replace(form.kernel, grid=(x // 2, y, z)))


@pytest.mark.parametrize("name", kinds.KINDS)
def test_each_kernel_computes_what_numpy_does(name):
    assert without_gpu.check_alone(name).passed
    assert not kinds.against_numpy(
        name, kinds.inputs(name, "small"), kinds.blank(name, "small")
    ).passed


def test_without_a_gpu_it_checks_results_and_gives_no_times(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["pairs", "--only", "gelu", "--size", "small", "--arch", "90"])
    assert command.main() == 0
    printed = capsys.readouterr().out
    assert "| `weave` | 1 of 1 | 1 |" in printed and "load waits 1 (1 + 1)" in printed
    assert " us" not in printed and "measured" not in printed


def test_the_emulated_check_notices_a_wrong_kernel(built):
    assert not without_gpu.check_fused(PAIR, half_done(built["weave"]).kernel).passed


def test_every_form_is_checked_then_timed(target, monkeypatch):
    monkeypatch.setitem(on_gpu.EFFORTS, "small", QUICK)
    outcome = run_all(on_gpu.Tournament(target, "small", [PAIR]).parts())
    assert outcome.passed and not outcome.skipped
    assert {t.candidate: t.median_us / TICK_US for t in outcome.timings} == {
        savings.SERIAL: 2,
        **dict.fromkeys([savings.STREAMS, savings.STREAMS_GRAPH, savings.AUTO_GRAPH], 1),
        **dict.fromkeys(forms.STRATEGIES, 1),
    }


def test_a_wrong_or_refused_form_is_not_timed(target, built, monkeypatch):
    monkeypatch.setitem(on_gpu.EFFORTS, "small", QUICK)
    # The right form runs first, so its results must not be left for the wrong one.
    given = {"weave": built["weave"], "auto": half_done(built["weave"]), "split": Unsupported("no")}
    outcome = on_gpu.Tournament(target, "small", [PAIR]).time_forms(PAIR, given)
    assert [f.subject for f in outcome.findings if not f.passed] == [
        "gelu + inverse_cdf, small, auto"
    ]
    assert {t.candidate for t in outcome.timings} & {*given, savings.AUTO_GRAPH} == {"weave"}
    assert outcome.skipped == ["gelu + inverse_cdf, small: no"]


def test_a_time_that_includes_pythons_is_never_given(target, monkeypatch):
    monkeypatch.setattr(StreamsDriver, "needed_hold_us", 10**9)
    with pytest.raises(Error, match="before the work was submitted"):
        Bench(target).held_timer(lambda: None)()


def timings(auto):
    return [
        Timing(f"pair {number}", candidate, 1, time, time, time)
        for number, fused in enumerate(auto)
        for candidate, time in ((savings.STREAMS, 10), ("auto", fused))
    ]


@pytest.mark.parametrize(
    ("auto", "row", "verdict"),
    [
        ([7, 8], "| 2 | 25.0% | 30.0% | 20.0% | 0 |", ": met."),
        ([9, 8], "| 2 | 15.0% | 20.0% | 10.0% | 0 |", ": MISSED."),
        ([1, 11], "| 2 | 40.0% | 90.0% | -10.0% | 1 |", ": MISSED."),
        ([1], "| 1 | 90.0% | 90.0% | 90.0% | 0 |", "only 1 of 2 pairs were timed."),
    ],
)
def test_the_goal(auto, row, verdict):
    *_, found, last = savings.table(timings(auto), pairs=2)
    assert found.endswith(row) and last.endswith(verdict)


def test_a_results_file_is_summarised(tmp_path, capsys):
    saved = Results([Check("pairs-large", dict)], emulator_target(), tmp_path / "r.json")
    saved.of["pairs-large"].done["all"] = Outcome(timings=timings([5] * 49))
    saved.save()
    command.summarise(tmp_path / "r.json", kinds.SIZES)
    small, large = capsys.readouterr().out.split("The large size. Times: none: not a GPU.")
    assert "only 0 of 49" in small and "| 49 | 50.0% |" in large


@pytest.mark.parametrize("blocks", BLOCKS, ids=str)
def test_the_gpu_test_of_unequal_blocks_on_the_emulator(blocks):
    check_partition(emulator_target(), blocks, grid=(2, 2))
