"""The kernels of a region: fast ones that assume something of the sizes, then one that does not."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from onnxweave.cost.work import Unit
from onnxweave.kernels.assumptions import (
    Assumption,
    broadcast_as_typical,
    divisible,
    spread_as_typical,
)
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.generate import Source, Style, generate
from onnxweave.kernels.lower import lower_region, with_spreads
from onnxweave.kernels.region import Region
from onnxweave.kernels.spread import Regrouped
from onnxweave.sizes import Expr, Size, atoms, less, product

# Tensors with fewer elements take 32-bit indices, with room for the threads past the last element.
NARROW_LIMIT = 2**31 - 2**16


@dataclass(frozen=True)
class Variant:
    """Independent kernels for one launch, right if `condition` holds and `alignment` is met."""

    sources: tuple[Source, ...]
    condition: Size
    alignment: int

    @property
    def needs_tf32(self) -> bool:
        return any(source.work.unit is Unit.TF32 for source in self.sources)

    @property
    def tight(self) -> Variant | None:
        """The same code for a GPU with little shared memory, if this asks for more."""
        if not any(source.tight for source in self.sources):
            return None
        return replace(self, sources=tuple(source.tight or source for source in self.sources))


def variants(region: Region) -> list[list[Variant]]:
    """For each launch of the region, its variants: best first, and the last for every input.

    Any launch but the last may have no blocks at some sizes. Variants in true fp32 follow those
    that multiply in TF32.
    """
    base = with_spreads(region)
    as_typical, bits = broadcast_as_typical(base), _typical_bits(region)
    usual = Style(bits, WIDEST_ACCESS)
    thin = replace(usual, may_be_thin=True, may_be_small=True)
    best = _best(as_typical)
    assumed = [(best, replace(thin, may_bound=True)), (as_typical, usual)]
    if region.typical and region.has_products:
        assumed[1:1] = [
            (best, replace(thin, may_bound=True, may_be_small=False)),
            (as_typical, thin),
            (as_typical, replace(thin, may_be_thin=False)),
        ]
    elif _has_scores(region):
        assumed[1:] = [(a, Style(64, WIDEST_ACCESS)) for a in (divisible(as_typical), as_typical)]
    # A second product just for misaligned tensors would double the build. The runtime copies them.
    alignment = WIDEST_ACCESS if region.has_products and not region.typical else 1
    general = _launches(_in_fp32(base), Style(32 if _is_narrow(region) == 1 else 64, alignment))
    found = [[variant] for variant in general]
    # A launch that is typically empty is not worth the time that faster variants take to compile.
    launched = _launched(base.region)
    made = [_fast(assumption, style, launched) for assumption, style in assumed]
    # At fixed sizes the general variant is fast enough to be the fp32 form.
    made += [
        _fast(_in_fp32(assumption), style, launched)
        for (assumption, style), launches in zip(assumed[-2:], made[-2:], strict=True)
        if region.typical and any(variant.needs_tf32 for variant in launches)
    ]
    for launches in reversed(made):
        for launch, variant in zip(found[::-1], launches[::-1], strict=False):
            launch.insert(0, variant)
    return list(map(_distinct, found))


def _fast(assumption: Assumption, style: Style, launched: int) -> list[Variant]:
    with suppress(Regrouped):
        return _launches(assumption, style, launched)
    return []


def _in_fp32(assumption: Assumption) -> Assumption:
    """A product's setting was measured in TF32, so it goes too."""
    if not (region := assumption.region).target.tf32:
        return assumption
    parts = (part if part.product is None else replace(part, setting={}) for part in region.parts)
    target = replace(region.target, tf32=False)
    return replace(assumption, region=replace(region, parts=tuple(parts), target=target))


def _launched(region: Region) -> int:
    """How many of its launches have blocks at the typical sizes."""
    spreads = (part.spread for part in region.parts if part.spread)
    counts = (max(how.stages) + 2 for how in spreads if region.at_typical(how.chunks) > 1)
    return max(counts, default=1)


def best_case(region: Region) -> Region:
    """As its first variant sees it."""
    return _best(broadcast_as_typical(with_spreads(region))).region


def _best(as_typical: Assumption) -> Assumption:
    return divisible(spread_as_typical(as_typical))


def _distinct(candidates: Sequence[Variant]) -> list[Variant]:
    """Of two variants with the same code, the later assumes less."""
    by_code = {tuple(source.text for source in variant.sources): variant for variant in candidates}
    return [variant for variant in candidates if any(variant is kept for kept in by_code.values())]


def _launches(assumption: Assumption, style: Style, most: int = 0) -> list[Variant]:
    """A variant of each launch, or only of the last `most`."""
    region, outside = assumption.region, functools.cache(assumption.outside)
    narrow = _is_narrow(region) if style.index_bits == 32 else 1

    def variant(sources: Sequence[Source]) -> Variant:
        condition = assumption.condition * narrow * product({s.condition: 0 for s in sources})
        placed = tuple(source.map_sizes(outside) for source in sources)
        return Variant(placed, outside(condition), style.alignment)

    return [
        variant([generate(nest, style, region.at_typical) for nest in nests])
        for nests in lower_region(region)[-most:]
    ]


def _is_narrow(region: Region) -> Size:
    counts = dict.fromkeys(tensor.count for tensor in region.tensors)
    return product(less(count, NARROW_LIMIT) for count in counts)


def _has_scores(region: Region) -> bool:
    """Whether it is like attention's, whose rows take most of the time once they are long.

    They outgrow 32 bits at lengths that people use.
    """
    found = (part.rows for part in region.parts if part.rows)
    return any(isinstance(r.length, Expr) and len([*atoms(r.outer)]) > 1 for r in found)


def _typical_bits(region: Region) -> int:
    return 32 if region.at_typical(_is_narrow(region)) else 64
