"""Which strategies the model of time expects to beat a partition. It needs no code."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import mean

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import footprint, launch_time
from onnxweave.cost.work import Work
from onnxweave.kernel import MAX_BLOCK_THREADS
from onnxweave.weaver.shared_memory import DEFAULT_LIMIT

MIN_GAIN = 0.05
MAX_LOSS = 0.03
RIVALS = ("weave", "sequential", "split")

Works = tuple[Work, ...]  # Of each member, at one size.


@dataclass(frozen=True)
class Gain:
    """Time saved against `partition`, as a share of it."""

    mean: float  # At the typical sizes, as is the next.
    least: float
    worst: float  # At any size.

    @property
    def is_clear(self) -> bool:
        return self.mean >= MIN_GAIN and self.least >= 0 and self.worst >= -MAX_LOSS

    def __str__(self) -> str:
        def saved(share: float) -> str:
            amount = f"{abs(share):.0%} {'less' if share >= 0 else 'more'}"
            return f"{amount if round(share, 2) else 'the same'} time"

        spread = round(self.mean, 2) != round(self.worst, 2)
        return saved(self.mean) + f" (at worst {saved(self.worst)})" * spread


@dataclass(frozen=True)
class Demand:
    """What the members ask of a GPU, and where."""

    gpus: tuple[Target, ...]
    typical: tuple[Works, ...]
    others: tuple[Works, ...] = ()

    def gain(
        self,
        strategy: str,
        changed: Callable[[Works], Works] = tuple,
        registers: tuple[int, int] = (0, 0),
    ) -> Gain:
        """`changed` gives the work under `strategy`. `registers` are its own and a partition's."""

        def gains(sizes: Iterable[Works]) -> list[float]:
            return [
                1
                - launch_time(changed(works), gpu, strategy, registers[0]).microseconds
                / launch_time(works, gpu, "partition", registers[1]).microseconds
                for works in sizes
                for gpu in self.gpus
            ]

        typical = gains(self.typical)
        return Gain(mean(typical), min(typical), min(typical + gains(self.others)))

    def ranked(self) -> dict[str, Gain]:
        """The rivals that could apply, the best first."""
        gains = {name: self.gain(name) for name in rivals(self.typical[0])}
        return dict(sorted(gains.items(), key=lambda item: -round(item[1].mean, 6)))

    def winners(self) -> list[str]:
        return [name for name, gain in self.ranked().items() if gain.is_clear]

    def outlook(self) -> str:
        for name, gain in self.ranked().items():
            where = ", ".join(gpu.name for gpu in self.gpus)
            return f"the best other strategy, {name}, is estimated to take {gain} on {where}"
        return "no other strategy suits these members"


def rivals(works: Sequence[Work]) -> list[str]:
    """Those whose block every GPU can launch, if it can a partition's."""
    if not all(work.blocks for work in works):
        return []  # An idle member would still hold its warps, or issue its instructions.
    most_shared = max(footprint(works, "partition").shared_bytes, DEFAULT_LIMIT)
    return [
        name
        for name in RIVALS
        if (block := footprint(works, name)).threads <= MAX_BLOCK_THREADS
        and block.shared_bytes <= most_shared
    ]
