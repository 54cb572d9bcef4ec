"""The matrix products in an operation, and the launches that ORT makes for them."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time, launch_time
from onnxweave.cost.libraries import convolution_time, product_time, stream_time
from onnxweave.cost.work import Unit, Work
from onnxweave.forecast.operation import Operation
from onnxweave.kernels.operators import channels_last
from onnxweave.runtime.operators import CUDNN

_MOST_PACKED_ROWS = 16  # With more, MatMulNBits unpacks its weights for cuBLAS.
_PACKED_COLUMNS = 8  # Of a block of its own kernel, one to a warp.
_PACKED_STEP = 256  # Eight weights for each thread of the warp.
_CHANNELS_FIRST = frozenset({"Conv", "ConvTranspose", "com.microsoft.FusedConv"})


class Product(NamedTuple):
    batch: int
    rows: int
    columns: int
    depth: int

    @property
    def operations(self) -> int:
        return 2 * self.batch * self.rows * self.columns * self.depth

    def time(self, unit: Unit, target: Target) -> Time:
        return product_time(*self, unit, target)


def _matmul(op: Operation) -> Product:
    a, b = op.shape(0), op.shape(1)
    is_turned = bool(op.get("transA")) and len(a) > 1
    depth = a[-2] if is_turned else a[-1]
    columns = 1 if len(b) == 1 else op.y.shape[-1]
    all_rows = op.y.count // columns
    if math.prod(b) == depth * columns:  # The left operand's batch is only more rows.
        return Product(1, all_rows, columns, depth)
    rows = 1 if len(a) == 1 else op.y.shape[-2 if len(b) > 1 else -1]
    return Product(all_rows // rows, rows, columns, depth)


def _packed(op: Operation) -> Product:
    return Product(1, math.prod(op.x.shape[:-1]), op.y.shape[-1], op.x.shape[-1])


def _convolution(op: Operation) -> Product:
    """Wherever the channels are, the filters come first."""
    (filters, *window), groups = op.shape(1), op.get("group", 1)
    return Product(groups, filters // groups, op.y.count // filters, math.prod(window))


def _transposed_convolution(op: Operation) -> Product:
    (channels, *window), groups = op.shape(1), op.get("group", 1)
    return Product(groups, math.prod(window), op.x.count // channels, channels // groups)


def _einsum(op: Operation) -> Product:
    """Of two operands. Any other number is a ValueError."""
    terms, arrow, result = op.get("equation").replace(" ", "").partition("->")
    left, right = (_axes(term, op.shape(n)) for n, term in enumerate(terms.split(",")))
    shared = {axis: max(left[axis], right[axis]) for axis in left.keys() & right.keys()}
    batch = math.prod(n for axis, n in shared.items() if axis == "." or (arrow and axis in result))
    rows, columns = (math.prod(s[axis] for axis in s.keys() - shared) for s in (left, right))
    return Product(batch, rows, columns, math.prod(shared.values()) // batch)


def _axes(term: str, shape: tuple[int, ...]) -> dict[str, int]:
    """The size of each letter, and as "." that of all the axes that an ellipsis stands for."""
    head, dots, tail = term.partition("...")
    end = len(shape) - len(tail)
    named = dict(zip(head + tail, shape[: len(head)] + shape[end:], strict=True))
    return {**named, ".": math.prod(shape[len(head) : end])} if dots else named


def _recurrence(op: Operation) -> Product:
    directions, gates, width = op.shape(1)
    return Product(directions, op.x.count // width, gates, width + op.shape(2)[-1])


def _multiply(op: Operation, product: Product, target: Target) -> list[Time]:
    return [product.time(op.x.unit, target)]


def _gemm(op: Operation, product: Product, target: Target) -> list[Time]:
    """The bias is first copied into the result, which cuBLAS must then read as well."""
    call = product.time(op.x.unit, target)
    if not op.input(2) or op.get("beta", 1) == 0:
        return [call]
    streaming = stream_time(op.read(0) + 2 * op.written, target)
    slower = max(call, streaming, key=lambda time: time.microseconds)
    return [stream_time(op.read(2) + op.written, target), slower]


def _convolve(op: Operation, product: Product, target: Target) -> list[Time]:
    is_last = op.name not in _CHANNELS_FIRST or bool(op.get("channels_last"))
    call = convolution_time(*product, op.x.bytes, op.x.unit, target, channels_last=is_last)
    return [call, *_added_bias(op, 2, target)]


def _multiply_packed(op: Operation, product: Product, target: Target) -> list[Time]:
    weights = sum(map(op.read, range(1, len(op.inputs))))
    if product.rows > _MOST_PACKED_ROWS:
        unpack = stream_time(weights + op.x.bytes_of(product.columns * product.depth), target)
        return [unpack, *_multiply(op, product, target), *_added_bias(op, 5, target)]
    blocks = math.ceil(product.columns / _PACKED_COLUMNS)
    # It copies its scales to shared memory, and then reads 16, 4 or 1 steps of the depth at a time.
    steps, rest = divmod(product.depth, _PACKED_STEP)
    trips = 1 + steps // 16 + steps % 16 // 4 + steps % 4 + bool(rest)
    unpacking = 2 * product.columns * product.depth  # An instruction for each weight.
    work = Work(
        Unit.FP32,
        blocks,
        256,
        op.moved,
        product.operations,
        trips,
        weights=weights,
        lead_trips=2,
        issued=product.operations + unpacking,
    )
    return [launch_time([work], target)]


def _contract(op: Operation, product: Product, target: Target) -> list[Time]:
    """The operands are put in order, and so is the result."""
    before = [stream_time(2 * op.read(position), target) for position in (0, 1)]
    return [*before, *_multiply(op, product, target), stream_time(2 * op.written, target)]


def _recur(op: Operation, product: Product, target: Target) -> list[Time]:
    """One cuDNN call: a product for all the inputs, and one for each step of the sequence."""
    length, hidden = op.x.shape[op.get("layout")], op.shape(2)[-1]
    first = product._replace(depth=product.depth - hidden).time(op.x.unit, target)
    step = product._replace(rows=product.rows // length, depth=hidden).time(op.x.unit, target)
    return [Time(first.microseconds + length * step.microseconds, first.floor, "latency")]


def _added_bias(op: Operation, position: int, target: Target) -> list[Time]:
    return [stream_time(2 * op.written, target)] if op.input(position) else []


class Rule(NamedTuple):
    product: Callable[[Operation], Product]
    launches: Callable[[Operation, Product, Target], list[Time]]

    def times(self, op: Operation, target: Target) -> list[Time]:
        return self.launches(op, self.product(op), target)


RULES: Mapping[str, Rule] = {
    "Conv": Rule(_convolution, _convolve),
    "ConvTranspose": Rule(_transposed_convolution, _convolve),
    "Einsum": Rule(_einsum, _contract),
    "Gemm": Rule(_matmul, _gemm),
    "MatMul": Rule(_matmul, _multiply),
    "MatMulInteger": Rule(_matmul, _multiply),
    **dict.fromkeys(["GRU", "LSTM", "RNN"], Rule(_recurrence, _recur)),
    **{f"{d}.Conv": Rule(_convolution, _convolve) for d in (CUDNN, channels_last.DOMAIN)},
    **{
        f"{domain}.ConvTranspose": Rule(_transposed_convolution, _convolve)
        for domain in (CUDNN, channels_last.DOMAIN)
    },
    "com.microsoft.FusedConv": Rule(_convolution, _convolve),
    "com.microsoft.FusedMatMul": Rule(_matmul, _multiply),
    "com.microsoft.MatMulBnb4": Rule(_packed, _multiply_packed),
    "com.microsoft.MatMulNBits": Rule(_packed, _multiply_packed),
    "com.microsoft.NhwcConv": Rule(_convolution, _convolve),
}
