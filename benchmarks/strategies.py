"""Where a partition is expected to lose: python -m benchmarks.strategies [MODEL ...]

These are estimates, as means over the default targets. Nothing is compiled or measured.
"""

from __future__ import annotations

import argparse
import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import mean

from models.catalogue import MODELS
from models.fetch import fetch, options
from onnxweave.build.sharing import Weaving, sharings
from onnxweave.cost.launch import launch_time
from onnxweave.forecast.step import microseconds
from onnxweave.options import Options
from onnxweave.pipeline import planned
from onnxweave.weaver.ranking import Demand, Works, rivals

SETTINGS = list(itertools.product((1, 32), ("dynamic", "static")))


@dataclass(frozen=True)
class Group:
    """Gains are shares of a partition's time."""

    winner: str | None
    gain: float  # Of the best other strategy.
    with_equal_grids: float
    share_of_model: float  # That the winner saves.


def groups_of(name: str, batch: int, sizes: str) -> Iterator[Group]:
    given = options(name)
    if batch > 1:
        given["dims"]["batch_size"] = batch
    with planned(fetch(name), Options(**given, static=sizes == "static")) as result:
        targets, shapes = result.policy.targets, result.policy.cases[0]
        total = mean(microseconds(result.after.steps(shapes, gpu)) for gpu in targets)
        weaving = Weaving(result.plan.facts, "auto", targets=targets)
        for call in result.calls:
            demands = (sharing.demand for sharing in sharings(call.sites[0], weaving)[-1])
            if demand := next(filter(None, demands), None):
                yield _group(demand, total)


def _group(demand: Demand, total: float) -> Group:
    winner, ranked = next(iter(demand.winners()), None), demand.ranked()
    gain = ranked[winner].mean if winner else max((g.mean for g in ranked.values()), default=0)
    plain = mean(launch_time(demand.typical[0], gpu).microseconds for gpu in demand.gpus)
    return Group(winner, gain, _with_equal_grids(demand), bool(winner) * gain * plain / total)


def _with_equal_grids(demand: Demand) -> float:
    """If members could spread their work over as many blocks as any partner has, at no cost.

    Products keep their tiles. A partition may take the same grids.
    """
    (works,) = demand.typical
    grids = [
        tuple(w if w.shared_bytes else replace(w, blocks=blocks) for w in works)
        for blocks in {work.blocks for work in works} - {0}
    ]

    def best(strategies: Sequence[str], tried: Sequence[Works]) -> float:
        return min(
            mean(
                launch_time(members, gpu, strategy).microseconds
                / launch_time(works, gpu).microseconds
                for gpu in demand.gpus
            )
            for strategy in strategies
            for members in (works, *tried)
        )

    return 1 - best(rivals(works) or ["partition"], grids) / best(["partition"], grids)


def _wins(groups: Sequence[Group]) -> str:
    gains = defaultdict(list)
    for group in filter(lambda group: group.winner, groups):
        gains[group.winner].append(group.gain)
    wins = (f"{len(each)} `{name}` ({mean(each):.0%})" for name, each in gains.items())
    return f"{', '.join(wins) or 0} of {len(groups)}"


def row(name: str) -> str:
    """A model with no free batch is planned only as it is."""
    count = len(SETTINGS) if "batch_size" in MODELS[name].dims else 1
    found = [list(groups_of(name, *setting)) for setting in SETTINGS[:count]]
    every = [group for groups in found for group in groups]
    cells = [
        *map(_wins, found),
        *[""] * (len(SETTINGS) - count),
        f"{max([0, *(group.gain for group in every)]):.0%}",
        f"{max([0, *(group.with_equal_grids for group in every)]):.0%}",
        f"{max(sum(group.share_of_model for group in groups) for groups in found):.2%}",
    ]
    return f"| {name} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    names = parser.parse_args().models or list(MODELS)
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    heads = [f"Batch {batch}, {sizes}" for batch, sizes in SETTINGS]
    heads += ["Best gain", "With equal grids", "Of the model's time"]
    print(f"| Model | {' | '.join(heads)} |\n|---|{'--:|' * len(heads)}")
    for name in names:
        print(row(name), flush=True)


if __name__ == "__main__":
    main()
