"""A group's inputs at the sizes that take its kernels down their other paths."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxweave import sizes
from onnxweave.analysis.facts import Facts
from onnxweave.build.compiled import BuiltCall
from onnxweave.kernels.region import Region
from onnxweave.sizes import Expr
from onnxweave.verification.samples import Feeds

_VECTOR = 8  # The most elements in one access.
# One element or one vector more than a whole number of blocks, or of tiles.
_LONG, _LONG_PRODUCT = (1025, 1026, 1028, 1032), 257
_ODD_VECTORS = (12, 24)  # Three of them, in fp32 and in the half types.
_FEW = 3
_MOST_ELEMENTS = 1 << 20
_MOST_AXES = 6


def at_other_sizes(
    call: BuiltCall, facts: Facts, plain: Feeds, harsh: Sequence[Feeds]
) -> Iterator[tuple[str, Feeds, Feeds]]:
    """Each with values drawn from `plain`, and from `harsh`. The call takes all of these sizes."""
    shapes = [facts.types[value].shape for value in call.inputs]
    symbols = [s for shape in shapes for size in shape for s in sizes.symbols_in(size)]
    typical = {symbol: facts.at_typical(symbol) for symbol in symbols}
    seen, rng = [[array.shape for array in plain.values()]], np.random.default_rng(0)

    def drawn(sources: Sequence[Feeds], wanted: Sequence[tuple[int, ...]]) -> Feeds:
        return {
            name: sources[0][name]
            if shape == plain[name].shape
            else rng.choice(np.concatenate([feeds[name].ravel() for feeds in sources]), shape)
            for name, shape in zip(plain, wanted, strict=True)
        }

    for kind, values in _choices(typical, [site.region for site in call.sites]):
        wanted = [tuple(sizes.evaluate(size, values) for size in shape) for shape in shapes]
        if wanted not in seen and _fits(call, wanted) and all(a.size for a in plain.values()):
            seen.append(wanted)
            yield kind, drawn([plain], wanted), drawn(harsh or [plain], wanted)


def _choices(
    typical: Mapping[Expr, int], regions: Sequence[Region]
) -> Iterator[tuple[str, dict[Expr, int]]]:
    """Sizes that are typically equal change together, unless one is to be broadcast."""
    has_products = any(region.has_products for region in regions)
    yield "the planned sizes", dict(typical)
    whole = {s: n if n == 1 else -(-n // _VECTOR) * _VECTOR for s, n in typical.items()}
    yield "whole vectors", whole
    larger = _VECTOR if set(typical.values()) == {1} else _FEW  # Such as a batch.
    yield "whole vectors", {s: larger if n == 1 else min(n, 2 * _VECTOR) for s, n in whole.items()}
    if any(p.rows and isinstance(p.rows.length, Expr) for r in regions for p in r.parts):
        for length in _ODD_VECTORS:
            yield "whole vectors", {s: 1 if n == 1 else length for s, n in typical.items()}
    few = dict.fromkeys(typical, _FEW)
    for size in sorted({*typical.values()})[:_MOST_AXES]:
        for length in (_LONG_PRODUCT,) if has_products else _LONG:
            long = {symbol: length for symbol in typical if typical[symbol] == size}
            yield "a long axis", {**{s: min(n, _FEW) for s, n in typical.items()}, **long}
    for symbol in list(typical)[:_MOST_AXES]:
        yield "an axis of size 1", {**few, symbol: 1}


def _fits(call: BuiltCall, shapes: list[tuple[int, ...]]) -> bool:
    if any(size < 1 for shape in shapes for size in shape):
        return False
    values = {
        symbol: size
        for tensor, shape in zip(call.plan.inputs, shapes, strict=True)
        for symbol, size in zip(tensor.shape, shape, strict=True)
        if isinstance(symbol, Expr)
    }
    counts = [kind.count for kind in call.types.values()]
    return all(sizes.evaluate(check.condition, values) for check in call.plan.checks) and all(
        isinstance(count, int) or sizes.evaluate(count, values) <= _MOST_ELEMENTS
        for count in counts
    )
