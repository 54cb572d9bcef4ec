"""The kernels of a region: fast ones that assume something of the sizes, then one that does not."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from onnxweave import sizes
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.generate import Source, Style, generate
from onnxweave.kernels.lower import lower_region
from onnxweave.kernels.region import Region
from onnxweave.sizes import Expr, Size, equal, less, product, substitute

# Tensors with fewer elements take 32-bit indices, with room for the threads past the last element.
NARROW_LIMIT = 2**31 - 2**16


@dataclass(frozen=True)
class Variant:
    """Independent kernels for one launch, right if `condition` holds and `alignment` is met."""

    sources: tuple[Source, ...]
    condition: Size
    alignment: int


@dataclass(frozen=True)
class _Assumption:
    """`region` as it is when `condition` holds. `defined` gives the symbols that are new in it."""

    region: Region
    condition: Size
    defined: Mapping[Expr, Size]

    def rewritten(self, rewrites: Mapping[Expr, Size], condition: Size) -> _Assumption:
        region = self.region.map_sizes(lambda size: substitute(size, rewrites))
        return _Assumption(region, self.condition * condition, self.defined)


def variants(region: Region) -> list[list[Variant]]:
    """For each launch of the region, its variants: best first, and the last for every input."""
    as_typical, bits = _broadcast_as_typical(region), _typical_bits(region)
    found = [
        _launches(_divisible(as_typical), Style(bits, WIDEST_ACCESS, True, may_be_thin=True)),
        _launches(as_typical, Style(bits, WIDEST_ACCESS)),
        _launches(_Assumption(region, 1, {}), Style(32 if _is_narrow(region) == 1 else 64, 1)),
    ]
    if region.typical and region.has_products:
        found.insert(1, _launches(as_typical, Style(bits, WIDEST_ACCESS, may_be_thin=True)))
    return [_distinct(launch) for launch in zip(*found, strict=True)]


def best_case(region: Region) -> Region:
    """As its first variant sees it."""
    return _divisible(_broadcast_as_typical(region)).region


def _distinct(candidates: Sequence[Variant]) -> list[Variant]:
    """Of two variants with the same code, the later assumes less."""
    by_code = {tuple(source.text for source in variant.sources): variant for variant in candidates}
    return [variant for variant in candidates if any(variant is kept for kept in by_code.values())]


def _launches(assumption: _Assumption, style: Style) -> Iterator[Variant]:
    def outside(size: Size) -> Size:
        return substitute(size, assumption.defined)

    region = assumption.region
    narrow = _is_narrow(region) if style.index_bits == 32 else 1
    for nests in lower_region(region):
        sources = [generate(nest, style, region.at_typical) for nest in nests]
        condition = assumption.condition * narrow * product({s.condition: 0 for s in sources})
        yield Variant(
            tuple(
                replace(
                    s,
                    blocks=outside(s.blocks),
                    work=s.work.map_sizes(outside),
                    scalars=tuple((outside(v), b) for v, b in s.scalars),
                )
                for s in sources
            ),
            outside(condition),
            style.alignment,
        )


def _is_narrow(region: Region) -> Size:
    partial_sums = (
        part.chunks * region.steps[part.product].operator.outputs[0].count
        for part in region.parts
        if part.product is not None
    )
    counts = dict.fromkeys((*(tensor.count for tensor in region.tensors), *partial_sums))
    return product(less(count, NARROW_LIMIT) for count in counts)


def _typical_bits(region: Region) -> int:
    return 32 if region.at_typical(_is_narrow(region)) else 64


def _broadcast_as_typical(region: Region) -> _Assumption:
    """Assumes that an axis is broadcast only if it is at the typical sizes."""
    assumption = _Assumption(region, 1, {})
    while rewrite := next(_open_broadcasts(assumption.region), None):
        assumption = assumption.rewritten(dict([rewrite]), equal(*rewrite))
    return assumption


def _open_broadcasts(region: Region) -> Iterator[tuple[Expr, Size]]:
    for step in region.steps:
        for source, target in step.operator.broadcasts():
            for extent, full in zip(reversed(source), reversed(target), strict=False):
                if extent == full or isinstance(extent, int):
                    continue
                stretched = region.at_typical(extent) == 1 != region.at_typical(full)
                for old, new in [(extent, 1)] if stretched else [(extent, full), (full, extent)]:
                    if isinstance(old, Expr) and _can_rewrite(old, new):
                        yield old, new


def _can_rewrite(old: Expr, new: Size) -> bool:
    atom = sizes.as_atom(old)
    return atom is not None and atom.op == "symbol" and substitute(new, {old: 0}) == new


def _divisible(assumption: _Assumption) -> _Assumption:
    """Assumes that every innermost size is a whole number of vectors."""
    region = assumption.region
    widths: dict[Expr, int] = {}
    for tensor in region.tensors:
        last = next((extent for extent in reversed(tensor.shape) if extent != 1), 1)
        if isinstance(last, Expr) and _can_rewrite(last, 1):
            width = min(WIDEST_ACCESS // item_bytes(tensor.dtype), 8)
            widths[last] = max(widths.get(last, 1), width)
    vectors = {size: sizes.symbol(f"{size}_vectors") for size in widths}
    typical = {vectors[s]: -(-region.typical[s] // width) for s, width in widths.items()}
    return _Assumption(
        replace(region, typical={**region.typical, **typical}),
        assumption.condition,
        {vectors[size]: size // width for size, width in widths.items()},
    ).rewritten(
        {size: vectors[size] * width for size, width in widths.items()},
        product(equal(size % width, 0) for size, width in widths.items()),
    )
