"""Finds whole numbers near given ones that meet conditions on sizes.

It mends the first condition that fails, and goes on from there. A mend tries every value in a range
at once, for one symbol, for several equal ones, or for two such. So it needs to know nothing of a
condition's form: a sum, a multiple and the floors of ten strided convolutions are all alike to it.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from onnxweave import sizes
from onnxweave.sizes import Atom, Evaluator, Expr, Size

Values = Mapping[Expr, int]
_Numbers = NDArray[np.float64]  # Floats, because products of sizes may pass 2**63.
_Range = dict[Expr, _Numbers]  # The candidates of the symbols that change together.

_NEAR, _FAR, _FAR_OF_PAIRS = 1 << 12, 1 << 18, 1 << 9
_LONGEST = 1 << 21  # Two minutes of speech.
_MOST_CANDIDATES = 1 << 12  # That are tried on the other conditions.
_MOST_SYMBOLS, _MOST_PAIRED = 8, 4  # Of one condition.
_MENDS_OF_A_SYMBOL = 6
_MOST_HOPELESS = 4  # After so many conditions that nothing mends, only near values are tried.
_ROUNDING = 1.25

_ON_ARRAYS: Mapping[str, Callable[..., Any]] = {
    "div": lambda a, b: np.where(b != 0, np.floor(a / np.where(b != 0, b, 1)), 0),
    "mod": lambda a, b: a - b * _ON_ARRAYS["div"](a, b),
    "min": np.minimum,
    "max": np.maximum,
    "equal": lambda a, b: np.where(a == b, 1.0, 0.0),
    "less": lambda a, b: np.where(a < b, 1.0, 0.0),
    "broadcast": lambda *each: functools.reduce(lambda a, b: np.where(a == 1, b, a), each),
}


@dataclass(frozen=True)
class Solution:
    values: Values
    causes: Mapping[Expr, Size]  # For each symbol that changed, the condition that it changed for.


@dataclass(frozen=True, order=True)
class _Price:
    """Of a mend. The lowest is taken."""

    undone: int  # Conditions that were mended before, and fail again.
    failing: int
    oddity: int
    distance: float


class Solver:
    """`limits` hold throughout. Symbols that are `steady` change last, and only `numbers` are 0.

    With `rounds`, a size that has a choice keeps away from the very end of it.
    """

    def __init__(
        self,
        movable: Sequence[Expr],
        limits: Sequence[Size] = (),
        steady: Container[Expr] = (),
        numbers: Container[Expr] = (),
        rounds: bool = False,
    ) -> None:
        self._movable, self._limits = movable, limits
        self._steady, self._numbers, self._rounds = steady, numbers, rounds

    def solve(self, conditions: Iterable[Size], start: Values) -> Solution:
        """As many of the conditions as it can. The caller looks which hold."""
        movable = frozenset(self._movable)
        wanted = [c for c in dict.fromkeys(conditions) if not movable.isdisjoint(leaves(c))]
        values, causes, mended, hopeless = dict(start), dict[Expr, Size](), list[Size](), 0
        seen = {tuple(values.values())}
        for _ in range(_MENDS_OF_A_SYMBOL * len(movable) + len(wanted) // 4 + _MOST_HOPELESS):
            holds = Evaluator(values)
            if (failed := next((c for c in wanted if not holds(c)), None)) is None:
                break
            others = [c for c in dict.fromkeys([*mended[::-1], *wanted]) if c != failed]
            offers: list[tuple[_Price, Values]] = []
            for stage in self._stages(failed, values, hopeless < _MOST_HOPELESS):
                found = (self._best(each, failed, others, mended, values) for each in stage)
                offers += (o for o in found if o and tuple({**values, **o[1]}.values()) not in seen)
                if any(not price.undone for price, _ in offers):
                    break
            if not offers:
                hopeless += 1
                wanted.remove(failed)
                mended = [condition for condition in mended if condition != failed]
                continue
            change = min(offers, key=lambda offer: offer[0])[1]
            causes |= {symbol: failed for symbol, n in change.items() if n != values[symbol]}
            values |= change
            seen.add(tuple(values.values()))
            mended.append(failed)
        return Solution(values, {s: why for s, why in causes.items() if values[s] != start[s]})

    def _stages(self, failed: Size, values: Values, is_thorough: bool) -> Iterator[list[_Range]]:
        """The later an axis, the sooner it changes."""
        symbols = [symbol for symbol in self._movable[::-1] if symbol in leaves(failed)]
        alike = [[s for s in symbols if values[s] == n] for n in {values[s] for s in symbols}]
        groups = [*(g for g in alike if len(g) > 1), *([s] for s in symbols[:_MOST_SYMBOLS])]
        named = [n for n in _constants(failed) if _FAR <= n < 2**31]
        yield [dict.fromkeys(group, np.arange(float(_NEAR))) for group in groups]
        if is_thorough:
            far = np.concatenate([np.arange(float(_NEAR), _FAR), sorted(named)])
            yield [dict.fromkeys(group, far) for group in groups]
            grid = np.indices((_FAR_OF_PAIRS + 1,) * 2, np.float64).reshape(2, -1)
            pairs = itertools.combinations(symbols[:_MOST_PAIRED], 2)
            rests = ({**dict.fromkeys(g, grid[0]), g[0]: grid[1]} for g in alike if len(g) > 2)
            yield [*(dict(zip(pair, grid, strict=True)) for pair in pairs), *rests]
            lengths = [symbol for symbol in symbols if symbol not in self._steady]
            for first in range(_FAR, _LONGEST, _FAR) if len(lengths) == 1 else ():
                yield [{lengths[0]: np.arange(float(first), first + _FAR)}]

    def _best(
        self,
        candidates: _Range,
        failed: Size,
        others: Sequence[Size],
        mended: Container[Size],
        values: Values,
    ) -> tuple[_Price, Values] | None:
        """It mends `failed`, and meets as many of the `others` as it can, the first ones first."""

        def on(chosen: _Range) -> Callable[[Size], Any]:
            return Evaluator({**values, **chosen}, _ON_ARRAYS)  # type: ignore[dict-item]

        def touched(conditions: Iterable[Size]) -> list[Size]:
            return [c for c in conditions if not leaves(c).isdisjoint(candidates)]

        evaluate = on(candidates)
        fits = evaluate(failed) != 0
        for limit in touched(self._limits):
            fits &= evaluate(limit) != 0
        for symbol, numbers in candidates.items():
            fits &= (numbers > 0) | (symbol in self._numbers)
        if not fits.any():
            return None
        chosen = {symbol: numbers[fits] for symbol, numbers in candidates.items()}
        oddity = np.max([self._oddity(symbol, n) for symbol, n in chosen.items()], axis=0)
        ratios = [np.log((n + 0.5) / (values[symbol] + 0.5)) for symbol, n in chosen.items()]
        distance = np.square(ratios).sum(0)
        order = np.lexsort((distance, oddity))[:_MOST_CANDIDATES]
        chosen = {symbol: numbers[order] for symbol, numbers in chosen.items()}
        evaluate, left, failing = on(chosen), np.ones(len(order), bool), []
        for condition in others:
            kept = left & (evaluate(condition) != 0)
            if kept.any():
                left = kept
            else:
                failing.append(condition)
        place = int(left.argmax())
        if self._rounds and len({id(numbers) for numbers in candidates.values()}) == 1:
            symbol, numbers = next(iter(chosen.items()))
            place = _natural(numbers, left, place, values[symbol])
        undone = sum(condition in mended for condition in failing)
        price = _Price(undone, len(failing), oddity[order[place]], distance[order[place]])
        return price, {symbol: int(numbers[place]) for symbol, numbers in chosen.items()}

    def _oddity(self, symbol: Expr, numbers: _Numbers) -> NDArray[np.int64]:
        """A size of 1 fits most things, and is seldom what was meant."""
        usual = 2 if symbol in self._steady else 0
        return np.select([numbers == 0, numbers == 1], [3, 1], usual)


def _natural(numbers: _Numbers, allowed: NDArray[np.bool_], nearest: int, old: int) -> int:
    """The place of a round one in a short range, such as 224 and not 239.

    Above a least size it is twice that, which gives more than one window.
    """
    fitting, first = numbers[allowed], numbers[nearest]
    if fitting.max() > fitting.min() * _ROUNDING**2:
        is_least = old < first == fitting.min()
        return (
            int(np.where(allowed, abs(numbers - 2 * first), np.inf).argmin())
            if is_least
            else nearest
        )
    whole = numbers.astype(np.int64)
    is_near = allowed & (numbers <= first * _ROUNDING) & (numbers * _ROUNDING >= first)
    return int(np.where(is_near, whole & -whole, -1).argmax())


def leaves(size: Size) -> frozenset[Expr]:
    """The symbols and loop indices in it."""
    return frozenset().union(*map(_leaves_of, sizes.atoms(size)))


@functools.lru_cache(1 << 15)
def _leaves_of(atom: Atom) -> frozenset[Expr]:
    inner = frozenset[Expr]().union(*map(leaves, atom.args))
    return frozenset([sizes.of_atom(atom)]) if atom.name else inner


def _constants(size: Size, depth: int = 3) -> set[int]:
    """Those near the top, and their neighbours."""
    found = {abs(sizes.constant_term(size)) + step for step in (-1, 0, 1)}
    arguments = (argument for atom in sizes.atoms(size) for argument in atom.args if depth)
    return found.union(*(_constants(argument, depth - 1) for argument in arguments))
