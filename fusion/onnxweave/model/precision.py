"""An fp32 copy of a half-precision model, for what ORT's CPU provider cannot do with the model."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxweave.analysis.facts import Facts
from onnxweave.model import protos
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace, data_bytes
from onnxweave.runtime.format import DOMAIN

_FLOAT, _FLOAT16 = onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")
_LARGE = 1 << 20  # In bytes.


def uses_types(model: onnx.ModelProto, types: Collection[int]) -> bool:
    values = (v for g in protos.all_graphs(model) for v in (*g.input, *g.output))
    attributes = (a for node in protos.all_nodes(model) for a in node.attribute)
    return (
        any(value.type.tensor_type.elem_type in types for value in values)
        or any(tensor.data_type in types for tensor in protos.all_tensors(model))
        or any(a.name in _TYPE_ATTRIBUTES and a.i in types for a in attributes)
    )


def widened(
    model: onnx.ModelProto, workspace: Workspace, types: Collection[int]
) -> onnx.ModelProto:
    """`model` with fp32 for `types`."""
    if not uses_types(model, types):
        return model
    model = protos.copy(model)
    for graph in protos.all_graphs(model):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type in types:
                value.type.tensor_type.elem_type = _FLOAT
    casts = [(g, [*_casts_of_weights(g, types)]) for g in protos.all_graphs(model)]
    stored = {cast.input[0] for _, some in casts for cast in some}
    for tensor in protos.all_tensors(model):
        if tensor.data_type in types and tensor.name not in stored:
            array = ir.serde.deserialize_tensor(tensor, workspace.folder).numpy()
            workspace.adopt(wide := numpy_helper.from_array(array.astype(np.float32), tensor.name))
            tensor.CopyFrom(wide)
    for node in protos.all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in _TYPE_ATTRIBUTES and attribute.i in types:
                attribute.i = _FLOAT
    for graph, some in casts:
        graph.node.extend(some)
    return model


def _casts_of_weights(graph: onnx.GraphProto, types: Collection[int]) -> Iterator[onnx.NodeProto]:
    """Renames the large ones, which are then widened in each run and never stored twice."""
    inputs = {value.name for value in graph.input}
    for tensor in graph.initializer:
        if tensor.data_type in types and tensor.name not in inputs and data_bytes(tensor) > _LARGE:
            name, tensor.name = tensor.name, f"{tensor.name}/stored"
            yield helper.make_node("Cast", [tensor.name], [name], to=_FLOAT)


def widened_with_rounding(
    model: onnx.ModelProto, workspace: Workspace, narrow: int
) -> onnx.ModelProto:
    """`model` with fp32 for the type `narrow`. A cast to that type still rounds."""

    def is_narrowing(node: onnx.NodeProto) -> bool:
        targets = [a.i for a in node.attribute if a.name == "to"]
        return node.op_type == "Cast" and targets == [narrow]

    def node_lists(proto: onnx.ModelProto) -> list[Any]:
        inner_first = [graph.node for graph in protos.all_graphs(proto)][::-1]
        return [*inner_first, *(function.node for function in proto.functions)]

    if (wide := widened(model, workspace, [narrow])) is model:
        return model
    for old, new in zip(node_lists(model), node_lists(wide), strict=True):
        for place in reversed([n for n, node in enumerate(old) if is_narrowing(node)]):
            rounded = f"{new[place].output[0]}/{narrow}"
            cast = helper.make_node("Cast", new[place].input, [rounded], to=narrow)
            new[place].input[0] = rounded
            new.insert(place, cast)
    return wide


def rounded_throughout(model: onnx.ModelProto, workspace: Workspace) -> onnx.ModelProto:
    """`model` in fp32, with each fp16 result rounded, as the CUDA provider has it.

    The CPU provider drops the casts between fp16 operators, so that nothing underflows there.
    """
    simple = normalise(model, workspace)
    types = Facts.of(simple.graph, {}).types
    names = {value.name for value, kind in types.items() if kind.dtype == ir.DataType.FLOAT16}
    model = widened(workspace.serialize(simple), workspace, [_FLOAT16])
    for graph in protos.innermost_first(model):
        casts = [cast for node in graph.node for cast in _rounding_after(node, names)]
        protos.set_nodes(graph, [*graph.node, *casts])
    return model


def _rounding_after(node: onnx.NodeProto, names: Collection[str | None]) -> list[onnx.NodeProto]:
    casts = []
    for position, name in enumerate(node.output):
        if name in names:
            node.output[position], half = (exact := f"{name}/exact"), f"{name}/rounded"
            casts.append(helper.make_node("Cast", [exact], [half], to=_FLOAT16))
            casts.append(helper.make_node("Cast", [half], [name], to=_FLOAT))
    return casts


def widened_around_calls(
    model: onnx.ModelProto, workspace: Workspace, narrow: int
) -> onnx.ModelProto:
    """`model` with fp32 for the type `narrow`, except in fused calls, which get casts."""
    if not uses_types(model, [narrow]):
        return model
    types = Facts.of(normalise(model, workspace).graph, {}).types
    names = {str(value.name) for value, kind in types.items() if kind.dtype == narrow}
    model = widened_with_rounding(model, workspace, narrow)
    for graph in protos.innermost_first(model):
        calls = [node for node in graph.node if node.domain == DOMAIN]
        casts = [cast for call in calls for cast in _casts_around(call, graph, names, narrow)]
        protos.set_nodes(graph, [*graph.node, *casts])
    return model


def _casts_around(
    call: onnx.NodeProto, graph: onnx.GraphProto, names: Collection[str], narrow: int
) -> Iterator[onnx.NodeProto]:
    for is_input, field in ((True, call.input), (False, call.output)):
        for position, name in enumerate(field):
            if name in names:
                field[position] = inner = f"{name}/{narrow}/{call.name}"
                graph.value_info.append(helper.make_tensor_value_info(inner, narrow, None))
                source, result, to = (name, inner, narrow) if is_input else (inner, name, _FLOAT)
                yield helper.make_node("Cast", [source], [result], to=to)
