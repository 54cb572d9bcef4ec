"""How far an optimisation has come."""

from __future__ import annotations

import time
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from typing import TypeVar

_Item = TypeVar("_Item")

# The rough part of a job's time that each stage takes.
SHARES = {
    "load": 5,
    "convert": 15,
    "prepare": 15,
    "plan": 5,
    "measure": 200,
    "generate": 15,
    "weave": 5,
    "assemble": 10,
    "verify": 40,
    "bench": 30,
    "inject": 5,
}


@dataclass(frozen=True)
class Progress:
    """The job is at `stage`, and `fraction` (0 to 1) of the whole of it is done."""

    stage: str
    fraction: float


OnProgress = Callable[[Progress], None] | None


class Stages:
    """Times the stages of a job, and reports on them."""

    def __init__(self, names: Iterable[str], report: OnProgress) -> None:
        self.seconds: dict[str, float] = {}
        self._shares, self._report = {name: SHARES[name] for name in names}, report
        self._stage, self._fraction = "", 0.0

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        self._stage, start = stage, time.perf_counter()
        self._advance(0)
        yield
        self.seconds[stage] = round(self.seconds.get(stage, 0) + time.perf_counter() - start, 3)
        self._advance(1)

    def each(self, items: Iterable[_Item], count: int) -> Iterator[_Item]:
        """A generator is closed if the listener raises, so that no thread of its goes on."""
        with closing(items) if isinstance(items, Generator) else nullcontext():
            for done, item in enumerate(items, start=1):
                yield item
                self._advance(min(done / (count + 1), 1))

    def _advance(self, part: float) -> None:
        shares = list(self._shares.values())
        done = (
            sum(shares[: list(self._shares).index(self._stage)]) + part * self._shares[self._stage]
        )
        self._fraction = max(self._fraction, done / sum(shares))  # A stage may be repeated.
        if self._report:
            self._report(Progress(self._stage, self._fraction))
