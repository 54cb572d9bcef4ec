"""Adds nodes and constants to a graph, in any opset."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes
from onnxweave.model.normalise import Names, take_over
from onnxweave.model.workspace import Workspace


class Editor:
    """New nodes go where `move_before` last said, and are named after the node there."""

    def __init__(self, model: ir.Model, workspace: Workspace, taken: Iterable[str]) -> None:
        self.graph, self.opset = model.graph, model.opset_imports.get("", 0)
        self._workspace = workspace
        self._values = Names.of_values(model)
        self._nodes = Names([*taken, *(node.name for node in all_nodes(model.graph))])
        self._place: ir.Node

    def move_before(self, node: ir.Node) -> None:
        self._place = node

    def add(
        self, op_type: str, *inputs: ir.Value | None, domain: str = "", **attributes: Any
    ) -> ir.Value:
        name = self._nodes.fresh(f"{self._place.name}/{op_type}")
        node = ir.node(op_type, inputs, attributes, domain=domain, name=name)
        node.outputs[0].name = self._values.fresh(f"{name}_output")
        self._scope.insert_before(self._place, node)
        self.graph.opset_imports.setdefault(domain, 1)
        return node.outputs[0]

    def constant(self, array: NDArray[Any], shared: bool = False) -> ir.Value:
        """Every body can read one that is `shared`.

        A large one goes to the workspace at once, so that only one is ever in memory.
        """
        name = self._values.fresh(f"{self._place.name}/constant")
        stored = ir.serde.serialize_tensor(ir.tensor(array, name=name))
        self._workspace.adopt(stored)
        # A fresh message, because a cleared one keeps its memory.
        small = type(stored).FromString(stored.SerializeToString())
        tensor = ir.serde.deserialize_tensor(small, self._workspace.folder)
        value = ir.val(name, tensor.dtype, array.shape, const_value=tensor)
        (self.graph if shared else self._scope).register_initializer(value)
        return value

    def integers(self, items: Sequence[int]) -> ir.Value:
        return self.constant(np.array(items, np.int64))

    def slice(self, source: ir.Value, axis: int, start: int, end: int) -> ir.Value:
        if self.opset < 10:
            return self.add("Slice", source, starts=[start], ends=[end], axes=[axis])
        return self.add("Slice", source, *(self.integers([n]) for n in (start, end, axis)))

    def unsqueeze(self, source: ir.Value, axis: int) -> ir.Value:
        if self.opset < 13:
            return self.add("Unsqueeze", source, axes=[axis])
        return self.add("Unsqueeze", source, self.integers([axis]))

    def reduce(self, op_type: str, source: ir.Value, axis: int) -> ir.Value:
        """The axis stays, with a size of 1."""
        if self.opset < (13 if op_type == "ReduceSum" else 18):
            return self.add(op_type, source, axes=[axis])
        return self.add(op_type, source, self.integers([axis]))

    def replace(self, node: ir.Node, *results: ir.Value) -> None:
        """Each result takes over the name and the uses of one of the node's outputs."""
        for output, result in zip(node.outputs, results, strict=False):
            if output.name:
                take_over(output, result, self._values)
        self._scope.remove(node, safe=True)

    @property
    def _scope(self) -> ir.Graph:
        assert self._place.graph is not None
        return self._place.graph
