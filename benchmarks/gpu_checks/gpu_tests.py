"""The check that runs the GPU tests. Each is a part, and they share a process until one fails."""

from __future__ import annotations

import contextlib
import io
import os
from functools import partial
from pathlib import Path

import pytest

from benchmarks.gpu_checks.outcome import Finding, Outcome, Parts
from benchmarks.gpu_checks.results import CHECKOUT
from benchmarks.gpu_checks.target import Target

_LONGEST_DETAIL = 2000


def parts(target: Target, folder: Path = CHECKOUT / "tests" / "gpu") -> Parts:
    """A file that cannot be imported is one part, which fails."""
    listener = _pytest(folder, "--collect-only")
    if not listener.collected:
        raise LookupError(f"pytest found no test: {listener.printed.getvalue()}")
    return {name: partial(_run, name, listener.root) for name in listener.collected}


def _run(name: str, root: Path) -> Outcome:
    listener = _pytest(root / name)
    if listener.problems or not listener.has_ended:
        detail = "\n".join(listener.problems) or listener.printed.getvalue()
        return Outcome([Finding(name, False, detail[-_LONGEST_DETAIL:])])
    if listener.skip_reason:
        return Outcome(skipped=[f"{name}: {listener.skip_reason}"])
    return Outcome([Finding(name, True, "")])


class _Listener:
    """A plugin of pytest's."""

    def __init__(self) -> None:
        self.collected: list[str] = []
        self.problems: list[str] = []
        self.root, self.printed, self.skip_reason, self.has_ended = Path(), io.StringIO(), "", False

    def pytest_configure(self, config: pytest.Config) -> None:
        self.root = config.rootpath

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        self.collected.append(item.nodeid)

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if report.failed:
            self.collected.append(report.nodeid)
            self.problems.append(report.longreprtext)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        self.has_ended = report.when == "teardown"
        if report.failed:
            self.problems.append(report.longreprtext)
        elif report.skipped and isinstance(report.longrepr, tuple):
            self.skip_reason = report.longrepr[-1].removeprefix("Skipped: ")


def _pytest(what: Path, *options: str) -> _Listener:
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"  # The tests need none of the machine's.
    listener = _Listener()
    with contextlib.redirect_stdout(listener.printed), contextlib.redirect_stderr(listener.printed):
        pytest.main(["-q", "--tb=short", "-p", "no:cacheprovider", *options, str(what)], [listener])
    return listener
