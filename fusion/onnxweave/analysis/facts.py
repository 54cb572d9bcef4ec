"""What holds for each value of a graph on every input that ORT accepts.

Only the fixed dimensions of the graph's inputs are taken on trust, because ORT checks those. Each
other input dimension is a symbol of its own, whatever its name.
"""

from __future__ import annotations

import copy
from collections.abc import Mapping, Sequence, Set
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis import bodies, host_values, opaque_shapes
from onnxweave.analysis.constants import LARGEST_FOLDED, evaluate_constant, is_foldable
from onnxweave.analysis.dependences import has_body, operator_name, subgraphs
from onnxweave.analysis.host_values import Array
from onnxweave.analysis.placement import LARGEST_HOST_CONSTANT, stays_on_host
from onnxweave.analysis.weights import read_tensor
from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.operators import FIRST_OPSET
from onnxweave.kernels.operators.base import Operand, Operator
from onnxweave.planner.chains import Chain, gather_chains
from onnxweave.planner.policy import LIBRARY, Policy
from onnxweave.sizes import Expr, Size

# The typical value of a size that depends on the data, which only the cost model uses.
_UNKNOWN_SIZE = 64
_LONGEST_SETTING = 1024


class Facts:
    """Grows a node at a time, in topological order."""

    def __init__(
        self, graph: ir.Graph, typical_shapes: Mapping[str, Sequence[int]], matrix: Policy = LIBRARY
    ) -> None:
        self.opsets, self.matrix = graph.opset_imports, matrix
        self.chains: dict[ir.Node, Chain] = {}  # For each node of an attention kernel.
        self.types: dict[ir.Value, TensorType] = {}
        self.constant: set[ir.Value] = set()
        self.on_host: set[ir.Value] = set()  # Computed from shapes, by ORT's CPU provider.
        self.operators: dict[ir.Node, Operator] = {}
        self.obstacles: dict[ir.Node, str] = {}  # Why a node has no operator.
        self.typical: dict[Expr, int] = {}
        self.origins: dict[Expr, tuple[ir.Value, int]] = {}  # The axis that each symbol is.
        self._contents: dict[ir.Value, Array] = {}
        self._at_typical: dict[Size, int] = {}
        for value in graph.inputs:
            if isinstance(value.type, ir.TensorType) and value.shape is not None:
                shape = [d if isinstance(d, int) and d >= 0 else None for d in value.shape]
                self._define(value, value.type.dtype, shape, typical_shapes.get(value.name or ""))
        self._add_weights(graph)

    @classmethod
    def of(
        cls, graph: ir.Graph, typical_shapes: Mapping[str, Sequence[int]], matrix: Policy = LIBRARY
    ) -> Facts:
        facts = cls(graph, typical_shapes, matrix)
        facts._add_nodes(graph)
        gather_chains(graph, facts)
        return facts

    def among(self, nodes: Set[ir.Node]) -> Facts:
        """Without the chains that reach outside `nodes`. Their members are ordinary nodes then."""
        facts = copy.copy(self)
        found = ((node, self.chains[node]) for node in nodes if node in self.chains)
        facts.chains = {node: chain for node, chain in found if nodes >= set(chain.nodes)}
        return facts

    def contents(self, value: ir.Value | None) -> Array | None:
        """The elements of a small constant, or of a tensor of sizes (as objects)."""
        if value is None:
            return None
        if value not in self._contents and value in self.constant:
            tensor = value.const_value
            if tensor is not None and tensor.size <= LARGEST_FOLDED and tensor.dtype in dtypes.ALL:
                self._contents[value] = read_tensor(tensor)
        return self._contents.get(value)

    def at_typical(self, size: Size) -> int:
        if size not in self._at_typical:
            self._at_typical[size] = sizes.evaluate(size, self.typical)
        return self._at_typical[size]

    def add_constant(self, value: ir.Value) -> None:
        assert value.const_value is not None
        self.constant.add(value)
        self.types[value] = TensorType(value.const_value.dtype, (*value.const_value.shape.numpy(),))

    def enter_body(self, node: ir.Node, body: ir.Graph) -> None:
        """Call it, then add the body's nodes, then `node`."""
        firsts = bodies.first_inputs(node, body, self.types)
        for value, first in zip(body.inputs, firsts, strict=True):
            if partial := bodies.lasting_type(node, value, first):
                self._define(value, *partial, self._typical_shape(first) if first else None)
        self._add_weights(body)

    def add_node(self, node: ir.Node) -> None:
        try:
            self.operators[node] = operator = self._operator(node)
            self.types.update(zip(node.outputs, operator.outputs, strict=True))
        except Unsupported as error:
            self.obstacles[node] = str(error)
            self._add_opaque(node)
        inputs = [value for value in node.inputs if value is not None]
        if operator_name(node) in ("Shape", "Size"):
            self.on_host.update(node.outputs)
            self._add_shape(node, inputs[0])
        elif is_foldable(node) and self.constant.issuperset(inputs):
            self.constant.update(node.outputs)
            self._fold(node)
        elif not has_body(node) and stays_on_host(
            node.op_type, inputs, self.on_host, self._is_small_constant
        ):
            self.on_host.update(node.outputs)
            self._compute_sizes(node)

    def _add_nodes(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self.enter_body(node, body)
                self._add_nodes(body)
            self.add_node(node)

    def _add_weights(self, graph: ir.Graph) -> None:
        for value in graph.initializers.values():
            if not value.is_graph_input():  # Otherwise the caller may feed another.
                self.add_constant(value)

    def _typical_shape(self, kind: TensorType) -> tuple[int, ...]:
        return tuple(map(self.at_typical, kind.shape))

    def _operator(self, node: ir.Node) -> Operator:
        name, opset = operator_name(node), self.opsets.get("", 0)
        kernel = self.matrix.kernel_for(name)
        if opset < FIRST_OPSET:
            raise Unsupported(f"the model's opset is older than {FIRST_OPSET}")
        settings = kernel.settings
        inputs = tuple(self._operand(value, p in settings) for p, value in enumerate(node.inputs))
        attributes = {key: _plain(attribute) for key, attribute in sorted(node.attributes.items())}
        used = tuple(bool(value.uses()) or value.is_graph_output() for value in node.outputs)
        operator = kernel(name, opset, attributes, inputs, used)
        if operator.x.dtype not in operator.input_types(name):
            raise Unsupported(
                f"there is no kernel for this operator on {operator.x.dtype.name.lower()}"
            )
        outputs = tuple(operator.infer())
        if len(outputs) != len(used):
            raise Unsupported("it has more outputs than its kernel")
        return self.matrix.admit(replace(operator, outputs=outputs), self.at_typical)

    def _operand(self, value: ir.Value | None, is_setting: bool) -> Operand | None:
        if value is None:
            return None
        if (kind := self.types.get(value)) is None:
            raise Unsupported("the rank or the type of an input is not known before it runs")
        if kind.dtype not in dtypes.ALL:
            raise Unsupported(f"no kernel handles {kind.dtype.name.lower()}")
        count, longest = kind.count, _LONGEST_SETTING if is_setting else 1
        wanted = isinstance(count, int) and count <= longest
        contents = self.contents(value) if wanted else None
        return Operand(kind.dtype, kind.shape, None if contents is None else _items(contents))

    def _add_opaque(self, node: ir.Node) -> None:
        kinds = [None if value is None else self.types.get(value) for value in node.inputs]
        constants = [self._small_constant(value) for value in node.inputs]
        found = opaque_shapes.infer(node, self.opsets, kinds, constants)
        found = [
            a or b for a, b in zip(bodies.joined_outputs(node, self.types), found, strict=True)
        ]
        typical = found
        if any(partial and None in partial[1] for partial in found):
            kinds = [k and TensorType(k.dtype, self._typical_shape(k)) for k in kinds]
            typical = opaque_shapes.infer(node, self.opsets, kinds, constants)
        for value, partial, hint in zip(node.outputs, found, typical, strict=True):
            if partial is not None:
                has_hint = hint is not None and any(size is not None for size in hint[1])
                self._define(value, *partial, hint[1] if hint and has_hint else value.shape)

    def _small_constant(self, value: ir.Value | None) -> Array | None:
        count = self.types[value].count if value in self.constant and value in self.types else None
        return (
            self.contents(value) if isinstance(count, int) and count <= _LONGEST_SETTING else None
        )

    def _define(
        self,
        value: ir.Value,
        dtype: ir.DataType,
        shape: Sequence[Size | None],
        typical: Sequence[object] | ir.Shape | None,
    ) -> None:
        def extent(axis: int, known: Size | None) -> Size:
            if known is not None:
                return known
            new = sizes.symbol(f"n{len(self.origins)}")
            hint = typical[axis] if typical is not None and len(typical) == len(shape) else None
            self.origins[new] = value, axis
            self.typical[new] = hint if isinstance(hint, int) and hint >= 0 else _UNKNOWN_SIZE
            return new

        self.types[value] = TensorType(dtype, tuple(extent(*item) for item in enumerate(shape)))

    def _is_small_constant(self, value: ir.Value) -> bool:
        contents = self._small_constant(value)
        return contents is not None and contents.size <= LARGEST_HOST_CONSTANT

    def _add_shape(self, node: ir.Node, source: ir.Value) -> None:
        if (kind := self.types.get(source)) is None:
            return
        if node.op_type == "Size":
            self._set_sizes(node.outputs[0], host_values.size_array([kind.count]).reshape(()))
        else:
            part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
            self._set_sizes(node.outputs[0], host_values.size_array(kind.shape[part]))

    def _compute_sizes(self, node: ir.Node) -> None:
        inputs = [self.contents(value) for value in node.inputs]
        for value, contents in zip(node.inputs, inputs, strict=True):
            if value is not None and (
                contents is None or self.types[value].dtype not in host_values.TYPES
            ):
                return
        result = host_values.evaluate(node, inputs, self.operators.get(node))
        if (
            result is not None
            and node.outputs[0] in self.types
            and result.size <= host_values.LONGEST
        ):
            self._set_sizes(node.outputs[0], result)

    def _set_sizes(self, value: ir.Value, contents: Array) -> None:
        dtype = self.types[value].dtype if value in self.types else ir.DataType.INT64
        self.types[value] = TensorType(dtype, contents.shape)
        if host_values.is_symbolic(contents):
            self._contents[value] = contents
        else:
            self._contents[value] = contents.astype(dtype.numpy())
            self.on_host.discard(value)
            self.constant.add(value)

    def _fold(self, node: ir.Node) -> None:
        kinds = [self.types.get(value) for value in node.outputs]
        inputs = [self.contents(value) for value in node.inputs]
        results = evaluate_constant(node, self.opsets, inputs, kinds)
        self._contents.update(zip(node.outputs, results, strict=False))


def _items(array: Array) -> tuple[Any, ...]:
    plain = array.astype(np.float64) if array.dtype.kind not in "Obiu" else array
    return tuple(plain.reshape(-1).tolist())


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        tensor = attribute.as_tensor()
        return Operand(tensor.dtype, tuple(tensor.shape.numpy()), _items(read_tensor(tensor)))
    return tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value
