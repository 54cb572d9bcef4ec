"""Ways to change a sample so that it reaches more of a model. Each list has the mildest first."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.verification.goals import SPECIAL_TESTS, STEPS, Goal
from onnxweave.verification.samples import Feeds

Array = NDArray[Any]
Change = Callable[[NDArray[np.float64]], Any]

_FEW = 32  # Elements.
_MOST_INPUTS = 4  # That are changed one at a time for a goal.
_LARGEST_PLANTED = 1e5  # A larger one would swamp every sum that it enters.
_CHANGES: Sequence[Change] = (
    lambda x: 4 * x,
    lambda x: abs(x) / (1 + abs(x)),  # For integers, zero.
    lambda x: 16 * x,
    lambda x: 1 + abs(x),
    lambda x: -1 - abs(x),
    lambda x: 256 * x,
    lambda x: 0 * x,
    lambda x: x / 16,
    lambda x: 16 * (1 + abs(x)),
    lambda x: -16 * (1 + abs(x)),
    lambda x: 4096 * x,
    lambda x: 4096 * (1 + abs(x)),
    lambda x: -4096 * (1 + abs(x)),
)


def is_float(array: Array) -> bool:
    return bool(array.dtype.kind == "f" or array.dtype == ir.DataType.BFLOAT16.numpy())


def is_mask(name: str, array: Array) -> bool:
    """Booleans, or numbers of which one kind shows and the other hides."""
    if array.dtype.kind == "b":
        return array.size > 0
    if array.size < 2 or not (is_float(array) or array.dtype.kind in "iu"):
        return False
    low, high = array.min(), array.max()
    is_pair = bool(((array == low) | (array == high)).all())
    return is_pair and ("mask" in name.lower() or (low != high and 0 in (low, high)))


def with_whole_rows(feeds: Feeds, masks: Collection[str]) -> Iterator[Feeds]:
    """With a row of each mask that hides everything, and one that hides nothing."""

    def filled(array: Array, rows: Mapping[int, int]) -> Array:
        ends = np.sort([*np.unique(array), *(() if array.min() != array.max() else (0, 1))])
        result = array.reshape(-1, array.shape[-1] if array.ndim else 1).copy()
        for row, end in rows.items():
            result[row] = ends[end]
        return result.reshape(array.shape)

    has_room = all(np.prod(feeds[name].shape[:-1]) > 1 for name in masks)
    for rows in [{0: 0, -1: -1}] if has_room else [{0: 0}, {0: -1}]:
        yield {**feeds, **{name: filled(feeds[name], rows) for name in masks}}


def widened(
    feeds: Feeds, names: Sequence[str], constants: Iterable[float], seed: int
) -> Iterator[Feeds]:
    """With sizes over many octaves, both signs, and the very numbers that the model tests for."""
    rng, special = np.random.default_rng(seed), [0.0, -0.0, *STEPS]
    special += (constant for constant in constants if abs(constant) <= _LARGEST_PLANTED)

    def floats(array: Array, octaves: int, share: float) -> Array:
        octaves = 0 if seed % 4 == 3 else octaves  # Some draws stay among the bounds near zero.
        spread = array.astype(np.float32) * 2 ** rng.uniform(-3, octaves, array.shape)
        if share:  # Some rows lie far from zero as a whole, so that their sums are large too.
            rows = (*array.shape[:-1], 1)[: array.ndim]
            offsets = rng.choice([0, 0, -1, 1], rows) * 2 ** rng.uniform(0, octaves, rows)
            spread = spread * rng.choice([-1, 1], array.shape) + offsets
        planted, is_planted = rng.choice(special, array.shape), rng.random(array.shape) < share
        if share and array.size < _FEW:  # Chance would leave some out, so they take turns.
            turns, rest = divmod(np.arange(array.size).reshape(array.shape) + seed, 3)
            planted, is_planted = np.take(special, turns, mode="wrap"), rest == 0
        return _like(array, np.where(is_planted, planted, spread))

    def integers(array: Array, octaves: int | None) -> Array:
        if octaves is None:
            return array
        signs = rng.choice([-1, 1] if array.dtype.kind == "i" else [1], array.shape)
        factors = 2 ** rng.uniform(0, octaves / 4 if array.itemsize == 1 else octaves, array.shape)
        return _like(array, array * factors * signs) if octaves else _like(array, array * signs)

    # The octaves of integers and of floats, and the share of special values.
    ladder = [(8, 5, 0.25), (0, 5, 0.25), (None, 5, 0.25), (None, 5, 0.0), (None, 2, 0.0)]
    has_integers = not all(is_float(feeds[name]) for name in names)
    for whole, octaves, share in ladder if has_integers else ladder[2:]:
        yield feeds | {
            name: floats(array, octaves, share) if is_float(array) else integers(array, whole)
            for name, array in feeds.items()
            if name in names
        }


def scaled(feeds: Feeds, names: Sequence[str], factor: float, seed: int) -> Feeds:
    """Each element by about that much, and with either sign."""
    rng = np.random.default_rng(seed)
    return _changed(
        feeds, names, lambda x: x * factor * rng.choice([-2, -1, -0.5, 0.5, 1, 2], x.shape)
    )


def overridden(feeds: Feeds, defaults: Feeds) -> Iterator[Feeds]:
    """With other values for initializers that a caller may replace: all, or else the floats."""
    rng = np.random.default_rng(0)

    def other(array: Array) -> Array:
        if is_float(array):
            return _like(
                array, np.where(array == 0, 0.1, array) * rng.uniform(0.5, 0.9, array.shape)
            )
        return _like(array, array == 0 if array.dtype.kind == "b" else array + 1)

    changed = {name: other(array) for name, array in defaults.items()}
    yield {**feeds, **changed}
    if 0 < len(floats := {n: a for n, a in changed.items() if is_float(a)}) < len(changed):
        yield {**feeds, **floats}


def shifted(feeds: Feeds, names: Sequence[str]) -> Iterator[Feeds]:
    """Larger, smaller and of one sign: all floats at once, and then one input at a time."""
    floats = [name for name in names if is_float(feeds[name])]
    singles = [[name] for name in names[:_MOST_INPUTS] if [name] != floats]
    for together in filter(None, [floats, *singles]):
        yield from (_changed(feeds, together, change) for change in _CHANGES)


def aimed_at(goal: Goal, feeds: Feeds, names: Collection[str]) -> Iterator[Feeds]:
    """With an input near one of the constants that lead to `goal`."""
    near = goal.near_inputs
    own = sorted(goal.inputs.intersection(names), key=lambda name: (name not in near, name))
    if goal.node.op_type in SPECIAL_TESTS:
        floats = [name for name in own if name in near and is_float(feeds[name])]
        kinds = [np.nan] if goal.node.op_type == "IsNaN" else [np.inf, -np.inf]
        yield _changed(feeds, floats, lambda x: _sprinkled(x, kinds))
    for constant, name in itertools.product(goal.constants, own[:_MOST_INPUTS]):
        is_exact = goal.node.op_type == "Equal" or not is_float(feeds[name])
        for change in _towards(constant, is_exact):
            yield _changed(feeds, [name], change)


def _towards(constant: float, is_exact: bool) -> Iterator[Change]:
    if is_exact:
        yield lambda x: np.full(x.shape, constant)
        yield lambda x: _sprinkled(x, [constant, constant + 1, constant - 1])
        yield lambda x: np.full(x.shape, constant + 1)
        yield lambda x: np.full(x.shape, constant - 1)
    if constant:
        yield lambda x: x * constant
        yield lambda x: (1.25 + abs(x)) * constant
        yield lambda x: (1.25 + abs(x)) * -constant


def _sprinkled(array: NDArray[np.float64], values: Sequence[float]) -> Array:
    result = array.flatten()
    places = np.linspace(0, result.size, min(len(values), result.size), endpoint=False, dtype=int)
    result[places] = values[: len(places)]
    return result.reshape(array.shape)


def _changed(feeds: Feeds, names: Iterable[str], change: Change) -> Feeds:
    return {**feeds, **{n: _like(feeds[n], change(feeds[n].astype(np.float64))) for n in names}}


def _like(array: Array, values: Any) -> Array:
    """An overflow makes no infinity and does not wrap round."""
    values = np.asarray(values)
    if array.dtype == np.float16:
        values = np.where(np.isfinite(values), values.clip(-6e4, 6e4), values)
    elif array.dtype.kind in "iu" and values.dtype.kind == "f":
        limits = np.iinfo(array.dtype)
        values = values.clip(max(limits.min, -(2**53)), min(limits.max, 2**53))
    with np.errstate(all="ignore"):
        return np.asarray(values, array.dtype)
