"""The options of the CUDA provider that change what it launches.

With `prefer_nhwc`, ORT puts Transposes around each operator that has a channels-last kernel, and
then pushes them through whatever lets them pass, until they cancel.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, fields

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.errors import InvalidInput
from onnxweave.forecast.operation import Operation
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.operators.channels_last import to_first, to_last
from onnxweave.runtime.switches import is_on

WRAPPED = frozenset(
    """AveragePool BatchNormalization Conv ConvTranspose DepthToSpace GlobalAveragePool
    GlobalMaxPool GridSample LRN MaxPool SpaceToDepth""".split()  # noqa: SIM905
)
_PASSED = frozenset(
    """Concat DequantizeLinear Identity LogSoftmax Pad QuantizeLinear Shape Slice Softmax Split Tile
    com.microsoft.QuickGelu""".split()  # noqa: SIM905
)


@dataclass(frozen=True)
class ProviderOptions:
    prefer_nhwc: bool = False
    fuse_conv_bias: bool = False
    use_tf32: bool = True

    @classmethod
    def of(cls, given: Mapping[str, object]) -> ProviderOptions:
        """As ORT takes them."""
        known = [field.name for field in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise InvalidInput(
                f"an estimate knows the provider options {', '.join(known)}, not {unknown[0]!r}"
            )
        return cls(**{name: is_on(name, value) for name, value in given.items()})

    def applied(self, op: Operation) -> Operation:
        is_fused = self.fuse_conv_bias and op.name.endswith("Conv")
        return op._replace(inputs=op.inputs[:2]) if is_fused else op


BEST_FOR_CONVOLUTIONS = ProviderOptions(prefer_nhwc=True, fuse_conv_bias=True)


class Transposes:
    """What `prefer_nhwc` makes of `nodes`, which are sorted."""

    def __init__(self, nodes: Iterable[ir.Node], facts: Facts) -> None:
        self.moved: set[ir.Node] = set()  # Those that run channels last.
        self.cancelled: set[ir.Node] = set()  # The model's own.
        self.before: dict[ir.Node, list[ir.Value]] = defaultdict(list)
        self.after: dict[ir.Node, list[ir.Value]] = defaultdict(list)
        self._facts, self._last, self._both = facts, set[ir.Value](), set[ir.Value]()
        for node in nodes:
            self._visit(node)

    def operation(self, node: ir.Node, op: Operation) -> Operation:
        if node not in self.moved:
            return op
        if op.name.startswith("Conv"):
            return op._replace(attributes=(*op.attributes, ("channels_last", 1)))
        if not op.name.startswith("Reduce") or len(op.x.shape) != len(op.y.shape):
            return op
        order = to_last(len(op.x.shape))
        x, y = (t._replace(shape=tuple(t.shape[axis] for axis in order)) for t in (op.x, op.y))
        return op._replace(inputs=(x, *op.inputs[1:]), outputs=(y,))

    def _visit(self, node: ir.Node) -> None:
        name, inputs = operator_name(node), [value for value in node.inputs if value]
        held = [value for value in inputs if value in self._last]
        if name == "Transpose":  # It takes in one that comes before it.
            if held and _order(node) == to_last(self._rank(inputs[0])):
                self.cancelled.add(node)
        elif name in WRAPPED and self._rank(inputs[0]) > 2:
            self._move(node, inputs[:1])
        elif held and self._passes(node, inputs, held):
            self._move(node, [value for value in inputs if self._is_data(value)])
        else:
            self._turn(held, self.before[node])
        results = (v for v in node.outputs if v.is_graph_output() and v in self._last)
        self._turn(results, self.after[node])

    def _passes(self, node: ir.Node, inputs: list[ir.Value], held: list[ir.Value]) -> bool:
        name, operator = operator_name(node), self._facts.operators.get(node)
        if name == "Concat":
            return 2 * len(held) > sum(map(self._is_data, inputs))
        is_pointwise = operator is not None and operator.kind is Kind.POINTWISE
        is_same = all(self._rank(value) <= self._rank(held[0]) for value in inputs)
        return is_same and (is_pointwise or name in _PASSED or name.startswith("Reduce"))

    def _move(self, node: ir.Node, data: list[ir.Value]) -> None:
        self.moved.add(node)
        for value in (value for value in data if value not in self._last):
            source = value.producer()
            if source is None or operator_name(source) != "Transpose":
                self._turn([value], self.before[node])
            elif _order(source) == to_first(self._rank(value)):
                self.cancelled.add(source)
        rank = max(map(self._rank, data), default=0)
        self._last.update(value for value in node.outputs if self._rank(value) == rank)

    def _turn(self, values: Iterable[ir.Value], launches: list[ir.Value]) -> None:
        for value in values:
            if value not in self._both:
                self._both.add(value)
                launches.append(value)

    def _is_data(self, value: ir.Value) -> bool:
        is_known = value in self._facts.constant or value in self._facts.on_host
        return not is_known and self._rank(value) > 0

    def _rank(self, value: ir.Value) -> int:
        return len(self._facts.types[value].shape) if value in self._facts.types else 0


def _order(transpose: ir.Node) -> tuple[int, ...]:
    return tuple(transpose.attributes.get_ints("perm") or ())
