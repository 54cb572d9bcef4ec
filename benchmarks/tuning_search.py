"""Runs the tuner's search, and random search, on recorded GPU timings.

See docs/reference/search.md.
"""

from __future__ import annotations

import argparse
import csv
import math
import random
import sys
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import mean, variance

from onnxweave import Error, InvalidInput
from onnxweave.tuning import search

TIME = "time_ms"

Candidate = dict[str, int]
Measure = Callable[[Candidate], float | None]
Search = Callable[[list[Candidate], Measure, int, int], Candidate | None]


@dataclass(frozen=True)
class Recording:
    name: str
    parameters: tuple[str, ...]
    times: dict[tuple[int, ...], float | None]


def load(path: Path) -> Recording:
    times: dict[tuple[int, ...], float | None] = {}
    with path.open(newline="", encoding="utf-8-sig", errors="replace") as stream:
        rows = csv.reader(stream)
        *parameters, last = [cell.strip() for cell in next(rows, [])] or [""]
        if last != TIME:
            raise InvalidInput(f"{path}: the last of its comma-separated columns must be {TIME}")
        for *values, cell in (row for row in rows if "".join(row).strip()):
            try:
                key, taken = tuple(map(int, values)), float(cell) if cell.strip() else None
                if len(key) != len(parameters) or not (taken is None or 0 < taken < math.inf):
                    raise ValueError
            except ValueError:
                wanted = f"{len(parameters)} integers, then a positive time or nothing"
                raise InvalidInput(f"{path}, line {rows.line_num}: expected {wanted}") from None
            times[key] = taken
    if not any(times.values()):
        raise InvalidInput(f"{path} holds no time")
    return Recording(path.stem, tuple(parameters), times)


def at_random(
    candidates: list[Candidate], measure: Measure, budget: int, seed: int
) -> Candidate | None:
    sample = random.Random(seed).sample(candidates, min(budget, len(candidates)))
    return min(sample, key=lambda candidate: measure(candidate) or math.inf)


def score(recording: Recording, method: Search, budget: int, seed: int) -> float:
    """The speed of what `method` returns, as a share of the optimum's."""
    candidates = [dict(zip(recording.parameters, key, strict=True)) for key in recording.times]
    calls = 0

    def measure(candidate: Candidate) -> float | None:
        nonlocal calls
        if (calls := calls + 1) > budget:
            raise Error(f"the search went past its budget of {budget}")
        return recording.times[tuple(candidate.values())]

    found = method(candidates, measure, budget, seed)
    taken = found and recording.times[tuple(found.values())]
    return min(filter(None, recording.times.values())) / taken if taken else 0


def summary(by_space: Sequence[Sequence[float]]) -> str:
    """The mean over the spaces, and its standard error over the seeds."""
    error = math.sqrt(sum(variance(scores) / len(scores) for scores in by_space)) / len(by_space)
    return f"{mean(map(mean, by_space)):.3f} ± {error:.3f}"


def report(recordings: Sequence[Recording], budget: int, seeds: range) -> None:
    print(f"{budget} measurements, seeds {seeds[0]} to {seeds[-1]}; mean ± standard error.\n")
    print("| Space | Candidates | Random | `search` | CPU seconds a search |")
    print("|---|--:|--:|--:|--:|")
    baselines, results = [], []
    for recording in recordings:
        baselines.append([score(recording, at_random, budget, seed) for seed in seeds])
        start = time.process_time()
        results.append([score(recording, search, budget, seed) for seed in seeds])
        seconds = (time.process_time() - start) / len(seeds)
        scores = f"{summary(baselines[-1:])} | {summary(results[-1:])}"
        size = len(recording.times)
        print(f"| {recording.name} | {size:,} | {scores} | {seconds:.1f} |", flush=True)
    print(f"| Mean | | {summary(baselines)} | {summary(results)} | |")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.tuning_search", description=__doc__)
    add = parser.add_argument
    add("folder", type=Path, help="one CSV file for each space")
    add("--only", default="", metavar="TEXT", help="just the files with this in their name")
    add("--budget", type=int, default=100)
    add("--seeds", type=int, default=20, help="how many; at least 2")
    add("--first-seed", type=int, default=0)
    given = parser.parse_args()
    try:
        if given.seeds < 2 or given.budget < 1:
            raise InvalidInput("give at least 2 seeds and a budget of at least 1")
        paths = [path for path in sorted(given.folder.glob("*.csv")) if given.only in path.name]
        if not paths:
            raise InvalidInput(f"there is no such .csv file in {given.folder}")
        seeds = range(given.first_seed, given.first_seed + given.seeds)
        report(list(map(load, paths)), given.budget, seeds)
    except (Error, OSError, csv.Error) as error:
        print(f"tuning_search: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
