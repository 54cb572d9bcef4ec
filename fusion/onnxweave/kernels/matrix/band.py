"""The keys that a causal mask or a window leaves visible, and what the score is outside them."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels.dtypes import FLOATS, HALVES
from onnxweave.kernels.loops import Apply, Literal, SizeValue, Value, walk, with_operands
from onnxweave.kernels.operators.elementwise import FORMULAS, cast
from onnxweave.sizes import Expr, Size, less

ADD, SUBTRACT, MULTIPLY, DIVIDE, LARGER, SMALLER, TANH = (
    FORMULAS[name].template for name in ("Add", "Sub", "Mul", "Div", "Max", "Min", "Tanh")
)
WHERE, TRILU, CONVERT = "{0} ? {1} : {2}", "{1} ? {T}(0) : {0}", "convert<{T}>({0})"
ROUNDINGS = frozenset(
    made.template for dtype in HALVES if isinstance(made := cast(Value(dtype), dtype), Apply)
)

_AND, _OR, _NOT, _EQUAL = (FORMULAS[name].template for name in ("And", "Or", "Not", "Equal"))
_ARITHMETIC: Mapping[str, Callable[..., Size]] = {
    ADD: operator.add,
    SUBTRACT: operator.sub,
    MULTIPLY: operator.mul,
    "add({0}, multiply({1}, {2}))": lambda start, step, count: start + step * count,  # Range.
}
_COMPARISONS: Mapping[str, Callable[[Size, Size], Size]] = {
    FORMULAS["Less"].template: less,
    FORMULAS["Greater"].template: lambda a, b: less(b, a),
    FORMULAS["LessOrEqual"].template: lambda a, b: less(a, b + 1),
    FORMULAS["GreaterOrEqual"].template: lambda a, b: less(b, a + 1),
}
_SMALL = 1 << 24  # Arithmetic on such numbers and on positions does not wrap around.
_BEYOND = sizes.symbol("beyond")


class Edge(NamedTuple):
    """Where key minus row is `offset`. With a past, the last row lines up with the last key."""

    offset: int
    has_past: bool = False

    def diagonal(self, rows: Size, keys: Size) -> Size:
        return self.offset + self.has_past * (keys - rows)


@dataclass(frozen=True)
class Band:
    """The first and the last key that a row is expected to see. Kernels check that it holds."""

    first: Edge | None
    last: Edge | None


def beyond(diagonal: Size, is_after: bool, row: Expr, key: Expr) -> dict[Expr, Size]:
    """Any point on that side of the diagonal."""
    return {key: row + diagonal + (1 + _BEYOND) * (1 if is_after else -1)}


def comparisons(result: Value) -> Iterator[Size]:
    """Those of positions. Each holds where its size is negative."""
    for value in walk([result]):
        if (test := sizes.as_atom(_truth(value) or 0)) and test.op == "less":
            yield test.args[0] - test.args[1]


def decided(result: Value, point: Mapping[Expr, Size]) -> Value:
    """The same at `point`, without the comparisons that are settled there and what they decide."""
    new: dict[Value, Value] = {}
    for value in walk([result]):
        new[value] = _folded(with_operands(value, [new[one] for one in value.operands]))
        if (test := _truth(value)) is not None and (known := _settled(test, point)) is not None:
            new[value] = Literal(DataType.BOOL, known)
    return new[result]


def _settled(test: Size, point: Mapping[Expr, Size]) -> bool | None:
    if (atom := sizes.as_atom(test)) and atom.op == "less":
        test = less(sizes.substitute(atom.args[0] - atom.args[1], point), 0)
    return bool(test) if isinstance(test, int) else None


def _truth(value: Value) -> Size | None:
    if isinstance(value, SizeValue) and value.dtype == DataType.BOOL:
        return value.size
    if isinstance(value, Apply) and value.template in _COMPARISONS:
        a, b = map(_position, value.arguments)
        return None if a is None or b is None else _COMPARISONS[value.template](a, b)
    return None


def _position(value: Value) -> Size | None:
    """An integer that follows from the indices and the sizes alone."""
    match value:
        case _ if value.dtype != DataType.INT64:
            return None
        case SizeValue():
            return value.size if abs(sizes.constant_term(value.size)) < _SMALL else None
        case Literal():
            return int(value.number) if abs(value.number) < _SMALL else None
        case Apply() if value.template in _ARITHMETIC:
            given = list(map(_position, value.arguments))
            return None if None in given else _ARITHMETIC[value.template](*given)
    return None


def _folded(value: Value) -> Value:
    """Only in ways that round nothing."""
    if not isinstance(value, Apply):
        return value
    template, given = value.template, value.arguments
    known = [one.number if isinstance(one, Literal) else None for one in given]
    if template == WHERE and known[0] is not None:
        return given[1 if known[0] else 2]
    if template == TRILU and known[1] is not None:
        return Literal(value.dtype, 0) if known[1] else given[0]
    if template in (_AND, _OR) and value.dtype == DataType.BOOL:
        for own, other in ((0, 1), (1, 0)):
            if known[own] is not None:
                return given[own if bool(known[own]) == (template == _OR) else other]
    if len(numbers := [n for n in known if n is not None]) < len(known):
        return value
    result = _exactly(template, numbers, value.dtype)
    return value if result is None else Literal(value.dtype, result)


def _exactly(template: str, numbers: list[float], dtype: DataType) -> float | None:
    are_bits = [number in (0, 1) for number in numbers]
    if template == _NOT:
        return not numbers[0]
    if template == _EQUAL and all(are_bits):
        return numbers[0] == numbers[1]
    if (template == CONVERT or template in ROUNDINGS) and all(are_bits):
        return numbers[0]
    if template == MULTIPLY and any(are_bits):
        return numbers[0] * numbers[1]
    if template in (ADD, SUBTRACT) and all(are_bits) and dtype in FLOATS:
        return numbers[0] + numbers[1] * (1 if template == ADD else -1)
    return None
