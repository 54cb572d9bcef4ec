"""What verification puts in the report."""

from __future__ import annotations

from typing import TypedDict


class Comparison(TypedDict):
    subject: str  # "model", "fallback", or a group's name.
    device: str
    sample: str  # What is particular to its inputs.
    shapes: dict[str, list[int]]
    relative_error: float | None  # None if it has no finite value.
    tolerance: float
    noise_floor: float
    passed: bool
    problem: str


class Verification(TypedDict):
    passed: bool
    device: str
    max_relative_error: float | None
    checks: list[Comparison]
    unchecked: list[str]  # What no sample exercised. `passed` does not speak for these.
    notes: list[str]
