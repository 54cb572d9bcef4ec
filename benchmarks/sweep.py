"""Estimates each benchmark model's time, as given and as fused, at many sizes on three GPUs.

python -m benchmarks.sweep [MODEL ...] [--no-peers]
Each is planned once, with the default options. Nothing is compiled, and nothing is measured.
The exit status is 1 if any point is estimated to be more than 3% slower than the original.
"""

from __future__ import annotations

import argparse
import itertools
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx_ir as ir

import onnxweave
from benchmarks.peers import peer_models
from models.catalogue import MODELS
from models.fetch import fetch, options
from onnxweave.analysis.case import Shapes
from onnxweave.cost.gpus import DEFAULT_TARGETS
from onnxweave.forecast.step import microseconds
from onnxweave.pipeline import planned
from onnxweave.report.result import Result

GOAL = 1.03
BATCHES = (1, 2, 3, 4, 8, 16, 32, 64)
LENGTHS = (1, 2, 4, 8, 9, 16, 32, 64, 77, 128, 129, 256, 512, 1000, 1024, 2048, 4095, 4096)


@dataclass(frozen=True)
class Point:
    target: str
    batch: int
    length: int
    before: float
    after: float

    @property
    def ratio(self) -> float:
        return self.after / self.before


@dataclass(frozen=True)
class Row:
    """The times are at the planned sizes, on the first target."""

    before: float
    after: float
    floor: float
    launches: int
    points: list[Point]


def sweep(name: str) -> Row:
    given = onnxweave.Options(**options(name))
    with planned(fetch(name), given) as result:
        before, after = map(microseconds, result.steps)
        floor = result.before.floor(result.policy.cases[0], result.policy.targets[0])
        return Row(before, after, floor, result.launches[1], list(_points(result)))


def best_peer(name: str) -> tuple[float, str] | None:
    times = []
    for chain, path in peer_models(name).items():
        with suppress(onnxweave.Error):
            estimate = onnxweave.estimate(path, target=DEFAULT_TARGETS[0].name)
            times.append((estimate["microseconds"], ", ".join(chain) or "frozen sizes"))
    return min(times, default=None)


def _points(result: Result) -> Iterator[Point]:
    seen = []
    for batch, length in itertools.product(BATCHES, LENGTHS):
        if (shapes := _resized(result, batch, length)) not in seen:
            seen.append(shapes)
            for target in DEFAULT_TARGETS:
                steps = result.steps_at(shapes, target)
                yield Point(target.name, batch, length, *map(microseconds, steps))


def _resized(result: Result, batch: int, length: int) -> Shapes:
    """A dynamic first axis is the batch. Any other is the length, less what it typically lacks."""
    typical, inputs = result.policy.cases[0], result.prepared.graph.inputs
    dynamic = [
        (str(value.name), axis)
        for value in inputs
        for axis, size in enumerate(value.shape or ())
        if isinstance(size, ir.SymbolicDim) and value.name in typical
    ]
    longest = max((typical[name][axis] for name, axis in dynamic if axis), default=0)
    shapes = {name: list(shape) for name, shape in typical.items()}
    for name, axis in dynamic:
        shapes[name][axis] = max(length - longest + typical[name][axis], 0) if axis else batch
    return shapes


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    parser.add_argument("--no-peers", action="store_true", help="skip the other optimisers")
    given = parser.parse_args()
    if unknown := [name for name in given.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    print(f"Estimated milliseconds on {DEFAULT_TARGETS[0].name}, and the sweep's worst point")
    titles = ("original", "peer", "fused", "floor", "launches", "points", "worst")
    print(f"{'model':24}{''.join(f'{title:>9}' for title in titles)}")
    passed = True
    for name in given.models or MODELS:
        row, peer = sweep(name), None if given.no_peers else best_peer(name)
        worst = max(row.points, key=lambda point: point.ratio)
        times = (row.before, peer[0] if peer else None, row.after, row.floor)
        cells = ["" if time is None else f"{time / 1000:.3f}" for time in times]
        cells += [str(row.launches), str(len(row.points)), f"{worst.ratio:.3f}"]
        where = f"{worst.target}, batch {worst.batch}, length {worst.length}"
        notes = "; ".join([where, *(peer[1:] if peer else ()), *["MISSED"] * (worst.ratio > GOAL)])
        print(f"{name:24}{''.join(f'{cell:>9}' for cell in cells)}  {notes}", flush=True)
        passed &= worst.ratio <= GOAL
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
