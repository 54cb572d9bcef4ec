"""Which nodes ORT's CUDA provider leaves on the CPU: those that compute on shapes alone."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeVar

LARGEST_HOST_CONSTANT = 100  # Elements.

# These read sizes on the host whatever they do on the device, so sizes do not draw them off it.
_DEVICE_FILLS = frozenset({"ConstantOfShape", "Range", "Expand", "Tile"})
_ONE_DATA_INPUT = frozenset({"Slice", "Reshape", "Pad", "Split", "Resize", "Trilu"})

_Value = TypeVar("_Value")


def stays_on_host(
    op_type: str,
    inputs: Sequence[_Value],
    on_host: Container[_Value],
    is_small_constant: Callable[[_Value], bool],
) -> bool:
    data = inputs[:1] if op_type in _ONE_DATA_INPUT else inputs
    return (
        op_type not in _DEVICE_FILLS
        and any(value in on_host for value in data)
        and all(value in on_host or is_small_constant(value) for value in inputs)
    )
