"""Sums that depend on an earlier reduction, and can still be taken chunk by chunk in its launch.

They are recognised by their terms, so a softmax or a norm that is spelled out merges as well.
"""

from __future__ import annotations

from collections.abc import Sequence

from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.loops import Apply, Count, Merge, Reduce, Value, compute

_DIFFERENCE = "subtract({0}, {1})"
_EXPONENTIAL = "exp({0})"
_QUICK_EXPONENTIAL = "__expf({0})"  # Wrong by a few millionths, which no half type shows.
_PRODUCTS = ("multiply({0}, {0})", "multiply({0}, {1})")

# A chunk that is masked throughout has a peak of minus infinity, and NaN for its own sum.
_RESCALED = "isinf({1}) && {1} < 0 ? 0 : {0} * exp({1} - {2})"
# For the sum without the peaks' own terms: a chunk's peaks belong in it, if they are not the row's.
BELOW_THE_PEAK = "{1} == {3} ? {0} : isinf({1}) && {1} < 0 ? 0 : ({0} + {2}) * exp({1} - {3})"
_RECENTRED = "{0} + {2} * ({1} - {3}) * ({1} - {3})"


def difference(x: Value, centre: Value) -> Value:
    return compute(_DIFFERENCE, x, centre)


def exponential(x: Value, peak: Value, may_be_quick: bool = False) -> Value:
    return compute(_QUICK_EXPONENTIAL if may_be_quick else _EXPONENTIAL, difference(x, peak))


def around(
    anchor: Value, template: str, own: Sequence[Value] = (), whole: Sequence[Value] = ()
) -> Merge | None:
    """`anchor` leads both lists. There is nothing to merge if the rows have one element."""
    if not isinstance(anchor, Reduce):
        return None
    return Merge(anchor, template, (anchor, *own), (anchor, *whole))


def of_sum(term: Value) -> Merge | None:
    """For exp(x - max(x)), and for the square of x - mean(x)."""
    if not isinstance(term, Apply) or term.dtype not in FLOATS or len(set(term.arguments)) != 1:
        return None
    inner = term.arguments[0]
    if not isinstance(inner, Apply) or inner.template != _DIFFERENCE:
        return None
    match inner.arguments:
        case x, Reduce(combine="larger") as peak if peak.body is x:
            return (
                around(peak, _RESCALED)
                if term.template in (_EXPONENTIAL, _QUICK_EXPONENTIAL)
                else None
            )
        case x, Apply(arguments=(Reduce() as total, Count() as count)) as mean if total.body is x:
            if term.template in _PRODUCTS:
                return Merge(total, _RECENTRED, (mean, count), (mean,))
    return None
