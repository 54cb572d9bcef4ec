"""Times with their spread, and when one is really less than another."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

_LEAST_GAIN = 0.02  # Runs of one process agree better than those of two.


@dataclass(frozen=True)
class Timing:
    """Microseconds. `spread` is half the range of the middle half of the runs."""

    median: float
    spread: float
    p99: float
    runs: int

    @classmethod
    def of(cls, samples: Sequence[float]) -> Timing:
        low, median, high, p99 = map(float, np.percentile(samples, [25, 50, 75, 99]))
        return cls(median, (high - low) / 2, p99, len(samples))

    def beats(self, other: Timing) -> bool:
        noise = max(self.spread + other.spread, _LEAST_GAIN * other.median)
        return other.median - self.median > noise


def in_turn(timers: Sequence[Callable[[], float]], warm_up: int, rounds: int) -> list[Timing]:
    return list(map(Timing.of, samples_in_turn(timers, warm_up, rounds)))


def samples_in_turn(
    timers: Sequence[Callable[[], float]], warm_up: int, rounds: int
) -> list[list[float]]:
    """Each round starts with the next timer, so that neither drift nor order favours one."""
    samples: list[list[float]] = [[] for _ in timers]
    for turn in range(warm_up + rounds):
        for place in range(turn, turn + len(timers)):
            samples[place % len(timers)].append(timers[place % len(timers)]())
    return [times[warm_up:] for times in samples]
