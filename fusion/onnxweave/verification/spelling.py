"""Writes the operators that stand for one node of a serialised model, in any opset."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxweave.model import protos

Input = str | int | list[int] | NDArray[Any]  # What is not a name becomes a constant.

_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)


class Spelling:
    """`holder` is the graph or the function that has the node."""

    def __init__(self, node: onnx.NodeProto, holder: Any, model: onnx.ModelProto) -> None:
        self.node, self._holder, self._model = node, holder, model
        self.settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
        self.nodes: list[onnx.NodeProto] = []

    def input(self, position: int) -> str:
        return input_of(self.node, position)

    def add(self, operator: str, *inputs: Input, **attributes: Any) -> str:
        names = list(map(self._name, inputs))
        name = f"{self.node.output[0]}/onnxweave_expanded_{len(self.nodes)}"
        domain, _, op_type = operator.rpartition(".")
        self.nodes.append(helper.make_node(op_type, names, [name], domain=domain, **attributes))
        return name

    def give(self, *results: str) -> None:
        """In place of the node's outputs."""
        for result, output in zip(results, self.node.output, strict=False):
            self.nodes += [helper.make_node("Identity", [result], [output])] if output else []

    def keep(self, inputs: dict[int, str], without: Iterable[str] = ()) -> None:
        """The node itself follows, with those inputs and `without` those attributes."""
        rest = onnx.NodeProto()
        rest.CopyFrom(self.node)
        rest.input.extend([""] * (max(inputs) + 1 - len(rest.input)))
        for position, name in inputs.items():
            rest.input[position] = name
        protos.assign(rest.attribute, (a for a in self.node.attribute if a.name not in without))
        self.nodes.append(rest)

    def float_type(self, name: str) -> int:
        """CastLike needs opset 15, and ONNX cannot infer types through ORT's own operators."""
        return _float_type(name, self._holder, self._model)

    def _name(self, given: Input) -> str:
        if isinstance(given, str):
            return given
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(given)))


def input_of(node: onnx.NodeProto, position: int) -> str:
    return node.input[position] if position < len(node.input) else ""


def _float_type(name: str, holder: Any, model: onnx.ModelProto) -> int:
    """That of the nearest float behind it that is declared or cast to."""
    is_function = isinstance(holder, onnx.FunctionProto)
    graphs = [] if is_function else [*protos.all_graphs(model), holder]
    values = (value for graph in graphs for value in (*graph.input, *graph.value_info))
    known = {value.name: value.type.tensor_type.elem_type for value in values}
    known |= {tensor.name: tensor.data_type for graph in graphs for tensor in graph.initializer}
    makers = {out: n for scope in (*graphs, holder) for n in scope.node for out in n.output if out}
    pending = [name]
    while pending:
        if known.get(name := pending.pop()) in _FLOATS:
            return int(known[name])
        if maker := makers.pop(name, None):
            made = [a.i or a.t.data_type for a in maker.attribute if a.name in ("to", "value")]
            if made and made[0] in _FLOATS:
                return int(made[0])
            pending += [] if made else maker.input[::-1]
        elif is_function and name in holder.input:
            place = list(holder.input).index(name)
            for node in protos.all_nodes(model):
                if (node.domain, node.op_type) == (holder.domain, holder.name):
                    return _float_type(input_of(node, place), model.graph, model)
    return TensorProto.FLOAT
