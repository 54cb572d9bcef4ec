"""What the options say of a model's inputs, checked against what the model declares."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.errors import InvalidInput
from onnxweave.model.fitting import Arrays, Shapes, as_sum
from onnxweave.model.input_arrays import Input, is_ragged
from onnxweave.model.sample_file import Sample
from onnxweave.options import Options
from onnxweave.wording import option


@dataclass(frozen=True)
class Given:
    shapes: Shapes  # Of the options and of the samples.
    arrays: Arrays  # The samples' values, in their inputs' types.

    def described(self, values: Sequence[ir.Value], ranks: Mapping[str, int]) -> list[Input]:
        """`ranks` are for inputs that declare none, and have no given shape."""
        ranks = {**ranks, **{name: len(shape) for name, shape in self.shapes.items()}}
        found = (Input.of(value, ranks.get(str(value.name))) for value in values)
        ragged = {name for name, array in self.arrays.items() if is_ragged(array)}
        return [
            replace(fed, dims=self.shapes[fed.name]) if fed.name in ragged else fed
            for fed in found
            if fed
        ]


def check_given(
    inputs: Sequence[ir.Value], options: Options, samples: Mapping[str, Sample]
) -> Given:
    samples, names = _with_sequences(samples, inputs), [str(value.name) for value in inputs]
    _check_names("input", "shape", options.shapes, names)
    _check_names("input", "inputs", samples, names)
    shapes = {name: tuple(shape) for name, shape in options.shapes.items()}
    for name, sample in samples.items():
        if shapes.setdefault(name, sample.shape) != sample.shape:
            raise InvalidInput(
                f"input {name!r} has one shape in the samples and another in the options",
                field="shape",
            )
    given = Given(shapes, {name: sample.values for name, sample in samples.items()})
    known = {fed.name: fed for fed in given.described(inputs, {})}
    fields = {name: "shape" if name in options.shapes else "inputs" for name in shapes}
    if unknown := sorted(shapes.keys() - known.keys()):
        problem = f"input {unknown[0]!r} has a type that no array can stand for"
        raise InvalidInput(problem, field=fields[unknown[0]])
    _check_names("dimension", "dim", options.dims, _dimension_names(known.values()))
    arrays = {name: _as_declared(array, known[name]) for name, array in given.arrays.items()}
    for name, shape in shapes.items():
        _check_shape(known[name], shape, options.dims_by_case[0], fields[name])
    return Given(shapes, arrays)


def shared_out(
    graphs: Sequence[Sequence[ir.Value]], options: Options, samples: Collection[str]
) -> Iterator[tuple[Options, list[str]]]:
    """For the inputs of each of a folder's graphs: the sizes and samples whose names it has."""
    inputs = [[str(value.name) for value in graph] for graph in graphs]
    dims = [_dimension_names(filter(None, map(Input.of, graph))) for graph in graphs]
    all_inputs, all_dims = ([*dict.fromkeys(itertools.chain(*each))] for each in (inputs, dims))
    # The tensors of a sequence may be given as INPUT.0, INPUT.1 and so on.
    owners = {n: n if n in all_inputs else n.rpartition(".")[0] or n for n in samples}
    _check_names("input", "shape", options.shapes, all_inputs)
    _check_names("input", "inputs", owners.values(), all_inputs)
    _check_names("dimension", "dim", options.dims, all_dims)
    for own_inputs, own_dims in zip(inputs, dims, strict=True):
        share = replace(
            options,
            dims={name: size for name, size in options.dims.items() if name in own_dims},
            shapes={name: shape for name, shape in options.shapes.items() if name in own_inputs},
        )
        yield share, [name for name, owner in owners.items() if owner in own_inputs]


def _with_sequences(samples: Mapping[str, Sample], inputs: Sequence[ir.Value]) -> dict[str, Sample]:
    """The arrays NAME.0, NAME.1 and so on are the tensors of the sequence NAME."""
    left = dict(samples)
    for fed in (fed for fed in map(Input.of, inputs) if fed and fed.lists and fed.name not in left):
        names = itertools.takewhile(
            left.__contains__, (f"{fed.name}.{n}" for n in itertools.count())
        )
        items = [left.pop(name) for name in list(names)]
        values, count = [_as_declared(item.values, fed) for item in items], len(items)
        if len({item.shape for item in items}) == 1:
            left[fed.name] = Sample((count, *items[0].shape), np.stack(values))
        elif items:
            left[fed.name] = Sample((count,), np.fromiter(values, object, count))
    return left


def _dimension_names(inputs: Iterable[Input]) -> list[str]:
    labels = [label for fed in inputs for label in fed.labels if label]
    words = [word for label in labels for word in as_sum(label) if not word.isdigit()]
    return list(dict.fromkeys(labels + words))


def _check_names(what: str, field: str, asked: Iterable[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
            listed = listed or f"none with a name; {option('shape')} takes any"
            problem = f"the model has no {what} named {name!r}: it has {listed}"
            raise InvalidInput(problem, field=field)


def _check_shape(fed: Input, shape: Sequence[int], dims: Mapping[str, int], field: str) -> None:
    if len(shape) != len(fed.dims) or any(
        isinstance(dim, int) and dim != size for dim, size in zip(fed.dims, shape, strict=True)
    ):
        declared = ",".join(str(dim) or "?" for dim in fed.dims)
        stacked = ", with its tensors stacked" * bool(fed.lists)
        problem = f"input {fed.name!r} is declared as [{declared}]{stacked}, not {list(shape)}"
        raise InvalidInput(problem, field=field)
    for label, size in zip(fed.labels, shape, strict=True):
        if dims.get(label, size) != size:
            problem = f"dimension {label!r} is {dims[label]}, but {size} in input {fed.name!r}"
            raise InvalidInput(problem, field="dim")


def _as_declared(array: NDArray[Any], fed: Input) -> NDArray[Any]:
    """Floats may come in another precision. Anything else must convert without loss."""
    dtype = fed.dtype
    if array.dtype == object:  # The file holds no objects, so it has been converted.
        return array
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    if (array.dtype.kind == "U") == (dtype == ir.DataType.STRING) and array.dtype.kind in "Ubiuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy())
        if dtype.is_floating_point() or np.array_equal(converted, array):
            return converted
    problem = f"input {fed.name!r} is {dtype.name.lower()}, but its sample is {array.dtype}"
    raise InvalidInput(problem, field="inputs")
