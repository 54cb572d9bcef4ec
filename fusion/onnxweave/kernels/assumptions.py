"""A region as it is when its sizes meet some condition, which makes its kernels simpler."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from onnxweave import sizes
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.region import Region
from onnxweave.sizes import Expr, Size, equal, less, product, substitute


@dataclass(frozen=True)
class Assumption:
    """`region` as it is when `condition` holds. `defined` gives the symbols that are new in it."""

    region: Region
    condition: Size = 1
    defined: Mapping[Expr, Size] = field(default_factory=dict)

    def outside(self, size: Size) -> Size:
        """Without the new symbols."""
        return substitute(size, self.defined) if self.defined else size

    def rewritten(self, rewrites: Mapping[Expr, Size], condition: Size) -> Assumption:
        region = self.region.map_sizes(lambda size: substitute(size, rewrites))
        return Assumption(region, self.condition * condition, self.defined)

    def defining(self, name: Expr, size: Size, typical: int | None = None) -> Assumption:
        value = self.region.at_typical(size) if typical is None else typical
        region = replace(self.region, typical={**self.region.typical, name: value})
        return Assumption(region, self.condition, {**self.defined, name: self.outside(size)})


def broadcast_as_typical(assumption: Assumption) -> Assumption:
    """Assumes that an axis is broadcast only if it is at the typical sizes."""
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


def divisible(assumption: Assumption) -> Assumption:
    """Assumes that every innermost size is a whole number of vectors."""
    region = assumption.region
    widths: dict[Expr, int] = {}
    for number, tensor in enumerate(region.tensors):
        if (
            tensor.shape[-1:] == (1,)
            and number >= region.input_count
            and number not in region.outputs
        ):
            continue  # A row's statistic, which never gets to memory.
        last = next((extent for extent in reversed(tensor.shape) if extent != 1), 1)
        if isinstance(last, Expr) and _can_rewrite(last, 1):
            width = min(WIDEST_ACCESS // item_bytes(tensor.dtype), 8)
            widths[last] = max(widths.get(last, 1), width)
    rewrites: dict[Expr, Size] = {}
    for size, width in widths.items():
        vectors = sizes.symbol(f"{size}_vectors")
        assumption = assumption.defining(vectors, size // width, -(-region.typical[size] // width))
        rewrites[size] = vectors * width
    return assumption.rewritten(rewrites, product(equal(s % n, 0) for s, n in widths.items()))


def spread_as_typical(assumption: Assumption) -> Assumption:
    """Assumes that rows are spread over several blocks only if they are at the typical sizes."""
    for part in assumption.region.parts:
        if part.spread and isinstance(chunks := part.spread.chunks, Expr):
            if assumption.region.at_typical(chunks) == 1:
                assumption = assumption.rewritten({chunks: 1}, equal(chunks, 1))
            else:
                further = sizes.symbol(f"{chunks}_further")
                assumption = assumption.defining(further, chunks - 2)
                assumption = assumption.rewritten({chunks: further + 2}, less(1, chunks))
    return assumption
