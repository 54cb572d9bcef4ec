"""Which nodes ORT's CUDA provider leaves on the CPU: those on shapes, and those that it lacks."""

from __future__ import annotations

from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from onnx_ir import DataType

LARGEST_HOST_CONSTANT = 100  # Elements.

# These read sizes on the host whatever they do on the device, so sizes do not draw them off it.
_DEVICE_FILLS = frozenset({"ConstantOfShape", "Range", "Expand", "Tile"})
_ONE_DATA_INPUT = frozenset({"Slice", "Reshape", "Pad", "Split", "Resize", "Trilu"})

# As the launch counter shows for ORT 1.32. Rarer operators and types are not listed.
_WITHOUT_CUDA_KERNEL = frozenset(
    """Acos Acosh Asin Asinh Atan Atanh Celu ConvInteger Cosh DFT DynamicQuantizeLinear GlobalLpPool
    GroupNormalization Hardmax LpPool Mean MeanVarianceNormalization QLinearConv QLinearMatMul Sinh
    STFT Tan com.microsoft.DynamicQuantizeMatMul
    com.microsoft.MatMulIntegerToFloat""".split()  # noqa: SIM905
)
_ONLY_BEFORE_OPSET_22 = ("Elu", "InstanceNormalization", "MaxPool", "Selu", "ThresholdedRelu")
_TYPES_WITHOUT = {
    "Clip": [DataType.INT32],
    "GridSample": [DataType.FLOAT16, DataType.DOUBLE],
    "MatMulInteger": [DataType.UINT8],
    "Pad": [DataType.INT64],
    "ReduceMean": [DataType.INT64],
    "Relu": [DataType.INT32],
    "Tile": [DataType.BOOL],
    "com.microsoft.GroupQueryAttention": [DataType.FLOAT],
}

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


def is_left_to_cpu(operator: str, opset: int, dtype: DataType) -> bool:
    """Whether the CUDA provider has no kernel for it. `dtype` is that of the first input."""
    return (
        operator in _WITHOUT_CUDA_KERNEL
        or (operator in _ONLY_BEFORE_OPSET_22 and opset >= 22)
        or dtype in _TYPES_WITHOUT.get(operator, ())
        or operator.startswith(("ai.onnx.ml.", "com.microsoft.QLinear"))
    )
