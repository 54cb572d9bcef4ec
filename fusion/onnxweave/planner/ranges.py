"""The sizes at which a call takes our kernels, as a range for each size of its products.

The time model is no polynomial, so a run cannot evaluate it. It is asked here at many sizes.
"""

from __future__ import annotations

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.planner.regions import Site
from onnxweave.planner.times import products_of, variant_taken
from onnxweave.sizes import Expr, Size

_POWERS = 16  # Sizes are tried up to 2 to this power.
_MOST_PROBES = 1500
_VECTOR = 8

Ranges = Sequence[tuple[int, int]]


def varying_sizes(site: Site) -> list[Size]:
    """In the region's symbols. Depths come first, so that a cache gets as long as it can."""
    problems = [product.problem for product in products_of(site)]
    found = (getattr(p, name) for name in ("depth", "columns", "rows", "batch") for p in problems)
    return [size for size in dict.fromkeys(found) if not isinstance(size, int)]


def winning_ranges(site: Site, facts: Facts, wins: Callable[[Case], bool]) -> Ranges:
    """They start at the typical sizes, and grow while no size that is tried within them loses."""
    varying, wins = varying_sizes(site), functools.cache(wins)
    probes = [(list(map(site.evaluator(case), varying)), case) for case in probes_of(site, facts)]
    ranges = [(size, size) for size in map(site.region.at_typical, varying)]

    def grow(axis: int, ends: Sequence[int]) -> None:
        for end in ends:
            tried = [*ranges]
            tried[axis] = min(ranges[axis][0], end), max(ranges[axis][1], end)
            if not all(
                wins(case)
                for point, case in probes
                if point[axis] == end
                and all(low <= n <= high for n, (low, high) in zip(point, tried, strict=True))
            ):
                return
            ranges[axis] = tried[axis]

    for axis, (typical, _) in enumerate(list(ranges)):
        tried = sorted({point[axis] for point, _ in probes})
        grow(axis, [size for size in tried if size > typical])
        grow(axis, [size for size in reversed(tried) if size < typical])
    return ranges


def within(site: Site, ranges: Ranges) -> Size:
    """The condition, on the graph's sizes."""
    return sizes.product(
        (sizes.less(low - 1, size) if low > 1 else 1) * sizes.less(size, high + 1)
        for own, (low, high) in zip(varying_sizes(site), ranges, strict=True)
        for size in [sizes.substitute(own, site.sizes)]
    )


def near_typical(site: Site) -> Site:
    """With only the variants for sizes like the typical ones. Another branch does the rest."""
    changes: Sequence[Callable[[int], int]] = (int, lambda n: n + 1, lambda n: n + -n % _VECTOR)
    typical = site.region.typical
    near = [
        sizes.Evaluator({s: change(n) if n > 1 else n for s, n in typical.items()})
        for change in changes
    ]
    launches = [
        [v for v in variants if any(variant_taken(variants, size) is v for size in near)]
        for variants in site.launches
    ]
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
        yield Case({}, values)
