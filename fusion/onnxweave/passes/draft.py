"""A model on its way through the rewrites, and the record of what they did."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.planner.kernel_facts import KernelFacts


@dataclass(frozen=True)
class Rewrite:
    name: str
    kept: bool
    detail: str
    launches_saved: int  # An estimate, beyond what fusion alone saves. 0 unless it was kept.


@dataclass(frozen=True)
class Draft:
    model: ir.Model
    facts: KernelFacts
    removed: Mapping[str, str]  # The names of the nodes that are gone, with the reasons.
    rewrites: tuple[Rewrite, ...] = ()


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith('s') else 's'}"
