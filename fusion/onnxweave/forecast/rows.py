"""The launches of ORT's softmax, norms and reductions, with the blocks that its kernels have."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping

import onnx_ir as ir

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import Time
from onnxweave.cost.libraries import stream_time
from onnxweave.forecast.operation import Operation, Tensor
from onnxweave.kernels.instructions import instructions

LONGEST_OF_A_WARP = 1024  # A softmax keeps such a row in registers.
_LONGEST_OF_A_BLOCK = 1024  # A longer sum is shared by several blocks, which need a counter.
# Instructions for each element, counted as in our own kernels.
_EXPONENTIAL = instructions("exp(a - b)")
_SOFTMAX = _EXPONENTIAL + instructions("f16(larger(*(p + i), b) + c * d)")


def softmax_time(x: Tensor, rows: int, length: int, target: Target, bias: int = 0) -> Time:
    moved = 2 * x.bytes_of(rows * length) + bias
    if length <= LONGEST_OF_A_WARP:
        return stream_time(moved, target, instructions=rows * length * _SOFTMAX)
    # The passes are for the maximum, the sum and the result. Two of them take the exponential.
    return _by_rows(moved, rows, 3, target, rows * length * (_SOFTMAX + _EXPONENTIAL))


def _by_rows(moved: int, rows: int, passes: int, target: Target, issued: int = 0) -> Time:
    """A block for each row, which matters only if they are too few to fill the GPU."""
    blocks = rows if rows < target.multiprocessors else None
    return stream_time(moved, target, blocks=blocks, passes=passes, instructions=issued)


def _softmax(op: Operation, target: Target) -> list[Time]:
    """Until opset 13, a row is all the axes from `axis` on."""
    has_one_axis, shape = op.opset >= 13, op.x.shape
    axis = op.get("axis", -1 if has_one_axis else 1) % len(shape)
    length = shape[axis] if has_one_axis else math.prod(shape[axis:])
    turned = [stream_time(op.moved, target)] * (has_one_axis and axis < len(shape) - 1)
    bias = op.moved - 2 * op.x.bytes
    return [*turned, softmax_time(op.x, op.x.count // length, length, target, bias), *turned]


def _layer_norm(op: Operation, target: Target) -> list[Time]:
    return [_by_rows(op.moved, math.prod(op.x.shape[: op.get("axis", -1)]), 2, target)]


def _skip_layer_norm(op: Operation, target: Target) -> list[Time]:
    return [_by_rows(op.moved, math.prod(op.x.shape[:-1]), 1, target)]


def _instance_norm(op: Operation, target: Target) -> list[Time]:
    """As cuDNN's batch norm, which is taken to have a block for each channel."""
    (batch, channels), tiny = op.x.shape[:2], stream_time(0, target)
    statistics = _by_rows(op.moved, batch * channels, 2, target)
    if batch == 1:  # cuDNN takes the scale and the bias in fp32.
        return [*[tiny] * 2 * (op.x.dtype == ir.DataType.FLOAT16), statistics]
    return [*[tiny] * 4, statistics, stream_time(op.moved, target)]


def _group_norm(op: Operation, target: Target) -> list[Time]:
    return [stream_time(moved, target) for moved in (0, op.x.bytes, op.moved)]


def _reduced_at(op: Operation) -> tuple[bool, bool]:
    """Whether the reduced axes come first, and whether last, leaving out those of size 1."""
    given, kept = ([size for size in tensor.shape if size != 1] for tensor in (op.x, op.y))
    return given[len(given) - len(kept) :] == kept, given[: len(kept)] == kept


def _reduction(op: Operation, target: Target) -> list[Time]:
    """ORT clears the result, and calls cuDNN."""
    return [stream_time(op.written, target), stream_time(op.moved, target)]


def _sum(op: Operation, target: Target) -> list[Time]:
    """ORT has its own kernels for the rows or the columns of a matrix."""
    are_first, are_last = _reduced_at(op)
    if op.x.count == op.y.count or not op.x.dtype.is_floating_point():
        return [stream_time(op.moved, target)]
    if not (are_first or are_last):
        return _reduction(op, target)
    is_short = are_last and op.y.count > 1 and op.x.count <= op.y.count * _LONGEST_OF_A_BLOCK
    divided = [stream_time(2 * op.written, target)] * (op.name == "ReduceMean")
    return _reduction(op, target)[is_short:] + divided


def _extreme_position(op: Operation, target: Target) -> list[Time]:
    shape = op.x.shape
    if op.get("axis") % len(shape) < len(shape) - 1:  # cuDNN's positions are then widened.
        return [*_reduction(op, target), stream_time(2 * op.written, target)]
    return _reduction(op, target)[shape[-1] <= _LONGEST_OF_A_BLOCK :]


_BY_CUDNN = "L1 L2 LogSum LogSumExp Max Min Prod SumSquare"
_LAYER_NORMS = ("LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization")
RULES: Mapping[str, Callable[[Operation, Target], list[Time]]] = {
    **dict.fromkeys(["Softmax", "LogSoftmax"], _softmax),
    "com.microsoft.BiasSoftmax": _softmax,
    **dict.fromkeys(_LAYER_NORMS, _layer_norm),
    **dict.fromkeys(["ReduceMean", "ReduceSum"], _sum),
    **{f"Reduce{name}": _reduction for name in _BY_CUDNN.split()},
    **dict.fromkeys(["ArgMax", "ArgMin"], _extreme_position),
    "InstanceNormalization": _instance_norm,
    "com.microsoft.GroupNorm": _group_norm,
    "com.microsoft.SkipGroupNorm": _group_norm,
    "com.microsoft.SkipLayerNormalization": _skip_layer_norm,
    "com.microsoft.SkipSimplifiedLayerNormalization": _skip_layer_norm,
}
