"""Bringing a model into the one form that the later stages expect."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, values_read
from onnxweave.errors import InvalidInput
from onnxweave.model import protos
from onnxweave.model.functions import CALL, Inlined, inline_functions
from onnxweave.model.lineage import Fate, Lineage, unchanged
from onnxweave.model.workspace import Workspace
from onnxweave.runtime.format import DOMAIN

FUNCTIONS_IR_VERSION = 8
CALL_PREFIX = "onnxweave_group_"  # With a number, the name of a fused call and of no other node.


class Names:
    """Hands out names that are not taken."""

    def __init__(self, taken: Iterable[str | None]) -> None:
        self._taken = set(taken)
        self._next: dict[str, int] = {}

    @classmethod
    def of_values(cls, model: ir.Model) -> Names:
        return cls(
            value.name
            for graph in model.graphs()
            for values in (graph.inputs, graph.initializers.values(), *(n.outputs for n in graph))
            for value in values
        )

    def fresh(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._next[wish] = self._next.get(wish, 0) + 1
            name = f"{wish}_{self._next[wish]}"
        self._taken.add(name)
        return name


def take_over(old: ir.Value, new: ir.Value, names: Names) -> None:
    """Gives `new` the name, the declared type and the uses of `old`."""
    name, old.name = old.name, names.fresh(f"{old.name}_replaced")
    new.name, new.type, new.shape = name, old.type, old.shape
    ir.convenience.replace_all_uses_with(old, new, replace_graph_outputs=True)


def normalise(proto: onnx.ModelProto, workspace: Workspace) -> ir.Model:
    """A sorted graph of uniquely named nodes, with function calls inlined as ORT would.

    That restores the operators of a model that was fused before; its code is dropped unread. The
    definitions of the model's own functions stay.
    """
    return _normalised(proto, workspace)[0]


def normalise_with_lineage(
    proto: onnx.ModelProto, workspace: Workspace
) -> tuple[ir.Model, Lineage]:
    """The lineage has the calls, and under their new names all the nodes of the result."""
    model, calls, callers = _normalised(proto, workspace)
    parts: list[list[str]] = [[] for _ in calls]
    for name, first in callers.items():
        place: int | None = first
        while place is not None:
            parts[place].append(name)
            place = calls[place].outer
    fates = dict(unchanged(model.graph))
    names = Names(fates)
    for place, (call, into) in enumerate(zip(calls, parts, strict=True)):
        operator = f"{call.domain}.{call.op_type}".lstrip(".")
        fate = Fate(operator, "merged", tuple(into), "replaced by the nodes of its function")
        fates[names.fresh(call.name or f"{call.op_type}_{place}")] = fate
    return model, fates


def _normalised(
    proto: onnx.ModelProto, workspace: Workspace
) -> tuple[ir.Model, list[Inlined], dict[str, int]]:
    """With the calls, and for each node that one of them made, the call's place."""
    proto = protos.copy(proto)
    _unify_opsets(proto)
    if proto.ir_version < 4:  # These list every weight as an input, though none can be fed.
        proto.ir_version = FUNCTIONS_IR_VERSION
        for graph in protos.all_graphs(proto):
            weights = {tensor.name for tensor in graph.initializer}
            protos.assign(
                graph.input, (value for value in graph.input if value.name not in weights)
            )
    try:
        calls = _inline(proto) if proto.functions else []
        model = workspace.deserialize(proto)
        _check_sources(model.graph)
        model.graph.sort()
    except (ValueError, KeyError, TypeError, RuntimeError, RecursionError) as error:
        while error.__cause__ is not None:
            error = error.__cause__  # type: ignore[assignment]
        raise InvalidInput(f"the model's graph is malformed: {error}") from None
    model.opset_imports.pop(DOMAIN, None)
    _name_nodes(model.graph)
    made = (node for node in all_nodes(model.graph) if calls and CALL in node.metadata_props)
    return model, calls, {str(node.name): int(node.metadata_props.pop(CALL)) for node in made}


def freeze_inputs(model: ir.Model, shapes: Mapping[str, Sequence[int]]) -> None:
    for value in model.graph.inputs:
        if value.name in shapes and isinstance(value.type, ir.TensorType):
            value.shape = ir.Shape(shapes[str(value.name)])


def _unify_opsets(proto: onnx.ModelProto) -> None:
    """As ORT reads them: "ai.onnx" is the default domain, and a function has the model's opsets."""
    of_functions = [opset for function in proto.functions for opset in function.opset_import]
    items: list[Any] = [*protos.all_nodes(proto), *proto.opset_import, *of_functions]
    for item in items:
        if item.domain == "ai.onnx":
            item.domain = ""
    versions = {opset.domain: opset.version for opset in proto.opset_import}
    for opset in of_functions:
        opset.version = versions.setdefault(opset.domain, opset.version)


def _inline(proto: onnx.ModelProto) -> list[Inlined]:
    graphs = list(protos.graphs_in(proto.graph))
    values = Names(name for graph in graphs for name in protos.names_defined(graph))
    nodes = Names(node.name for graph in graphs for node in graph.node)
    calls = inline_functions(proto, values.fresh, nodes.fresh)
    protos.assign(proto.functions, (f for f in proto.functions if f.domain != DOMAIN))
    return calls


def _check_sources(graph: ir.Graph) -> None:
    for value in (*(value for node in graph for value in values_read(node)), *graph.outputs):
        if value.producer() is None and not (value.is_graph_input() or value.is_initializer()):
            raise ValueError(f"nothing produces the value {value.name!r}")


def _name_nodes(graph: ir.Graph) -> None:
    names, seen = Names(node.name for node in all_nodes(graph)), set()
    for position, node in enumerate(all_nodes(graph)):
        if not node.name or node.name in seen or re.fullmatch(rf"{CALL_PREFIX}\d+", node.name):
            node.name = names.fresh(f"{node.op_type}_{position}")
        seen.add(node.name)
