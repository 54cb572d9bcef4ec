"""Changes the types in a graph, or only rounds where the changed graph would."""

from __future__ import annotations

from collections.abc import Collection, Iterable

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import all_graphs, all_nodes, operator_name
from onnxweave.analysis.weights import is_weight, map_weight
from onnxweave.model.normalise import Names
from onnxweave.model.workspace import Workspace
from onnxweave.passes.simplify import remove_unused
from onnxweave.precision.operators import INDIFFERENT, Floats

_HALF, _FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT


def make_narrow(
    model: ir.Model,
    narrow: Collection[ir.Node],
    floats: Floats,
    workspace: Workspace,
    taken: Iterable[str],
) -> None:
    """The inputs and outputs of every graph keep their names and types.

    No new node gets one of the `taken` names.
    """
    nodes, casts = list(all_nodes(model.graph)), _Casts(model, taken)
    halves = {value for node in narrow for value in floats.results(node)}
    operands = {node: floats.operands(node) for node in narrow}
    for weight in dict.fromkeys(v for some in operands.values() for v in some.values()):
        if is_weight(weight) and all(place in operands.get(n, ()) for n, place in weight.uses()):
            with np.errstate(over="ignore"):
                weight.const_value = workspace.store(map_weight(weight).astype(np.float16))
            weight.const_value.name = weight.name
            halves.add(weight)
    for half in halves:
        half.type = ir.TensorType(_HALF)
    for node in nodes:
        for place, value in enumerate(node.inputs):
            if value is None or operator_name(node) in INDIFFERENT:
                continue
            if place in operands.get(node, ()) and value not in halves:
                half = _widened_from(value, floats) or casts.before(node, value, _HALF)
                node.replace_input_with(place, half)
            elif value in halves and place not in operands.get(node, ()):
                node.replace_input_with(place, casts.before(node, value, _FLOAT))
    for graph in all_graphs(model.graph):
        casts.restore_outputs(graph, halves)
    remove_unused(model.graph)


def add_rounding(model: ir.Model, operands: dict[str, list[int]], results: set[str]) -> None:
    """Rounds those operands of each node, and those results, but leaves every type as it is.

    ORT's CPU provider would run a converted model almost wholly in fp32, and hide what it loses.
    """
    casts = _Casts(model)

    def rounded(node: ir.Node, value: ir.Value) -> ir.Value:
        return casts.before(node, casts.before(node, value, _HALF), _FLOAT)

    for node in list(all_nodes(model.graph)):
        for place in operands.get(str(node.name), ()):
            if (value := node.inputs[place]) and value.name not in results:
                node.replace_input_with(place, rounded(node, value))
    for node in list(all_nodes(model.graph)):
        for value in (value for value in node.outputs if value.name in results):
            casts.round_after(node, value)


def _widened_from(value: ir.Value, floats: Floats) -> ir.Value | None:
    cast = value.producer()
    source = cast.inputs[0] if cast and operator_name(cast) == "Cast" else None
    return source if source and floats.dtype(source) == _HALF else None


class _Casts:
    """One Cast of a value serves all of its readers in a graph."""

    def __init__(self, model: ir.Model, taken: Iterable[str] = ()) -> None:
        self._values = Names.of_values(model)
        self._nodes = Names([*taken, *(node.name for node in all_nodes(model.graph))])
        self._made: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}

    def before(self, reader: ir.Node, value: ir.Value, to: ir.DataType) -> ir.Value:
        assert reader.graph is not None
        if (key := (reader.graph, value)) not in self._made:
            reader.graph.insert_before(reader, cast := self._cast(value, to))
            self._made[key] = cast.outputs[0]
        return self._made[key]

    def restore_outputs(self, graph: ir.Graph, halves: Collection[ir.Value]) -> None:
        for value in [value for value in dict.fromkeys(graph.outputs) if value in halves]:
            if (wide := self._made.get((graph, value))) is None:
                graph.append(cast := self._cast(value, _FLOAT))
                wide = cast.outputs[0]
            if value.graph is graph:
                wide.name, value.name = value.name, self._values.fresh(f"{value.name}/fp16")
            _replace_output(graph, value, wide)

    def round_after(self, maker: ir.Node, value: ir.Value) -> None:
        assert maker.graph is not None
        uses, down = list(value.uses()), self._cast(value, _HALF)
        up = self._cast(down.outputs[0], _FLOAT)
        maker.graph.insert_after(maker, [down, up])
        up.outputs[0].name, value.name = value.name, up.outputs[0].name
        for reader, place in uses:
            reader.replace_input_with(place, up.outputs[0])
        _replace_output(maker.graph, value, up.outputs[0])

    def _cast(self, value: ir.Value, to: ir.DataType) -> ir.Node:
        name = f"{value.name}/{'fp16' if to == _HALF else 'fp32'}"
        result = ir.Value(name=self._values.fresh(name), type=ir.TensorType(to), shape=value.shape)
        return ir.node("Cast", [value], {"to": to}, outputs=[result], name=self._nodes.fresh(name))


def _replace_output(graph: ir.Graph, old: ir.Value, new: ir.Value) -> None:
    for place in [place for place, output in enumerate(graph.outputs) if output is old]:
        graph.outputs[place] = new
