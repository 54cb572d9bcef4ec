"""How a run of the GPU check shares its time, saves, goes on and ends."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from benchmarks.gpu_checks import results, runner
from benchmarks.gpu_checks.outcome import Check
from benchmarks.gpu_checks.results import CHECKOUT, Results
from benchmarks.gpu_checks.target import Target, system_driver
from onnxweave import InvalidInput
from onnxweave.cuda.driver import Gpu, local_gpu
from tests.benchmarks import made_up_checks
from tests.measure.test_gpu_process import is_running

TARGET = Target(Gpu("Test GPU (1/2)", "sm_90", 1, "13.0"), made_up_checks.Driver, 0)
COMMAND = """
import signal, sys, types
from benchmarks import gpu_check
from benchmarks.gpu_checks import target
from tests.benchmarks.test_gpu_check_runs import TARGET, check
sys.modules["benchmarks.gpu_checks.checks"] = types.SimpleNamespace(CHECKS=[check("a hangs b")])
target.local_target, gpu_check.is_installed = lambda: TARGET, lambda: True
sys.exit(gpu_check.main())
"""


def check(parts, name="one", **fields):
    return Check(name, partial(made_up_checks.scripted, parts), **fields)


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "code_digest", lambda: "the same")
    monkeypatch.setattr(results, "CHECKOUT", tmp_path)
    return tmp_path / "results.json"


def run(checks, path, seconds=600, target=TARGET):
    saved = Results(checks, target, path)
    passed = runner.Runner(target, saved, runner.time.monotonic() + seconds).run(checks)
    assert json.loads(saved.path.read_text())["passed"] == passed
    return passed, results.read(saved.path)[1]


def count_times(timings, target):
    return [f"{len(timings)} times on {target.gpu.name}"]


def test_conclusions_are_printed_and_saved_and_see_no_made_up_time(path, capsys):
    _, saved = run([check("a b", conclude=count_times)], path)
    assert saved["one"].conclusions == ["0 times on Test GPU (1/2)"]
    assert "  0 times on Test GPU (1/2)" in capsys.readouterr().out


@pytest.fixture
def ran(monkeypatch):
    """Parts run in this process, and each takes 10 s of a made-up clock."""
    names, clock = [], SimpleNamespace(now=0, monotonic=lambda: clock.now)

    class Child:
        def __init__(self, check, target):
            self.parts = check.parts(target)

        def __enter__(self):
            return self

        def __exit__(self, *_):
            pass

        def part_names(self, seconds):
            return list(self.parts)

        def run(self, part, seconds):
            clock.now += min(seconds, takes := 1e9 if part == "hangs" else 10)
            if takes > seconds:
                raise TimeoutError
            names.append(part)
            return self.parts[part]()

    monkeypatch.setattr(runner, "Child", Child)
    monkeypatch.setattr(runner, "time", clock)
    return names


@pytest.mark.skipif(local_gpu() is not None, reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_gives_no_times(tmp_path):
    command = [sys.executable, CHECKOUT / "benchmarks" / "gpu_check.py", "-o", "results.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert (done.returncode, done.stdout, list(tmp_path.iterdir())) == (2, "", [])
    assert "no NVIDIA GPU" in done.stderr


def test_times_that_no_gpu_gave_are_neither_printed_nor_stored(ran, path, capsys):
    assert run([check("a")], path)[0]
    assert "123.25" not in path.read_text() + capsys.readouterr().out
    assert "measured" not in path.read_text()


def test_times_from_hardware_are_kept_under_its_name(ran, path, capsys):
    hardware = replace(TARGET, open_driver=system_driver)
    _, saved = run([check("a b", summarise=lambda found: found[1:])], None, target=hardware)
    (file,) = path.parent.glob("benchmarks/results/gpu-test-gpu-1-2.json")
    assert json.loads(file.read_text())["times"] == "measured on Test GPU (1/2)"
    assert [(t.subject, t.median_us) for t in saved["one"].summary] == [("b", 123.25)]
    assert "123.25 us" in capsys.readouterr().out


def test_checks_share_the_run_and_the_next_run_does_the_rest(ran, path):
    checks = [check("a b c d e f", share=3), check("g", "two"), check("h i j k", "three")]
    passed, saved = run(checks, path, seconds=75)
    assert "".join(ran) == "abcdegh" and not passed
    assert [one.pending for one in saved.values()] == [["f"], [], ["i", "j", "k"]]
    assert not any(one.outcome.failed for one in saved.values())  # Though `i` was cut off.
    assert run(checks, path)[0] and "".join(ran) == "abcdeghfijk"


def test_time_that_later_checks_leave_goes_back_to_the_first(ran, path):
    assert run([check("a b c d e"), check("f", "two", share=9)], path, seconds=61)[0]
    assert "".join(ran) == "afbcde"


def test_a_part_that_hangs_fails_alone_and_is_tried_again_last(ran, path):
    checks = [check("hangs wrong a b", patience_seconds=30)]
    _, saved = run(checks, path, seconds=50)
    assert saved["one"].done["hangs"].findings[0].detail == "stopped after 30 s"
    assert not run(checks, path)[0] and ran == ["wrong", "a", "b", "wrong"]


def test_a_new_file_goes_on_from_the_gpus_usual_one(ran, path):
    run([check("a b")], None, seconds=10)
    assert run([check("a b")], path)[0] and ran == ["a", "b"]


@pytest.mark.parametrize("other", ["gpu", "code"])
def test_results_of_another_gpu_or_other_code_are_set_aside(ran, path, monkeypatch, other):
    run([check("a")], path)
    earlier, target = path.read_text(), TARGET
    if other == "gpu":
        target = replace(TARGET, gpu=replace(TARGET.gpu, cuda_version="13.1"))
    else:
        monkeypatch.setattr(results, "code_digest", lambda: "another")
    run([check("a")], path, target=target)
    assert ran == ["a", "a"] and path.with_suffix(".earlier.json").read_text() == earlier


def test_the_code_is_known_by_its_sources(tmp_path, monkeypatch):
    monkeypatch.setattr(results, "CHECKOUT", tmp_path)
    monkeypatch.setattr(results.onnxweave, "__file__", tmp_path / "package" / "__init__.py")
    digests = []
    for name in ("package/a.cuh", "benchmarks/results/gpu.json", "fusion/runtime/b.c"):
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text("text")
        digests.append(results.code_digest())
    assert digests[0] == digests[1] != digests[2]


def test_a_file_that_holds_something_else_is_not_replaced(path):
    path.write_text('{"notes": 1}')
    with pytest.raises(InvalidInput, match="not a results file"):
        Results([], TARGET, path)
    assert path.read_text() == '{"notes": 1}'


def test_a_part_that_spoils_its_process_costs_the_others_nothing(path):
    checks = [Check("none", made_up_checks.cannot_start), check("raises a poisons b dies")]
    passed, saved = run(checks, path)
    assert not passed and saved["none"].outcome.findings[0].detail == "ValueError: no such library"
    found = {name: (one.passed, one.findings[-1].detail) for name, one in saved["one"].done.items()}
    assert found == {
        "raises": (False, "ValueError: no such kernel"),
        "a": (True, "right"),
        "poisons": (
            False,
            "it left a fault behind: cuCtxSynchronize failed with error 700: no detail",
        ),
        "b": (True, "right"),
        "dies": (False, "its process ended with status 9"),
    }


@pytest.mark.parametrize(("stop", "status"), [(signal.SIGTERM, 1), (signal.SIGKILL, -9)])
def test_a_run_that_is_cut_off_keeps_its_results_and_leaves_no_process(tmp_path, stop, status):
    (hanging := tmp_path / "pids").touch()
    command = [sys.executable, "-c", COMMAND, "-o", tmp_path / "results.json"]
    variables = {**os.environ, "HANGING": str(hanging), "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, cwd=CHECKOUT, env=variables) as process:
        while not hanging.read_text():
            assert process.poll() is None
            time.sleep(0.02)
        process.send_signal(stop)
        assert process.wait(60) == status
    saved = results.read(tmp_path / "results.json")[1]["one"]
    assert (list(saved.done), saved.pending) == (["a"], ["hangs", "b"])
    deadline = time.monotonic() + 60
    while any(map(is_running, hanging.read_text().split())):
        assert time.monotonic() < deadline
        time.sleep(0.02)
