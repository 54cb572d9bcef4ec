"""Takes attention's score apart, so that the tiled kernel does each piece where it is cheapest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels.dtypes import FLOATS, HALVES, register_type
from onnxweave.kernels.loops import (
    Apply,
    Axis,
    Choose,
    Let,
    Literal,
    Load,
    Reduce,
    Register,
    SizeValue,
    Value,
    compute,
    walk,
    with_operands,
)
from onnxweave.kernels.matrix import band
from onnxweave.kernels.matrix.band import ADD, CONVERT, DIVIDE, MULTIPLY, SUBTRACT, WHERE
from onnxweave.kernels.matrix.lambdas import Lambdas
from onnxweave.kernels.matrix.nests import LANE, SUMS, AttentionNest

_SIDES = "sides"
_PRODUCTS = (MULTIPLY, "{0} * {1}")
_LEAST_FACTOR = 2**-20
_HELD_TYPES = HALVES | {DataType.FLOAT, DataType.BOOL}


@dataclass(frozen=True)
class Scores:
    """The score is `scale` times `rest`. `sides` are the pieces of `rest` that are only loaded."""

    queries: Value
    keys: Value
    scale: float
    rest: Value
    sides: tuple[Value, ...]

    @classmethod
    def of(cls, nest: AttentionNest) -> Scores:
        """Factors leave K, so that it can be copied as it is. No product of fp16 overflows."""
        queries, (keys, factor), moved = nest.queries, _unscaled(_unrounded(nest.keys)), {}
        if queries.dtype == DataType.FLOAT16:
            queries, own = _unscaled(_unrounded(queries))
            moved = {v: _scaled(v, factor * own) for v in walk([nest.score]) if _is_product(v)}
        else:
            queries = _scaled(queries, factor)
        rest, scale = _unscaled(_without_divisions(_replaced(nest.score, moved)))
        return cls(queries, keys, scale, rest, tuple(dict.fromkeys(_sides(rest))))

    def ceiling(self, nest: AttentionNest) -> Value | None:
        """At least `rest` outside the nest's band, if the accumulator bounds the product's size."""
        if nest.band is None or (rises := _rises(self.rest)) is None:
            return None
        rows, keys = nest.row, nest.key
        edges = ((nest.band.first, False), (nest.band.last, True))
        points = (
            band.beyond(e.diagonal(rows.extent, keys.extent), after, rows.variable, keys.variable)
            for e, after in edges
            if e
        )
        found = [band.decided(self.rest, point) for point in points]
        if any(varies(one, rows) for one in found):
            found = found if len(found) == 1 else [self.rest]
        if not rises:
            lowest = {v: compute("-{0}", v) for v in walk([self.rest]) if _is_product(v)}
            found += [_replaced(one, lowest) for one in found]
        result = found[0]
        for other in found[1:]:
            result = compute(band.LARGER, result, other)
        return result


class ScoreLambdas(Lambdas):
    def scorer(
        self, name: str, score: Value, nest: AttentionNest, widest: int, sides: Sequence[Value] = ()
    ) -> int:
        """Returns the number of keys that one call takes."""
        width = self._width(nest.key, widest)
        held = {
            side: Register(side.dtype, _SIDES, LANE + number * width)
            for number, side in enumerate(sides)
        }
        parameters = f", float* {SUMS}, const float* {_SIDES} = nullptr"
        with self._lambda(name, parameters, width):
            self._assign(SUMS, [_replaced(score, _as_read(held))], nest, width)
        return width

    def looker(self, sides: Sequence[Value], nest: AttentionNest, width: int) -> None:
        with self._lambda("ahead", f", float* {_SIDES}", width):
            self._assign(_SIDES, sides, nest, width)

    def _assign(self, array: str, values: Sequence[Value], nest: AttentionNest, width: int) -> None:
        lanes = self._patch((nest.row, nest.key), (1, width), clamped="xy" if values else "")
        found = (name for value in values for name in self._emitter.value(value, lanes))
        for place, name in enumerate([self._writer.variable("float", name) for name in found]):
            self._writer.line(f"{array}[{place}] = {name};")


def varies(result: Value, axis: Axis) -> bool:
    found = (size for value in walk([result]) for size in _sizes_of(value))
    return any(sizes.indices(axis.variable) & sizes.indices(size) for size in found)


def uses_product(result: Value) -> bool:
    return any(map(_is_product, walk([result])))


def _sizes_of(value: Value) -> Iterator[sizes.Size]:
    match value:
        case Load(offset=size) | SizeValue(size=size) | Choose(condition=size) | Let(position=size):
            yield size
        case Reduce():
            yield value.extent


def _as_read(held: Mapping[Value, Value]) -> dict[Value, Value]:
    return {
        side: own if register_type(side.dtype) == "float" else compute("{0} != 0", own)
        for side, own in held.items()
    }


def _is_product(value: Value) -> bool:
    return isinstance(value, Register) and value.array == SUMS


def _replaced(result: Value, given: Mapping[Value, Value]) -> Value:
    new = dict(given)
    for value in walk([result], given):
        new[value] = with_operands(value, [new[one] for one in value.operands])
    return new[result]


def _factor(value: Value) -> tuple[Value, float] | None:
    """If it is another value times a positive constant."""
    match value:
        case Apply(template=how, arguments=(x, Literal(number=n))) if 0 < n < math.inf:
            return (x, n) if how in _PRODUCTS else (x, 1 / n) if how == DIVIDE else None
        case Apply(template=how, arguments=(Literal(number=n), x)) if 0 < n < math.inf:
            return (x, n) if how in _PRODUCTS else None
        case Apply(template=how, arguments=(x,)) if how == CONVERT and x.dtype in _HELD_TYPES:
            return (x, 1) if value.dtype == DataType.FLOAT and x.dtype in FLOATS else None
    return None


def _unrounded(operand: Value) -> Value:
    """It is rounded on its way to shared memory in any case."""
    while isinstance(operand, Apply) and operand.template in band.ROUNDINGS:
        if operand.arguments[0].dtype != operand.dtype:
            break
        operand = operand.arguments[0]
    return operand


def _unscaled(value: Value) -> tuple[Value, float]:
    """Without the last factors, as far as they cannot make it overflow."""
    scale = 1.0
    while (found := _factor(value)) and value.dtype != DataType.DOUBLE:
        if found[1] > 1 or scale * found[1] < _LEAST_FACTOR:
            break
        value, scale = found[0], scale * found[1]
    return value, scale


def _scaled(value: Value, factor: float) -> Value:
    return value if factor == 1 else compute(MULTIPLY, value, Literal(value.dtype, factor))


def _without_divisions(result: Value) -> Value:
    """A division takes eight instructions and a branch."""
    new: dict[Value, Value] = {}
    for value in walk([result]):
        new[value] = own = with_operands(value, [new[one] for one in value.operands])
        is_float = isinstance(own, Apply) and own.template == DIVIDE and own.dtype in FLOATS
        if is_float and (found := _factor(own)) and _LEAST_FACTOR < found[1] < 1 / _LEAST_FACTOR:
            new[value] = _scaled(*found)
    return new[result]


def _sides(value: Value) -> Iterator[Value]:
    if uses_product(value):
        if isinstance(value, Apply):
            yield from (side for operand in value.operands for side in _sides(operand))
    elif value.dtype in _HELD_TYPES and any(isinstance(one, Load) for one in walk([value])):
        yield value


def _rises(value: Value) -> bool | None:
    """Whether it rises with the product, or else may fall. None if it could be higher, or NaN,
    between two products than at either."""
    if _is_product(value):
        return True
    places = [n for n, operand in enumerate(value.operands) if uses_product(operand)]
    if not isinstance(value, Apply) or len(places) != 1 or value.dtype not in FLOATS:
        return None
    (place,), template = places, value.template
    inner = value.arguments[place]
    is_kept = (
        template in (ADD, CONVERT, band.LARGER, *band.ROUNDINGS)
        or (template, place) in ((SUBTRACT, 0), (WHERE, 1), (WHERE, 2))
        or _factor(value) is not None
        # It would hide an infinity at either end, by which a NaN between them shows.
        or (template == band.TANH and not any(isinstance(one, Load) for one in walk([inner])))
    )
    rises = _rises(inner)
    if rises is None or not (is_kept or template in (SUBTRACT, *_PRODUCTS)):
        return None
    return None if template == band.TANH and not rises else rises and is_kept
