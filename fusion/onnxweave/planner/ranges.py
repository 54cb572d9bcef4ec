"""The sizes at which a call takes our kernels, as ranges for the sizes of its main operators.

The time model is no polynomial, so a run cannot evaluate it. It is asked here at many sizes.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.forecast.rows import LONGEST_OF_A_WARP
from onnxweave.kernels.loops import Rows
from onnxweave.kernels.operators.reductions import Softmax
from onnxweave.kernels.variants import Variant
from onnxweave.planner.regions import Site
from onnxweave.planner.times import products_of, variant_taken
from onnxweave.sizes import Expr, Size

_POWERS = 16  # Sizes are tried up to 2 to this power.
_MOST_PROBES = 1500
_VECTOR = 8

Box = tuple[tuple[int, int], ...]  # The least and the most of each varying size.
Ranges = Sequence[Box]


def varying_sizes(site: Site) -> list[Size]:
    """In the region's symbols. Depths come first, so that a cache gets as long as it can."""
    problems = [product.problem for product in products_of(site)]
    found = (getattr(p, name) for name in ("depth", "columns", "rows", "batch") for p in problems)
    rows = (size for one in long_softmaxes(site).values() for size in (one.length, one.outer))
    return [size for size in dict.fromkeys((*found, *rows)) if not isinstance(size, int)]


def long_softmaxes(site: Site) -> dict[ir.Node, Rows]:
    """Those of a site without products. For many such rows, ORT's kernel can be the better one."""
    return {
        node: rows
        for node, step in zip(site.group.nodes, site.region.steps, strict=False)
        if isinstance(step.operator, Softmax) and (rows := step.operator.rows)
        if site.region.at_typical(rows.length) > LONGEST_OF_A_WARP and not products_of(site)
    }


def nearest(site: Site, facts: Facts, is_wanted: Callable[[Case], bool]) -> Case | None:
    """Of the sizes that are tried, to the typical ones."""

    def distance(case: Case) -> float:
        pairs = ((case.values[symbol], size) for symbol, size in facts.typical.values.items())
        return sum(abs(math.log((a or 1) / (b or 1))) for a, b in pairs if a != b)

    return next(filter(is_wanted, sorted(probes_of(site, facts), key=distance)), None)


def winning_ranges(site: Site, facts: Facts, wins: Callable[[Case], bool], start: Case) -> Ranges:
    """Each grows from `start` while no size that is tried within it loses.

    What grows first leaves less room for the rest, so there is one for each of a few orders.
    """
    varying, wins = varying_sizes(site), functools.cache(wins)
    probes = [(list(map(site.evaluator(case), varying)), case) for case in probes_of(site, facts)]
    first = list(map(site.evaluator(start), varying))

    def grown(box: Box, axis: int, is_upward: bool) -> Box:
        ends = {point[axis] for point, _ in probes if (point[axis] > first[axis]) == is_upward}
        for end in sorted(ends - {first[axis]}, reverse=not is_upward):
            low, high = box[axis]
            tried = (*box[:axis], (min(low, end), max(high, end)), *box[axis + 1 :])
            new = (case for point, case in probes if point[axis] == end and _holds(tried, point))
            if not all(map(wins, new)):
                break
            box = tried
        return box

    by_axis = list(itertools.product(range(len(varying)), (True, False)))
    boxes = {
        functools.reduce(lambda box, way: grown(box, *way), order, tuple((n, n) for n in first))
        for order in (by_axis, sorted(by_axis, key=lambda way: not way[1]))
    }
    return sorted(a for a in boxes if not any(b != a and _covers(b, a) for b in boxes))


def _holds(box: Box, point: Sequence[int]) -> bool:
    return all(low <= n <= high for n, (low, high) in zip(point, box, strict=True))


def _covers(outer: Box, inner: Box) -> bool:
    return all(_holds(outer, corner) for corner in zip(*inner, strict=True))


def within(site: Site, ranges: Ranges) -> Size:
    """The condition, on the graph's sizes."""
    return _inside([sizes.substitute(size, site.sizes) for size in varying_sizes(site)], ranges)


def within_region(site: Site, ranges: Ranges) -> Size:
    return _inside(varying_sizes(site), ranges)


def _inside(varying: Sequence[Size], ranges: Ranges) -> Size:
    inside = (
        sizes.product(
            (sizes.less(low - 1, size) if low > 1 else 1) * sizes.less(size, high + 1)
            for size, (low, high) in zip(varying, box, strict=True)
        )
        for box in ranges
    )
    return functools.reduce(sizes.maximum, inside)


def near_typical(site: Site, use_tf32: bool = True) -> Site:
    """With only the variants for sizes like the typical ones, or a small batch in place of one
    row. Another branch does the rest."""
    changes: Sequence[Callable[[int], int]] = (int, lambda n: n + 1, lambda n: n + -n % _VECTOR)
    typical = site.region.typical
    near = [
        sizes.Evaluator({s: change(n) if n > 1 else n for s, n in typical.items()})
        for change in changes
    ]
    rows = {symbol for one in products_of(site) for symbol in sizes.symbols_in(one.problem.rows)}
    batch = sizes.Evaluator({s: 2 if n == 1 and s in rows else n for s, n in typical.items()})

    targets = site.region.target.gpu, *site.region.target.others
    forms = {use_tf32 and target.runs_tf32 for target in targets}

    def is_kept(variant: Variant, among: Sequence[Variant]) -> bool:
        tried = [*near, batch] if variant.alignment > 1 else near
        return any(variant_taken(among, size, tf32) is variant for size in tried for tf32 in forms)

    launches = [[v for v in variants if is_kept(v, variants)] for variants in site.launches]
    return replace(site, launches=launches)


def probes_of(site: Site, facts: Facts) -> Iterator[Case]:
    """Symbols with one name in the model change together."""
    axes: dict[object, list[Expr]] = defaultdict(list)
    for symbol in dict.fromkeys(s for size in site.sizes.values() for s in sizes.symbols_in(size)):
        value, axis = facts.origins[symbol]
        dimension = value.shape[axis] if value.is_graph_input() and value.shape else None
        label = dimension.value if isinstance(dimension, ir.SymbolicDim) else None
        axes[label, facts.at_typical(symbol)].append(symbol)
    count = min(int(_MOST_PROBES ** (1 / max(len(axes), 1))) - 2, _POWERS)
    grid = {2 ** round(_POWERS * (n / max(count, 1)) ** 1.5) for n in range(count + 1)}
    grid = {2**n for n in range(_POWERS + 1)} if count == _POWERS else grid
    choices = [sorted({*grid, facts.at_typical(symbols[0])}) for symbols in axes.values()]
    for point in itertools.islice(itertools.product(*choices), _MOST_PROBES):
        values = {s: n for symbols, n in zip(axes.values(), point, strict=True) for s in symbols}
        yield Case({}, {**facts.typical.values, **values})
