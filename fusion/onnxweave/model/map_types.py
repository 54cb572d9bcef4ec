"""Carries the types that onnx_ir cannot read through it, disguised as opaque ones.

In the IR, a map is an `ir.OpaqueType` whose name spells the map's type, and a value of that type
has neither `dtype` nor `shape`. A sequence of maps is an `ir.SequenceType` of such a type. A
sequence or an optional whose elements have no declared type is opaque itself. `declared_type` gives
the ONNX type of any value.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir
from google.protobuf import text_format

from onnxweave.model import protos

_DOMAIN = "onnxweave.type"
_CONTAINERS = ("sequence_type", "optional_type")


def disguised(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, unless onnx_ir can read `model` as it is."""
    if not any(map(_is_unreadable, _types(model))):
        return model
    for kind in filter(_is_unreadable, _types(model := protos.copy(model))):
        name = text_format.MessageToString(kind, as_one_line=True)
        kind.CopyFrom(onnx.TypeProto(opaque_type=onnx.TypeProto.Opaque(domain=_DOMAIN, name=name)))
    return model


def reveal(model: onnx.ModelProto) -> None:
    for kind in _types(model):
        _reveal(kind)


def declared_type(value: ir.Value) -> onnx.TypeProto:
    declared = ir.serde.serialize_value(value).type
    for kind in _with_elements(declared):
        _reveal(kind)
    return declared


def _reveal(kind: onnx.TypeProto) -> None:
    if kind.opaque_type.domain == _DOMAIN:
        kind.CopyFrom(text_format.Parse(kind.opaque_type.name, onnx.TypeProto()))


def _is_unreadable(kind: onnx.TypeProto) -> bool:
    if (field := kind.WhichOneof("value")) not in _CONTAINERS:
        return kind.HasField("map_type")
    element = getattr(kind, field).elem_type
    inner = element.WhichOneof("value")
    return inner is None or (inner == "tensor_type" and not element.tensor_type.elem_type)


def _types(model: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    values = [value for function in model.functions for value in function.value_info]
    for graph in protos.all_graphs(model):
        values += (*graph.input, *graph.output, *graph.value_info)
    kinds = [value.type for value in values]
    for attribute in protos.all_attributes(model):
        if attribute.type in (attribute.TYPE_PROTO, attribute.TYPE_PROTOS):
            kinds += (attribute.tp, *attribute.type_protos)
    return (inner for kind in kinds for inner in _with_elements(kind))


def _with_elements(kind: onnx.TypeProto) -> Iterator[onnx.TypeProto]:
    yield kind
    while (field := kind.WhichOneof("value")) in _CONTAINERS:
        yield (kind := getattr(kind, field).elem_type)
