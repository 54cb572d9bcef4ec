"""What converting to fp16 changed, and what it cost in accuracy."""

from __future__ import annotations

import math
from collections.abc import Mapping

from onnxweave.forecast.step import microseconds
from onnxweave.precision.accuracy import LIMIT
from onnxweave.precision.records import Precision
from onnxweave.report.result import Result


def precision_report(result: Result, written: Mapping[str, float] | None) -> Precision | None:
    """`written` has the errors of the model that was written, by output."""
    if (conversion := result.conversion) is None:
        return None
    errors = written or conversion.errors
    return Precision(
        type="fp16",
        statement=conversion.summary(errors),
        converted=conversion.converted,
        kept=list(conversion.kept),
        error=_finite(max(errors.values())),
        stock_error=_finite(max(conversion.errors.values())),
        errors={name: _finite(error) for name, error in errors.items()},
        limit=LIMIT,
        unfused_us=round(microseconds(result.steps[0]), 3),
    )


def _finite(error: float) -> float | None:
    return error if math.isfinite(error) else None
