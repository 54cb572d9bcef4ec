"""What verification puts in the report."""

from __future__ import annotations

from typing import TypedDict

from onnxweave.verification.samples import PLAIN
from onnxweave.wording import option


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
    tf32: bool  # Whether our kernels were allowed to round to TF32.


class Verification(TypedDict):
    passed: bool
    device: str
    max_relative_error: float | None
    checks: list[Comparison]
    unchecked: list[str]  # What no sample exercised. `passed` does not speak for these.
    notes: list[str]


def problem(check: Comparison) -> str:
    return check["problem"] + f" (with {check['sample']})" * (check["sample"] not in PLAIN)


def failure(check: Comparison) -> str:
    where = (
        "on stock ONNX Runtime" if check["subject"] == "fallback" else f"on the {check['device']}"
    )
    where += " with TF32" * check["tf32"]
    if check["noise_floor"] <= check["tolerance"]:
        return f"{where}, {problem(check)}"
    return (
        f"{where}, {problem(check)}. The original itself moves by {check['noise_floor']:.2g} when"
        " its rounding changes: if the inputs were generated, give real ones with"
        f" {option('inputs')}"
    )
