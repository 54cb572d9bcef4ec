"""The inputs that each group gets when the model runs, also inside If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.analysis.bodies import scanned_axes
from onnxweave.analysis.weights import is_weight, map_weight
from onnxweave.build.compiled import BuiltCall
from onnxweave.model import protos
from onnxweave.model.input_arrays import feeder
from onnxweave.model.workspace import Workspace
from onnxweave.verification.runner import RunFailed, Runner
from onnxweave.verification.samples import Feeds

Values = Mapping[str, Any]

_mapped = WeakValueDictionary[ir.Value, Any]()


def real_inputs(
    model: onnx.ModelProto, calls: Sequence[BuiltCall], feeds: Feeds, workspace: Workspace
) -> Iterator[tuple[BuiltCall, list[Any]]]:
    """`model` still has the groups' nodes. A body that runs gives those of its first pass.

    None stands for a weight, which `with_weights` reads when it is needed.
    """
    by_node = {call.nodes[0].name: call for call in calls}
    here = [by_node[node.name] for node in model.graph.node if node.name in by_node]
    owners = [node for node in model.graph.node if _holds_any(node, by_node)]
    weights = {tensor.name: tensor for tensor in model.graph.initializer}
    local = {*feeds, *(name for node in model.graph.node for name in node.output if name)}
    wanted = [
        *(str(value.name) for call in here for value in call.inputs if not is_weight(value)),
        *(name for owner in owners for name in owner.input if name),
        *(name for owner in owners for name in protos.names_read(owner) if name in local),
    ]
    values = {**_computed(model, wanted, feeds, workspace), **feeder(model.graph)(feeds)}
    for call in here:
        yield call, [None if is_weight(v) else values[str(v.name)] for v in call.inputs]
    for owner in owners:
        if first := _first_pass(owner, values):
            body, inputs = first
            outer = {name: value for name, value in values.items() if name in local}
            alone, given = _standalone(model, body, {**outer, **inputs}, weights)
            with suppress(RunFailed):
                yield from real_inputs(alone, calls, given, workspace)


def with_weights(call: BuiltCall, inputs: Sequence[Any]) -> Feeds:
    """The feeds of the call's isolated model."""
    return {
        f"x{number}": _weight(value) if array is None else array
        for number, (value, array) in enumerate(zip(call.inputs, inputs, strict=True))
    }


def _weight(value: ir.Value) -> Any:
    """Samples share a mapping, because each would count towards the memory that a job takes."""
    if (array := _mapped.get(value)) is None:
        array = _mapped[value] = map_weight(value)
    return array


def _holds_any(node: onnx.NodeProto, names: Mapping[Any, BuiltCall]) -> bool:
    return any(n.name in names for g in protos.graphs_in(*protos.subgraphs(node)) for n in g.node)


def _computed(
    model: onnx.ModelProto, names: Sequence[str], feeds: Feeds, workspace: Workspace
) -> Values:
    if not (names := [name for name in dict.fromkeys(names) if name not in feeds]):
        return {}
    graph = (model := protos.copy(model)).graph
    protos.assign(graph.output, map(helper.make_empty_tensor_value_info, names))
    return dict(zip(names, Runner(model, workspace).run(feeds), strict=True))


def _first_pass(owner: onnx.NodeProto, values: Values) -> tuple[onnx.GraphProto, Values] | None:
    settings = {a.name: helper.get_attribute_value(a) for a in owner.attribute}
    inputs = [values.get(name) for name in owner.input]
    if owner.op_type == "If":
        return settings["then_branch" if np.all(inputs[0]) else "else_branch"], {}
    if owner.op_type not in ("Loop", "Scan") or len(inputs) != len(settings["body"].input):
        return None
    body = settings["body"]
    if owner.op_type == "Loop":
        if any(limit is not None and np.any(limit <= 0) for limit in inputs[:2]):
            return None
        ranks = [len(value.type.tensor_type.shape.dim) for value in body.input[:2]]
        inputs[:2] = np.zeros([1] * ranks[0], np.int64), np.ones([1] * ranks[1], bool)
    axes = scanned_axes(
        len(inputs), settings.get("num_scan_inputs"), settings.get("scan_input_axes")
    )
    for position, axis in axes.items():
        if not np.shape(whole := np.asarray(inputs[position]))[axis]:
            return None
        inputs[position] = np.asarray(whole.take(0, axis))
    return body, {value.name: item for value, item in zip(body.input, inputs, strict=True)}


def _standalone(
    model: onnx.ModelProto,
    body: onnx.GraphProto,
    values: Values,
    weights: Mapping[str, onnx.TensorProto],
) -> tuple[onnx.ModelProto, Feeds]:
    """The body as a model, with the feeds for what it reads."""
    alone = onnx.ModelProto(
        ir_version=model.ir_version, opset_import=model.opset_import, graph=body
    )
    own = {*(t.name for t in body.initializer), *(n for node in body.node for n in node.output)}
    visible = [name for name in (*values, *weights) if name not in own]
    feeds = {name: values[name] for name in visible if name in values}
    protos.assign(alone.graph.input, (_described(*item) for item in feeds.items()))
    alone.graph.initializer.extend(weights[name] for name in visible if name not in feeds)
    return alone, feeds


def _described(name: str, value: Any) -> onnx.ValueInfoProto:
    """An empty sequence does not show its type. If the guess is wrong, the body does not run."""
    is_sequence = isinstance(value, list)
    example = np.asarray(next(iter(value), np.float32()) if is_sequence else value)
    make = helper.make_tensor_sequence_value_info if is_sequence else helper.make_tensor_value_info
    return make(name, helper.np_dtype_to_tensor_dtype(example.dtype), None)
