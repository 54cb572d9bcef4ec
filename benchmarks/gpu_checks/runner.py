"""Shares a run's time among the checks, and saves what each part finds."""

from __future__ import annotations

import time
from collections.abc import Sequence

from benchmarks.gpu_checks.child import Broken, Child
from benchmarks.gpu_checks.outcome import Check, Finding, Outcome, Timing
from benchmarks.gpu_checks.results import Results
from benchmarks.gpu_checks.target import Target

_START = "start"  # Stands for the parts of a check that could not list them.


class Runner:
    """`deadline` is on the clock of `time.monotonic`."""

    def __init__(self, target: Target, results: Results, deadline: float) -> None:
        self._target, self._results, self._deadline = target, results, deadline
        self._tried: set[tuple[str, str]] = set()  # In this run.

    def run(self, checks: Sequence[Check]) -> bool:
        """Whether all passed. A part that failed in an earlier run comes last, as it may hang."""
        unfinished = [check for check in checks if self._to_do(check, failures=False)]
        for place, check in enumerate(unfinished):
            share = check.share / sum(later.share for later in unfinished[place:])
            self._work(check, time.monotonic() + share * self._seconds_left, failures=False)
        for failures in (False, True):
            for check in checks:
                self._work(check, self._deadline, failures)
        for check in checks:
            progress = self._results.of[check.name]
            if check.conclude:
                progress.conclusions = list(check.conclude(progress.outcome.timings, self._target))
                self._results.save()
            self._print_totals(check)
        return all(self._results.of[check.name].passed for check in checks)

    @property
    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _to_do(self, check: Check, failures: bool) -> list[str]:
        progress = self._results.of[check.name]
        return [
            name
            for name in ([_START] if progress.names is None else progress.names)
            if (check.name, name) not in self._tried
            and (name not in progress.done or (failures and progress.done[name].failed))
        ]

    def _work(self, check: Check, until: float, failures: bool) -> None:
        """A process does at least one part, and starts no other after `until`."""
        while self._to_do(check, failures) and time.monotonic() < until:
            with Child(check, self._target) as child:
                goes_on = self._attempt(check, child, _START)
                while goes_on and (parts := self._to_do(check, failures)):
                    goes_on = self._attempt(check, child, parts[0]) and time.monotonic() < until

    def _attempt(self, check: Check, child: Child, part: str) -> bool:
        """Whether the child can go on. A part that the run's end cuts off stays to be done."""
        progress = self._results.of[check.name]
        seconds = min(check.patience_seconds, self._seconds_left)
        try:
            if part == _START:
                progress.names = child.part_names(seconds)
                progress.done.pop(_START, None)
                return True
            outcome = child.run(part, seconds)
        except TimeoutError:
            if seconds < check.patience_seconds:
                return False
            outcome = Outcome([Finding(part, False, f"stopped after {seconds:.0f} s")])
        except Broken as error:
            outcome = Outcome([Finding(part, False, str(error))])
        if part == _START:
            progress.names = None
        self._record(check, part, outcome)
        return not outcome.failed

    def _record(self, check: Check, part: str, outcome: Outcome) -> None:
        if not self._target.is_hardware:
            outcome.timings.clear()
        progress = self._results.of[check.name]
        progress.done[part] = outcome
        if check.summarise:
            progress.summary = list(check.summarise(progress.outcome.timings))
        self._tried.add((check.name, part))
        self._results.save()
        verdict = "FAILED" if outcome.failed else "passed" if outcome.passed else "skipped"
        lines = [f"{check.name}: {part}: {verdict}", *_failures(outcome)]
        lines += [f"  skipped {reason}" for reason in outcome.skipped]
        print(*lines, *map(_row, outcome.timings), sep="\n", flush=True)

    def _print_totals(self, check: Check) -> None:
        progress = self._results.of[check.name]
        findings = progress.outcome.findings
        line = f"{check.name}: {sum(f.passed for f in findings)} of {len(findings)} passed"
        if not progress.is_finished:
            line += f"; {len(progress.pending) or 'all'} of its parts are left for another run"
        rows = *map(_row, progress.summary), *(f"  {text}" for text in progress.conclusions)
        print(line, *_failures(progress.outcome), *rows, sep="\n")


def _failures(outcome: Outcome) -> list[str]:
    return [f"  FAILED {f.subject}: {f.detail}" for f in outcome.findings if not f.passed]


def _row(t: Timing) -> str:
    return (
        f"  {t.subject:40} {t.candidate:14}{t.median_us:9.2f} us ({t.p10_us:.2f} to {t.p90_us:.2f})"
        + (f", weights in {t.weights_in}" if t.weights_in else "")
        + (f", predicted {t.predicted_us:.2f} us" if t.predicted_us else "")
        + (f", {t.share_of_copy:.0%} of a copy's bandwidth" if t.share_of_copy else "")
        + (f", p99 {t.p99_us:.2f} us" if t.p99_us else "")
        + (f", {t.ratio:.3f}x" if t.ratio else "")
    )
