"""What a conversion puts in the report."""

from __future__ import annotations

from typing import TypedDict


class KeptNode(TypedDict):
    node: str
    operator: str
    value: str  # The one that is to blame, or else the node's result.
    cause: str  # "overflow", "underflow", "accuracy", "unreached" or "rule".
    reason: str


class Precision(TypedDict):
    """Each error is that of the worst output and sample, or None if it has no finite value."""

    type: str
    statement: str
    converted: int  # Nodes.
    kept: list[KeptNode]
    error: float | None  # Of the model that was written. From `analyze`, as `stock_error`.
    stock_error: float | None  # If every operator rounds its result, as on the CUDA provider.
    errors: dict[str, float | None]  # As `error`, by output.
    limit: float
    unfused_us: float  # The estimated time of the converted model, with nothing fused.
