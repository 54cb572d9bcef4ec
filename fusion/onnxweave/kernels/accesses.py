"""What the values of a kernel ask of memory: the bytes that they touch, and how often they wait."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import reduce

from onnxweave import sizes
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.loops import (
    Apply,
    Choose,
    Let,
    Load,
    Lookup,
    Nest,
    Reduce,
    SizeValue,
    Store,
    Value,
    walk,
)
from onnxweave.sizes import Atom, Expr, Size, ceil_div, maximum, minimum, product

LOADS_IN_FLIGHT = 4  # Of one loop, which is unrolled that often.
_SECTOR_BYTES = 32


def bytes_read(values: Iterable[Value], known: Container[Value] = ()) -> Size:
    """Over all values of the loop indices, each element once. `known` values cost nothing."""
    touched: dict[tuple[int, Size], dict[Size, Size]] = defaultdict(dict)
    seen: set[tuple[Value, _Scope]] = set()
    widths: dict[int, int] = {}
    everywhere = _Scope()
    pending = [(value, everywhere) for value in values]
    while pending:
        value, scope = item = pending.pop()
        if item in seen or value in known:
            continue
        seen.add(item)
        if isinstance(value, Load):
            widths[value.tensor] = item_bytes(value.dtype)
            elements = scope.is_reached * scope.distinct(value.offset)
            by_offset = touched[value.tensor, value.count]
            by_offset[value.offset] = maximum(by_offset.get(value.offset, 0), elements)
        pending += scope.operands(value)
    return sum(
        minimum(sum(by_offset.values()), count) * widths[tensor]
        for (tensor, count), by_offset in touched.items()
    )


def bytes_written(stores: Iterable[Store]) -> Size:
    scopes = ((store, _Scope().given(store.condition)) for store in stores)
    return sum(
        scope.is_reached * scope.distinct(store.offset) * item_bytes(store.value.dtype)
        for store, scope in scopes
    )


def in_sectors(nest: Nest, moved: Size) -> Size:
    """L2 moves whole sectors, and the runs of a scattered row begin and end inside of them."""
    items = [item_bytes(value.dtype) for value in nest.values() if isinstance(value, Load)]
    if nest.run is None or not items:
        return moved
    run = maximum(nest.run, 1) * min(items)
    return (
        moved + moved * (_SECTOR_BYTES - math.gcd(sizes.common_factor(run), _SECTOR_BYTES)) // run
    )


def round_trips(values: Iterable[Value], known: Container[Value] = ()) -> Size:
    """The longest chain of loads in which each waits for the one before."""
    results = list(values)
    trips: dict[Value, Size] = {}
    for value in walk(results, known):
        waits = [trips.get(operand, 0) for operand in value.operands]
        match value:
            case Load():
                trips[value] = 1
            case Lookup():
                trips[value] = sum(waits)
            case Reduce():
                trips[value] = waits[0] * ceil_div(_atom(value.variable).args[0], LOADS_IN_FLIGHT)
            case _:
                trips[value] = _most(waits)
    return _most(trips.get(value, 0) for value in results)


def unconditional_loads(values: Sequence[Value]) -> list[Load]:
    seen = dict.fromkeys(values)
    pending = list(seen)
    while pending:
        if isinstance(value := pending.pop(), Apply):
            pending += (operand for operand in value.operands if operand not in seen)
            seen.update(dict.fromkeys(value.operands))
    return [value for value in seen if isinstance(value, Load)]


@dataclass(frozen=True, eq=False)
class _Scope:
    """What the values around one say of its indices."""

    spans: Mapping[Atom, tuple[Size, Size]] = field(default_factory=dict)  # From, and up to.
    sources: Mapping[Atom, frozenset[Atom]] = field(default_factory=dict)  # What each follows from.
    is_reached: Size = 1

    def operands(self, value: Value) -> Iterator[tuple[Value, _Scope]]:
        match value:
            case Choose():
                yield value.then, self.given(value.condition)
                yield value.otherwise, self.given(value.condition, holds=False)
            case Let():
                yield value.body, self._following(value.variable, [value.position])
            case Lookup():
                yield value.position, self
                yield value.body, self._following(value.variable, _sizes_in(value.position))
            case _:
                yield from ((operand, self) for operand in value.operands)

    def given(self, condition: Size, *, holds: bool = True) -> _Scope:
        """Only a bound on a single index narrows it."""
        if not sizes.indices(condition):
            return replace(
                self, is_reached=self.is_reached * (condition if holds else 1 - condition)
            )
        test = sizes.as_atom(condition)
        if test is None or test.op != "less":
            return self
        excess = test.args[0] - test.args[1]
        match [term for term in sizes.terms(excess) if any(atom.indices for atom in term[0])]:
            case [[[atom], 1 | -1 as sign]] if atom.op in ("index", "mod"):
                low, high = self.spans.get(atom, (0, self._range(atom)))
                edge = sizes.of_atom(atom) - excess * sign + (sign < 0)
                edge = minimum(maximum(edge, low), high)
                span = (low, edge) if holds == (sign > 0) else (edge, high)
                return replace(self, spans={**self.spans, atom: span})
        return self

    def distinct(self, size: Size) -> Size:
        """At most how many values it takes."""
        parts = self._parts([size])
        uses = Counter(name for atom in parts for name in atom.indices)
        shared = {atom for atom in parts if any(uses[name] > 1 for name in atom.indices)}
        whole = self._parts(map(sizes.of_atom, shared), ("index",))
        return product(map(self._range, parts - shared | whole))

    def _following(self, variable: Expr, origins: Iterable[Size]) -> _Scope:
        return replace(self, sources={**self.sources, _atom(variable): self._parts(origins)})

    def _parts(
        self, found: Iterable[Size], kinds: Container[str] = ("index", "div", "mod")
    ) -> frozenset[Atom]:
        """The indices in some sizes, or the pieces that those are cut into."""
        parts: set[Atom] = set()
        for atom in (atom for size in found for atom in sizes.atoms(size) if atom.indices):
            if atom in self.sources:
                parts |= self.sources[atom]
            else:
                parts |= {atom} if atom.op in kinds else self._parts(atom.args, kinds)
        return frozenset(parts)

    def _range(self, atom: Atom) -> Size:
        if atom in self.spans:
            return self.spans[atom][1] - self.spans[atom][0]
        if atom.op == "index":
            return atom.args[0]
        dividend, divisor = atom.args
        if atom.op == "mod":
            return minimum(self.distinct(dividend), divisor)
        return ceil_div(self.distinct(dividend), divisor if sizes.as_atom(dividend) else 1)


def _sizes_in(result: Value) -> Iterator[Size]:
    for value in walk([result]):
        if isinstance(value, Load | SizeValue):
            yield value.offset if isinstance(value, Load) else value.size


def _atom(variable: Expr) -> Atom:
    return next(sizes.atoms(variable))


def _most(counts: Iterable[Size]) -> Size:
    return reduce(maximum, [0, *counts])
