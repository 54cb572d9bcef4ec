"""Asks ORT which nodes its CPU provider cannot run, and works out what their results are."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.analysis.dependences import operator_name, subgraphs
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.ranks import implied_rank
from onnxweave.model import foreign, protos
from onnxweave.model.foreign import Extent, Result, Signature
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CPU_PROVIDER

Adapter = Callable[[onnx.ModelProto], onnx.ModelProto]  # It may use up the model that it is given.

_NO_KERNEL = "NOT_IMPLEMENTED"
_NO_SCHEMA = re.compile(
    "No Op registered for|is deprecated in domain|is not a registered function/op"
    "|No opset import for domain"
)
_AGAINST_SCHEMA = "invalid model. In Node"  # ORT has some of plugins, stricter than TensorRT is.
_ANY_SIZE = 8
_TYPE_NAMES = {f"tensor({kind.name.lower()})": kind for kind in ir.DataType}
# The result of each has the type and the shape of its first input.
_KEEPING = frozenset(
    """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Celu Clip Cos Cosh Elu Erf Exp Floor Gelu
    HardSigmoid HardSwish Identity LayerNormalization LeakyRelu Log LogSoftmax Mish Neg Not
    Reciprocal Relu Round Selu Sigmoid Sign Sin Sinh Softmax Softplus Softsign Sqrt Tan
    Tanh""".split()  # noqa: SIM905
)
_ARITHMETIC = frozenset({"Add", "Div", "Max", "Min", "Mul", "Sub"})  # So have these, with a scalar.
_ONE_TYPE = _ARITHMETIC | {"Concat", "Conv", "ConvTranspose", "Gemm", "MatMul"}  # For all inputs.


class _Answer(NamedTuple):
    error: str
    outputs: Sequence[tuple[ir.DataType | None, Sequence[int | str | None]]]  # As ORT infers them.


def with_foreign_marked(
    model: onnx.ModelProto, workspace: Workspace, as_run: Adapter = lambda model: model
) -> onnx.ModelProto:
    """`model` itself if the CPU provider lacks nothing of it, and otherwise a normalised copy.

    `as_run` gives a model as the caller will run it, which may be with other operators or types.
    """
    if foreign.foreign_nodes(model):
        return model
    workspace.hollow_weights(hollow := protos.copy(model))
    if not _ask(as_run(hollow), workspace).error:
        return model
    simple = normalise(model, workspace)
    _Marker(simple, as_run, workspace).visit(simple.graph)
    marked = workspace.serialize(simple)
    return marked if foreign.foreign_nodes(marked) else model


def _ask(model: onnx.ModelProto, workspace: Workspace) -> _Answer:
    """In two steps, because ORT infers types on loading, and looks for kernels only then."""
    options, outputs = ort.SessionOptions(), []
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", "1")
    path = workspace.write(model)
    try:
        native = ort.capi.onnxruntime_pybind11_state
        session = native.InferenceSession(options, str(path), True, False)
        outputs = [(_TYPE_NAMES.get(value.type), value.shape) for value in session.outputs_meta]
        session.initialize_session([CPU_PROVIDER], [{}], set())
    except Exception as error:  # ORT's errors share no narrower base.
        return _Answer(str(error), outputs)
    finally:
        path.unlink()
    return _Answer("", outputs)


class _Marker:
    """Gives ORT each node as a model of its own."""

    def __init__(self, model: ir.Model, as_run: Adapter, workspace: Workspace) -> None:
        self._workspace = workspace
        self._model, self._as_run, self._facts = model, as_run, Facts(model.graph, {})
        self._dtypes: dict[ir.Value, ir.DataType | None] = {}  # Also where the rank is not known.
        self._answers: dict[bytes, _Answer] = {}

    def visit(self, graph: ir.Graph) -> None:
        for node in graph:
            for body in subgraphs(node):
                self._facts.enter_body(node, body)
                self.visit(body)
            is_foreign = node.op_type != "Constant" and self._is_lacked(node)
            if is_foreign:
                foreign.mark(node, Signature((), None))
            self._facts.add_node(node)
            if is_foreign:
                foreign.mark(node, self._signature(node))

    def _is_lacked(self, node: ir.Node) -> bool:
        """If it is, its results get whatever types can be known."""
        alone = self._alone(node)
        if (key := alone.SerializeToString()) not in self._answers:
            self._answers[key] = _ask(self._as_run(protos.copy(alone)), self._workspace)
        error, outputs = self._answers[key]
        is_typed = all(self._dtype(value) for value in node.inputs if value)
        is_lacked = bool(_NO_SCHEMA.search(error)) or (is_typed and _NO_KERNEL in error)
        is_lacked |= _AGAINST_SCHEMA in error and not (node.domain or onnx.defs.has(node.op_type))
        named = [value for value in node.outputs if value.name]
        if is_typed and not is_lacked:
            self._dtypes.update(zip(named, (dtype for dtype, _ in outputs), strict=False))
        if not is_lacked:
            return False
        outputs = _ask(alone, self._workspace).outputs if is_typed else ()
        inferred = dict(zip(named, outputs, strict=False))
        for value in named:
            dtype, shape = inferred.get(value, (None, ()))
            if dtype and value.type is None:
                value.type = ir.TensorType(dtype)
            if shape and value.shape is None:  # ORT gives none for a scalar and an unknown rank.
                value.shape = ir.Shape(size if isinstance(size, int) else None for size in shape)
            if value.shape is None and isinstance(value.type, ir.TensorType | None):
                self._declare_by_readers(value)
        return True

    def _alone(self, node: ir.Node) -> onnx.ModelProto:
        inputs = [f"x{number}" if value else "" for number, value in enumerate(node.inputs)]
        outputs = [f"y{number}" if value.name else "" for number, value in enumerate(node.outputs)]
        model = onnx.ModelProto(ir_version=self._model.ir_version)
        model.opset_import.extend(helper.make_opsetid(*o) for o in self._facts.opsets.items())
        model.graph.node.append(helper.make_node(node.op_type, inputs, outputs, domain=node.domain))
        attributes = map(ir.serde.serialize_attribute, node.attributes.values())
        model.graph.node[0].attribute.extend(
            a for a in attributes if not (a.HasField("g") or a.graphs)
        )
        for name, value in zip(inputs, node.inputs, strict=True):
            if value:
                kind, dtype = self._facts.types.get(value), self._dtype(value) or ir.DataType.FLOAT
                shape = [n if isinstance(n, int) else None for n in kind.shape] if kind else None
                model.graph.input.append(helper.make_tensor_value_info(name, dtype, shape))
        model.graph.output.extend(map(helper.make_empty_tensor_value_info, filter(None, outputs)))
        return model

    def _dtype(self, value: ir.Value) -> ir.DataType | None:
        if kind := self._facts.types.get(value):
            return kind.dtype
        return value.dtype if isinstance(value.type, ir.TensorType) else self._dtypes.get(value)

    def _declare_by_readers(self, value: ir.Value) -> None:
        """Only a type and a rank that the model could not run without."""
        twins = list(_twins(value))
        if known := [t for t in twins if isinstance(t.type, ir.TensorType) and t.shape is not None]:
            value.type, value.shape = known[0].type, known[0].shape
            return
        readers = (n for twin in twins for n in twin.consumers() if operator_name(n) in _ONE_TYPE)
        dtypes = (self._dtype(other) for reader in readers for other in reader.inputs if other)
        dtype, rank = value.dtype or next(filter(None, dtypes), None), implied_rank(value)
        if dtype and rank is not None:
            value.type, value.shape = ir.TensorType(dtype), ir.Shape([None] * rank)

    def _signature(self, node: ir.Node) -> Signature:
        floats = [
            position
            for position, value in enumerate(node.inputs)
            if value and value not in self._facts.constant
            if (dtype := self._dtype(value)) and dtype.is_floating_point()
        ]
        results = [self._result(node, value) for value in node.outputs]
        return Signature(floats, [*filter(None, results)] if all(results) else None)

    def _result(self, node: ir.Node, value: ir.Value) -> Result | None:
        """A guess may not decide the rank of anything that a kernel is made for."""
        if kind := self._facts.types.get(value):
            shape = [self._extent(node, value, axis) for axis in range(len(kind.shape))]
            return Result(kind.dtype, shape)
        first = node.inputs[0] if node.inputs else None
        is_tensor = isinstance(value.type, ir.TensorType | None)
        if first is None or not is_tensor or _types_later(value, self._model.graph):
            return None
        return Result(value.dtype or self._dtype(first) or ir.DataType.FLOAT, None)

    def _extent(self, node: ir.Node, value: ir.Value, axis: int) -> Extent:
        """As the analysis or the model has it, or else as the first input has."""
        types = self._facts.types
        shape, declared = types[value].shape, value.shape or ()
        given: Any = declared[axis] if len(declared) == len(shape) else None
        if fixed := [size for size in (shape[axis], given) if isinstance(size, int) and size >= 0]:
            return fixed[0]
        label = getattr(given, "value", None)
        equals = [shape[axis], *(self._labelled(label) if label else ())]
        shapes = [types[v].shape if v and v in types else () for v in node.inputs]
        places = [
            (n, a) for n, s in enumerate(shapes) for a, size in enumerate(s) if size in equals
        ]
        first = shapes[0] if shapes else ()
        places += [(0, axis)] * (len(first) == len(shape) or (bool(first) and axis == 0))
        return places[0] if places else _ANY_SIZE

    def _labelled(self, label: str) -> Iterator[Any]:
        for symbol, (source, axis) in self._facts.origins.items():
            dims = source.shape or ()
            if axis < len(dims) and getattr(dims[axis], "value", None) == label:
                yield symbol


def _twins(value: ir.Value) -> Iterator[ir.Value]:
    """It, and the later values that must have its type and its shape."""
    found = [value]
    for twin in found:
        yield twin
        for reader, position in twin.uses():
            keeps = operator_name(reader) in _KEEPING and position == 0
            if operator_name(reader) in _ARITHMETIC and len(reader.inputs) == 2:
                keeps = _is_scalar(reader.inputs[1 - position])
            found += reader.outputs[:1] if keeps else ()


def _is_scalar(value: ir.Value | None) -> bool:
    tensor = None if value is None else ir.convenience.get_const_tensor(value)
    return tensor is not None and not len(tensor.shape)


def _types_later(value: ir.Value, main: ir.Graph) -> bool:
    """Whether a value after it leaves a body, or has a declared rank and is read by a node."""
    pending, seen = [value], {value}
    while pending:
        current = pending.pop()
        leaves = current.is_graph_output() and current.graph is not main
        if leaves or (current.shape is not None and current.uses()):
            return True
        later = {v for reader in current.consumers() for v in reader.outputs} - seen
        pending += later
        seen |= later
    return False
