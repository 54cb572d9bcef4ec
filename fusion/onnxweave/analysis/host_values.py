"""Shape arithmetic, carried out on sizes that are not known yet."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave import sizes
from onnxweave.kernels.operators.base import Operator
from onnxweave.sizes import Expr, Size

Array = NDArray[Any]

# Shapes are short. Anything longer is data, which ORT computes on the device.
LONGEST = 64
TYPES = frozenset({ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL})


class UnknownValue(Exception):
    """The sizes do not tell it."""


def size_array(items: Sequence[Size]) -> Array:
    array = np.empty(len(items), dtype=object)
    array[:] = items
    return array


def is_symbolic(array: Array) -> bool:
    return array.dtype == object and any(isinstance(item, Expr) for item in array.flat)


def evaluate(
    node: ir.Node, inputs: Sequence[Array | None], operator: Operator | None
) -> Array | None:
    """The node's result as an array of sizes, if we can tell it."""
    if node.domain or (rule := _RULES.get(node.op_type)) is None:
        return None
    given = [_as_sizes(array) for array in inputs if array is not None]
    try:
        return np.asarray(rule(node, given, operator), dtype=object)
    except (
        UnknownValue,
        ValueError,
        IndexError,
        TypeError,
    ):  # ORT will name the fault in its turn.
        return None


def _as_sizes(array: Array) -> Array:
    return array if array.dtype == object else array.astype(np.int64).astype(object)


def _concrete(array: Array) -> Array:
    if is_symbolic(array):
        raise UnknownValue
    return array.astype(np.int64)


def _divide(a: Size, b: Size) -> Size:
    if not (sizes.is_nonnegative(a) and sizes.is_nonnegative(b)):  # ONNX rounds towards zero.
        raise UnknownValue
    return a // b


def _equal(a: Size, b: Size) -> Size:
    return 0 if 1 in (sizes.less(a, b), sizes.less(b, a)) else sizes.equal(a, b)


def _slice(node: ir.Node, inputs: Sequence[Array], operator: Operator | None) -> Array:
    given = iter(_concrete(array).tolist() for array in inputs[1:])
    settings = [None if value is None else next(given) for value in node.inputs[1:]]
    settings = settings or [node.attributes.get_ints(n) for n in ("starts", "ends", "axes")]
    starts, ends, axes, steps, *_rest = (*settings, None, None)
    index = [slice(None)] * inputs[0].ndim
    for n, axis in enumerate(axes or range(len(starts or ()))):
        index[axis] = slice(*(items[n] if items else None for items in (starts, ends, steps)))
    result = inputs[0][tuple(index)]
    if operator and result.shape != operator.shape:  # Python clamps a backward slice differently.
        raise UnknownValue
    return result


def _cast(node: ir.Node, inputs: Sequence[Array], _: object) -> Array:
    if node.attributes.get_int("to") != ir.DataType.INT64:  # Anything narrower might lose bits.
        raise UnknownValue
    return inputs[0]


def _view(_: object, inputs: Sequence[Array], operator: Operator | None) -> Array:
    if operator is None:
        raise UnknownValue
    return inputs[0].reshape(_concrete(size_array(operator.shape)))


def _product(node: ir.Node, inputs: Sequence[Array], _: object) -> Array:
    axes = _concrete(inputs[1]).tolist() if inputs[1:] else node.attributes.get_ints("axes")
    if not axes and node.attributes.get_int("noop_with_empty_axes"):
        raise UnknownValue
    keeps = node.attributes.get_int("keepdims") != 0
    return np.asarray(inputs[0].prod(tuple(axes) if axes else None, keepdims=keeps), object)


_Rule = Callable[[ir.Node, Sequence[Array], "Operator | None"], Any]


def _each(function: Callable[..., Size]) -> _Rule:
    return lambda _, inputs, __: np.frompyfunc(function, len(inputs), 1)(*inputs)


ARITHMETIC: Mapping[str, Callable[..., Size]] = {
    "Add": lambda a, b: a + b,
    "Sub": lambda a, b: a - b,
    "Mul": lambda a, b: a * b,
    "Div": _divide,
    "Neg": lambda a: -a,
    "Abs": lambda a: sizes.maximum(a, -a),
    "Less": sizes.less,
    "Greater": lambda a, b: sizes.less(b, a),
    "Min": lambda *items: reduce(sizes.minimum, items),
    "Max": lambda *items: reduce(sizes.maximum, items),
    "Equal": _equal,
    "Where": sizes.select,
}

_RULES: Mapping[str, _Rule] = {
    **{name: _each(function) for name, function in ARITHMETIC.items()},
    "Cast": _cast,
    "Slice": _slice,
    "Transpose": lambda node, inputs, _: inputs[0].transpose(node.attributes.get_ints("perm")),
    "ReduceProd": _product,
    "Concat": lambda node, inputs, _: np.concatenate(inputs, node.attributes.get_int("axis", 0)),
    "Gather": lambda node, inputs, _: np.take(
        inputs[0], _concrete(inputs[1]), node.attributes.get_int("axis", 0)
    ),
    **dict.fromkeys(["Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"], _view),
}
