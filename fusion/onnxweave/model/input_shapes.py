"""The typical shape of each input, from the options that the user gave."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.model.decoder import Axis, Decoder, Step
from onnxweave.model.find_decoder import find_decoder
from onnxweave.model.sample_file import read_samples
from onnxweave.options import Options

Shapes = dict[str, tuple[int, ...]]

_DEFAULT_BATCH = 1
_DEFAULT_SIZE = 128
_FAR_BATCHES = (1, 8, 64, 512, 4096, 65536)
_FAR_LENGTHS = (None, 1, 512, 4095)
_MOST_ELEMENTS = 2**31  # In one input: the model is run at this size, several times over.


@dataclass(frozen=True)
class Inputs:
    """The inputs that a caller must feed. `given` has the samples that came with `--inputs`."""

    values: tuple[ir.Value, ...]
    cases: tuple[Shapes, ...]  # The typical shapes. The first leads.
    given: Mapping[str, NDArray[Any]]
    static: bool  # Whether these are the only shapes that the result must take.
    decoder: Decoder | None = None
    caches: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # Filled by the decoder.

    @property
    def shapes(self) -> Shapes:
        return self.cases[0]

    def check_verifiable(self) -> None:
        for name, shape in (item for shapes in self.cases for item in shapes.items()):
            if math.prod(shape) > _MOST_ELEMENTS:
                raise Unsupported(
                    f"input {name!r} of shape {list(shape)} is too large to verify:"
                    " give a smaller size"
                )

    def far_cases(self) -> Iterator[list[Shapes]]:
        """Sizes that are far from the typical ones, in lists with a growing batch."""
        if self.decoder:
            for steps in self.decoder.far_steps(_FAR_BATCHES):
                yield [shapes for step in steps if (shapes := self.at_step(step))]
        else:
            yield from ([self._resized(b, n) for b in _FAR_BATCHES] for n in _FAR_LENGTHS)

    def at_step(self, step: Step) -> Shapes | None:
        """Those of a decoder. None if it cannot take that step, or its sizes are fixed."""
        if not (self.decoder and self.decoder.takes(step)):
            return None
        sizes = self.decoder.sizes(step)
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for value in self.values:
            for axis, dim in enumerate(value.shape or ()):
                place, old = (str(value.name), axis), shapes[str(value.name)][axis]
                if isinstance(self.decoder.roles.get(place, 0), int) or sizes[place] == old:
                    continue
                if self.static or not is_dynamic(dim):
                    return None
                shapes[str(value.name)][axis] = sizes[place]
        return {name: tuple(shape) for name, shape in shapes.items()}

    def _resized(self, batch: int, length: int | None) -> Shapes:
        """Unequal lengths grow by one whole factor, so that sums still hold. None keeps them.

        A dynamic first axis is the batch, unless its name is also that of a later axis.
        """
        values = () if self.static else self.values
        later = {label for value in values for label in _labels(value)[1:] if label}
        is_length = {
            (str(value.name), axis): bool(axis) or label in later
            for value in values
            for axis, (dim, label) in enumerate(zip(value.shape or (), _labels(value), strict=True))
            if is_dynamic(dim)
        }
        old = {self.shapes[name][axis] for (name, axis), is_it in is_length.items() if is_it}
        factor = max((length or 0) // max([1, *old]), 1)
        new = {size: length if length and len(old) == 1 else size * factor for size in old}
        shapes = {name: list(shape) for name, shape in self.shapes.items()}
        for (name, axis), is_it in is_length.items():
            shapes[name][axis] = new[shapes[name][axis]] if is_it else batch
        return {name: tuple(shape) for name, shape in shapes.items()}


def resolve_inputs(graph: ir.Graph, options: Options) -> Inputs:
    declared = {str(value.name): value for value in graph.inputs}
    given = read_samples(Path(options.inputs)) if options.inputs is not None else {}
    _check_names("input", [*options.shapes, *given], list(declared))
    labels = [label for value in graph.inputs for label in _labels(value) if label]
    words = [
        word for label in labels if (sum_ := _as_sum(label)) for word in sum_ if not word.isdigit()
    ]
    _check_names("dimension", list(options.dims), list(dict.fromkeys(labels + words)))
    given = {name: _as_declared(array, declared[name]) for name, array in given.items()}
    fixed = {name: tuple(shape) for name, shape in options.shapes.items()}
    for name, array in given.items():
        if fixed.setdefault(name, array.shape) != array.shape:
            raise InvalidInput(
                f"input {name!r} has one shape in the samples and another in the options"
            )
    values = tuple(
        value for name, value in declared.items() if not value.is_initializer() or name in given
    )
    first, *others = options.dims_by_case
    for name, shape in fixed.items():
        _check_shape(declared[name], shape, options.dims_by_case[0])
        first = {
            **{k: n for k, n in zip(_labels(declared[name]), shape, strict=False) if k},
            **first,
        }
    decoder, cases = find_decoder(graph, values), list[Shapes]()
    asked = [(fixed, first), *((_resized(fixed, declared, d), {**first, **d}) for d in others)]
    for shapes, dims in asked:
        cases += (case for case in _cases(values, shapes, dims, decoder) if case not in cases)
    return Inputs(
        values, tuple(cases[: 1 if options.static else None]), given, options.static, decoder
    )


def _cases(
    values: Sequence[ir.Value], fixed: Shapes, dims: Mapping[str, int], decoder: Decoder | None
) -> Iterator[Shapes]:
    """A decoder has several, unless its lengths are given."""
    given = {
        (str(value.name), axis): dim if isinstance(dim, int) else dims[label]
        for value in values
        for axis, (dim, label) in enumerate(zip(value.shape or (), _labels(value), strict=True))
        if label in dims or not is_dynamic(dim)
    }
    given |= {(name, axis): n for name, shape in fixed.items() for axis, n in enumerate(shape)}
    for found in map(decoder.sizes, decoder.typical_steps(given)) if decoder else [{}]:
        known, sizes = dict(dims), {**found, **given}
        yield {
            str(v.name): fixed[v.name] if v.name in fixed else _typical(v, known, sizes)
            for v in values
        }


def _resized(fixed: Shapes, declared: Mapping[str, ir.Value], dims: Mapping[str, int]) -> Shapes:
    return {
        name: tuple(map(dims.get, _labels(declared[name]) or [""] * len(shape), shape))
        for name, shape in fixed.items()
    }


def is_dynamic(dimension: int | ir.SymbolicDim) -> bool:
    return not isinstance(dimension, int) or dimension < 0


def _labels(value: ir.Value) -> list[str]:
    return ["" if isinstance(dim, int) else str(dim.value or "") for dim in value.shape or ()]


def _as_sum(label: str) -> list[str]:
    """The terms of a name such as "past_length + 1", which exporters write."""
    return re.split(r"\s*\+\s*", label) if re.fullmatch(r"\w+(\s*\+\s*\w+)+", label) else []


def _typical(value: ir.Value, dims: dict[str, int], sizes: Mapping[Axis, int]) -> tuple[int, ...]:
    if not isinstance(value.type, ir.TensorType):
        raise Unsupported(f"input {value.name!r} is not a tensor, so the model cannot be verified")
    if value.shape is None:
        raise InvalidInput(
            f"input {value.name!r} has no declared rank: give its shape with --shape"
        )
    shape = []
    for axis, label in enumerate(_labels(value)):
        default = _DEFAULT_BATCH if axis == 0 and len(value.shape) > 1 else _DEFAULT_SIZE
        if (size := sizes.get((str(value.name), axis))) is not None:
            shape.append(size)
        elif label not in dims and (words := _as_sum(label)):
            shape.append(sum(int(w) if w.isdigit() else dims.setdefault(w, default) for w in words))
        else:
            shape.append(dims.setdefault(label, default) if label else default)
    return tuple(shape)


def _check_names(what: str, asked: Sequence[str], known: Sequence[str]) -> None:
    for name in asked:
        if name not in known:
            listed = ", ".join(map(repr, known[:12])) + (", ..." if len(known) > 12 else "")
            advice = f"it has {listed}" if known else "it has none with a name; --shape takes any"
            raise InvalidInput(f"the model has no {what} named {name!r}: {advice}")


def _check_shape(value: ir.Value, shape: Sequence[int], dims: Mapping[str, int]) -> None:
    if value.shape is None:
        return
    if len(shape) != len(value.shape) or any(
        not is_dynamic(dim) and dim != size for dim, size in zip(value.shape, shape, strict=True)
    ):
        raise InvalidInput(f"input {value.name!r} is declared as {value.shape}, not {list(shape)}")
    for label, size in zip(_labels(value), shape, strict=True):
        if dims.get(label, size) != size:
            raise InvalidInput(
                f"dimension {label!r} is {dims[label]}, but {size} in input {value.name!r}"
            )


def _as_declared(array: NDArray[Any], value: ir.Value) -> NDArray[Any]:
    """Floats may come in another precision. Anything else must convert without loss."""
    if not isinstance(value.type, ir.TensorType):
        raise Unsupported(f"input {value.name!r} is not a tensor, so the model cannot be verified")
    dtype = value.type.dtype
    if (array.dtype.kind == "U") == (dtype == ir.DataType.STRING) and array.dtype.kind in "Ubiuf":
        with np.errstate(all="ignore"):
            converted = array.astype(dtype.numpy())
        if dtype.is_floating_point() or np.array_equal(converted, array):
            return converted
    raise InvalidInput(
        f"input {value.name!r} is {dtype.name.lower()}, but its sample is {array.dtype}"
    )
