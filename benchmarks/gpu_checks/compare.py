"""Whether two runs gave the same results."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from benchmarks.gpu_checks.device import Array
from benchmarks.gpu_checks.outcome import Finding
from onnxweave.verification.compare import FLOAT_TOLERANCE, HALF_TOLERANCE, compare

# For kernels with instructions whose last bits PTX leaves to the hardware, such as ex2.approx.
# A type too coarse for this is allowed two units in its last place.
RELATIVE_TOLERANCE = 1e-5
ABSOLUTE_TOLERANCE = 1e-6


def identical(subject: str, found: Sequence[Array], expected: Sequence[Array]) -> Finding:
    return _compare(subject, found, expected, exact=True)


def close(subject: str, found: Sequence[Array], expected: Sequence[Array]) -> Finding:
    return _compare(subject, found, expected, exact=False)


def as_original(
    subject: str, found: Sequence[Array], expected: Sequence[Array], tf32: bool = False
) -> Finding:
    """By the rule that every optimisation is verified with."""
    has_halves = tf32 or any(array.dtype == np.float16 for array in expected)
    names = [f"output {number}" for number in range(len(expected))]
    verdict = compare(names, found, expected, HALF_TOLERANCE if has_halves else FLOAT_TOLERANCE)
    detail = verdict.problem or f"relative error {verdict.error:.1e}"
    return Finding(subject, not verdict.problem, detail)


def _compare(
    subject: str, found: Sequence[Array], expected: Sequence[Array], exact: bool
) -> Finding:
    if [(a.shape, a.dtype) for a in found] != [(b.shape, b.dtype) for b in expected]:
        return Finding(subject, False, "the shapes or types differ")
    different = beyond = 0
    for a, b in zip(found, expected, strict=True):
        bits = f"u{a.itemsize}"
        # Which NaN an instruction gives is not specified.
        differs = (a.view(bits) != b.view(bits)) & ~((a != a) & (b != b))
        different += int(differs.sum())
        if a.dtype.kind == "f":
            relative = max(RELATIVE_TOLERANCE, 2 * float(np.finfo(a.dtype).eps))
            differs = ~np.isclose(a[differs], b[differs], relative, ABSOLUTE_TOLERANCE)
        beyond += int(differs.sum())
    if not different:
        return Finding(subject, True, "the same bits")
    detail = f"{different} of {sum(a.size for a in found)} values differ, {beyond} beyond rounding"
    return Finding(subject, not (exact or beyond), detail)
