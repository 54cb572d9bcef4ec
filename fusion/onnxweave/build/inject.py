"""Replaces each group with a call to a function whose body holds the group's nodes."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from contextlib import suppress

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxweave import sizes
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.opaque_shapes import schema_of
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.kernels import Code
from onnxweave.build.origins import call_origin
from onnxweave.errors import Unsupported
from onnxweave.kernels.operators import channels_last
from onnxweave.model import protos
from onnxweave.model.barriers import mark, marked_inputs, with_barriers
from onnxweave.model.channels_last import owner, spelling
from onnxweave.model.normalise import FUNCTIONS_IR_VERSION, Names
from onnxweave.planner.branches import convolution_call
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.waves import size_nodes
from onnxweave.runtime.format import (
    DOMAIN,
    DOMAIN_VERSION,
    MAX_FUNCTIONS,
    call_attributes,
    function_name,
    pack_code,
)
from onnxweave.runtime.ort import ort
from onnxweave.sizes import Size

_PAST_KEY = 6  # Of MultiHeadAttention's inputs.
_FOLDED = ("Add", "BatchNormalization", "Mul")  # By ORT, into the Conv before them.
_NO_CODE = Code((), image=pack_code("", ()))


def inject(
    model: onnx.ModelProto, calls: Sequence[BuiltCall], facts: KernelFacts
) -> onnx.ModelProto:
    """A copy of `model` with `calls` in place of their groups."""
    model, calls = protos.copy(model), [*calls, *_convolution_calls(calls, facts)]
    if not calls:
        return with_barriers(model)
    injector = _Injector(model, facts)
    by_last_node = {call.nodes[-1].name: call for call in calls}
    for graph in protos.innermost_first(model):
        injector.enter(graph)
        _replace_groups(graph, [c for n in graph.node if (c := by_last_node.get(n.name))], injector)
    return with_barriers(model)


def _convolution_calls(calls: Sequence[BuiltCall], facts: KernelFacts) -> Iterator[BuiltCall]:
    """For those that stay with cuDNN. `prefer_nhwc` would put Transposes between them and us."""
    taken = {node for call in calls for node in call.nodes}
    kinds = {(*(site.kind for site in call.sites), str(len(call.nodes))) for call in calls}
    for node in (node for node in facts.convolutions if node not in taken):
        folded = (
            *(n for n in node.predecessors() if n.op_type == "Pad"),
            *(n for n in node.successors() if n.op_type in _FOLDED and _has_constant(n, facts)),
        )
        is_plain = node.domain != channels_last.DOMAIN
        is_left = node.domain or not calls or not taken.issuperset(folded)
        if (is_plain and is_left) or node.outputs[0] in facts.constant:
            continue
        kinds.add((repr(facts.convolutions[node]),))
        with suppress(Unsupported):
            if len(kinds) <= MAX_FUNCTIONS:
                yield BuiltCall.of(convolution_call(node, facts), _NO_CODE)


def _has_constant(node: ir.Node, facts: Facts) -> bool:
    return not facts.constant.isdisjoint(node.inputs)


def _replace_groups(
    graph: onnx.GraphProto, calls: Sequence[BuiltCall], injector: _Injector
) -> None:
    last_nodes = {call.nodes[-1].name: injector.node(call, call_origin(call)) for call in calls}
    replaced = {node.name for call in calls for node in call.nodes}
    declared = {value.name: value for value in (*graph.value_info, *graph.output)}
    for value in (value for call in calls for value in call.outputs):
        info = declared.get(str(value.name)) or graph.value_info.add()
        if not info.type.tensor_type.HasField("shape"):
            info.CopyFrom(injector.value_info(value))
    kept = (node for node in graph.node if node.name in last_nodes or owner(node) not in replaced)
    protos.set_nodes(graph, [last_nodes.get(node.name, node) for node in kept])


def isolate(model: onnx.ModelProto, call: BuiltCall, facts: Facts) -> onnx.ModelProto:
    """A model of this one call, with inputs x0, x1... and outputs y0, y1..."""
    alone = onnx.ModelProto(ir_version=model.ir_version, opset_import=model.opset_import)
    graph, node = alone.graph, _Injector(alone, facts).node(call)
    graph.name = node.name = "call"
    for field, values, prefix in (
        (graph.input, call.inputs, "x"),
        (graph.output, call.outputs, "y"),
    ):
        for number, kind in enumerate(facts.types[value] for value in values):
            shape = [extent if isinstance(extent, int) else None for extent in kind.shape]
            field.append(helper.make_tensor_value_info(f"{prefix}{number}", kind.dtype, shape))
    node.input[2:] = [value.name for value in graph.input]
    node.output[:] = [value.name for value in graph.output]
    graph.node.append(node)
    return alone


class _Injector:
    """Adds to a model what calls need. Equal calls share their function and their code."""

    def __init__(self, model: onnx.ModelProto, facts: Facts) -> None:
        self._model, self._facts = model, facts
        self._names = Names(
            name
            for graph in protos.all_graphs(model)
            for name in (
                *(value.name for value in (*graph.input, *graph.output)),
                *(tensor.name for tensor in graph.initializer),
                *(output for node in graph.node for output in node.output),
            )
        )
        self._functions: dict[tuple[bytes, bytes], str] = {}
        self._model_inputs = {value.name for value in model.graph.input}
        self._opsets = [opset for opset in model.opset_import if opset.domain != DOMAIN]
        model.ir_version = max(model.ir_version, FUNCTIONS_IR_VERSION)
        model.opset_import.append(helper.make_opsetid(DOMAIN, DOMAIN_VERSION))
        self.enter(model.graph)

    def enter(self, graph: onnx.GraphProto) -> None:
        """Each body holds its own code: ORT shows an op only the constants of its own graph."""
        self._graph = graph
        self._constants: dict[bytes, str] = {}

    def node(self, call: BuiltCall, origin: str | None = None) -> onnx.NodeProto:
        code = self._initializer("onnxweave_code", np.frombuffer(call.code.image, np.uint8))
        dims = self._initializer("onnxweave_dims", np.zeros(1, np.int64))
        attributes = call_attributes(call.plan, call.code.image, origin)
        function = _function(call, self._facts, self._opsets)
        function.attribute.extend(attributes)
        key = function.SerializeToString(), call.code.image
        if key not in self._functions:
            function.name = self._functions[key] = function_name(len(self._functions))
            self._model.functions.append(function)
        return helper.make_node(
            self._functions[key],
            [code, dims, *(str(value.name) for value in call.inputs)],
            [str(value.name) for value in call.outputs],
            call.name,
            None,
            DOMAIN,
            None,
            **attributes,
        )

    def value_info(self, value: ir.Value) -> onnx.ValueInfoProto:
        """ORT cannot infer through a call, and needs the shapes for its rewrites further on."""
        kind = self._facts.types[value]
        return helper.make_tensor_value_info(
            str(value.name), kind.dtype, list(map(self._label, kind.shape))
        )

    def _label(self, size: Size) -> int | str | None:
        """Two dimensions get one name only if they are equal: ORT reuses buffers by these names.

        A name of our own would hide the one that stock ORT infers, which its rewrites compare.
        """
        if isinstance(size, int):
            return size
        if sizes.as_atom(size) and size in self._facts.origins:
            source, axis = self._facts.origins[size]
            if source.name in self._model_inputs and source.shape is not None:
                given = source.shape[axis]
                if isinstance(given, ir.SymbolicDim) and given.value:
                    return str(given.value)
        return None

    def _initializer(self, wish: str, array: np.ndarray) -> str:
        if (key := array.tobytes()) not in self._constants:
            self._constants[key] = name = self._names.fresh(wish)
            self._graph.initializer.append(numpy_helper.from_array(array, name))
        return self._constants[key]


def _function(
    call: BuiltCall, facts: Facts, opsets: Sequence[onnx.OperatorSetIdProto]
) -> onnx.FunctionProto:
    names = {value: f"x{number}" for number, value in enumerate(call.inputs)}
    inputs = list(names.values())
    nodes = dict.fromkeys(n for node in call.nodes for n in (*size_nodes(node, facts), node))
    body = [proto for node in nodes for proto in _body_nodes(node, names, facts)]
    outputs = [names[value] for value in call.outputs]
    return helper.make_function(DOMAIN, "", ["code", "dims", *inputs], outputs, body, opsets)


def _body_nodes(
    node: ir.Node, names: dict[ir.Value, str], facts: Facts
) -> Iterator[onnx.NodeProto]:
    """The node under `names`, which it extends, after a Constant for each input that is one."""
    for value in node.inputs:
        if value is not None and value not in names:
            contents = facts.contents(value)
            assert contents is not None, "anything else is an input of the call"
            names[value] = f"c{len(names)}"
            yield from _constant(names[value], contents, facts.opsets[""])
    for value in node.outputs:
        names[value] = f"v{len(names)}"
    inputs = ["" if value is None else names[value] for value in node.inputs]
    outputs = [names[value] if value.name else "" for value in node.outputs]
    if (place := _misleading_input(node)) is not None:
        given, inputs[place] = inputs[place], f"{names[node.outputs[0]]}_hidden"
        yield from _hiding_view(given, inputs[place], facts.opsets[""])
    proto = helper.make_node(node.op_type, inputs, outputs, domain=node.domain)
    proto.attribute.extend(
        ir.serde.serialize_attribute(a) for _, a in sorted(node.attributes.items())
    )
    for position in marked_inputs(node.metadata_props):
        mark(proto, position)
    for part in spelling(proto):
        # ORT does not fill in the defaults of a node in a body, and crashes for want of some.
        defaults = _defaults(part.op_type, part.domain, facts.opsets.get(part.domain, 1))
        named = {attribute.name for attribute in part.attribute}
        part.attribute.extend(default for default in defaults if default.name not in named)
        yield part


def _misleading_input(node: ir.Node) -> int | None:
    """From its shape ORT infers an output's type wrongly, and a function then fails to load."""
    if node.op_type == "MultiHeadAttention" and any(node.inputs[_PAST_KEY:]):
        return _PAST_KEY  # A past of fixed length gives presents without a type.
    return 0 if node.op_type == "EmbedLayerNormalization" and len(node.outputs) > 2 else None


def _hiding_view(source: str, name: str, opset: int) -> Iterator[onnx.NodeProto]:
    """It changes nothing, but ONNX's inference cannot tell even the rank of its result."""
    shape, rank, zero, whole = (f"{name}_{part}" for part in ("shape", "rank", "zero", "whole"))
    yield helper.make_node("Shape", [source], [shape])
    yield helper.make_node("Shape", [shape], [rank])
    yield from _constant(zero, np.zeros(1, np.int64), opset)
    yield helper.make_node("Slice", [shape, zero, rank], [whole])
    yield helper.make_node("Reshape", [source, whole], [name])


@functools.cache
def _defaults(op_type: str, domain: str, opset: int) -> list[onnx.AttributeProto]:
    if schema := schema_of(op_type, domain, opset):
        found = [attribute.default_value for attribute in schema.attributes.values()]
    else:  # One of ORT's own, each of which has one version.
        found = [
            onnx.AttributeProto.FromString(attribute._default_value)
            for own in ort.capi.onnxruntime_pybind11_state.get_all_operator_schema()
            if (own.name, own.domain, own.since_version) == (op_type, domain, 1)
            for attribute in own.attributes.values()
        ]
    return sorted((a for a in found if a.name), key=lambda attribute: attribute.name)


def _constant(name: str, contents: np.ndarray, opset: int) -> Iterator[onnx.NodeProto]:
    tensor = numpy_helper.from_array(contents)
    if opset < 9 and contents.dtype.kind != "f":  # Constant had only the floating-point types.
        wide = numpy_helper.from_array(contents.astype(np.float64))
        yield helper.make_node("Constant", [], [f"{name}_double"], value=wide)
        yield helper.make_node("Cast", [f"{name}_double"], [name], to=tensor.data_type)
    else:
        yield helper.make_node("Constant", [], [name], value=tensor)
