"""One part of a region to a loop nest: each output element is traced back to the inputs."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from onnxweave.kernels.assumptions import Assumption, broadcast_as_typical
from onnxweave.kernels.chunking import ALIGNED, Chunking, may_spread
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.indexing import column_index, index_in_row, offset_of, split_index
from onnxweave.kernels.loops import Axis, Nest, Shape, Store
from onnxweave.kernels.matrix.lower import lower_product, lower_remainder
from onnxweave.kernels.matrix.nests import MatrixNest
from onnxweave.kernels.region import Part, Region, Spread
from onnxweave.kernels.spread import spread, stages
from onnxweave.kernels.trace import Tracer
from onnxweave.sizes import Expr, Size, loop_index, product, symbol


def with_spreads(region: Region) -> Assumption:
    """With the chunks of each part whose rows are spread at some sizes, as symbols of their own.

    All variants start from this, so any variant of a launch can follow any of the one before.
    """
    assumption, parts = Assumption(region), list(region.parts)

    def named(name: str, size: Size) -> Size:
        nonlocal assumption
        if isinstance(size, int):
            return size
        assumption = assumption.defining(symbol(name), size)
        return symbol(name)

    for number, nest, how in _spreadable(region):
        chunks, units = named(f"chunks{number}", how.chunks), named(f"units{number}", how.units)
        found = Spread(chunks, units * ALIGNED, tuple(stages(nest).values()))
        parts[number] = replace(parts[number], spread=found)
    return replace(assumption, region=replace(assumption.region, parts=tuple(parts)))


def spread_choices(region: Region) -> list[Expr]:
    """The conditions by which a run spreads rows. The kernels are right either way."""
    return [how.is_spread for *_, how in _spreadable(region) if isinstance(how.is_spread, Expr)]


def _spreadable(region: Region) -> Iterator[tuple[int, Nest, Chunking]]:
    if not any(part.rows and may_spread(part.rows) for part in region.parts):
        return
    for number, usual in enumerate(broadcast_as_typical(Assumption(region)).region.parts):
        if usual.rows and may_spread(usual.rows):
            nest = lower(region, region.parts[number])
            if stages(nest) and (how := Chunking.of(nest, region)).chunks != 1:
                yield number, nest, how


def lower_region(region: Region) -> list[list[Nest | MatrixNest]]:
    """The independent nests of each launch. There is more than one launch if any sum is spread."""
    scratch = itertools.count(len(region.tensors))
    by_part = [_lower_part(region, part, scratch) for part in region.parts]
    return [
        [nests[-left] for nests in by_part if len(nests) >= left]
        for left in range(max(map(len, by_part)), 0, -1)
    ]


def _lower_part(region: Region, part: Part, scratch: Iterator[int]) -> Sequence[Nest | MatrixNest]:
    if part.product is not None:
        return [lower_product(region, part)]
    nest = lower_remainder(region, part) if part.routes else lower(region, part)
    if part.spread is None:
        return [nest]
    tensors = [next(scratch) for _ in part.spread.stages]
    return spread(nest, part.spread, tensors) if nest.column and part.spread.chunks != 1 else [nest]


def scratch_bytes(region: Region) -> list[Size]:
    """The size of each tensor that passes from one launch to a later one."""
    base = with_spreads(region)
    if not any(part.spread for part in base.region.parts):
        return []
    found = {
        store.tensor: product(axis.extent for axis in nest.axes) * item_bytes(store.value.dtype)
        for nests in lower_region(base.region)[:-1]
        for nest in nests
        if isinstance(nest, Nest)
        for store in nest.row_stores
    }
    return [base.outside(found[tensor]) for tensor in sorted(found)]


def lower(region: Region, part: Part) -> Nest:
    tracer = Tracer(region)
    store, rows = partial(_store, region, tracer), part.rows
    if rows is None or isinstance(column := column_index(rows.length), int):
        axes = _axes(max((region.tensors[tensor].shape for tensor in part.outputs), key=len))
        return Nest(
            axes, tuple(store(tensor, axes) for tensor in part.outputs), setting=part.setting
        )
    outer, inner = _axes((rows.outer,), "outer"), _axes((rows.inner,), "inner")
    along = Axis(column, rows.length)

    def store_row(tensor: int) -> Store:
        if not rows.scattered:
            return store(tensor, (*outer, along, *inner))
        point = tuple(side[0].variable if side else 0 for side in (outer, (along,), inner))
        index = index_in_row(rows, point, shape := region.tensors[tensor].shape)
        return Store(tensor, offset_of(index, shape), tracer.element(tensor, index))

    whole = [t for t in part.outputs if region.tensors[t].count == product(rows.shape)]
    return Nest(
        axes=(*outer, *inner),
        stores=tuple(map(store_row, whole)),
        column=along,
        row_stores=tuple(store(t, (*outer, *inner)) for t in part.outputs if t not in whole),
        strided=bool(inner),
        setting=part.setting,
        run=rows.scattered[-1] if rows.scattered and not inner else None,
    )


def _axes(shape: Shape, name: str = "i") -> tuple[Axis, ...]:
    return tuple(Axis(loop_index(f"{name}{n}", e), e) for n, e in enumerate(shape) if e != 1)


def _store(region: Region, tracer: Tracer, tensor: int, axes: Sequence[Axis]) -> Store:
    shape = tuple(axis.extent for axis in axes)
    point = tuple(axis.variable for axis in axes)
    index = split_index(point, shape, region.tensors[tensor].shape)
    return Store(tensor, offset_of(point, shape), tracer.element(tensor, index))
