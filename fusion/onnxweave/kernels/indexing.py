"""Moving between an element's index in a shape and its offset in memory."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from onnxweave.kernels.loops import Index, Rows, Shape
from onnxweave.sizes import (
    Expr,
    Size,
    equal,
    exact_quotient,
    expand_remainders,
    indices,
    is_nonnegative,
    loop_index,
    maximum,
    minimum,
    product,
    promised,
)


def offset_of(index: Sequence[Size], shape: Sequence[Size]) -> Size:
    offset: Size = 0
    for position, extent in zip(index, shape, strict=True):
        offset = offset * extent + position
    closed = expand_remainders(offset)
    return closed if is_nonnegative(closed) else offset


def index_of(offset: Size, shape: Sequence[Size]) -> Index:
    index: list[Size] = [0] * len(shape)
    axes = [axis for axis, extent in enumerate(shape) if extent != 1]
    for axis in reversed(axes[1:]):
        offset, index[axis] = offset // shape[axis], offset % shape[axis]
    if axes:
        index[axes[0]] = offset
    return tuple(index)


def reshape_index(index: Index, shape: Shape, target: Shape) -> Index:
    """The index in `target` of the element that has `index` in `shape`."""
    result: list[Size] = []
    for ours, theirs in _matching_runs(shape, target):
        result += index_of(offset_of(index[ours], shape[ours]), target[theirs])
    return tuple(result)


def split_index(index: Index, shape: Shape, target: Shape) -> Index:
    """As `reshape_index`, where `shape` may cut an axis of `target` into groups.

    The group then stays apart from the place within it, so a later Reshape can find it again.
    """
    for axis, extent in enumerate(target if shape else ()):
        groups = exact_quotient(shape[0], product(target[:axis]))
        width = groups and exact_quotient(extent, groups)
        if groups and width and 1 not in (groups, width):
            cut = reshape_index(index, shape, (*target[:axis], groups, width, *target[axis + 1 :]))
            return (*cut[:axis], cut[axis] * width + cut[axis + 1], *cut[axis + 2 :])
    return reshape_index(index, shape, target)


def _matching_runs(shape: Shape, target: Shape) -> Iterator[tuple[slice, slice]]:
    """Runs of axes with equal products. Treating each apart saves divisions."""
    ends = {product(target[:end]): end for end in range(len(target) + 1)}
    ours = theirs = 0
    for end in range(1, len(shape)):
        match = ends.get(product(shape[:end]), 0)
        if match > theirs:
            yield slice(ours, end), slice(theirs, match)
            ours, theirs = end, match
    yield slice(ours, None), slice(theirs, None)


def broadcast_index(index: Index, shape: Shape, source: Shape) -> Index:
    """The index in `source`, which is broadcast to `shape`."""
    lead = len(shape) - len(source)
    return tuple(
        position if extent == full else position * (1 - equal(extent, 1))
        for position, full, extent in zip(index[lead:], shape[lead:], source, strict=True)
    )


def replaced(items: Sequence[Size], axis: int, item: Size) -> tuple[Size, ...]:
    return (*items[:axis], item, *items[axis + 1 :])


def clamped(position: Size, extent: Size) -> Size:
    """The nearest position in an axis that is not empty."""
    return promised(minimum(maximum(position, 0), extent - 1))


def column_index(length: Size) -> Size:
    """The position in a row. Every reduction of a kernel uses it, so they share their loads."""
    return 0 if length == 1 else loop_index("column", length)


def index_in_row(rows: Rows, point: Index, shape: Shape) -> Index:
    """The index in `shape` of the element at `point`, which is an index in `rows.shape`."""
    if not rows.scattered:
        return split_index(point, rows.shape, shape)
    kept, reduced = (index_of(point[side], rows.scattered[side::2]) for side in (0, 1))
    by_turns = itertools.chain.from_iterable(zip(kept, reduced, strict=True))
    return reshape_index((*by_turns, point[2]), (*rows.scattered, rows.inner), shape)


def row_of(rows: Rows, index: Index, shape: Shape) -> tuple[Size, Size]:
    """The outer and the inner position of the row that an element of `shape` lies in."""
    runs = rows.scattered or (rows.outer, rows.length)
    *before, inner = reshape_index(index, shape, (*runs, rows.inner))
    return offset_of(before[::2], runs[::2]), inner


def fresh_index(index: Sequence[Size], extent: Size) -> Expr:
    """A loop index that `index` does not use."""
    taken = frozenset().union(*map(indices, index))
    return loop_index(next(n for k in itertools.count() if (n := f"j{k}") not in taken), extent)
