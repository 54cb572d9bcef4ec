"""Inputs and models that differ from the given ones by no more than rounding does."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import numpy_helper

from onnxweave.analysis.weights import read_tensor
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace
from onnxweave.verification.compare import HUGE
from onnxweave.verification.samples import Feeds

_ULPS = {2: 1, 4: 4, 8: 4}  # By the bytes of a float.
_BFLOAT16_ULP = 2.0**-7
_NUDGES = 6
_MOST_MOVED = 1 << 25  # Elements. A larger input, such as a vocabulary's weights, stays as it is.
_FLOATS = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.FLOAT, ir.DataType.DOUBLE)
_VECTOR_LENGTHS = range(8, 1 << 16)  # Shorter ones may be exponents or scales of a size.


def nudged_feeds(
    feeds: Feeds,
    bfloat16: Collection[str],
    exact: Mapping[str, Sequence[float]],
    rng: np.random.Generator,
    directions: Sequence[int],
    step: float = 0.0,
) -> Iterator[Feeds]:
    """Moved by a few units in the last place, or by the relative `step` if that is more.

    `bfloat16` names the inputs that the model rounds to that type. Values in `exact` stay.
    """
    units = {
        name: (max(_BFLOAT16_ULP if name in bfloat16 else _unit(array), step), movable)
        for name, array in feeds.items()
        if (array.dtype.kind == "f" or name in bfloat16) and array.size <= _MOST_MOVED
        if (movable := _may_move(array, exact.get(name, ()))).any()
    }
    for _ in range(_NUDGES // 2 if units else 0):
        ways = {n: rng.choice(directions, feeds[n].shape).astype(np.int8) for n in units}
        for sign in (1, -1):
            steps = ((n, sign * unit * (ways[n] * may)) for n, (unit, may) in units.items())
            yield {**feeds, **{n: _moved(feeds[n], step) for n, step in steps}}


def nudged_models(
    model: onnx.ModelProto, workspace: Workspace, rng: np.random.Generator, step: float = 0.0
) -> Iterator[onnx.ModelProto]:
    """With biases and scales moved. That reaches every layer, even if the inputs are integers."""
    for _ in range(_NUDGES if _vectors(model) else 0):
        for tensor in _vectors(nudged := protos.copy(model)):
            array = read_tensor(ir.serde.deserialize_tensor(tensor, workspace.folder))
            steps = rng.choice([-1, 1], array.shape) * max(_unit(array), step)
            moved = _moved(array, steps * _may_be_rounded(array) * _may_move(array, ()))
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
        yield nudged


def _may_move(array: NDArray[Any], exact: Sequence[float]) -> NDArray[np.bool_]:
    """A mask is exact. Moved, its huge values would make noise that excuses anything."""
    ones, zeros = np.count_nonzero(array == 1), np.count_nonzero(array == 0)
    if ones and zeros and ones + zeros == array.size:
        return np.zeros(array.shape, bool)
    with np.errstate(all="ignore"):
        is_ordinary = array.astype(np.float32) > -HUGE
        return np.asarray(is_ordinary & ~np.isin(array, np.array(exact).astype(array.dtype)))


def _vectors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [
        tensor
        for tensor in protos.all_tensors(model)
        if tensor.data_type in _FLOATS
        and math.prod(tensor.dims) in tensor.dims
        and math.prod(tensor.dims) in _VECTOR_LENGTHS
    ]


def _may_be_rounded(array: NDArray[Any]) -> NDArray[np.bool_]:
    """A whole number is exact: moved, it is another index or count, or an exponent giving NaN."""
    return np.asarray((array != np.rint(array)) | (abs(array) > 2 / _epsilon(array)))


def _unit(array: NDArray[Any]) -> float:
    return _ULPS[array.itemsize] * _epsilon(array)


def _epsilon(array: NDArray[Any]) -> float:
    return float(ir.DataType.from_numpy(array.dtype).eps)


def _moved(array: NDArray[Any], step: NDArray[Any]) -> NDArray[Any]:
    with np.errstate(all="ignore"):
        return np.asarray(array * (1 + step), array.dtype)
