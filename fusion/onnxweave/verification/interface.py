"""Whether one model can stand in for another."""

from __future__ import annotations

import onnx
import onnx_ir as ir

from onnxweave.errors import Error


def check_interface(original: onnx.ModelProto, fused: onnx.ModelProto) -> None:
    """Raises unless `fused` takes all that the original does, or is that at one set of sizes."""
    is_frozen = bool(frozen_shapes(fused))
    theirs, ours = _interface(original), _interface(fused)
    for what in theirs:
        if ours[what] != theirs[what]:
            raise Error(
                f"the models have different {what}: {theirs[what]} in the original,"
                f" {ours[what]} in the other"
            )
    for first, second in zip(_fed_inputs(original), _fed_inputs(fused), strict=True):
        wanted, taken = _shape(first), _shape(second)
        if not (is_frozen or taken is None or _is_within(wanted, taken)):
            raise Error(
                f"input {first.name!r} has the shape {wanted} in the original, and {taken} in the"
                " other"
            )


def frozen_shapes(model: onnx.ModelProto) -> dict[str, list[int]]:
    """The shapes of the tensor inputs if all are fixed, as `--static` leaves them."""
    tensors = [value for value in _fed_inputs(model) if value.type.HasField("tensor_type")]
    shapes = {value.name: _shape(value) or [] for value in tensors}
    is_open = any(_shape(value) is None for value in tensors)
    return {} if is_open or any(-1 in shape for shape in shapes.values()) else shapes


def overridable(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    """The initializers that a caller may replace. Before IR version 4, none."""
    inputs = {value.name for value in model.graph.input if model.ir_version >= 4}
    return [tensor for tensor in model.graph.initializer if tensor.name in inputs]


def _fed_inputs(model: onnx.ModelProto) -> list[onnx.ValueInfoProto]:
    weights = {tensor.name for tensor in model.graph.initializer}
    return [value for value in model.graph.input if value.name not in weights]


def _shape(value: onnx.ValueInfoProto) -> list[int] | None:
    """-1 stands for any size."""
    if not (kind := value.type.tensor_type).HasField("shape"):
        return None
    return [max(d.dim_value, -1) if d.HasField("dim_value") else -1 for d in kind.shape.dim]


def _is_within(shape: list[int] | None, taken: list[int]) -> bool:
    if shape is None or len(shape) != len(taken):
        return False
    return all(size in (own, -1) for own, size in zip(shape, taken, strict=True))


def _kind(kind: onnx.TypeProto) -> str:
    """Without any shape."""
    match field := kind.WhichOneof("value"):
        case "tensor_type":
            return ir.DataType(kind.tensor_type.elem_type).name.lower()
        case "optional_type" | "sequence_type":
            return f"{field.removesuffix('_type')} of {_kind(getattr(kind, field).elem_type)}"
        case "map_type":
            return f"map to {_kind(kind.map_type.value_type)}"
    return str(field).removesuffix("_type")


def _interface(model: onnx.ModelProto) -> dict[str, list[str]]:
    def typed(name: str, dtype: int) -> str:
        return f"{name}: {ir.DataType(dtype).name.lower()}"

    return {
        "inputs": [f"{value.name}: {_kind(value.type)}" for value in _fed_inputs(model)],
        "overridable inputs": sorted(typed(t.name, t.data_type) for t in overridable(model)),
        "outputs": [value.name for value in model.graph.output],
    }
