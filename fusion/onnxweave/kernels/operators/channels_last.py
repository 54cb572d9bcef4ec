"""Operators on tensors whose channels are the last axis."""

from __future__ import annotations


def to_last(rank: int) -> tuple[int, ...]:
    """The order of the Transpose that moves the channels from the second axis to the last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))
