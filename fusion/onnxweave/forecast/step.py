"""One entry of a forecast."""

from __future__ import annotations

import itertools
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass

from onnxweave.cost.launch import Time

FUSED = "Fused"  # The operator of a kernel of ours.


@dataclass(frozen=True)
class Step:
    """One launch, or with `on_cpu` the copies around a node that the CUDA provider lacks."""

    nodes: tuple[str, ...]  # Of the model that was given. The last one makes the result.
    operator: str
    time: Time
    on_cpu: bool = False
    prefetched_bytes: int = 0  # Of the next launch's weights. Their time is part of this one's.
    blocks: int = 0  # Of a kernel of ours, without any that only prefetch.


def microseconds(steps: Iterable[Step]) -> float:
    return sum(step.time.microseconds for step in steps)


def with_main_nodes(steps: Iterable[Step], products: Container[str]) -> Iterator[tuple[str, Step]]:
    """Of nodes that ORT merged, a product has the longest launch, and the last node the others."""
    for names, alike in itertools.groupby(steps, lambda step: step.nodes):
        *others, longest = sorted(alike, key=lambda step: step.time.microseconds)
        yield next((name for name in names if name in products), names[-1]), longest
        yield from ((names[-1], step) for step in others)
