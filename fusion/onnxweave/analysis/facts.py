"""What holds for each value of a graph on every input that ORT accepts.

Only the fixed dimensions of the graph's inputs are taken on trust, because ORT checks those. Each
other input dimension is a symbol of its own, whatever its name.
"""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis import bodies, contrib_shapes, host_values, opaque_shapes
from onnxweave.analysis.case import UNKNOWN_SIZE, Case, Shapes
from onnxweave.analysis.constants import LARGEST_FOLDED, evaluate_constant, is_foldable
from onnxweave.analysis.containers import Containers
from onnxweave.analysis.dependences import has_body, is_foreign, operator_name, subgraphs
from onnxweave.analysis.host_values import Array
from onnxweave.analysis.placement import LARGEST_HOST_CONSTANT, stays_on_host
from onnxweave.analysis.ranks import implied_rank
from onnxweave.analysis.weights import read_tensor
from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.operators import FIRST_OPSET, OPERATORS, PRODUCTS
from onnxweave.kernels.operators.base import Operand, Operator
from onnxweave.sizes import Expr, Size

_LONGEST_SETTING = 1024
_INT32 = ir.DataType.INT32

_Guess = Callable[[Case], "Sequence[object] | ir.Shape | None"]  # Of a shape, as far as it goes.


class Facts:
    """Grows a node at a time, in topological order."""

    def __init__(self, graph: ir.Graph, typical_shapes: Shapes) -> None:
        self.opsets = graph.opset_imports
        self.types: dict[ir.Value, TensorType] = {}
        self.constant: set[ir.Value] = set()
        self.on_host: set[ir.Value] = set()  # Computed from shapes, by ORT's CPU provider.
        self.operators: dict[ir.Node, Operator] = {}
        self.obstacles: dict[ir.Node, str] = {}  # Why a node has no operator.
        self.typical = Case(typical_shapes)  # The sizes that kernels are made for.
        self.origins: dict[Expr, tuple[ir.Value, int]] = {}  # The axis that each symbol is.
        self._contents: dict[ir.Value, Array] = {}
        self._guesses: dict[ir.Value, tuple[_Guess, dict[Expr, int]]] = {}  # With the axes.
        self._labels: dict[object, tuple[ir.Value, int]] = {  # They only help to guess.
            dim.value: (value, axis)
            for value in graph.inputs
            for axis, dim in enumerate(value.shape or ())
            if isinstance(dim, ir.SymbolicDim) and dim.value
        }
        self._containers = Containers(self.types)
        self._numbers: dict[Expr, int] = {}
        for value in graph.inputs:
            if isinstance(value.type, ir.TensorType) and (dims := _dimensions(value)) is not None:
                self._define(value, value.type.dtype, dims, functools.partial(_given, value))
        self._add_weights(graph)

    @classmethod
    def of(
        cls,
        graph: ir.Graph,
        typical_shapes: Shapes,
        numbers: Mapping[ir.Value, Sequence[Expr]] | None = None,
    ) -> Facts:
        """`numbers` are symbols for the elements of some small inputs, to be treated as sizes."""
        facts = Facts(graph, typical_shapes)
        for value, items in (numbers or {}).items():
            facts._numbers |= dict.fromkeys(items, 1)
            facts.on_host.add(value)
            shape = typical_shapes[str(value.name)]
            facts._set_sizes(value, host_values.size_array(items).reshape(shape))
        facts.typical.values |= facts._numbers
        facts._add_nodes(graph)
        return facts

    def case(self, shapes: Shapes, unknown: int = UNKNOWN_SIZE) -> Case:
        """The sizes of all values, when the model's inputs have these shapes."""
        case = Case(shapes, self._numbers, unknown)
        for value in self._guesses:
            self._guess_sizes(value, case)
        return case

    def inside(
        self,
        graph: ir.Graph,
        given: Mapping[ir.Value, ir.Value],
        lists: Mapping[ir.Value, Sequence[Size]] | None = None,
    ) -> Facts:
        """Of another graph, whose inputs stand for values of this one or `lists` of its sizes."""
        facts = Facts(graph, {})
        facts.typical, facts.origins = self.typical, dict(self.origins)
        for value, outer in given.items():
            facts.types[value] = self.types[outer]
            facts.constant |= {value} if outer in self.constant else set()
            facts.on_host |= {value} if outer in self.on_host else set()
            if outer in self._contents:
                facts._contents[value] = self._contents[outer]
        for value, items in (lists or {}).items():
            facts.on_host.add(value)
            facts._set_sizes(value, host_values.size_array(items))
        facts._add_nodes(graph)
        return facts

    def made_for(self, case: Case) -> Self:
        facts = copy.copy(self)
        facts.typical = case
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

    def length(self, value: ir.Value | None) -> Size | None:
        """The one integer in `value`, if the sizes tell it. An int32 is taken to have room."""
        source = value.producer() if value in self.on_host and value else None
        if source and source.op_type == "Cast" and source.attributes.get_int("to") == _INT32:
            value = source.inputs[0]
        found = self.contents(value)
        is_integer = found is not None and found.size == 1 and found.dtype.kind in "Oi"
        return found.item() if found is not None and is_integer else None

    def at_typical(self, size: Size) -> int:
        return self.typical.size(size)

    def add_constant(self, value: ir.Value) -> None:
        assert value.const_value is not None
        self.constant.add(value)
        self.types[value] = TensorType(value.const_value.dtype, (*value.const_value.shape.numpy(),))

    def enter_body(self, node: ir.Node, body: ir.Graph) -> None:
        """Call it, then add the body's nodes, then `node`."""
        firsts = bodies.first_inputs(node, body, self.types)
        for value, first in zip(body.inputs, firsts, strict=True):
            if partial := bodies.lasting_type(node, value, first):
                self._define(value, *partial, functools.partial(_shape_of, first))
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

    def _operator(self, node: ir.Node) -> Operator:
        name, opset = operator_name(node), self.opsets.get("", 0)
        if is_foreign(node):
            raise Unsupported("it is left as it is: ONNX Runtime's CPU provider cannot run it")
        if name == "ConvTranspose":
            raise Unsupported("it stays with cuDNN, which offers no PTX to fuse")
        if (kernel := OPERATORS.get(name) or PRODUCTS.get(name)) is None:
            raise Unsupported("there is no kernel for this operator")
        if opset < FIRST_OPSET:
            raise Unsupported(f"the model's opset is older than {FIRST_OPSET}")
        settings = kernel.settings
        inputs = tuple(self._operand(value, p in settings) for p, value in enumerate(node.inputs))
        if name == "Range":
            inputs = tuple(map(self._with_cast_size, node.inputs, inputs))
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
        return replace(operator, outputs=outputs)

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

    def _with_cast_size(self, value: ir.Value | None, operand: Operand | None) -> Operand | None:
        """A float that is cast from a size is given as that size, which it holds if it has room."""
        source = value.producer() if value in self.on_host and value else None
        if not (operand and source and operand.dtype in dtypes.FLOATS):
            return operand
        size = self.length(source.inputs[0]) if source.op_type == "Cast" else None
        return operand if size is None else replace(operand, contents=(size,))

    def _add_opaque(self, node: ir.Node) -> None:
        kinds = [None if value is None else self.types.get(value) for value in node.inputs]
        constants = [self._small_constant(value) for value in node.inputs]
        found = opaque_shapes.infer(node, self.opsets, kinds, constants)
        joined = bodies.joined_outputs(node, self.types, next(iter(constants), None))
        found = [a or b for a, b in zip(joined, found, strict=True)]
        if taken_out := self._containers.add_node(node):
            found = [taken_out]
        found = contrib_shapes.with_cache_length(node, found, kinds, self.length)

        def guess(place: int, case: Case) -> Sequence[object] | ir.Shape | None:
            fixed = [kind and TensorType(kind.dtype, case.shape(kind)) for kind in kinds]
            settings = [self._setting_at(value, case) for value in node.inputs]
            hint = opaque_shapes.infer(node, self.opsets, fixed, settings)[place]
            is_known = hint is not None and any(size is not None for size in hint[1])
            return hint[1] if hint and is_known else bodies.likely_shape(node, place, self.types)

        for place, (value, partial) in enumerate(zip(node.outputs, found, strict=True)):
            if partial is not None:
                self._define(value, *partial, functools.partial(guess, place))

    def _small_constant(self, value: ir.Value | None) -> Array | None:
        count = self.types[value].count if value in self.constant and value in self.types else None
        return (
            self.contents(value) if isinstance(count, int) and count <= _LONGEST_SETTING else None
        )

    def _setting_at(self, value: ir.Value | None, case: Case) -> Array | None:
        if value is None or value not in self.on_host or (found := self.contents(value)) is None:
            return self._small_constant(value)
        numbers = [case.size(size) for size in found.flat]
        return np.array(numbers, self.types[value].dtype.numpy()).reshape(found.shape)

    def _define(
        self, value: ir.Value, dtype: ir.DataType, shape: Sequence[Size | None], guess: _Guess
    ) -> None:
        """Each size that is not known becomes a symbol."""
        axes: dict[Expr, int] = {}

        def extent(axis: int, known: Size | None) -> Size:
            if known is not None:
                return known
            new = sizes.symbol(f"n{len(self.origins)}")
            self.origins[new], axes[new] = (value, axis), axis
            return new

        self.types[value] = TensorType(dtype, tuple(extent(*item) for item in enumerate(shape)))
        if axes:
            self._guesses[value] = guess, axes
            self._guess_sizes(value, self.typical)

    def _guess_sizes(self, value: ir.Value, case: Case) -> None:
        guess, axes = self._guesses[value]
        shape, rank = guess(case), len(self.types[value].shape)
        for symbol, axis in axes.items():
            size = shape[axis] if shape is not None and len(shape) == rank else None
            if isinstance(size, ir.SymbolicDim) and size.value in self._labels:
                source, place = self._labels[size.value]
                size = dict(enumerate(_given(source, case) or ())).get(place)
            case.values[symbol] = size if isinstance(size, int) and size >= 0 else case.unknown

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


def _dimensions(value: ir.Value) -> list[int | None] | None:
    if value.shape is None:
        return None if (rank := implied_rank(value)) is None else [None] * rank
    return [dim if isinstance(dim, int) and dim >= 0 else None for dim in value.shape]


def _given(value: ir.Value, case: Case) -> Sequence[int] | None:
    return case.shapes.get(value.name or "")


def _shape_of(kind: TensorType | None, case: Case) -> Sequence[int] | None:
    return case.shape(kind) if kind else None


def _items(array: Array) -> tuple[Any, ...]:
    plain = array.astype(np.float64) if array.dtype.kind not in "Obiu" else array
    return tuple(plain.reshape(-1).tolist())


def _plain(attribute: ir.Attr) -> Any:
    if attribute.type == ir.AttributeType.TENSOR:
        tensor = attribute.as_tensor()
        return Operand(tensor.dtype, tuple(tensor.shape.numpy()), _items(read_tensor(tensor)))
    return tuple(attribute.value) if isinstance(attribute.value, list | tuple) else attribute.value
