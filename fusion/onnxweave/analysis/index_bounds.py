"""Checks that indices which follow from the sizes, such as a text's positions, fit their table.

Each check is of one element that the tensor of indices really holds, so it never refuses what ORT
accepts. The elements are the tensor's corners, where Range and arithmetic on it have their
extremes. Indices that come from data are left to the kernel: see kernels/operators/gather.py.
"""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.host_values import ARITHMETIC, Array, UnknownValue, is_symbolic
from onnxweave.analysis.weights import is_weight, map_weight
from onnxweave.kernels.indexing import broadcast_index
from onnxweave.kernels.loops import Choose, Index, Literal, Shape, Value
from onnxweave.kernels.operators.base import Kind, Operator
from onnxweave.kernels.operators.windows import CumSum
from onnxweave.sizes import Expr, Size, less, maximum, minimum

_MOST_STEPS = 200  # Of following one element back.
_MOST_TERMS = 32
_MOST_CORNERS = 16
# Those that hold any size exactly.
_TYPES = frozenset({ir.DataType.INT32, ir.DataType.INT64, ir.DataType.FLOAT, ir.DataType.DOUBLE})
_KEEPS_EVERY_ELEMENT = frozenset({"Cast", "Concat", "Expand", "Tile", "Transpose"})
_MOVES = _KEEPS_EVERY_ELEMENT - {"Cast"} | {"ConstantOfShape", "Pad", "Slice", "Split"}
_RULES: Mapping[str, Callable[..., Size]] = {
    **ARITHMETIC,
    "Mod": lambda a, b: a - b * ARITHMETIC["Div"](a, b),
    "LessOrEqual": lambda a, b: 1 - less(b, a),
    "GreaterOrEqual": lambda a, b: 1 - less(a, b),
}


@dataclass(frozen=True, eq=False)
class _Read(Value):
    position: int
    index: Index


def index_checks(node: ir.Node, facts: Facts) -> Iterator[tuple[Size, str]]:
    """Conditions on the sizes, each with its message."""
    operator = facts.operators[node]
    for table in operator.index_ranges():
        indices = node.inputs[table.position]
        assert indices is not None
        for index, count in _Follower(facts).extremes(indices, table.component):
            fits = less(table.lowest - 1, index) * less(index, table.limit)
            if fits != 1:
                is_idle = sizes.equal(count * operator.outputs[0].count, 0)
                rows = f" of {table.rows} entries" if isinstance(table.rows, int) else ""
                message = f"at these input sizes, an index falls outside its table{rows}"
                yield maximum(fits, is_idle), f"{operator.name}: {message}"


def element_of(value: ir.Value | None, index: Index, facts: Facts) -> Size:
    """Raises `UnknownValue` unless it follows from the index and the sizes."""
    return _Follower(facts).element(value, index)


class _Follower:
    def __init__(self, facts: Facts) -> None:
        self._facts = facts
        self._steps = itertools.count()

    def extremes(self, value: ir.Value, component: int | None) -> Iterator[tuple[Size, Size]]:
        """Elements, each with a count that is 0 if the tensor does not hold it after all.

        With `component`, they are only those at that place in the last axis.
        """
        kind = self._facts.types.get(value)
        if kind is None or kind.dtype not in _TYPES or next(self._steps) > _MOST_STEPS:
            return
        with contextlib.suppress(UnknownValue):
            if (contents := self._facts.contents(value)) is not None:
                items = contents if component is None else contents[..., component]
                is_plain = items.size and not is_symbolic(items)
                ends = (items.min(), items.max()) if is_plain else items.flat
                yield from ((_whole(item), 1) for item in ends)
            elif component is None and (parts := self._parts(value)):
                yield from (found for part in parts for found in self.extremes(part, None))
            else:
                yield from ((corner, kind.count) for corner in self._corners(value, component))

    def _parts(self, value: ir.Value) -> list[ir.Value]:
        """The tensors that it holds whole. Their corners may no longer be its own."""
        operator = self._facts.operators.get(node) if (node := value.producer()) else None
        if not (node and operator):
            return []
        keeps = operator.kind is Kind.VIEW or operator.name in _KEEPS_EVERY_ELEMENT
        return [v for p in operator.data_positions() if keeps and (v := node.inputs[p])]

    def _corners(self, value: ir.Value, component: int | None) -> list[Size]:
        shape = self._facts.types[value].shape
        index = anywhere(shape) if component is None else (*anywhere(shape[:-1]), component)
        found = [self.element(value, index)]
        for axis, extent in zip(index, shape, strict=True):
            if isinstance(axis, Expr):
                ends = (sizes.substitute(f, {axis: end}) for f in found for end in (0, extent - 1))
                found = list(dict.fromkeys(ends))[:_MOST_CORNERS]
        return found

    def element(self, value: ir.Value | None, index: Index) -> Size:
        kind = self._facts.types.get(value) if value else None
        if value is None or kind is None or next(self._steps) > _MOST_STEPS:
            raise UnknownValue
        if kind.dtype not in _TYPES and kind.dtype != ir.DataType.BOOL:
            raise UnknownValue
        if (contents := self._facts.contents(value)) is not None:
            return _looked_up(contents, index)
        if is_weight(value) and kind.dtype.is_integer():
            return _looked_up(map_weight(value), index)
        if (node := value.producer()) is None or node.domain:
            raise UnknownValue
        if node.op_type == "Range":  # Its limit may be data, but the count is a size all the same.
            return self._scalar(node.inputs[0]) + self._scalar(node.inputs[2]) * index[0]
        if node.op_type == "NonZero" and kind.shape[0] == 1:  # Of ones, it is an older Range.
            source = self._facts.types.get(node.inputs[0]) if node.inputs[0] else None
            item = self.element(node.inputs[0], anywhere(source.shape)) if source else 0
            if isinstance(item, int) and item:
                return index[1]
        if (operator := self._facts.operators.get(node)) is None:
            raise UnknownValue
        element = self._computed(node, operator, index, node.outputs.index(value))
        if len(sizes.terms(element)) > _MOST_TERMS:
            raise UnknownValue
        return element

    def _scalar(self, value: ir.Value | None) -> Size:
        if value not in self._facts.types:
            raise UnknownValue
        return self.element(value, (0,) * len(self._facts.types[value].shape))

    def _computed(self, node: ir.Node, operator: Operator, index: Index, output: int) -> Size:
        def operand(position: int) -> Size:
            at = broadcast_index(index, operator.shape, operator.operand(position).shape)
            return self.element(node.inputs[position], at)

        name = operator.name
        if name in _RULES and (name not in ("Div", "Mod") or operator.dtype.is_integer()):
            return _RULES[name](*map(operand, operator.data_positions()))
        if name == "Cast" and operator.dtype in _TYPES:
            return operand(0)
        if name == "Clip" and "min" not in operator.attributes and "max" not in operator.attributes:
            low = maximum(operand(0), operand(1)) if operator.has(1) else operand(0)
            return minimum(low, operand(2)) if operator.has(2) else low
        if name == "Gather":
            axis, rank = operator.axis(), len(operator.operand(1).shape)
            at = self.element(node.inputs[1], index[axis : axis + rank])
            at += operator.x.shape[axis] * less(at, 0)
            return self.element(node.inputs[0], (*index[:axis], at, *index[axis + rank :]))
        if isinstance(operator, CumSum):  # Of a mask of ones.
            if sizes.indices(step := self.element(node.inputs[0], anywhere(operator.shape))):
                raise UnknownValue
            return step * operator.summands(index)
        if operator.kind is Kind.VIEW or name in _MOVES:
            moved = operator.element(partial(_Read, operator.dtype), index, output)
            return self._moved(node, moved)
        raise UnknownValue

    def _moved(self, node: ir.Node, value: Value) -> Size:
        match value:
            case _Read():
                return self.element(node.inputs[value.position], value.index)
            case Literal():
                return _whole(value.number)
            case Choose(condition=int()):
                return self._moved(node, value.then if value.condition else value.otherwise)
            case Choose():
                sides = (self._moved(node, side) for side in value.operands)
                return sizes.select(value.condition, *sides)
        raise UnknownValue


def anywhere(shape: Shape) -> Index:
    return tuple(0 if n == 1 else sizes.loop_index(f"i{axis}", n) for axis, n in enumerate(shape))


def _whole(item: Any) -> Size:
    if isinstance(item, Expr):
        return item
    if not (float(item).is_integer() and abs(float(item)) < 2**31):  # Larger ones may overflow.
        raise UnknownValue
    return int(item)


def _looked_up(contents: Array, index: Index) -> Size:
    """At a place that depends on the sizes, only if the numbers rise or fall in even steps."""
    for axis, position in reversed(list(enumerate(index))):
        if isinstance(position, int) and 0 <= position < contents.shape[axis]:
            contents = np.moveaxis(contents, axis, 0)[position, ...]
            index = (*index[:axis], *index[axis + 1 :])
    if (index and contents.dtype == object) or not contents.size:
        raise UnknownValue
    element = _whole(contents.flat[0])
    for axis, position in enumerate(index):
        steps = np.diff(contents.astype(np.float64), axis=axis)
        if steps.size and steps.min() != steps.max():
            raise UnknownValue
        element += position * _whole(steps.flat[0]) if steps.size else 0
    return element
