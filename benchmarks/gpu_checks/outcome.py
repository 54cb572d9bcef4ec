"""What a check is, and what it finds."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np

from benchmarks.gpu_checks.target import Target

IN_L2, IN_DRAM = "L2", "DRAM"


@dataclass(frozen=True)
class Finding:
    subject: str
    passed: bool
    detail: str


@dataclass(frozen=True)
class Timing:
    """Microseconds for one run of `subject` in the form `candidate`."""

    subject: str
    candidate: str
    launches: int
    median_us: float
    p10_us: float
    p90_us: float
    share_of_copy: float | None = None  # Its bandwidth, over that of a plain copy.
    p99_us: float | None = None
    ratio: float | None = None  # To the subject's first form: of the p99, or else of the median.
    weights_in: str | None = None  # IN_L2 or IN_DRAM.
    predicted_us: float | None = None  # By the model of time. No measurement.
    family: str | None = None  # If all its launches are of one family of kernels.
    work: list[list[int]] | None = None  # Of each launch, if all are ours: the fields of a `Work`.
    resident: float = 0  # The share of its weights that the prediction takes to be in L2.

    @classmethod
    def of(
        cls, subject: str, candidate: str, launches: int, times: Sequence[float], **more: Any
    ) -> Timing:
        median, low, high = np.percentile(times, [50, 10, 90]).round(3).tolist()
        return cls(subject, candidate, launches, median, low, high, **more)


@dataclass
class Outcome:
    """Times go in `timings` and nowhere else, so that the runner can withhold them."""

    findings: list[Finding] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)

    @classmethod
    def joined(cls, outcomes: Iterable[Outcome]) -> Outcome:
        whole = cls()
        for outcome in outcomes:
            whole.findings += outcome.findings
            whole.timings += outcome.timings
            whole.skipped += outcome.skipped
        return whole

    @property
    def failed(self) -> bool:
        return not all(finding.passed for finding in self.findings)

    @property
    def passed(self) -> bool:
        return bool(self.findings) and not self.failed


# By name, the most valuable first. A part is the unit that is saved, and that a fault costs.
Parts: TypeAlias = Mapping[str, Callable[[], Outcome]]


@dataclass(frozen=True)
class Check:
    """It is sent to a child process, so its functions are module-level ones."""

    name: str
    parts: Callable[[Target], Parts]  # It only lists them, quickly.
    share: float = 1  # Of a run's time, against the other checks'.
    patience_seconds: float = 60  # After which a part is taken to hang.
    summarise: Callable[[Sequence[Timing]], Iterable[Timing]] | None = None
    conclude: Callable[[Sequence[Timing], Target], Iterable[str]] | None = None  # At a run's end.
