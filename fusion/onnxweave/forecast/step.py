"""One entry of a forecast."""

from __future__ import annotations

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
