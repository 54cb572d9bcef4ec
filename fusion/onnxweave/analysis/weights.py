"""Reading weights. A mapping of their file lasts no longer than the array that is returned."""

from __future__ import annotations

from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray


def is_weight(value: ir.Value | None) -> bool:
    """An initializer that the caller can neither replace nor read."""
    return (
        value is not None
        and value.is_initializer()
        and not (value.is_graph_input() or value.is_graph_output())
    )


def read_weight(value: ir.Value) -> NDArray[Any]:
    return np.array(map_weight(value))


def map_weight(value: ir.Value) -> NDArray[Any]:
    assert value.const_value is not None
    return map_tensor(value.const_value)


def read_tensor(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """A copy."""
    return np.array(map_tensor(tensor))


def map_tensor(tensor: ir.TensorProtocol) -> NDArray[Any]:
    """Read-only. An external tensor that is asked itself keeps its pages and a file descriptor."""
    if isinstance(tensor, ir.ExternalTensor):
        place = tensor.location, tensor.offset, tensor.length, tensor.dtype
        tensor = ir.ExternalTensor(*place, shape=tensor.shape, name="", base_dir=tensor.base_dir)
    return tensor.numpy()
