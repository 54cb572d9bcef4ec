"""Spreads a few long rows over many blocks: one launch reduces chunks, the next their results.

Atomics would need one launch less, but their sums would change from run to run.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from onnx_ir import DataType

from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.indexing import offset_of
from onnxweave.kernels.loops import (
    Apply,
    Axis,
    Choose,
    Let,
    Literal,
    Load,
    Nest,
    Reduce,
    Store,
    Value,
)
from onnxweave.sizes import ceil_div, less, loop_index, product

_CHUNK = 4096  # Elements: 256 threads with four vectors each.
_ENOUGH_BLOCKS = 512
_FEWEST_CHUNKS = 8  # Below this, a second launch costs more than it gains.
_ALIGNED = 16  # Chunks begin at multiples of this, so that any vector is aligned.


def chunk_count(rows: int, length: int) -> int:
    chunks = min(length // _CHUNK, _ENOUGH_BLOCKS // max(rows, 1))
    return chunks if chunks >= _FEWEST_CHUNKS else 1


def spread(nest: Nest, chunks: int, scratch: Iterator[int]) -> tuple[Nest, Nest]:
    """`scratch` numbers the tensors between the two. No reduction may depend on another."""
    assert nest.column is not None and not nest.stores
    column, length = nest.column.variable, nest.column.extent
    size = ceil_div(length, chunks * _ALIGNED) * _ALIGNED
    chunk, within = (
        Axis(loop_index("chunk", chunks), chunks),
        Axis(loop_index("within", size), size),
    )
    position = chunk.variable * size + within.variable
    axes = (*nest.axes, chunk)
    offset = offset_of([axis.variable for axis in axes], [axis.extent for axis in axes])
    stores = []
    done: dict[Value, Value] = {}
    for value in nest.values():
        if isinstance(value, Reduce) and value.variable == column:
            dtype, tensor = DataType.FLOAT if value.dtype in HALVES else value.dtype, next(scratch)
            body = Let(dtype, column, position, value.body)
            padded = Choose(dtype, less(position, length), body, Literal(dtype, value.identity))
            stores.append(
                Store(
                    tensor,
                    offset,
                    replace(value, dtype=dtype, variable=within.variable, extent=size, body=padded),
                )
            )
            done[value] = replace(
                value,
                variable=chunk.variable,
                extent=chunks,
                body=Load(dtype, tensor, offset, product(axis.extent for axis in axes)),
            )
    first = Nest(
        (chunk, *nest.axes) if nest.strided else axes, (), within, tuple(stores), nest.strided
    )
    last = tuple(replace(store, value=_with(store.value, done)) for store in nest.row_stores)
    return first, Nest(nest.axes, (), chunk, last)


def _with(value: Value, done: dict[Value, Value]) -> Value:
    """Only arithmetic lies between a row's reduction and its store."""
    if value not in done and isinstance(value, Apply):
        done[value] = replace(value, arguments=tuple(_with(a, done) for a in value.arguments))
    return done.get(value, value)
