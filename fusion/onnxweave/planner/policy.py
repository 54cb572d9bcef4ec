"""What a plan is asked for, and what earlier plans have shown."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxweave.analysis.case import Shapes
from onnxweave.cost.gpus import Target
from onnxweave.errors import Error, Unsupported
from onnxweave.tuning.records import Record

REJECTED = "its group"  # How the reason starts for a node whose group was planned and taken out.
SLACK = 1.03  # Estimates that are closer than this are a tie.


@dataclass(frozen=True)
class Policy:
    matmul: str  # The option, as is the next.
    tf32: bool
    targets: tuple[Target, ...]
    cases: tuple[Shapes, ...]


@dataclass(frozen=True)
class Rejections:
    """By name, what later plans must do without, each with the reason."""

    nodes: Mapping[str, str] = field(default_factory=dict)
    passes: Mapping[str, str] = field(default_factory=dict)
    notes: tuple[str, ...] = ()  # Of the faults that are ours.

    @classmethod
    def of_fault(cls, nodes: Iterable[ir.Node], error: Error) -> Rejections:
        names = [str(node.name) for node in nodes]
        if isinstance(error, Unsupported):
            return cls(dict.fromkeys(names, f"{REJECTED} cannot be fused: {error}"))
        reason = f"{REJECTED} failed a check, which is a bug in onnxweave: {error}"
        note = f"{', '.join(names)} stayed unfused after a failed check: {error}"
        return cls(dict.fromkeys(names, reason), notes=(note,))

    @classmethod
    def joined(cls, parts: Iterable[Rejections]) -> Rejections:
        parts = list(parts)
        return cls(
            {name: reason for part in parts for name, reason in part.nodes.items()},
            {name: reason for part in parts for name, reason in part.passes.items()},
            tuple(note for part in parts for note in part.notes),
        )

    def __bool__(self) -> bool:
        return bool(self.nodes or self.passes)


@dataclass(frozen=True)
class Evidence:
    rejections: Rejections = field(default_factory=Rejections)
    measured: Callable[[str], Record | None] = lambda kind: None  # By a site's kind.
