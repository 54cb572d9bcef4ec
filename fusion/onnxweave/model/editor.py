"""Adds nodes and constants to a graph, in any opset."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.weights import read_weight
from onnxweave.model.authored import stand_for
from onnxweave.model.normalise import Names, take_over
from onnxweave.model.workspace import Workspace
from onnxweave.sizes import Size

# A number or a list becomes a constant: int64 or fp32, unless it has a NumPy type.
Input = ir.Value | np.generic | float | Sequence[Size] | None


class Editor:
    """New nodes go where `move_before` last said, and are named after the node there."""

    def __init__(
        self, model: ir.Model, workspace: Workspace | None = None, taken: Iterable[str] = ()
    ) -> None:
        self.graph, self.opset = model.graph, model.opset_imports.get("", 0)
        self._workspace = workspace
        self._values = Names.of_values(model)
        self._nodes = Names([*taken, *(node.name for node in all_nodes(model.graph))])
        self._transposes: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
        self._passed_on: set[str | None] = set()  # Nodes' names.
        self._place: ir.Node

    def move_before(self, node: ir.Node) -> None:
        self._place = node

    def add(self, op_type: str, *inputs: Input, domain: str = "", **attributes: Any) -> ir.Value:
        return self._node(op_type, inputs, attributes, domain, 1)[0]

    def constant(self, array: NDArray[Any], shared: bool = False) -> ir.Value:
        """Every body can read one that is `shared`. A large one is written out part by part."""
        tensor = self._workspace.store(array) if self._workspace else ir.tensor(array)
        return self._initializer(tensor, shared)

    def changed(
        self,
        node: ir.Node,
        op_type: str,
        inputs: Sequence[Input],
        changes: Mapping[str, Any],
        domain: str,
    ) -> Sequence[ir.Value]:
        """The results of a node that takes the name and the other attributes of one that goes."""
        attributes = {**node.attributes, **changes}
        results = self._node(op_type, inputs, attributes, domain, len(node.outputs))
        if node.name not in self._passed_on:
            self._passed_on.add(node.name)
            results[0].producer().name = node.name  # type: ignore[union-attr]
        return results

    def transposed(self, weight: ir.Value, order: tuple[int, ...] = (1, 0)) -> ir.Value:
        """All bodies can read it. Asked again, it gives the same value."""
        assert weight.const_value is not None
        if (weight, order) not in self._transposes:
            tensor = (
                self._workspace.transposed(weight.const_value, order)
                if self._workspace
                else ir.tensor(read_weight(weight).transpose(order).copy())
            )
            self._transposes[weight, order] = self._initializer(tensor, shared=True)
        return self._transposes[weight, order]

    def split(
        self, source: ir.Value, axis: int, widths: Sequence[int] | ir.Value, count: int = 0
    ) -> Sequence[ir.Value]:
        """`widths` may be a value from opset 13 on. It then needs their `count`."""
        count = count if isinstance(widths, ir.Value) else len(widths)
        if self.opset < 13:
            return self._node("Split", [source], {"axis": axis, "split": widths}, "", count)
        return self._node("Split", [source, widths], {"axis": axis}, "", count)

    def along(self, op_type: str, source: ir.Value, axis: int) -> ir.Value:
        """Squeeze, Unsqueeze, or a reduction, whose axis then stays with a size of 1."""
        if self.opset < (13 if op_type in ("Squeeze", "Unsqueeze", "ReduceSum") else 18):
            return self.add(op_type, source, axes=[axis])
        return self.add(op_type, source, [axis])

    def replace(self, node: ir.Node, *results: ir.Value) -> None:
        """Each result takes over the name and the uses of one of the node's outputs."""
        for output, result in zip(node.outputs, results, strict=False):
            if output.name:
                take_over(output, result, self._values)
        self._scope.remove(node, safe=True)

    def _initializer(self, tensor: ir.TensorProtocol, shared: bool) -> ir.Value:
        tensor.name = name = self._values.fresh(f"{self._place.name}/constant")
        value = ir.val(name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        (self.graph if shared else self._scope).register_initializer(value)
        return value

    def _node(
        self, op_type: str, inputs: Sequence[Input], attributes: Any, domain: str, count: int
    ) -> Sequence[ir.Value]:
        name, values = self._nodes.fresh(f"{self._place.name}/{op_type}"), map(self._value, inputs)
        node = ir.node(op_type, [*values], attributes, domain=domain, num_outputs=count, name=name)
        stand_for(node, self._place)
        for output in node.outputs:
            output.name = self._values.fresh(f"{name}_output")
        self._scope.insert_before(self._place, node)
        self.graph.opset_imports.setdefault(domain, 1)
        return node.outputs

    def _value(self, given: Input) -> ir.Value | None:
        if given is None or isinstance(given, ir.Value):
            return given
        return self.constant(np.array(given, np.float32 if type(given) is float else None))

    @property
    def _scope(self) -> ir.Graph:
        assert self._place.graph is not None
        return self._place.graph
