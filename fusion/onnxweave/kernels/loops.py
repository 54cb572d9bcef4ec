"""The loop IR: what a kernel stores at each point of its loops, as a graph of scalar values.

It says nothing of threads; a schedule adds those. Values compare by identity, and one that is used
twice is computed once.
"""

from __future__ import annotations

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from onnx_ir import DataType

from onnxweave.sizes import Expr, Size, product

Shape = tuple[Size, ...]
Index = tuple[Size, ...]


@dataclass(frozen=True)
class TensorType:
    dtype: DataType
    shape: Shape

    @cached_property
    def count(self) -> Size:
        return product(self.shape)


@dataclass(frozen=True)
class Rows:
    """A tensor seen as [outer, length, inner] and reduced along the middle.

    If the reduced axes are not adjacent, the sizes are only counts. `scattered` then has the shape
    before `inner`, as runs of axes that are kept and reduced by turns.
    """

    outer: Size
    length: Size
    inner: Size
    scattered: Shape = ()

    @classmethod
    def of(cls, shape: Shape, axes: Sequence[int]) -> Rows:
        runs: list[Size] = [1]
        for axis, extent in enumerate(shape):
            if extent != 1 and (axis in axes) == len(runs) % 2:
                runs.append(1)
            runs[-1] *= extent
        inner = runs.pop() if len(runs) % 2 and len(runs) > 1 else 1
        return cls(product(runs[::2]), product(runs[1::2]), inner, (*runs,) * (len(runs) > 2))

    @property
    def shape(self) -> Shape:
        return self.outer, self.length, self.inner

    def map_sizes(self, change: Callable[[Size], Size]) -> Rows:
        outer, length, inner = map(change, self.shape)
        return Rows(outer, length, inner, tuple(map(change, self.scattered)))


@dataclass(frozen=True, eq=False)
class Value:
    dtype: DataType

    @property
    def operands(self) -> Sequence[Value]:
        return ()


@dataclass(frozen=True, eq=False)
class Literal(Value):
    number: float


@dataclass(frozen=True, eq=False)
class SizeValue(Value):
    """A size or an index, as data."""

    size: Size


@dataclass(frozen=True, eq=False)
class Count(SizeValue):
    """How many elements went into a reduction."""

    of: Value


@dataclass(frozen=True, eq=False)
class Load(Value):
    tensor: int
    offset: Size
    count: Size  # The elements of the tensor.


@dataclass(frozen=True, eq=False)
class Register(Value):
    """An element of a C++ array that the schedule has filled."""

    array: str
    position: Size


@dataclass(frozen=True, eq=False)
class Apply(Value):
    """A C++ expression, with `{0}`, `{1}`... for the arguments and `{T}` for its own type."""

    template: str
    arguments: tuple[Value, ...]

    @property
    def operands(self) -> Sequence[Value]:
        return self.arguments


@dataclass(frozen=True, eq=False)
class Dequantised(Apply):
    """Its arguments are the byte and the shift of a code, those of its zero point, and its scale.

    The last three are the same for each aligned `block` of codes, which lie side by side.
    """

    bits: int
    block: int


@dataclass(frozen=True, eq=False)
class Choose(Value):
    """Only the chosen side is evaluated, so the other may index out of bounds."""

    condition: Size
    then: Value
    otherwise: Value

    @property
    def operands(self) -> Sequence[Value]:
        return self.then, self.otherwise


@dataclass(frozen=True, eq=False)
class Let(Value):
    """`body`, with the loop index `variable` set to `position`."""

    variable: Expr
    position: Size
    body: Value

    @property
    def operands(self) -> Sequence[Value]:
        return (self.body,)


@dataclass(frozen=True, eq=False)
class Lookup(Value):
    """As `Let`, for a `position` that is data. It must lie in the variable's range."""

    variable: Expr
    position: Value
    body: Value

    @property
    def operands(self) -> Sequence[Value]:
        return self.position, self.body


@dataclass(frozen=True, eq=False)
class Reduce(Value):
    """`body` folded over the loop index `variable` by the C++ function `combine`.

    Over a nest's column, the threads of a row share the work. Any other runs in each thread.
    """

    combine: str
    identity: float
    variable: Expr
    extent: Size
    body: Value
    merge: Merge | None = None
    only_if: Size = 1  # The same for all threads. Where it is 0, the result is not used.

    @property
    def operands(self) -> Sequence[Value]:
        return (self.body,)


@dataclass(frozen=True)
class Merge:
    """How a reduction that uses the result of `anchor` is joined from chunks of its row.

    Each chunk has used its own `anchor`. `template` gives its result for the row's instead. It
    takes the chunk's result, then `own` as the chunk had them, then `whole` as the row has them.
    """

    anchor: Reduce
    template: str
    own: tuple[Value, ...]
    whole: tuple[Value, ...]


@dataclass(frozen=True)
class Store:
    tensor: int
    offset: Size
    value: Value
    condition: Size = 1  # Where it is 0, the value is not evaluated either.


@dataclass(frozen=True)
class Axis:
    variable: Expr
    extent: Size

    @property
    def position(self) -> Size:
        return 0 if self.extent == 1 else self.variable


@dataclass(frozen=True)
class Chunks:
    """A team has only the elements of its row from `own * size` on, and at most `size` of them."""

    axis: Axis  # A reduction along it goes over all chunks of the row, and the team shares it.
    most: int  # That there can be.
    own: Size
    size: Size
    is_certain: bool  # That there are several whenever the kernel runs.


@dataclass(frozen=True)
class Nest:
    """`stores` happen at each point of `axes` and `column`; `row_stores` at each of `axes`."""

    axes: tuple[Axis, ...]
    stores: tuple[Store, ...]
    column: Axis | None = None
    row_stores: tuple[Store, ...] = ()
    strided: bool = False  # Whether memory runs along the last axis, and not along the column.
    setting: Mapping[str, int] = field(default_factory=dict)
    chunks: Chunks | None = None
    run: Size | None = None  # The columns that lie side by side, if a row is scattered.

    def values(self) -> Iterator[Value]:
        return walk(store.value for store in self.stores + self.row_stores)


def walk(results: Iterable[Value], known: Container[Value] = ()) -> Iterator[Value]:
    """Every value once, after its operands. It stops short of those that are `known`."""
    seen: set[Value] = set()

    def visit(value: Value) -> Iterator[Value]:
        if value not in seen and value not in known:
            seen.add(value)
            for operand in value.operands:
                yield from visit(operand)
            yield value

    for result in results:
        yield from visit(result)


def with_operands(value: Value, operands: Sequence[Value]) -> Value:
    match value:
        case _ if all(new is old for new, old in zip(operands, value.operands, strict=True)):
            return value
        case Apply():
            return replace(value, arguments=tuple(operands))
        case Choose():
            return replace(value, then=operands[0], otherwise=operands[1])
        case Lookup():
            return replace(value, position=operands[0], body=operands[1])
        case Let() | Reduce():
            return replace(value, body=operands[0])
    raise NotImplementedError(type(value).__name__)


def compute(template: str, *arguments: Value, dtype: DataType | None = None) -> Value:
    """`template` applied to `arguments`; its type is that of the first unless given."""
    return Apply(arguments[0].dtype if dtype is None else dtype, template, arguments)
