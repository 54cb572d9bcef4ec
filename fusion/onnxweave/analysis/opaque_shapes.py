"""The output types of operators that we generate no code for."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper, numpy_helper

from onnxweave.analysis.contrib_shapes import RULES, STANDARD_TWINS, Partial
from onnxweave.analysis.dependences import has_body, operator_name
from onnxweave.analysis.host_values import LONGEST
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.operators.resize import scaled_size
from onnxweave.sizes import Size

# Where ONNX gives up for want of a size, each output still has the first input's type and this
# rank. None stands for that input's rank.
_RANKS: Mapping[str, Sequence[int | None]] = {
    "Attention": (None, 4, 4, 4),
    "CenterCropPad": (None,),
    "ConvTranspose": (None,),
    "MaxUnpool": (None,),
    "Pad": (None,),
    "Resize": (None,),
    "Slice": (None,),
    "STFT": (4,),
    "Tile": (None,),
}
# The last output of these is fp32 and has this rank, or else that of the input.
_ML_FLOATS: Mapping[str, int | None] = {
    **dict.fromkeys(["Normalizer", "Scaler"]),
    **dict.fromkeys(["LinearClassifier", "LinearRegressor", "SVMClassifier", "SVMRegressor"], 2),
}
_EXACT_STEP = 2.0**-8  # Multiples of it are subtracted without rounding.


@functools.cache
def schema_of(op_type: str, domain: str, opset: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(op_type, opset, domain)
    except onnx.defs.SchemaError:
        return None


def infer(
    node: ir.Node,
    opsets: Mapping[str, int],
    inputs: Sequence[TensorType | None],
    constants: Sequence[NDArray[Any] | None],
) -> list[Partial | None]:
    found: Sequence[Partial | None] = []
    if sum(kind is not None for kind in inputs) == sum(value is not None for value in node.inputs):
        if (rule := RULES.get(operator_name(node))) and inputs and inputs[0]:
            found = rule(node, inputs[0], inputs)
        elif operator_name(node) == "com.microsoft.NhwcConv":
            found = _of_channels_last(node, opsets, inputs)
        elif not has_body(node):
            found = _ask_onnx(node, opsets, inputs, constants)
            if operator_name(node) in ("Conv", "ConvTranspose") and found and found[0]:
                found = [_with_lengths(node, found[0], inputs)]
            if found and found[0]:
                found = _as_ort_rounds(node, found, inputs, constants)
            if operator_name(node) == "Attention":
                found = _of_attention(found, inputs)
    padded = [*found, *[None] * len(node.outputs)][: len(node.outputs)]
    if inputs and (x := inputs[0]):
        for place, rank in enumerate(_RANKS.get(operator_name(node), ())[: len(padded)]):
            padded[place] = padded[place] or (x.dtype, [None] * (rank or len(x.shape)))
        if (rank := _rank_by_setting(node, len(x.shape), inputs)) is not None:
            padded = [kind or (x.dtype, [None] * rank) for kind in padded]
        if node.domain == "ai.onnx.ml" and node.op_type in _ML_FLOATS and x.shape:
            rank = _ML_FLOATS[node.op_type] or len(x.shape)
            padded[-1] = padded[-1] or (ir.DataType.FLOAT, [None] * rank)
    if not any(padded) and (partial := _by_other_inputs(node, inputs)):
        padded = [partial]
    return [kind or declared(value) for kind, value in zip(padded, node.outputs, strict=True)]


def declared(value: ir.Value) -> Partial | None:
    """Only the type and the rank: exporters get sizes wrong, and ORT does not hold them to it."""
    if not isinstance(value.type, ir.TensorType) or value.shape is None:
        return None
    return value.type.dtype, [None] * len(value.shape)


def _rank_by_setting(node: ir.Node, rank: int, inputs: Sequence[TensorType | None]) -> int | None:
    """Where only the length of the second input is known: that of a shape, or of a list of axes."""
    name, setting = operator_name(node), next(iter(inputs[1:]), None)
    is_reduction = name.startswith("Reduce")
    if name == "Split" or (is_reduction and node.attributes.get_int("keepdims", 1) != 0):
        return rank
    if not (setting and isinstance(count := setting.count, int) and 0 < count <= LONGEST):
        return None
    if (is_reduction or name == "Squeeze") and count == 1 <= rank:  # Two axes may be the same.
        return rank - 1
    return {"Expand": max(rank, count), "Reshape": count, "Unsqueeze": rank + count}.get(name)


def _by_other_inputs(node: ir.Node, inputs: Sequence[TensorType | None]) -> Partial | None:
    """Where one has no known rank. Concat passes over those that are empty, of whatever rank."""
    for kind in filter(None, inputs if len(node.outputs) == 1 else ()):
        if operator_name(node) == "Gemm":
            return kind.dtype, [None, None]
        if operator_name(node) == "Concat" and isinstance(kind.count, int) and kind.count:
            return kind.dtype, [None] * len(kind.shape)
    return None


def _of_channels_last(
    node: ir.Node, opsets: Mapping[str, int], inputs: Sequence[TensorType | None]
) -> list[Partial | None]:
    """As a Conv, whose input and weights have their channels second."""
    turned = [
        k and TensorType(k.dtype, (*k.shape[:1], *k.shape[1:][-1:], *k.shape[1:-1])) for k in inputs
    ]
    if not any(found := _ask_onnx(node, opsets, turned, [None] * len(inputs))) or not found[0]:
        return []
    dtype, (batch, filters, *pixels) = _with_lengths(node, found[0], turned)
    return [(dtype, (batch, *pixels, filters))]


def _with_lengths(node: ir.Node, found: Partial, inputs: Sequence[TensorType | None]) -> Partial:
    """ONNX gives up on a convolution's dynamic axes. Where nothing is rounded, they follow."""
    (x, weight, *_), (dtype, shape), get = inputs, found, node.attributes.get_ints
    assert x is not None and weight is not None
    rank = len(shape) - 2
    strides, dilations = (get(name) or [1] * rank for name in ("strides", "dilations"))
    pads, extra = get("pads") or [0] * 2 * rank, get("output_padding") or [0] * rank
    if node.attributes.get_string("auto_pad", "NOTSET") != "NOTSET" or get("output_shape"):
        return found

    def length(axis: int) -> Size | None:
        size = x.shape[axis + 2]
        reach = dilations[axis] * (weight.shape[axis + 2] - 1) - pads[axis] - pads[axis + rank]
        if node.op_type == "ConvTranspose":
            return strides[axis] * (size - 1) + 1 + reach + extra[axis]
        return size - reach if strides[axis] == 1 else shape[axis + 2]

    return dtype, (*shape[:2], *map(length, range(rank)))


def _as_ort_rounds(
    node: ir.Node,
    found: Sequence[Partial | None],
    inputs: Sequence[TensorType | None],
    constants: Sequence[NDArray[Any] | None],
) -> Sequence[Partial | None]:
    """Without the sizes that ONNX works out in another way than ORT."""
    assert found[0] is not None
    name, shape, get = operator_name(node), list(found[0][1]), node.attributes.get_ints
    floats = [array for array in constants if array is not None and array.dtype.kind == "f"]
    if name in ("Resize", "Upsample") and (x := inputs[0]):
        given = constants[1:3][-1] if len(constants) > 1 else None  # After the region, if any.
        scales = node.attributes.get_floats("scales", ()) if given is None else given
        for axis, scale in zip(get("axes") or range(len(shape)), scales, strict=False):
            if isinstance(x.shape[axis], int):
                shape[axis] = scaled_size(x.shape[axis], scale)
    elif name == "Range" and any((array % _EXACT_STEP).any() for array in floats):
        shape = [None]
    elif name.endswith("Pool") and max(get("dilations") or [1]) > 1:
        if node.attributes.get_string("auto_pad", "").startswith("SAME"):
            shape[2:] = [None] * len(shape[2:])
    else:
        return found
    return [kind and (kind[0], shape) for kind in found]


def _of_attention(
    found: Sequence[Partial | None], inputs: Sequence[TensorType | None]
) -> list[Partial | None]:
    """ONNX takes a dynamic width, or number of new or past keys, for zero."""
    count = sum(keys.shape[-2] for keys in (*inputs[1:2], *inputs[4:5]) if keys)

    def sizes(shape: Sequence[Size | None], key_axis: int | None) -> list[Size | None]:
        return [count if a == key_axis else None if s == 0 else s for a, s in enumerate(shape)]

    return [
        kind and (kind[0], sizes(kind[1], key_axis))
        for kind, key_axis in zip(found, (None, 2, 2, 3), strict=False)
    ]


def _ask_onnx(
    node: ir.Node,
    opsets: Mapping[str, int],
    inputs: Sequence[TensorType | None],
    constants: Sequence[NDArray[Any] | None],
) -> list[Partial | None]:
    proto, types, data = ir.serde.serialize_node(node), {}, {}
    if twin := STANDARD_TWINS.get(operator_name(node)):
        proto.domain, proto.op_type = "", twin[0]
        del proto.input[twin[1] :]
        for attribute in [a for a in proto.attribute if "activation" in a.name]:
            proto.attribute.remove(attribute)
    schema = schema_of(proto.op_type, proto.domain, opsets.get(proto.domain, 1))
    if schema is None:
        return []
    labels: dict[Size, str] = {}
    for name, kind, constant in zip(proto.input, inputs, constants, strict=False):
        if kind is not None:
            dims = [
                e if isinstance(e, int) else labels.setdefault(e, f"s{len(labels)}")
                for e in kind.shape
            ]
            types[name] = helper.make_tensor_type_proto(kind.dtype, dims)
        if constant is not None:
            data[name] = numpy_helper.from_array(constant)
    imports = [helper.make_opsetid(domain, version) for domain, version in opsets.items()]
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, proto, types, data, None, imports)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, ValueError):
        return []
    meanings = {label: size for size, label in labels.items()}

    def partial(kind: onnx.TypeProto) -> Partial | None:
        if not (kind.tensor_type.elem_type and kind.tensor_type.HasField("shape")):
            return None
        return ir.DataType(kind.tensor_type.elem_type), [
            dim.dim_value if dim.HasField("dim_value") else meanings.get(dim.dim_param)
            for dim in kind.tensor_type.shape.dim
        ]

    return [partial(found[name]) if name in found else None for name in proto.output]
