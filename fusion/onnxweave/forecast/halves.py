"""Which values are in half precision, in a model that ORT optimised as an fp32 copy."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnxweave.analysis.facts import Facts
from onnxweave.model import protos
from onnxweave.model.precision import uses_types, widened
from onnxweave.model.workspace import Workspace

_HALVES = (onnx.TensorProto.FLOAT16, onnx.TensorProto.BFLOAT16)
_FLOATS = (onnx.TensorProto.FLOAT, *_HALVES)
_GELU_CONSTANTS = (math.sqrt(2), math.sqrt(2 / math.pi), 0.044715)
_NOTES = {f"onnxweave makes {kind}": ir.DataType(kind) for kind in _FLOATS}


def widen(
    model: onnx.ModelProto, workspace: Workspace
) -> tuple[onnx.ModelProto, dict[str, ir.DataType]]:
    """The CPU provider wraps half-precision operators in casts, and then fuses none of them.

    Uses up `model`. Returns it in fp32, and the types that it declared if any was narrower.
    """
    if not uses_types(model, _HALVES):
        return model, {}
    declared = {}
    for graph in protos.all_graphs(model):
        values = (*graph.input, *graph.output, *graph.value_info)
        declared.update({value.name: value.type.tensor_type.elem_type for value in values})
        declared.update({tensor.name: tensor.data_type for tensor in graph.initializer})
    notes = {kind: note for note, kind in _NOTES.items()}
    for node in protos.all_nodes(model):
        for attribute in (a for a in node.attribute if a.name in ("to", "dtype", "value")):
            kind = attribute.i or attribute.t.data_type
            declared[node.output[0]] = kind
            node.doc_string = notes.get(ir.DataType(kind), "")  # It outlasts the output's name.
    for tensor in protos.all_tensors(model):
        if tensor.data_type in _HALVES and workspace.is_hollow(tensor):
            tensor.data_type = onnx.TensorProto.FLOAT
            workspace.hollow(tensor)
        elif tensor.data_type in _HALVES and math.prod(tensor.dims) == 1:
            _unround(tensor)
    floats = {name: ir.DataType(kind) for name, kind in declared.items() if kind in _FLOATS}
    return widened(model, workspace, _HALVES), floats


def true_types(
    nodes: Iterable[ir.Node], facts: Facts, declared: Mapping[str, ir.DataType]
) -> dict[ir.Value, ir.DataType]:
    """Of the values that are fp32 in the copy. Unless it casts, a node keeps its data's type."""
    found: dict[ir.Value, ir.DataType] = {}
    usual = max(declared.values(), default=ir.DataType.FLOAT)  # For constants that ORT computed.

    def floats(values: Iterable[ir.Value | None]) -> list[ir.Value]:
        typed = (value for value in values if value is not None and value in facts.types)
        return [value for value in typed if facts.types[value].dtype == ir.DataType.FLOAT]

    for node in nodes if declared else ():
        inputs = sorted(floats(node.inputs), key=facts.constant.__contains__)
        known = (found.get(value) or declared.get(str(value.name)) for value in inputs)
        taken = next(filter(None, known), usual)
        made = _NOTES.get(node.doc_string or "", taken)
        for values, kind in ((inputs, taken), (floats(node.outputs), made)):
            for value in values:
                found.setdefault(value, declared.get(str(value.name), kind))
    return found


def _unround(tensor: onnx.TensorProto) -> None:
    """ORT knows a GELU by its constants, to the precision of their type."""
    array = numpy_helper.to_array(tensor)
    for exact in (c for c in _GELU_CONSTANTS if np.asarray(c, array.dtype) == array):
        wide = np.full(array.shape, exact, np.float32)
        tensor.CopyFrom(numpy_helper.from_array(wide, tensor.name))
