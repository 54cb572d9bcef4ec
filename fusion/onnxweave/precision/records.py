"""What a conversion puts in the report."""

from __future__ import annotations

from typing import TypedDict


class KeptNode(TypedDict):
    node: str
    operator: str
    value: str  # The one that is to blame, or else the node's result.
    cause: str  # "overflow", "underflow", "accuracy", "unreached" or "rule".
    reason: str
