"""Each operator as it must be written for tensors whose channels are the last axis."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.host_values import is_symbolic
from onnxweave.analysis.weights import is_weight
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.operators import channels_last
from onnxweave.kernels.operators.base import Kind, Operator, normal_axis
from onnxweave.kernels.operators.channels_last import (
    DEPTHWISE,
    DEQUANTIZE,
    DOMAIN,
    GROUPED_NORM,
    filters_to_last,
    permuted,
    to_first,
    to_last,
)
from onnxweave.kernels.operators.layout import Slice
from onnxweave.kernels.operators.reductions import Reduction
from onnxweave.model.channels_last import RANK, UNMOVED
from onnxweave.model.editor import Editor

# With the default of each one's axis.
_ALONG_AN_AXIS = {
    **dict.fromkeys(["Concat", "Split"], 0),
    **dict.fromkeys(["DequantizeLinear", "QuantizeLinear"], 1),
    **dict.fromkeys(["LogSoftmax", "Softmax"], -1),
}


def is_turnable(node: ir.Node, facts: Facts) -> bool:
    """Only where stock ORT can undo it, by pushing the Transposes through the node."""
    operator, result = facts.operators.get(node), node.outputs[0]
    if operator is None or result in facts.constant or result in facts.on_host:
        return False
    if operator.kind is Kind.POINTWISE:
        has_vector = node.domain != "" and len(node.inputs) > 1  # A bias along the last axis.
        return len(operator.shape) > 2 and not has_vector and not operator.name.startswith("Bit")
    if len(operator.x.shape) < 3 or (node.inputs[0] in facts.constant and node.op_type != "Concat"):
        return False
    if operator.name == "Reshape":
        return bool(grouped_norm(node, facts) or _turned_target(operator))
    if isinstance(operator, Reduction):
        axes, pixels = list(operator.reduced_axes()), list(range(2, len(operator.x.shape)))
        fits = bool(axes) and (bool(operator.attributes.get("keepdims", 1)) or axes == pixels)
        return fits and operator.dtype in FLOATS
    if operator.name in _ALONG_AN_AXIS:
        is_flattened = operator.kind is Kind.ROW and operator.opset < 13
        return not (is_flattened or operator.attributes.get("block_size"))
    is_single = len(node.outputs) == 1
    return isinstance(operator, Slice) or (operator.name in channels_last.OPERATORS and is_single)


def data_of(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """The inputs of a turnable node that must be turned while the model runs."""
    given = node.inputs if _turns_all(facts.operators[node]) else node.inputs[:1]
    return [v for v in given if v and v not in facts.constant and facts.types[v].count != 1]


def grouped_norm(first: ir.Node, facts: Facts) -> Sequence[ir.Node]:
    """A group norm as PyTorch exports it: InstanceNormalization between two Reshapes."""
    nodes = [first]
    while len(nodes) < 3 and len(users := nodes[-1].outputs[0].consumers()) == 1:
        if nodes[-1].outputs[0].is_graph_output() or users[0].inputs[0] is not nodes[-1].outputs[0]:
            break
        nodes += users
    if list(map(operator_name, nodes)) != ["Reshape", "InstanceNormalization", "Reshape"]:
        return ()
    if not all(node in facts.operators and node.graph is first.graph for node in nodes):
        return ()
    given, (batch, groups, *rest) = facts.operators[first].x.shape, facts.operators[first].shape
    fits = len(given) > 2 and isinstance(given[1], int) and isinstance(groups, int) and groups > 0
    is_norm = fits and len(rest) == 1 and batch == given[0] and given[1] % groups == 0
    is_norm = is_norm and facts.opsets[""] > 8 and facts.operators[nodes[-1]].shape == given
    return nodes if is_norm else ()


class Turner:
    """Writes each node's new form beside it. `finish` puts those in the place of the old ones."""

    def __init__(self, facts: Facts, editor: Editor) -> None:
        self._facts, self._editor = facts, editor
        self._last: dict[ir.Value, ir.Value] = {}  # Results that are made channels last.
        self._copies: dict[tuple[ir.Value, tuple[int, ...]], ir.Value] = {}
        # With the rank of their results if those must be turned back, or else 0.
        self._replaced: dict[ir.Node, tuple[Sequence[ir.Value], int]] = {}
        self._idle: set[ir.Node] = set()

    def forget_values(self) -> None:
        """One body cannot read what another has turned."""
        self._last, self._copies = {}, {}

    def has_last(self, value: ir.Value | None) -> bool:
        return value in self._last

    def has_turned(self, node: ir.Node) -> bool:
        return node in self._idle

    def convolve(self, node: ir.Node, is_depthwise: bool, is_leading: bool) -> None:
        """The bias becomes an Add, which joins the next kernel."""
        self._editor.move_before(node)
        x, weights, bias = (*node.inputs, None)[:3]
        assert x is not None and weights is not None
        rank = len(self._facts.types[x].shape)
        order = filters_to_last(rank) if is_depthwise else to_last(rank)
        inputs = self._turned(x, rank), self._repacked(weights, order)
        op_type = DEPTHWISE if is_depthwise else node.op_type
        ending = {} if is_leading else self._ending(node)
        (result,) = self._copy(node, inputs, {RANK: rank, **ending}, DOMAIN, op_type)
        result = self._editor.add("Add", result, bias) if bias else result
        self._give(node, [result], rank, is_end=bool(ending))

    def turn(self, node: ir.Node, is_leading: bool) -> None:
        self._editor.move_before(node)
        if node.op_type == "Shape":
            return self._measure(node)
        if node.op_type == "Transpose":
            return self._transpose(node)
        if norm := grouped_norm(node, self._facts):
            return self._normalise(*norm)
        operator, inputs = self._facts.operators[node], list(node.inputs)
        rank = len(operator.shape if _turns_all(operator) else operator.x.shape)
        for position, value in enumerate(inputs if _turns_all(operator) else inputs[:1]):
            inputs[position] = value and self._turned(value, rank)
        if operator.name in channels_last.OPERATORS:
            ending = {} if is_leading else self._ending(node)
            results = self._copy(node, inputs, {RANK: rank, **ending}, DOMAIN)
            return self._give(node, results, rank * (len(operator.shape) == rank), bool(ending))
        changes = self._settings(node, operator, inputs, rank)
        results = self._copy(node, inputs, changes, node.domain)
        self._give(node, results, len(operator.shape))
        return None

    def finish(self) -> None:
        """Transposes that nothing reads are left for simplifying to remove."""
        for node, (results, rank) in self._replaced.items():
            self._editor.move_before(node)
            back = (self._transposed(value, to_first(rank)) if rank else value for value in results)
            self._editor.replace(node, *back)

    def _ending(self, node: ir.Node) -> dict[str, list[int]]:
        """A Transpose that moves nothing will be a view, so ORT would have none to cancel it."""
        kind = self._facts.types.get(node.outputs[0])
        _, *rest = shape = permuted(kind.shape, to_last(len(kind.shape))) if kind else (0,)
        fixed = [extent for extent in rest if isinstance(extent, int) and extent > 0]
        is_unmoved = len(fixed) == len(shape) - 1 > 1 and 1 in (fixed[-1], max(fixed[:-1]))
        # Before opset 9, a Constant cannot hold the shape.
        return {UNMOVED: [0, *fixed]} if is_unmoved and self._editor.opset > 8 else {}

    def _settings(
        self, node: ir.Node, operator: Operator, inputs: list[ir.Value | None], rank: int
    ) -> dict[str, Any]:
        """Changes `inputs`, and returns the attributes that change."""
        place = to_first(rank)  # Of each old axis.
        if operator.name in _ALONG_AN_AXIS:
            is_whole = operator.name.endswith("Linear") and operator.operand(1).shape in ((), (1,))
            return {} if is_whole else {"axis": place[operator.axis(_ALONG_AN_AXIS[operator.name])]}
        if operator.name == "Reshape":
            target = _turned_target(operator)
            inputs[1] = (
                self._editor.constant(np.array(target, np.int64))
                if all(isinstance(size, int) for size in target)
                else self._editor.add("Gather", node.inputs[1], to_last(len(target)))
            )
            return {}
        if isinstance(operator, Slice):
            given = operator.integers("axes", 3) or range(len(operator.sizes("starts", 1) or ()))
            axes = [place[normal_axis(axis, rank)] for axis in given]
            if not operator.has(1):
                return {"axes": axes}
            inputs[3:4] = [self._editor.constant(np.array(axes, operator.operand(1).dtype.numpy()))]
        return {}

    def _measure(self, node: ir.Node) -> None:
        (source,) = node.inputs
        assert source is not None
        part = slice(node.attributes.get_int("start"), node.attributes.get_int("end"))
        axes = np.array(to_first(len(self._facts.types[source].shape))[part], np.int64)
        whole = self._editor.add("Shape", self._last[source])
        self._give(node, [self._editor.add("Gather", whole, self._editor.constant(axes))], 0)

    def _transpose(self, node: ir.Node) -> None:
        (source,), (result,) = node.inputs, node.outputs
        assert source is not None
        rank = len(self._facts.types[source].shape) if source in self._facts.types else 0
        order = tuple(node.attributes.get_ints("perm") or range(rank)[::-1])
        if source in self._last and sorted(order) == list(range(rank)):
            changes = {"perm": permuted(to_first(rank), order)}
            self._give(node, self._copy(node, [self._last[source]], changes, ""), 0)
        elif rank > 2 and order == to_first(rank):
            self._last[result] = source

    def _normalise(self, first: ir.Node, norm: ir.Node, last: ir.Node) -> None:
        (x, _), (_, *weights), operator = first.inputs, norm.inputs, self._facts.operators[first]
        assert x is not None
        self._editor.move_before(last)
        rank = len(operator.x.shape)
        inputs, changes = [self._turned(x, rank), *weights], {"groups": operator.shape[1]}
        self._give(
            last, self._copy(norm, inputs, {**changes, RANK: rank}, DOMAIN, GROUPED_NORM), rank
        )
        self._idle.update((norm, last))

    def _give(
        self, node: ir.Node, results: Sequence[ir.Value], rank: int, is_end: bool = False
    ) -> None:
        self._replaced[node] = results, rank
        self._last.update(zip(node.outputs, results if rank and not is_end else (), strict=False))

    def _copy(
        self,
        node: ir.Node,
        inputs: Sequence[ir.Value | None],
        changes: dict[str, Any],
        domain: str,
        op_type: str = "",
    ) -> Sequence[ir.Value]:
        results = self._editor.changed(node, op_type or node.op_type, inputs, changes, domain)
        kind = self._facts.types.get(node.outputs[0]) or self._facts.types.get(
            node.inputs[0] or results[0]
        )
        keeps_rank = node.attributes.get_int("keepdims", 1)
        if domain == DOMAIN and kind:  # A forecast does not show it to ORT, which needs its type.
            results[0].type = ir.TensorType(kind.dtype)
            results[0].shape = ir.Shape([None] * (changes[RANK] if keeps_rank else 2))
        return results

    def _turned(self, value: ir.Value, rank: int) -> ir.Value:
        """One of a lower rank is broadcast."""
        kind = self._facts.types[value]
        if value in self._last and len(kind.shape) == rank:
            return self._last[value]
        if kind.count == 1:
            return value
        if (key := (value, to_last(rank))) not in self._copies:
            if (known := self._facts.contents(value)) is not None and not is_symbolic(known):
                whole = known.reshape((1,) * (rank - known.ndim) + known.shape)
                self._copies[key] = self._editor.constant(whole.transpose(key[1]))
            else:
                for _ in range(rank - len(kind.shape)):
                    value = self._editor.along("Unsqueeze", value, 0)
                self._copies[key] = self._transposed(value, key[1])
        return self._copies[key]

    def _repacked(self, weights: ir.Value, order: tuple[int, ...]) -> ir.Value:
        source = weights.producer()
        if is_weight(weights):
            return self._editor.transposed(weights, order)
        if (weights, order) in self._copies:
            pass
        elif source is None or weights in self._facts.constant:  # ORT computes it on loading.
            self._copies[weights, order] = self._transposed(weights, order)
        else:
            codes, *others = source.inputs
            assert codes is not None
            inputs, changes = [self._repacked(codes, order), *others], {RANK: len(order)}
            (self._copies[weights, order],) = self._copy(
                source, inputs, changes, DOMAIN, DEQUANTIZE
            )
        return self._copies[weights, order]

    def _transposed(self, value: ir.Value, order: Sequence[int]) -> ir.Value:
        return self._editor.add("Transpose", value, perm=order)


def _turns_all(operator: Operator) -> bool:
    return operator.kind is Kind.POINTWISE or operator.name == "Concat"


def _turned_target(reshape: Operator) -> tuple[Any, ...]:
    """Of a Reshape that keeps the batch and the channels. It is empty for any other."""
    given, old, new = reshape.contents(1), reshape.x.shape, reshape.shape
    if len(new) < 3 or old[:2] != new[:2]:
        return ()
    # A 0 stands for the axis at its place, which only the batch keeps.
    target = [
        given[0],
        *(n if size == 0 else size for size, n in zip(given[1:], new[1:], strict=True)),
    ]
    is_fixed = all(isinstance(size, int) for size in target)
    is_computed = 0 not in given[1:] and not all(isinstance(size, int) for size in given)
    return permuted(target, to_last(len(new))) if is_fixed or is_computed else ()
