"""A copy of a model with one more output, which says what goals a run has met."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from onnxweave.model import protos
from onnxweave.verification.goals import Branch, Condition, Goal

_FLOAT = onnx.TensorProto.FLOAT
_FIRST_PLAIN_SCAN = 9  # Before this opset, its state has a batch axis.


def with_probes(
    model: onnx.ModelProto, goals: Sequence[Goal]
) -> tuple[onnx.ModelProto, list[Goal]]:
    """Uses up `model`. Its last output has an element for each goal returned: positive if met."""
    if all(opset.domain for opset in model.opset_import):  # As in scikit-learn's models.
        model.opset_import.append(helper.make_opsetid("", _FIRST_PLAIN_SCAN))
    opset = max(opset.version for opset in model.opset_import if not opset.domain)
    flags, order = _Prober(goals, opset).probe(model.graph, None)
    model.graph.output.append(_described(flags, order))
    return model, order


def with_branches(model: onnx.ModelProto, path: Sequence[Branch]) -> onnx.ModelProto:
    """`model` as if each of these Ifs had that condition."""
    model, taken = protos.copy(model), dict(path)
    for graph in protos.all_graphs(model):
        for node in graph.node:
            if node.op_type == "If" and node.output[0] in taken:
                node.input[0] = name = f"{node.output[0]}/onnxweave_forced"
                condition = np.array(taken[node.output[0]])
                graph.initializer.append(numpy_helper.from_array(condition, name))
    return model


def has_branches(model: onnx.ModelProto, path: Sequence[Branch]) -> bool:
    return set(dict(path)) <= {n.output[0] for n in protos.all_nodes(model) if n.op_type == "If"}


class _Prober:
    def __init__(self, goals: Sequence[Goal], opset: int) -> None:
        self._opset = opset
        self._names = (f"onnxweave_probe_{number}" for number in itertools.count())
        self._at_node: dict[str | None, list[Goal]] = defaultdict(list)
        for goal in goals:
            self._at_node[goal.node.name].append(goal)

    def probe(self, graph: onnx.GraphProto, own: Goal | None) -> tuple[str, list[Goal]]:
        """The graph's flags and their goals. `own` is met whenever the graph runs."""
        parts, order = [self._constant(graph, [1.0] * bool(own))], [own] if own else []
        for node in list(graph.node):
            for goal in self._at_node.get(node.name, ()):
                if goal.condition:
                    parts.append(self._flag(graph, goal.condition))
                    order.append(goal)
                elif node.op_type != "Scan" or self._opset >= _FIRST_PLAIN_SCAN:
                    flags, inner = self._from_body(graph, node, goal)
                    parts.append(flags)
                    order += inner
        return self._add(graph, "Concat", *parts, axis=0), order

    def _from_body(
        self, graph: onnx.GraphProto, node: onnx.NodeProto, goal: Goal
    ) -> tuple[str, list[Goal]]:
        attributes: Mapping[str, onnx.AttributeProto] = {a.name: a for a in node.attribute}
        result = next(self._names)
        if node.op_type == "If":
            body, other = attributes["then_branch"].g, attributes["else_branch"].g
            body, other = (body, other) if goal.path[-1][1] else (other, body)
            flags, order = self.probe(body, goal)
            zeros = self._add(other, "Identity", self._constant(other, [0.0] * len(order)))
            body.output.append(_described(flags, order))
            other.output.append(_described(zeros, order))
            node.output.append(result)
            return result, order
        # The flags become the first state of the loop, after a Loop's count and condition.
        body, before, is_loop = attributes["body"].g, next(self._names), node.op_type == "Loop"
        flags, order = self.probe(body, goal)
        node.input.extend([""] * (2 * is_loop - len(node.input)))
        node.input.insert(2 * is_loop, self._constant(graph, [0.0] * len(order)))
        body.input.insert(2 * is_loop, _described(before, order))
        body.output.insert(is_loop, _described(self._add(body, "Max", before, flags), order))
        node.output.insert(0, result)
        return result, order

    def _flag(self, graph: onnx.GraphProto, condition: Condition) -> str:
        def as_float(item: ir.Value | float) -> str:
            if isinstance(item, ir.Value):
                return self._add(graph, "Cast", str(item.name), to=_FLOAT)
            return self._constant(graph, item)

        def add(op_type: str, *inputs: str, **attributes: Any) -> str:
            return self._add(graph, op_type, *inputs, **attributes)

        def size(item: ir.Value | float) -> str:
            assert isinstance(item, ir.Value)
            return add("Cast", add("Size", str(item.name)), to=_FLOAT)

        def any_of(booleans: str) -> str:
            return add("ReduceMax", add("Cast", booleans, to=_FLOAT))

        value, other = condition.value, condition.other
        match condition.relation:
            case "outside":  # As NaN is.
                flag = any_of(add("Not", add("Less", add("Abs", as_float(value)), as_float(other))))
            case "all":
                flag = add("ReduceMin", as_float(value))
            case "none":
                flag = add("Sub", as_float(1.0), any_of(str(value.name)))
            case "smaller":
                flag = add("Sub", size(other), size(value))
            case "level":  # Huge values do not swamp it, and it is never negative.
                flag = add("Add", add("ReduceMean", add("Atan", as_float(value))), as_float(2.0))
            case "peak":
                flag = add("ReduceMax", add("Abs", str(value.name)))
            case relation:
                flag = any_of(add(relation, as_float(value), as_float(other)))
        return add("Reshape", flag, self._constant(graph, [1], np.int64))

    def _add(self, graph: onnx.GraphProto, op_type: str, *inputs: str, **attributes: Any) -> str:
        name = next(self._names)
        graph.node.append(helper.make_node(op_type, inputs, [name], name, **attributes))
        return name

    def _constant(self, graph: onnx.GraphProto, items: Any, dtype: Any = np.float32) -> str:
        name = next(self._names)
        graph.initializer.append(numpy_helper.from_array(np.array(items, dtype), name))
        return name


def _described(name: str, order: Sequence[Goal]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, _FLOAT, [len(order)])
