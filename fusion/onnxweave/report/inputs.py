"""What a run must be fed, with Python that makes up a value for each input.

People paste that code, so it is built from numbers alone: no name or text from a model is in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto, TypeProto

from onnxweave.analysis.host_values import LONGEST
from onnxweave.model.input_arrays import Input, is_ragged
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.map_types import declared_type
from onnxweave.report.schema import ModelInput
from onnxweave.verification.samples import _LENGTHS, _table_rows

_FEW = 8  # Of a user's sample, only so many numbers are shown, and only if they could be sizes.
_SMALL = 8  # An integer that nothing is known of is often a count or a divisor.

_Shape = tuple[int, ...]


def inputs_report(graph: ir.Graph, inputs: Inputs, is_frozen: bool) -> list[ModelInput]:
    known = {fed.name: fed for fed in inputs.fed}
    names = (str(value.name) for value in graph.inputs if not value.is_initializer())
    return [
        _described(known[name], inputs, is_frozen)
        if name in known
        else ModelInput(name=name, kind="other", type="", dims=[], example="None")
        for name in names
    ]


def _described(fed: Input, inputs: Inputs, is_frozen: bool) -> ModelInput:
    layers = list(_layers(declared_type(fed.value)))
    dims = inputs.shapes[fed.name] if is_frozen and fed.is_tensor else fed.dims
    dims = () if layers[-1].HasField("map_type") else dims[fed.lists :]
    has_array = fed.dtype.numpy().isbuiltin == 1
    return ModelInput(
        name=fed.name,
        kind=str(layers[0].WhichOneof("value")).removesuffix("_type"),
        type="str" if fed.dtype == ir.DataType.STRING else fed.dtype.numpy().name,
        dims=[None if dim == "" else dim for dim in dims],
        example=_example(fed, inputs, layers[-1]) if has_array else "None",
    )


def _layers(kind: TypeProto) -> Iterator[TypeProto]:
    yield kind
    while (field := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        yield (kind := getattr(kind, field).elem_type)


def _example(fed: Input, inputs: Inputs, innermost: TypeProto) -> str:
    """A sequence is a list, a map is a dict, and an optional is what it holds."""
    shape, given = tuple(inputs.shapes[fed.name]), inputs.given.get(fed.name)
    if given is not None and is_ragged(given):
        return f"[{', '.join(_made_up(fed, item.shape, inputs, item) for item in given)}]"
    code = _array(fed, shape[fed.lists :], inputs)
    if innermost.HasField("map_type"):
        key = "str(n)" if innermost.map_type.key_type == TensorProto.STRING else "n"
        code = f"{{{key}: item for n, item in enumerate({code}.tolist())}}"
    for count in reversed(shape[: fed.lists]):
        code = f"[{code} for _ in range({count})]"
    return code


def _array(fed: Input, shape: _Shape, inputs: Inputs) -> str:
    """With the values that the model was found to need, if it needs any."""
    given = inputs.given.get(fed.name)
    needed = inputs.fits[0].values.get(fed.name, inputs.found.get(fed.name))
    if inputs.decoder and (content := inputs.decoder.contents.get(fed.name)):
        step = inputs.decoder.step_of(inputs.shapes)
        if content == "positions" and step.new > 1:
            return f"np.resize(np.arange({step.cached}, {step.total}, dtype={_type(fed)}), {shape})"
        numbers = {"count": 1, "total": step.total, "has past": int(step.cached > 0)}
        return _filled(fed, shape, numbers.get(content, step.total - 1))
    if needed is not None and (given is None or given.size <= LONGEST):
        return _like(fed, shape, needed.ravel()[: math.prod(shape)])
    return _made_up(fed, shape, inputs, given)


def _made_up(fed: Input, shape: _Shape, inputs: Inputs, given: NDArray[Any] | None) -> str:
    if fed.dtype == ir.DataType.STRING:
        return _filled(fed, shape, "a")
    if "mask" in fed.name.lower() or fed.dtype == ir.DataType.BOOL:
        return _filled(fed, shape, 1)
    if not fed.dtype.is_integer():
        return f"rng.standard_normal({shape}).astype({_type(fed)})"
    low, high = 1, _SMALL
    if rows := _table_rows(fed.value):
        low, high = 0, min(rows, int(fed.dtype.max) + 1)
    elif given is not None and given.size:
        extents = [size for each in inputs.shapes.values() for size in each]
        if given.size <= _FEW and -1 <= given.min() <= given.max() <= max(extents, default=1):
            return _like(fed, shape, given.ravel())
        low, high = int(given.min() > 0), int(np.clip(int(given.max()) + 1, 1, _SMALL))
    elif _LENGTHS.search(fed.name):
        return _filled(fed, shape, min(_longest(inputs), int(fed.dtype.max)))
    return f"rng.integers({low}, {high}, {shape}, dtype={_type(fed)})"


def _longest(inputs: Inputs) -> int:
    shapes, tensors = inputs.shapes, (fed for fed in inputs.fed if fed.is_tensor)
    lengths = [shapes[fed.name][axis] for fed in tensors for axis in fed.dynamic_axes if axis]
    return max(lengths or [shape[1] for shape in shapes.values() if len(shape) > 1] or [1])


def _like(fed: Input, shape: _Shape, items: NDArray[Any]) -> str:
    """These items if they are few or regular, and otherwise others in their range."""
    if not items.size or fed.dtype == ir.DataType.STRING or (items == items[0]).all():
        return _filled(fed, shape, items[:1].tolist()[0] if items.size else 0)
    if items.size <= (_FEW if fed.dtype.is_floating_point() else LONGEST):
        code = f"np.array({_list(items.tolist())}, {_type(fed)})"
    elif np.array_equal(items, np.arange(items.size)):
        code = f"np.arange({items.size}, dtype={_type(fed)})"
    else:
        code = f"rng.choice({_list(np.unique(items)[:LONGEST].tolist())}, {shape})"
        return f"{code}.astype({_type(fed)})"
    return code if shape == items.shape else f"np.resize({code}, {shape})"


def _filled(fed: Input, shape: _Shape, item: float | str) -> str:
    if item in (0, 1):
        return f"np.{'ones' if item else 'zeros'}({shape}, {_type(fed)})"
    return f"np.full({shape}, {_literal(item)}, {_type(fed)})"


def _list(items: Sequence[float]) -> str:
    return f"[{', '.join(map(_literal, items))}]"


def _literal(item: float | str) -> str:
    """A string may be a category that the model lists, so it is spelled in numbers."""
    if isinstance(item, str):
        return '"a"' if item == "a" else f"bytes({list(item.encode())}).decode()"
    return repr(item) if math.isfinite(item) else f'float("{item}")'


def _type(fed: Input) -> str:
    names = {ir.DataType.STRING: "object", ir.DataType.BOOL: "bool"}
    return names.get(fed.dtype, f"np.{fed.dtype.numpy().name}")
