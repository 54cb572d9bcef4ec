"""The limits on the tensors that a model computes. docs/reference/models.md states them."""

from __future__ import annotations

import bisect
import math
from collections.abc import Iterator, Sequence
from contextlib import suppress

import onnx_ir as ir
from onnx_ir.convenience import get_const_tensor

from onnxweave.analysis.case import Shapes
from onnxweave.analysis.constants import LARGEST_FOLDED, evaluate_constant
from onnxweave.analysis.dependences import all_graphs, all_nodes, subgraphs
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import read_tensor
from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.model.limits import MOST_INPUT_ELEMENTS, gigabytes, memory_bytes, span
from onnxweave.wording import option

# Elements in one constant, and in all. ONNX's own VGG-19 makes its weights with ConstantOfShape.
_FREE_CONSTANTS = 2**27, 2**28
_FOLDED_TIMES = 4  # Such a constant stays in memory for the whole job, so it counts this often.
_FREE_TENSOR, _FREE_TENSORS = 2**27, 2**30  # Elements in any other, and in all others.
# For each element of the weights: in one constant, and in all. Unpacking 4 bits takes many steps.
_CONSTANT_FACTORS = 16, 256
# For each element of the inputs and the weights: in one tensor, and in all that outgrow them.
_RUN_FACTORS = 1024, 16384
# Less than verification was measured to take, so that only what cannot fit is refused: bytes for
# each element while an input is generated, and copies of the inputs and of the outputs.
_GENERATING_BYTES = 16
_FIRST_COPIES = 4, 12
_FURTHER_COPIES = 1, 3  # Such a size has one sample.
_MOST_FLAGS = 8
_MOST_AXES = 64
# What a node that breaks its schema may raise. ORT has not seen it yet, and will name the fault.
_MALFORMED = ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError


def check_constants(graph: ir.Graph) -> None:
    """Those that are computed from weights alone, which ORT and `Facts` work out on sight."""
    weights, total = _weights(graph), 0
    most = max(_FREE_CONSTANTS[0], _CONSTANT_FACTORS[0] * weights)
    most_in_all = max(_FREE_CONSTANTS[1], _CONSTANT_FACTORS[1] * weights)
    facts = _LikelyFacts(graph, {})
    for value in _as_added(graph, facts):
        kind = facts.types.get(value)
        if not (kind and value in facts.constant and isinstance(count := kind.count, int)):
            continue
        total += max(count, 0) * (_FOLDED_TIMES if count <= LARGEST_FOLDED else 1)
        if count > most:
            problem = f"has {count:,} elements, over the limit of {most:,}"
        elif total > most_in_all:
            problem = f"brings the computed constants over the limit of {most_in_all:,} elements"
        else:
            continue
        raise Unsupported(
            f"the constant {_described(value, kind.shape)} {problem} for a model with {weights:,}"
            " weights: export the model with a smaller one"
        )


def check_sizes(graph: ir.Graph, cases: Sequence[Shapes], runs: bool = True) -> None:
    """Raises unless the model can be verified with inputs of these shapes.

    A job that `runs` nothing is held only to the limit on an input.
    """
    if not runs and all(span(s) <= MOST_INPUT_ELEMENTS for c in cases for s in c.values()):
        return
    sizes = _Sizes(graph, cases[0])
    for place, shapes in enumerate(cases):
        copies = _FURTHER_COPIES if place else _FIRST_COPIES
        if problem := sizes.problem(shapes, copies):
            raise Unsupported(
                f"the model is too large to verify: {problem}. {sizes.advice(shapes)}"
            )


def can_run(graph: ir.Graph, shapes: Shapes) -> bool:
    return not _Sizes(graph, shapes).problem(shapes, _FIRST_COPIES)


class _LikelyFacts(Facts):
    """A short constant may be a size, so any operator is evaluated for one. No result uses it."""

    def _fold(self, node: ir.Node) -> None:
        kinds = [self.types.get(value) for value in node.outputs]
        is_short = kinds[0] and isinstance(count := kinds[0].count, int) and count <= _MOST_AXES
        if node.op_type == "Constant" and (tensor := get_const_tensor(node.outputs[0])) is not None:
            results = [read_tensor(tensor)] if is_short and tensor.dtype in dtypes.ALL else []
        else:
            inputs = [self.contents(value) for value in node.inputs]
            results = evaluate_constant(node, self.opsets, inputs, kinds, bool(is_short))
        self._contents.update(zip(node.outputs, results, strict=False))


class _Sizes:
    def __init__(self, graph: ir.Graph, typical: Shapes) -> None:
        self._graph, self._weights, self._memory = graph, _weights(graph), memory_bytes()
        self._facts = facts = _LikelyFacts(graph, typical)
        self._inputs = {str(value.name): value for value in graph.inputs}
        made = list(_as_added(graph, facts))
        self._made = [v for v in made if v in facts.types and v not in facts.constant]

    def problem(self, shapes: Shapes, copies: tuple[int, int]) -> str | None:
        fed = {self._inputs[name]: shape for name, shape in shapes.items()}
        for value, shape in fed.items():
            if span(shape) > MOST_INPUT_ELEMENTS:
                return f"{_described(value, shape)} has over {MOST_INPUT_ELEMENTS:,} elements"
        case = self._facts.case(shapes, unknown=1)
        made = {value: case.shape(self._facts.types[value]) for value in self._made}
        given = self._weights + sum(map(math.prod, fed.values()))
        return _outgrowing(made, given) or self._memory_problem(fed, made, copies)

    def advice(self, shapes: Shapes) -> str:
        """The largest power of two that will do as a bound on every dynamic size."""

        def fails(power: int) -> bool:
            return bool(self.problem(self._capped(shapes, 2**power), _FIRST_COPIES))

        if not (failing := bisect.bisect_left(range(32), True, key=fails)):
            return "No option changes that: export it with smaller or dynamic sizes"
        flags = list(dict.fromkeys(self._flags(shapes, self._capped(shapes, 2 ** (failing - 1)))))
        more = ", and so on" * (len(flags) > _MOST_FLAGS)
        return f"Give smaller sizes, such as {' '.join(flags[:_MOST_FLAGS])}{more}"

    def _memory_problem(
        self,
        fed: dict[ir.Value, Sequence[int]],
        made: dict[ir.Value, tuple[int, ...]],
        copies: tuple[int, int],
    ) -> str | None:
        shapes = {**fed, **made}
        sizes = {value: self._bytes(value, shape) for value, shape in shapes.items()}
        need = (
            _GENERATING_BYTES * max(map(math.prod, fed.values()), default=0)
            + copies[0] * sum(sizes[value] for value in fed)
            + copies[1] * sum(sizes.get(value, 0) for value in self._graph.outputs)
            + max(sizes.values(), default=0)
        )
        if need <= self._memory:
            return None
        largest = max(sizes, key=sizes.__getitem__)
        return (
            f"with {_described(largest, shapes[largest])} it needs at least {gigabytes(need)} of"
            f" memory, and {gigabytes(self._memory)} is all that it can get here"
        )

    def _bytes(self, value: ir.Value, shape: Sequence[int]) -> int:
        dtype = self._facts.types[value].dtype if value in self._facts.types else value.dtype
        return math.prod(shape) * (dtype.numpy().itemsize if dtype else 1)

    def _capped(self, shapes: Shapes, most: int) -> Shapes:
        def capped(name: str, shape: Sequence[int]) -> tuple[int, ...]:
            fixed = [isinstance(dim, int) and dim >= 0 for dim in self._dims(name, shape)]
            return tuple(n if kept else min(n, most) for n, kept in zip(shape, fixed, strict=True))

        return {name: capped(name, shape) for name, shape in shapes.items()}

    def _flags(self, old: Shapes, new: Shapes) -> Iterator[str]:
        for name, shape in new.items():
            axes = zip(self._dims(name, shape), old[name], shape, strict=True)
            changed = {getattr(dim, "value", None): now for dim, was, now in axes if was != now}
            if all(changed):
                yield from (option("dim", f"{dim}={n}") for dim, n in changed.items())
            else:
                yield option("shape", f"{name}={'x'.join(map(str, shape))}")

    def _dims(self, name: str, shape: Sequence[int]) -> Sequence[object]:
        declared = self._inputs[name].shape
        return list(declared) if declared and len(declared) == len(shape) else [None] * len(shape)


def _outgrowing(made: dict[ir.Value, tuple[int, ...]], given: int) -> str | None:
    most, total = max(_FREE_TENSOR, _RUN_FACTORS[0] * given), 0
    most_in_all = max(_FREE_TENSORS, _RUN_FACTORS[1] * given)
    reason = f"for a model with {given:,} in its inputs and weights"
    for value, shape in made.items():
        total += count if (count := math.prod(shape)) > given else 0
        if count > most:
            return (
                f"{_described(value, shape)} has {count:,} elements, over the limit of {most:,}"
                f" {reason}"
            )
        if total > most_in_all:
            return (
                f"{_described(value, shape)} brings its large tensors over the limit of"
                f" {most_in_all:,} elements {reason}"
            )
    return None


def _as_added(graph: ir.Graph, facts: Facts) -> Iterator[ir.Value]:
    """Each result once `facts` has it, so that the caller can stop them from growing."""
    for node in graph:
        with suppress(*_MALFORMED):
            for body in subgraphs(node):
                facts.enter_body(node, body)
                yield from _as_added(body, facts)
            facts.add_node(node)
        yield from node.outputs


def _weights(graph: ir.Graph) -> int:
    """The elements that the model stores."""
    tensors = [v.const_value for part in all_graphs(graph) for v in part.initializers.values()]
    constants = (node for node in all_nodes(graph) if node.op_type == "Constant")
    tensors += (a.value for n in constants for a in n.attributes.values() if a.name == "value")
    return sum(tensor.size for tensor in tensors if tensor is not None)


def _described(value: ir.Value, shape: Sequence[object]) -> str:
    node = value.producer()
    name = f"{value.name!r} ({node.op_type})" if node else f"input {value.name!r}"
    return f"{name} of shape {list(shape)}"
