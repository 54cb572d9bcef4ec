"""An operator with the types of its operands: all that its time depends on."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import onnx_ir as ir

from onnxweave.analysis.contrib_shapes import GROUPED, TOTAL_LENGTH
from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.cost.work import Unit
from onnxweave.sizes import Size

VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})

# The inputs of which an operator reads no more elements than it writes.
_PICKED_FROM: Mapping[str, tuple[int, ...]] = {
    **dict.fromkeys(["Gather", "GatherElements", "GatherND", "Slice"], (0,)),
    "RotaryEmbedding": (1, 2),
    "com.microsoft.EmbedLayerNormalization": (2, 3, 4),
    "com.microsoft.GatherBlockQuantized": (0, 2, 3),
    "com.microsoft.GroupQueryAttention": (7, 8),
    "com.microsoft.RotaryEmbedding": (2, 3),
}
_UNITS = {ir.DataType.FLOAT: Unit.TF32, ir.DataType.DOUBLE: Unit.FP64}  # As ORT's defaults are.
_UNSIZED = (ir.DataType.UNDEFINED, ir.DataType.STRING)


class Tensor(NamedTuple):
    dtype: ir.DataType
    shape: tuple[Any, ...]
    length: Any = None  # What it holds, if it is GroupQueryAttention's total length.

    @property
    def count(self) -> int:  # type: ignore[override]
        return int(math.prod(self.shape))

    @property
    def bytes(self) -> int:
        return self.bytes_of(self.count)

    @property
    def unit(self) -> Unit:
        """What a library multiplies such matrices with."""
        return _UNITS.get(self.dtype, Unit.HALF)

    def bytes_of(self, count: int) -> int:
        return 0 if self.dtype in _UNSIZED else count * self.dtype.bitwidth // 8

    def at(self, evaluate: Callable[[Size], int]) -> Tensor:
        shape = tuple(max(evaluate(size), 0) for size in self.shape)
        return Tensor(self.dtype, shape, self.length and evaluate(self.length))


UNKNOWN = Tensor(ir.DataType.UNDEFINED, ())


class Operation(NamedTuple):
    """Its sizes are symbolic until `at` gives them numbers. An omitted operand is None."""

    name: str
    opset: int
    attributes: tuple[tuple[str, Any], ...]
    inputs: tuple[Tensor | None, ...]
    outputs: tuple[Tensor | None, ...]

    @property
    def x(self) -> Tensor:
        return self.input(0) or UNKNOWN

    @property
    def y(self) -> Tensor:
        return next(filter(None, self.outputs), UNKNOWN)

    @property
    def written(self) -> int:
        return sum(tensor.bytes for tensor in self.outputs if tensor)

    @property
    def moved(self) -> int:
        return sum(map(self.read, range(len(self.inputs)))) + self.written

    def input(self, position: int) -> Tensor | None:
        return self.inputs[position] if position < len(self.inputs) else None

    def shape(self, position: int) -> tuple[int, ...]:
        return (self.input(position) or UNKNOWN).shape

    def get(self, attribute: str, default: Any = 0) -> Any:
        return dict(self.attributes).get(attribute, default)

    def read(self, position: int) -> int:
        """The bytes that it needs of an input."""
        tensor = self.input(position) or UNKNOWN
        if self.name == GROUPED and position in (3, 4) and len(tensor.shape) == 4:
            return tensor.bytes * self.cached_keys // max(tensor.shape[2], 1)
        is_picked = position in _PICKED_FROM.get(self.name, ())
        return tensor.bytes_of(min(tensor.count, self.y.count)) if is_picked else tensor.bytes

    @property
    def shares_cache(self) -> bool:
        """A past that is as long as the present is taken to be the same buffer."""
        present = self.outputs[1] if len(self.outputs) > 1 and self.name == GROUPED else None
        return present is not None and self.shape(3)[2:3] == present.shape[2:3]

    @property
    def cached_keys(self) -> int:
        """Those that GroupQueryAttention's queries see. Without a total, the cache is full."""
        rows, queries = sum(self.shape(3)[2:3]), sum(self.shape(0)[1:2])
        total, window = (self.input(TOTAL_LENGTH) or UNKNOWN).length, self.get("local_window_size")
        before = rows - self.shares_cache * queries if total is None else total - queries
        return int(max(min(before, rows, window - 1 if window > 0 else rows), 0))

    def at(self, evaluate: Callable[[Size], int]) -> Operation:
        inputs, outputs = (tuple(t and t.at(evaluate) for t in side) for side in self[3:])
        return self._replace(inputs=inputs, outputs=outputs)


def operation_of(
    node: ir.Node, facts: Facts, dtypes: Mapping[ir.Value, ir.DataType] | None = None
) -> Operation:
    """`dtypes` overrule those of `facts`."""

    def tensor(value: ir.Value | None) -> Tensor | None:
        if value is None or value.name == "":
            return None
        kind = facts.types.get(value)
        is_total = operator_name(node) == GROUPED and value in node.inputs[TOTAL_LENGTH:][:1]
        length = facts.length(value) if is_total else None
        if kind is None:
            return UNKNOWN
        return Tensor((dtypes or {}).get(value, kind.dtype), kind.shape, length)

    return Operation(
        operator_name(node),
        facts.opsets.get(node.domain, 1),
        settings((name, attribute.value) for name, attribute in node.attributes.items()),
        tuple(map(tensor, node.inputs)),
        tuple(map(tensor, node.outputs)),
    )


def settings(attributes: Iterable[tuple[str, Any]]) -> tuple[tuple[str, Any], ...]:
    """The attributes that a time can depend on: single numbers and words."""
    return tuple(sorted(item for item in attributes if isinstance(item[1], int | float | str)))
