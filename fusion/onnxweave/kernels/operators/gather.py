"""Operators that read at indices which are data.

A kernel cannot fail. So an index out of range reads nothing outside the tensor and gives 0, as
Gather does on ORT's CUDA provider. The launch plan refuses those that follow from the sizes.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.indexing import fresh_index, replaced
from onnxweave.kernels.loops import Index, Literal, Lookup, SizeValue, TensorType, Value, compute
from onnxweave.kernels.operators.base import IndexRange, Operator, Read
from onnxweave.sizes import Size, equal, less, maximum, product


def look_up(
    read: Read, source: int, shape: Sequence[Size], index: Index, positions: Mapping[int, Value]
) -> Value:
    """An element of input `source`, with `positions` in place of those axes of `index`."""
    bindings = []
    for axis, position in positions.items():
        extent = shape[axis]
        if (
            isinstance(position, Literal)
            and isinstance(extent, int)
            and -extent <= position.number < extent
        ):
            index = replaced(index, axis, int(position.number) % extent)
        else:
            variable = fresh_index(index, extent)
            index = replaced(index, axis, variable)
            bindings.append((variable, SizeValue(DataType.INT64, extent), position))
    value = read(source, index)
    for variable, limit, position in bindings:
        wrapped = compute("{1} < 0 ? {1} + {0} : {1}", limit, position)
        valid = compute("u64({0}) < u64({1})", wrapped, limit, dtype=DataType.BOOL)
        found = Lookup(value.dtype, variable, compute("{1} ? {0} : 0", wrapped, valid), value)
        value = compute("{1} ? {0} : {T}(0)", found, valid)
    return value


class _Gathering(Operator):
    def indexed_axes(self) -> Sequence[int]:
        return [self.axis()]

    def requirements(self) -> Iterator[tuple[Size, str]]:
        rows = product(self.x.shape[axis] for axis in self.indexed_axes())
        yield maximum(less(0, rows), equal(product(self.shape), 0)), "it indexes an empty axis"

    def index_ranges(self) -> Iterator[IndexRange]:
        axes = self.indexed_axes()
        for number, rows in enumerate(self.x.shape[axis] for axis in axes):
            yield IndexRange(1, rows, -rows, rows, number if len(axes) > 1 else None)

    def cost(self) -> Size:
        return 4


class Gather(_Gathering):
    def infer(self) -> Sequence[TensorType]:
        axis, shape = self.axis(), self.x.shape
        return self.like_input([*shape[:axis], *self.operand(1).shape, *shape[axis + 1 :]])

    def element(self, read: Read, index: Index, output: int) -> Value:
        axis = self.axis()
        end = axis + len(self.operand(1).shape)
        return look_up(
            read,
            0,
            self.x.shape,
            (*index[:axis], 0, *index[end:]),
            {axis: read(1, index[axis:end])},
        )


class GatherElements(_Gathering):
    def infer(self) -> Sequence[TensorType]:
        if len(self.operand(1).shape) != len(self.x.shape):
            raise Unsupported("its inputs differ in rank")
        return self.like_input(self.operand(1).shape)

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield from super().requirements()
        for axis, (wanted, extent) in enumerate(zip(self.shape, self.x.shape, strict=True)):
            if axis != self.axis():
                yield 1 - less(extent, wanted), "its indices are larger than its data"

    def element(self, read: Read, index: Index, output: int) -> Value:
        return look_up(read, 0, self.x.shape, index, {self.axis(): read(1, index)})


class GatherND(_Gathering):
    def indexed_axes(self) -> Sequence[int]:
        batch, (depth,) = self.attributes.get("batch_dims", 0), self.operand(1).shape[-1:] or (0,)
        if not isinstance(depth, int) or not 0 < depth <= len(self.x.shape) - batch:
            raise Unsupported("the length of its index tuples is not a constant that fits its data")
        return range(batch, batch + depth)

    def infer(self) -> Sequence[TensorType]:
        return self.like_input(
            [*self.operand(1).shape[:-1], *self.x.shape[self.indexed_axes()[-1] + 1 :]]
        )

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield from super().requirements()
        for axis in range(self.indexed_axes()[0]):
            yield (
                equal(self.x.shape[axis], self.shape[axis]),
                "its inputs differ in their batch axes",
            )

    def element(self, read: Read, index: Index, output: int) -> Value:
        axes, lead = self.indexed_axes(), len(self.operand(1).shape) - 1
        positions = {axis: read(1, (*index[:lead], n)) for n, axis in enumerate(axes)}
        return look_up(
            read, 0, self.x.shape, (*index[: axes[0]], *[0] * len(axes), *index[lead:]), positions
        )
