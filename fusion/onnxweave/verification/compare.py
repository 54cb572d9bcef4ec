"""What it means for two results to be the same. docs/reference/checks.md gives the reasons."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

FLOAT_TOLERANCE = 2e-4
HALF_TOLERANCE = 1e-2
HUGE = 1e9
ALL_NOISE = 0.5  # From this noise on, a comparison says little: zeros have an error of 1.

_ELEMENT_FACTOR = 5  # How much further off than the whole tensor a single element may be.
_NOISE_FACTOR = 2
_CHAOTIC_SHARE = 0.25  # Of a tensor's elements, which its own noise moves past the tolerance.
# Values up to 1 are also judged apart from the larger ones, but never on a scale below this:
# ORT's Erf, Tanh and Sigmoid are only right to about 1e-7, however small their result.
_FINEST_SCALE = 1e-2


@dataclass(frozen=True)
class Verdict:
    error: float = 0.0  # Relative L2.
    noise_floor: float = 0.0
    problem: str = ""
    is_discrete: bool = False  # Whether the problem is with integers or booleans.
    moved_weights: bool = False  # Whether it took reruns with moved biases and scales.
    is_small: bool = False  # Whether the problem shows only apart from the large values.
    tolerance: float = 0.0
    is_moot: bool = False  # Whether the sample turned out to have no single right answer.
    failed: frozenset[int] = frozenset()  # The outputs with a problem.


def compare(
    names: Sequence[str],
    actual: Sequence[Any],
    expected: Sequence[Any],
    tolerance: float | Sequence[float],
    neighbours: Sequence[Sequence[Any]] = (),
    may_be_chaotic: bool = False,
    distant: Sequence[Sequence[Any]] = (),
    is_harsh: bool = False,
) -> Verdict:
    """`neighbours` are other right answers: where they stray from `expected`, so may `actual`.

    The `distant` ones are for inputs that were moved by the tolerance itself. They show how far
    small values depend on large ones, and for a sample that `is_harsh` they count as noise.
    """
    limits = tolerance if isinstance(tolerance, Sequence) else [tolerance] * len(names)
    verdicts, failed = [], set()
    for number, (name, limit) in enumerate(zip(names, limits, strict=True)):
        ours, theirs = list(arrays_in(actual[number])), list(arrays_in(expected[number]))
        if len(ours) != len(theirs):
            problem = f"{name} has {len(ours)} items, not {len(theirs)}"
            return Verdict(math.inf, problem=problem, tolerance=limit, failed=frozenset([number]))
        near, far = (_by_item(runs, number, theirs) for runs in (neighbours, distant))
        for a, b, nearer, farther in zip(ours, theirs, near, far, strict=True):
            reruns = _Reruns(nearer, farther, is_harsh, may_be_chaotic)
            with np.errstate(all="ignore"):
                verdict = _compare_arrays(a, b, limit, reruns)
            problem = verdict.problem and f"{name} {verdict.problem}"
            verdicts.append(replace(verdict, problem=problem, tolerance=limit))
            failed |= {number} if problem else set()
    worst = max(
        verdicts,
        key=lambda verdict: (bool(verdict.problem), verdict.error, verdict.tolerance),
        default=Verdict(tolerance=max(limits, default=0.0)),
    )
    return replace(
        worst,
        error=max((verdict.error for verdict in verdicts), default=0.0),
        noise_floor=max((verdict.noise_floor for verdict in verdicts), default=0.0),
        is_small=any(verdict.is_small for verdict in verdicts),
        failed=frozenset(failed),
    )


def shows_something(result: Any) -> bool:
    """A result that is empty, or has only NaN and infinity, is the same for most faults."""
    return any(
        np.isfinite(array).any() if array.dtype.kind == "f" else array.size
        for array in arrays_in(result)
    )


def differs_in_shape(first: Sequence[Any], second: Sequence[Any]) -> bool:
    shapes = [[array.shape for array in arrays_in(list(results))] for results in (first, second)]
    return shapes[0] != shapes[1]


def differs_in_kind(first: Sequence[Any], second: Sequence[Any]) -> bool:
    """In a shape, an integer, a boolean, or in which floats are finite."""

    def kinds(results: Sequence[Any]) -> list[NDArray[Any]]:
        return [np.isfinite(a) if a.dtype.kind == "f" else a for a in arrays_in(list(results))]

    return not all(map(np.array_equal, kinds(first), kinds(second)))


@dataclass(frozen=True)
class _Reruns:
    near: Sequence[NDArray[Any]]
    far: Sequence[NDArray[Any]]
    is_harsh: bool
    may_be_chaotic: bool


def _by_item(
    runs: Sequence[Sequence[Any]], number: int, expected: Sequence[NDArray[Any]]
) -> list[list[NDArray[Any]]]:
    alike = [items for run in runs if len(items := list(arrays_in(run[number]))) == len(expected)]
    return [
        [items[place] for items in alike if _may_differ(items[place], array)]
        for place, array in enumerate(expected)
    ]


def _may_differ(other: NDArray[Any], expected: NDArray[Any]) -> bool:
    return other is not expected and other.shape == expected.shape


def arrays_in(result: Any) -> Iterator[NDArray[Any]]:
    """ORT gives sequences as lists, maps as dicts, and an absent optional as None."""
    if isinstance(result, dict):
        yield from (np.array(list(result)), np.array(list(result.values())))
    elif isinstance(result, list):
        yield from (array for item in result for array in arrays_in(item))
    elif result is not None:
        yield np.asarray(result)


def _compare_arrays(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: float, reruns: _Reruns
) -> Verdict:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        found, wanted = (f"{array.dtype}{list(array.shape)}" for array in (actual, expected))
        return Verdict(math.inf, problem=f"is {found}, not {wanted}")
    if expected.dtype != object and np.array_equal(_bytes(actual), _bytes(expected)):
        return Verdict()
    if expected.dtype.kind == "f":
        return _compare_floats(actual, expected, tolerance, reruns)
    wrong = actual != expected
    for other in reruns.near:
        wrong &= actual != other
    if count := np.count_nonzero(wrong):
        problem = f"differs in {count} of {wrong.size} elements"
        return Verdict(math.inf, problem=problem, is_discrete=True)
    return Verdict()


def _bytes(array: NDArray[Any]) -> NDArray[np.uint8]:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def _compare_floats(
    actual: NDArray[Any], expected: NDArray[Any], tolerance: float, reruns: _Reruns
) -> Verdict:
    finite = np.asarray(np.isfinite(actual) & np.isfinite(expected))
    misplaced = ~finite
    for other in (expected, *reruns.near) if misplaced.any() else ():
        misplaced &= (actual != other) & ~(np.isnan(actual) & np.isnan(other))
        misplaced &= ~(np.isfinite(actual) & np.isfinite(other))
    if count := np.count_nonzero(misplaced):
        return Verdict(
            math.inf, problem=f"differs in where it is NaN or infinite ({count} elements)"
        )

    limits = np.finfo(expected.dtype)
    wide = np.float32 if expected.dtype == np.float16 else np.float64  # It holds their squares.
    reference = expected[finite].astype(wide)
    difference = np.abs(actual[finite] - reference)
    # The huge numbers of an attention mask would hide any error in the rest.
    ordinary = np.abs(reference) < min(HUGE, float(limits.max) / 4)
    is_all_ordinary, scale = ordinary.all(), _length(reference[ordinary])

    def relative(values: NDArray[Any]) -> float:
        size = _length(values if is_all_ordinary else values[ordinary])
        return size / scale if scale else math.inf if size else 0.0

    def spread(others: Sequence[NDArray[Any]]) -> tuple[NDArray[Any], float]:
        """How far each element has moved, and the whole tensor."""
        each, whole = np.zeros_like(reference), 0.0
        for other in others:
            moved = np.nan_to_num(np.abs(other[finite] - reference), posinf=0)
            each, whole = np.fmax(each, moved), max(whole, relative(moved))
        return each, whole

    noise, floor = spread([*reruns.near, *(reruns.far if reruns.is_harsh else ())])
    excess = np.maximum(difference - _NOISE_FACTOR * noise - float(limits.smallest_subnormal), 0)
    typical = scale / math.sqrt(int(ordinary.sum()) or 1)
    error = relative(difference)
    # Where noise is everywhere, a few reruns show its size, but not that of each element.
    if reruns.may_be_chaotic and error <= max(floor, min(_NOISE_FACTOR * floor, ALL_NOISE)):
        noisy = np.count_nonzero(noise > tolerance * (np.abs(reference) + typical))
        if noisy > _CHAOTIC_SHARE * noise.size:
            excess[ordinary] = 0
    if relative(excess) > tolerance:
        return Verdict(error, floor, f"has a relative error of {error:.2g}, over {tolerance:.0e}")
    allowed = _ELEMENT_FACTOR * tolerance * (np.abs(reference) + typical)
    if count := np.count_nonzero(excess > allowed):
        return Verdict(error, floor, f"has {count} of {expected.size} elements too far off")
    rest = excess - tolerance * np.abs(reference) - _NOISE_FACTOR * spread(reruns.far)[0]
    if (hidden := _beside_large_values(np.maximum(rest, 0), reference)) > tolerance:
        problem = f"has a relative error of {hidden:.2g} apart from its large values"
        return Verdict(max(error, hidden), floor, f"{problem}, over {tolerance:.0e}", is_small=True)
    return Verdict(error, floor)


def _length(values: NDArray[Any]) -> float:
    """`np.linalg.norm` wakes the threads of BLAS, which spin on cores that other checks need."""
    return math.sqrt(np.square(values).sum())


def _beside_large_values(errors: NDArray[Any], reference: NDArray[Any]) -> float:
    """Relative to the small values alone, since those of a mask can have any size."""
    small = reference[np.abs(reference) <= 1]
    scale = math.sqrt(np.mean(small**2)) if small.size else 1.0
    return _length(errors) / math.sqrt(small.size or 1) / max(scale, _FINEST_SCALE)
