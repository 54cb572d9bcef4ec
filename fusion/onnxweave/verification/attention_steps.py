"""Inputs for a call with GroupQueryAttention, whose paths depend on the values of its lengths."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from onnxweave.analysis.facts import Facts
from onnxweave.attention.grouped import Grouped, is_grouped, read_grouped, shapes_of
from onnxweave.build.compiled import BuiltCall
from onnxweave.kernels.matrix.grouped import MOST_QUERIES, Extents, Form
from onnxweave.verification.presents import filled_rows
from onnxweave.verification.samples import Feeds, random_array

_LONG, _MANY = 4099, 50  # Keys and sequences, with which one block takes several tiles.
_MOST_ELEMENTS = 1 << 23  # Of a cache.
_SPARE = 5
_DRAWN = "query", "key", "value", "past_key", "past_value"


class _Step(NamedTuple):
    kind: str
    lengths: Sequence[int]  # Of each sequence, with its new tokens.
    new: int = 1
    spare: int | None = _SPARE  # The buffer's rows beyond the longest. None if the cache grows.


class AttentionSteps:
    def __init__(self, call: BuiltCall, found: Grouped, facts: Facts) -> None:
        self._found, self._facts, self._form = found, facts, found.form
        self._values = {f"x{number}": value for number, value in enumerate(call.inputs)}
        names = {value: name for name, value in self._values.items()}
        self._names = {role: names[value] for role, value in found.inputs.items()}
        self._rng = np.random.default_rng(0)

    @classmethod
    def of(cls, call: BuiltCall, facts: Facts) -> AttentionSteps | None:
        node = next(filter(is_grouped, call.nodes), None)
        return cls(call, read_grouped(node, facts), facts) if node else None

    @property
    def fixed(self) -> list[str]:
        """The inputs that take no other values: the lengths, and what gives only its shape."""
        drawn = {name for role, name in self._names.items() if role != "last_positions"}
        return [name for name in self._values if name not in drawn]

    def samples(self, base: Feeds) -> Iterator[tuple[str, Feeds]]:
        """Those that the call's fixed sizes allow. `base` has its weights."""
        found, facts = self._found, self._facts
        typical = Extents(*map(facts.at_typical, found.extents))
        batch, queries, total, past_rows, present_rows, _ = map(facts.at_typical, found.extents)
        limit = len(base[self._names["cosines"]]) if "cosines" in self._names else 2 * _LONG
        for step in _steps(self._form, limit):
            at = _extents(self._form, step, limit)
            if feeds := self._feeds(base, at, step):
                yield step.kind, feeds
            elif len(step.lengths) == step.new == queries == 1:  # The lengths are still free.
                most = total if self._form.evicts else min(total, past_rows + 1, present_rows)
                lengths = [min(step.lengths[0], most), *self._rng.integers(1, most + 1, batch - 1)]
                if feeds := self._feeds(base, typical, step._replace(lengths=lengths)):
                    yield step.kind, feeds

    def _feeds(self, base: Feeds, at: Extents, step: _Step) -> Feeds | None:
        if (shapes := self._shapes(base, at)) is None:
            return None
        feeds = {n: a if a.shape == shapes[n] else np.resize(a, shapes[n]) for n, a in base.items()}
        for name in (self._names[role] for role in _DRAWN if role in self._names):
            feeds[name] = random_array(self._form.dtype, shapes[name], self._rng)
        name = self._names["last_positions"]
        feeds[name] = np.reshape(step.lengths, shapes[name]).astype(np.int32) - 1
        keys, values = (feeds[self._names[role]] for role in ("past_key", "past_value"))
        for row, length in enumerate(step.lengths):
            _mark(self._form, keys[row], values[row], length - step.new, step.new)
        return feeds

    def _shapes(self, base: Feeds, at: Extents) -> Mapping[str, tuple[int, ...]] | None:
        """None if that would take one size of the call to be two numbers."""
        wanted, types = shapes_of(self._form, at), self._facts.types
        asked = [(self._found.extents.total, at.total)]
        for role, value in self._found.inputs.items():
            asked += zip(types[value].shape, wanted[role], strict=False)
        known = {size: self._facts.at_typical(number) for size, number in asked}
        if any(known[size] != n or (isinstance(size, int) and size != n) for size, n in asked):
            return None
        shapes = {
            name: tuple(
                known.get(*both) for both in zip(types[value].shape, base[name].shape, strict=True)
            )
            for name, value in self._values.items()
        }
        return shapes if math.prod(shapes[self._names["past_key"]]) <= _MOST_ELEMENTS else None


def _steps(form: Form, limit: int) -> Iterator[_Step]:
    tile, window = form.tile, form.window
    edges = [1, 2, tile - 1, tile, tile + 1, 2 * tile, 2 * tile + 1, 3 * tile + 7]
    edges += [window - 1, window, window + 1, window + 2, window + tile + 1] if window else []
    steps = [_Step("a length at an edge", [length]) for length in edges]
    steps += [
        _Step("unequal lengths", [tile + 1, 1, max(window + 3, tile)], spare=0),
        _Step("a cache that grows", [2 * tile + 3, 7], spare=None),
        _Step("a long cache", [_LONG]),
        _Step("many sequences", [(n * 37) % (2 * tile + 9) + 1 for n in range(_MANY)]),
        _Step("several tokens", [tile + 1], new=2),
        _Step("several tokens", [max(window, 2 * tile) + 3], new=MOST_QUERIES, spare=None),
        _Step("several tokens", [3 * MOST_QUERIES], new=MOST_QUERIES + 1),
        _Step("a prompt", [3, 3], new=3),
    ]
    seen = []
    for step in steps:
        step = step._replace(lengths=[min(length, limit) for length in step.lengths])
        if step not in seen and min(step.lengths) >= step.new:
            seen.append(step)
            yield step


def _extents(form: Form, step: _Step, limit: int) -> Extents:
    """Under a CUDA graph, a token's total is the length of the buffer."""
    longest = max(step.lengths)
    rows = longest - step.new if step.spare is None else longest + step.spare
    total = min(rows, limit) if step.new == 1 and step.spare else longest
    rows = form.window if form.evicts else rows
    return Extents(len(step.lengths), step.new, total, rows, max(rows, total), limit)


def _mark(form: Form, keys: NDArray[Any], values: NDArray[Any], cached: int, new: int) -> None:
    """One key too many or too few among thousands would pass. So those at each end are loud."""
    filled = int(filled_rows(cached, keys.shape[1], form.window * form.evicts))
    first = max(filled + 1 - form.window, 0) if form.window else 0  # That a token sees.
    ends = {0, *range(max(first - 1, 0), first + new), filled - 1}
    rows = [row for row in ends if 0 <= row < filled]
    values[:, rows] *= values.dtype.type(math.sqrt(filled - first + 1))
    keys[:, filled:] = values[:, filled:] = np.nan
