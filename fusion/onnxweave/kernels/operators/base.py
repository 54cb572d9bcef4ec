"""What the planner and the code generator need to know about an ONNX operator."""

from __future__ import annotations

import enum
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels import dtypes
from onnxweave.kernels.indexing import broadcast_index
from onnxweave.kernels.loops import Index, Rows, Shape, TensorType, Value
from onnxweave.sizes import Expr, Size, broadcast, equal, less, maximum

Read = Callable[[int, Index], Value]  # An element of the operator's n-th input.


class Kind(enum.Enum):
    VIEW = enum.auto()  # The same elements in the same order. Free in ORT.
    POINTWISE = enum.auto()  # Reads each input at the output's index, after broadcasting.
    LAYOUT = enum.auto()  # Reads its inputs at indices of its own.
    ROW = enum.auto()  # Reduces rows of its first input, with many threads to a row.
    MATRIX = enum.auto()  # Sums products of its two inputs, with many threads to a tile.


@dataclass(frozen=True)
class Operand:
    """An input. `contents` has its elements if they are known: constants, or sizes."""

    dtype: DataType
    shape: Shape
    contents: tuple[Any, ...] | None = None


@dataclass(frozen=True)
class IndexRange:
    """ORT refuses an element of input `position` below `lowest`, or from `limit` on."""

    position: int
    rows: Size  # Of the table.
    lowest: Size
    limit: Size
    component: int | None = None  # If it holds only for that place in the input's last axis.


@dataclass(frozen=True)
class Operator(ABC):
    """One node, apart from its graph. Its methods raise `Unsupported` for forms they do not cover.

    `infer` gives `outputs`; the other methods may rely on them.
    """

    name: str
    opset: int
    attributes: Mapping[str, Any]
    inputs: tuple[Operand | None, ...]
    used: tuple[bool, ...] = (True,)  # For each output, whether anything reads it.
    outputs: tuple[TensorType, ...] = ()

    kind: ClassVar[Kind] = Kind.LAYOUT
    types: ClassVar[frozenset[DataType]] = dtypes.ALL
    settings: ClassVar[Container[int]] = ()  # Inputs read while compiling, never by the kernel.

    @abstractmethod
    def infer(self) -> Sequence[TensorType]: ...

    @abstractmethod
    def element(self, read: Read, index: Index, output: int) -> Value: ...

    def requirements(self) -> Iterator[tuple[Size, str]]:
        """Conditions on the sizes without which ORT refuses to run the operator."""
        return iter(())

    def index_ranges(self) -> Iterator[IndexRange]:
        return iter(())

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        """Each shape that is broadcast, with the shape that it is broadcast to."""
        return iter(())

    def cost(self) -> Size:
        """Roughly the instructions for one element."""
        return 1

    def reads(self) -> Size:
        """How many elements of an input one output element needs."""
        return 1

    def aligned(self, position: int) -> bool:
        """Whether an element needs just the same element or row of this input, once broadcast."""
        return self.kind is not Kind.LAYOUT

    @property
    def rows(self) -> Rows | None:
        return None

    def rows_of(self, output: int, usual: Rows | None) -> Rows | None:
        """`usual` are the rows of the kernel that it joins. An output may reduce others."""
        return usual

    @classmethod
    def input_types(cls, name: str) -> frozenset[DataType]:
        """What the first input may be."""
        return cls.types

    # ---- For subclasses ----

    @property
    def x(self) -> Operand:
        return self.operand(0)

    @property
    def shape(self) -> Shape:
        return self.outputs[0].shape

    @property
    def dtype(self) -> DataType:
        return self.outputs[0].dtype

    def has(self, position: int) -> bool:
        return position < len(self.inputs) and self.inputs[position] is not None

    def operand(self, position: int) -> Operand:
        if position >= len(self.inputs) or (operand := self.inputs[position]) is None:
            raise Unsupported(f"its input {position} is missing")
        return operand

    def contents(self, position: int) -> list[Any]:
        if (contents := self.operand(position).contents) is None:
            raise Unsupported("the shape of its result depends on values computed at run time")
        return list(contents)

    def extents(self, position: int) -> Shape:
        """An input that is a shape."""
        shape = tuple(self.contents(position))
        if any(isinstance(extent, int) and extent < 0 for extent in shape):
            raise Unsupported("it asks for a negative size")
        return shape

    def sizes(self, attribute: str, position: int) -> list[Size] | None:
        """A list that older opsets give as an attribute and newer ones as an input."""
        if self.has(position):
            return self.contents(position)
        return list(self.attributes[attribute]) if attribute in self.attributes else None

    def integers(self, attribute: str, position: int) -> list[int] | None:
        sizes = self.sizes(attribute, position)
        if sizes is not None and not all(isinstance(size, int) for size in sizes):
            raise Unsupported(f"its {attribute} are known only at run time")
        return None if sizes is None else [size for size in sizes if isinstance(size, int)]

    def axis(self, default: int = 0, rank: int | None = None) -> int:
        rank = len(self.x.shape) if rank is None else rank
        return normal_axis(self.attributes.get("axis", default), rank)

    def like_input(self, shape: Sequence[Size]) -> list[TensorType]:
        return [TensorType(self.x.dtype, tuple(shape))]

    def read_broadcast(self, read: Read, position: int, index: Index) -> Value:
        return read(position, broadcast_index(index, self.shape, self.operand(position).shape))

    def read_scalar(self, read: Read, position: int) -> Value:
        shape = self.operand(position).shape
        if any(extent != 1 for extent in shape):
            raise Unsupported(f"its input {position} is not known to be a scalar")
        return read(position, (0,) * len(shape))

    # ---- For the planner and the generator ----

    def data_positions(self) -> list[int]:
        return [p for p in range(len(self.inputs)) if self.has(p) and p not in self.settings]

    def conditions(self) -> Iterator[tuple[Size, str]]:
        yield from self.requirements()
        for extent in (extent for output in self.outputs for extent in output.shape):
            yield less(-1, extent), "its result would have a negative size"
        for source, target in self.broadcasts():
            for extent, full in zip(reversed(source), reversed(target), strict=False):
                fits = maximum(equal(extent, full), equal(extent, 1)) if extent != full else 1
                yield fits, "the shapes of its inputs cannot be broadcast together"

    def map_sizes(self, change: Callable[[Size], Size]) -> Self:
        def changed(operand: Operand) -> Operand:
            contents = operand.contents and tuple(
                change(item) if isinstance(item, Expr) else item for item in operand.contents
            )
            return Operand(operand.dtype, tuple(map(change, operand.shape)), contents)

        return replace(
            self,
            inputs=tuple(operand and changed(operand) for operand in self.inputs),
            outputs=tuple(TensorType(t.dtype, tuple(map(change, t.shape))) for t in self.outputs),
        )


def normal_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise Unsupported(f"its axis {axis} is out of range")
    return axis % rank


def broadcast_shapes(*shapes: Sequence[Size]) -> Shape:
    rank = max(map(len, shapes))
    padded = [(1,) * (rank - len(shape)) + tuple(shape) for shape in shapes]
    return tuple(broadcast(*extents) for extents in zip(*padded, strict=True))
