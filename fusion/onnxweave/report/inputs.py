"""What a run must be fed, with Python that makes up a value for each input.

People paste that code, so it is built from numbers alone: no name or text from a model is in it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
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
from onnxweave.verification.samples import Feeds, typical_sample

_FEW = 8  # So many numbers are written out. The range of so few would give them away.
_SMALL = 8  # Generated integers are positive and below this, unless they index a table.
_MOST_GENERATED, _CUT = 1 << 25, 3  # Elements, and the length of an axis that is cut.

_Shape = tuple[int, ...]


def inputs_report(graph: ir.Graph, inputs: Inputs, is_frozen: bool) -> list[ModelInput]:
    known, tried = {fed.name: fed for fed in inputs.fed}, _generated(inputs)
    names = (str(value.name) for value in graph.inputs if not value.is_initializer())
    return [
        _described(known[name], inputs, tried[name], is_frozen)
        if name in known
        else ModelInput(name=name, kind="other", type="", dims=[], example="None")
        for name in names
    ]


def _described(fed: Input, inputs: Inputs, tried: NDArray[Any], is_frozen: bool) -> ModelInput:
    layers = list(_layers(declared_type(fed.value)))
    dims = inputs.shapes[fed.name] if is_frozen and fed.is_tensor else fed.dims
    dims = () if layers[-1].HasField("map_type") else dims[fed.lists :]
    has_array = fed.dtype.numpy().isbuiltin == 1
    return ModelInput(
        name=fed.name,
        kind=str(layers[0].WhichOneof("value")).removesuffix("_type"),
        type=fed.type_name,
        dims=[None if dim == "" else dim for dim in dims],
        example=_example(fed, inputs, tried, layers[-1]) if has_array else "None",
    )


def _layers(kind: TypeProto) -> Iterator[TypeProto]:
    yield kind
    while (field := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
        yield (kind := getattr(kind, field).elem_type)


def _generated(inputs: Inputs) -> Feeds:
    """The sample that the model was tried on, with nothing of the user's but the settings.

    If it would be large, its long tensors are cut: only their ranges matter.
    """
    fit = inputs.fits[0]
    if sum(map(math.prod, fit.shapes.values())) > _MOST_GENERATED:
        long = {name: shape for name, shape in fit.shapes.items() if math.prod(shape) > LONGEST}
        cut = {name: tuple(min(size, _CUT) for size in shape) for name, shape in long.items()}
        fit = replace(fit, shapes={**fit.shapes, **cut})
    found = {name: array for name, array in inputs.found.items() if name not in inputs.given}
    return typical_sample(replace(inputs, fits=(fit,), given={}, found=found, caches={}))


def _example(fed: Input, inputs: Inputs, tried: NDArray[Any], innermost: TypeProto) -> str:
    """A sequence is a list, a map is a dict, and an optional is what it holds."""
    shape, given = tuple(inputs.shapes[fed.name]), inputs.given.get(fed.name)
    if given is not None and is_ragged(given):
        return f"[{', '.join(_beside(fed, item.shape, item, tried, inputs) for item in given)}]"
    code = _array(fed, shape[fed.lists :], inputs, tried)
    if innermost.HasField("map_type"):
        key = "str(n)" if innermost.map_type.key_type == TensorProto.STRING else "n"
        code = f"{{{key}: item for n, item in enumerate({code}.tolist())}}"
    for count in reversed(shape[: fed.lists]):
        code = f"[{code} for _ in range({count})]"
    return code


def _array(fed: Input, shape: _Shape, inputs: Inputs, tried: NDArray[Any]) -> str:
    if inputs.decoder and (content := inputs.decoder.contents.get(fed.name)):
        step = inputs.decoder.step_of(inputs.shapes)  # Every row of the batch is full.
        if content == "positions" and step.new > 1:
            return f"np.resize(np.arange({step.cached}, {step.total}, dtype={_type(fed)}), {shape})"
        numbers = {"count": 1, "total": step.total, "has past": int(step.cached > 0)}
        return _filled(fed, shape, numbers.get(content, step.total - 1))
    given, is_setting = inputs.given.get(fed.name), fed.name in inputs.fits[0].values
    if given is not None and not (is_setting and given.size <= LONGEST):
        return _beside(fed, shape, given, tried, inputs)
    if is_setting or fed.name in inputs.found:
        return _like(fed, shape, tried)
    return _usual(fed, shape, tried)


def _beside(
    fed: Input, shape: _Shape, given: NDArray[Any], tried: NDArray[Any], inputs: Inputs
) -> str:
    """For an input with a sample of the user's. It shows no number that the shapes do not."""
    if fed.dtype.is_integer() and given.size and tried.size and "mask" not in fed.name.lower():
        sizes = {size for each in inputs.shapes.values() for size in each if size > 1}
        if given.size <= _FEW and sizes.issuperset(given.flat):
            return _like(fed, shape, given)
        if given.size > _FEW and 0 <= given.max() < min(tried.max(), _SMALL):
            return _integers(fed, shape, int(given.min() > 0), int(given.max()) + 1)
    return _usual(fed, shape, tried)


def _usual(fed: Input, shape: _Shape, tried: NDArray[Any]) -> str:
    """A few numbers are those that were tried, because the model may refuse others like them."""
    if "mask" in fed.name.lower() and shape and fed.dtype != ir.DataType.STRING:
        return _filled(fed, shape, 1)
    if fed.dtype.is_floating_point() and math.prod(shape) != 1:
        return f"rng.standard_normal({shape}).astype({_type(fed)})"
    if fed.dtype.is_integer() and tried.size > _FEW and tried.min() < tried.max():
        low = int(tried.min() > 0 and tried.max() < _SMALL)
        return _integers(fed, shape, low, int(tried.max()) + 1)
    return _like(fed, shape, tried)


def _like(fed: Input, shape: _Shape, array: NDArray[Any]) -> str:
    """Its items if they are few or regular, and otherwise a choice among them."""
    items = array.ravel()[: math.prod(shape)]
    if not items.size or fed.dtype == ir.DataType.STRING or (items == items[0]).all():
        return _filled(fed, shape, items[:1].tolist()[0] if items.size else 0)
    if items.size <= (LONGEST if fed.dtype.is_integer() else _FEW):
        code = f"np.array({_list(items.tolist())}, {_type(fed)})"
    elif np.array_equal(items, np.arange(items.size)):
        code = f"np.arange({items.size}, dtype={_type(fed)})"
    else:
        code = f"rng.choice({_list(np.unique(items)[:_FEW].tolist())}, {shape})"
        return f"{code}.astype({_type(fed)})"
    return code if shape == items.shape else f"np.resize({code}, {shape})"


def _integers(fed: Input, shape: _Shape, low: int, high: int) -> str:
    return f"rng.integers({low}, {high}, {shape}, dtype={_type(fed)})"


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
