"""Folding constants and shapes, and dropping repeated and idle nodes.

ORT does most of this on loading a model, but cannot once a fused call hides half of a pattern.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import (
    all_graphs,
    all_nodes,
    is_foreign,
    is_pure,
    operator_name,
    subgraphs,
    values_read,
)
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.host_values import Array, is_symbolic
from onnxweave.analysis.uniform import uniform_number
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.operators import FIRST_OPSET
from onnxweave.kernels.operators.base import Kind, Operand, Operator
from onnxweave.model.normalise import Names, take_over
from onnxweave.sizes import Size, exact_quotient, product

# Each leaves its first input as it is when the output has the same type and shape.
_IDLE_IF_SAME_TYPE = frozenset({"Cast", "Expand", "Tile"})
# With the places where each may stand. The sign of a zero counts: -0 + 0 and -0 - -0 are +0.
_NEUTRAL_OPERANDS = {"Add": (-0.0, (0, 1)), "Sub": (0, (1,)), "Mul": (1, (0, 1)), "Div": (1, (1,))}
_SHARED_CONSTANT_BYTES = 512
UNUSED = "removed: nothing needs its result once shapes and constants are known"


def simplify(model: ir.Model, typical_shapes: Mapping[str, Sequence[int]]) -> dict[ir.Node, str]:
    """Returns the nodes that were removed, each with the reason."""
    simplifier = _Simplifier(model, typical_shapes)
    for node in list(model.graph):
        simplifier.visit(node)
    return {**remove_unused(model.graph), **simplifier.removed}


def remove_unused(graph: ir.Graph) -> dict[ir.Node, str]:
    return {node: why for g in all_graphs(graph) for node, why in _remove_unused(g).items()}


def _remove_unused(graph: ir.Graph) -> dict[ir.Node, str]:
    needed, removed = set(graph.outputs), {}
    for node in list(reversed(graph)):
        if needed.isdisjoint(node.outputs):
            removed[node] = UNUSED
            for inner in ir.traversal.RecursiveGraphIterator(ir.GraphView([], [], nodes=[node])):
                for position in range(len(inner.inputs)):
                    inner.replace_input_with(position, None)
            graph.remove(node)
        else:
            needed.update(values_read(node))
    for name, value in list(graph.initializers.items()):
        if value not in needed and not value.is_graph_input():
            del graph.initializers[name]
    return removed


class _Simplifier:
    def __init__(self, model: ir.Model, typical_shapes: Mapping[str, Sequence[int]]) -> None:
        self.removed: dict[ir.Node, str] = {}
        self._names = Names.of_values(model)
        self._node_names = Names(node.name for node in all_nodes(model.graph))
        self._facts = Facts(model.graph, typical_shapes)
        self._seen: ChainMap[Hashable, ir.Node] = ChainMap()  # A map for each open body.

    def visit(self, node: ir.Node) -> None:
        name, output = operator_name(node), node.outputs[0]
        is_needed = any(value.is_graph_output() for value in node.outputs)  # Under this very name.
        tensor = ir.convenience.get_const_tensor(output) if name == "Constant" else None
        if tensor is not None and not is_needed:
            self._replace(node, [self._initializer(tensor, output)], "a constant")
            return
        condition = self._facts.contents(node.inputs[0]) if name == "If" else None
        if condition is not None and not is_symbolic(condition) and condition.size == 1:
            self._inline(node, "then_branch" if condition.item() else "else_branch")
            return
        for body in subgraphs(node):
            self._facts.enter_body(node, body)
            self._seen = self._seen.new_child()
            for inner in list(body):
                self.visit(inner)
            self._seen = self._seen.parents
        if not is_foreign(node):
            self._spell_plainly(node)
        self._facts.add_node(node)
        if is_needed or is_foreign(node):
            pass
        elif (contents := self._facts.contents(output)) is not None and not is_symbolic(contents):
            self._replace(
                node, [self._initializer(ir.tensor(contents), output)], "folded to a constant"
            )
        elif (source := self._unchanged_input(node)) is not None:
            self._replace(node, [source], "removed: it changes nothing")
        elif is_pure(node) and (twin := self._seen.setdefault(self._key(node), node)) is not node:
            self._replace(node, twin.outputs, "removed: an earlier node computes the same")

    def _inline(self, node: ir.Node, branch: str) -> None:
        graph, body = node.graph, node.attributes.pop(branch).as_graph()
        assert graph is not None
        inner, weights, results = list(body), list(body.initializers.values()), list(body.outputs)
        body.outputs.clear()
        body.initializers.clear()
        body.remove(inner)
        for value in (*weights, *(value for child in inner for value in child.outputs)):
            value.name = value.name and self._names.fresh(value.name)  # No body may shadow it.
        for value in weights:
            graph.register_initializer(value)
            self._facts.add_constant(value)
        for old, result in zip(node.outputs, results, strict=True):
            name = self._node_names.fresh(f"{node.name}/Identity")
            copy = ir.node("Identity", [result], name=name)
            take_over(old, copy.outputs[0], self._names)
            inner.append(copy)
        graph.insert_before(node, inner)
        self.removed[node] = "removed: its condition is a constant"
        for child in inner:
            self.visit(child)

    def _replace(self, node: ir.Node, values: Sequence[ir.Value], reason: str) -> None:
        for old, new in zip(node.outputs, values, strict=False):
            ir.convenience.replace_all_uses_with(old, new)
        self.removed[node] = reason

    def _initializer(self, tensor: ir.TensorProtocol, like: ir.Value, suffix: str = "") -> ir.Value:
        """It takes the name of `like`, which is on its way out unless there is a `suffix`."""
        name = self._names.fresh(f"{like.name}{suffix}") if suffix else like.name
        value = ir.Value(
            name=name,
            const_value=tensor,
            type=ir.TensorType(tensor.dtype),
            shape=ir.Shape(tensor.shape.numpy()),
        )
        assert like.graph is not None
        like.graph.register_initializer(value)
        self._facts.add_constant(value)
        return value

    def _key(self, node: ir.Node) -> Hashable:
        attributes = (ir.serde.serialize_attribute(a) for _, a in sorted(node.attributes.items()))
        return (
            node.op_type,
            tuple(bool(value.name) for value in node.outputs),
            tuple(self._identity(value) for value in node.inputs),
            tuple(attribute.SerializeToString() for attribute in attributes),
        )

    def _identity(self, value: ir.Value | None) -> Hashable:
        """Equal for small constants with the same elements, and for the same sizes."""
        contents = self._facts.contents(value)
        if contents is None or contents.nbytes > _SHARED_CONSTANT_BYTES:
            return value
        elements = tuple(contents.flat) if contents.dtype == object else contents.tobytes()
        return contents.dtype, contents.shape, elements

    def _spell_plainly(self, node: ir.Node) -> None:
        name, types = operator_name(node), self._facts.types
        source = node.inputs[0] if node.inputs else None
        if name == "CastLike" and node.inputs[1] in types:
            node.op_type = "Cast"
            node.attributes.add(ir.AttrInt64("to", types[node.inputs[1]].dtype))
            node.resize_inputs(1)
        elif name == "Reshape" and (target := self._constant_target(node)) is not None:
            node.attributes.pop("allowzero", None)
            node.replace_input_with(1, self._shape_input(node, target))
        elif name == "Transpose" and source is not None and (first := source.producer()):
            orders = [n.attributes.get_ints("perm") for n in (first, node)]
            if operator_name(first) == name and orders[0] and orders[1] and len(source.uses()) == 1:
                node.attributes.add(ir.AttrInt64s("perm", [orders[0][axis] for axis in orders[1]]))
                node.replace_input_with(0, first.inputs[0])
                if not source.is_graph_output():
                    self.removed.setdefault(first, "removed: the Transpose after it does both")
        if name == "Transpose" and (target := self._unmoved_target(node)) is not None:
            node.op_type = "Reshape"
            node.attributes.clear()
            node.resize_inputs(2)
            node.replace_input_with(1, self._shape_input(node, target))

    def _shape_input(self, node: ir.Node, target: Array) -> ir.Value:
        return self._initializer(ir.tensor(target), node.outputs[0], "_shape")

    def _unmoved_target(self, node: ir.Node) -> Array | None:
        """The result's shape, if a Transpose moves only axes of size 1 and so no element."""
        source = self._facts.types.get(node.inputs[0]) if node.inputs[0] else None
        order = node.attributes.get_ints("perm")
        if source is None or order is None or sorted(order) != list(range(len(source.shape))):
            return None
        moved = [axis for axis in order if source.shape[axis] != 1]
        target = [source.shape[axis] for axis in order]
        if moved != sorted(moved) or 0 in target or self._facts.opsets[""] < FIRST_OPSET:
            return None
        return _spelled(target, source.shape)

    def _constant_target(self, node: ir.Node) -> Array | None:
        source = self._facts.types.get(node.inputs[0]) if node.inputs[0] else None
        target = self._facts.contents(node.inputs[-1])
        if source is None or target is None or not is_symbolic(target):
            return None
        sizes = list(target)
        if node.attributes.get_int("allowzero"):
            if -1 in sizes:  # Without that attribute, ORT refuses -1 beside an empty axis.
                rest = product(size for size in sizes if size != -1)
                sizes[sizes.index(-1)] = exact_quotient(source.count, rest) or 0
            if 0 in sizes:
                return None
        return _spelled(sizes, source.shape)

    def _unchanged_input(self, node: ir.Node) -> ir.Value | None:
        name, types = operator_name(node), self._facts.types
        operator = self._facts.operators.get(node)
        if operator is None:
            return node.inputs[0] if name == "Identity" or self._is_idle_dropout(node) else None
        same = [
            v if v is not None and types[v] == operator.outputs[0] else None for v in node.inputs
        ]
        if name == "Transpose":
            order = list(operator.attributes.get("perm", [-1]))
            return same[0] if order == list(range(len(order))) else None
        if name == "Expand" and _may_refuse(operator):
            return None
        if operator.kind is Kind.VIEW or name in _IDLE_IF_SAME_TYPE:
            return same[0]
        neutral, positions = _NEUTRAL_OPERANDS.get(name, (0, ()))
        for position in positions:
            is_neutral = _is_exactly(operator.operand(position), neutral)
            if is_neutral or self._is_empty_mask(node, position):
                return same[1 - position]
        return None

    def _is_empty_mask(self, node: ir.Node, position: int) -> bool:
        """Exporters add zeros to scores that have no mask. Softmax ignores the sign of a zero."""
        readers = {operator_name(reader) for reader in node.outputs[0].consumers()}
        if operator_name(node) != "Add" or readers != {"Softmax"}:
            return False
        operator = self._facts.operators[node]
        pairs = zip(operator.operand(position).shape[::-1], operator.shape[::-1], strict=False)
        always_fits = all(own in (1, whole) for own, whole in pairs)
        return always_fits and uniform_number(node.inputs[position], self._facts) == 0

    def _is_idle_dropout(self, node: ir.Node) -> bool:
        if operator_name(node) != "Dropout" or any(value.uses() for value in node.outputs[1:]):
            return False
        switch = node.inputs[2] if len(node.inputs) > 2 else None
        training = self._facts.contents(switch)
        return switch is None or (training is not None and not training.any())


def _may_refuse(expand: Operator) -> bool:
    """Whether it holds a fixed size, such as a table's, against one that may turn out longer."""
    pairs = zip(reversed(expand.x.shape), reversed(expand.extents(1)), strict=False)
    return any(isinstance(own, int) and not isinstance(wanted, int) for own, wanted in pairs)


def _is_exactly(operand: Operand, number: float) -> bool:
    if operand.contents != (number,):
        return False
    return operand.dtype not in FLOATS or np.signbit(operand.contents[0]) == np.signbit(number)


def _spelled(target: Sequence[Size], source: Sequence[Size]) -> Array | None:
    """A target shape as a constant, with 0 for an axis that stays and -1 for one that follows."""
    plain = [0 if size in source[axis : axis + 1] else size for axis, size in enumerate(target)]
    open_axes = [axis for axis, size in enumerate(plain) if not isinstance(size, int)]
    # Beside an axis that may turn out empty, -1 would be ambiguous.
    if len(open_axes) == 1 and all(
        isinstance(size, int) and size > 0 for a, size in enumerate(target) if a not in open_axes
    ):
        plain[open_axes.pop()] = -1
    return None if open_axes else np.array(plain, np.int64)
