"""Chooses the typical inputs: what the options give, and for the rest what the model can take."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxweave.model.decoder import Axis, Decoder
from onnxweave.model.find_decoder import find_decoder
from onnxweave.model.fitting import Arrays, Fit, Fitter, Shapes, as_sum
from onnxweave.model.given import check_given
from onnxweave.model.input_arrays import Input, is_ragged, python_obstacle
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.sample_file import read_samples
from onnxweave.model.settings import setting_of
from onnxweave.options import Options

_LENGTHS = (128, 64, 32, 16, 8, 4, 2)  # For an axis that nothing fixes. The first is the default.
_MOST_OPEN = 1 << 21  # The product of the sizes that we choose for one input.
_MOST_ELEMENTS = 1 << 25  # Of any tensor, as far as it depends on them.
_ONCE_CUT = 1 / 16  # Of those: lengths that cannot be usual may as well be quick to verify.


@dataclass(frozen=True)
class Findings:
    """What running the model has shown, beyond what its graph tells."""

    sizes: Mapping[Axis, int] = field(default_factory=dict)
    values: Arrays = field(default_factory=dict)
    ranks: Mapping[str, int] = field(default_factory=dict)
    body_of: str | None = None  # A node in a body that runs.
    is_decoder: bool = True  # False if it looks like one, but refuses the steps of one.


def resolve_inputs(graph: ir.Graph, options: Options) -> Inputs:
    """Without running the model."""
    return Chooser(graph, options).choose(Findings())


class Chooser:
    def __init__(self, graph: ir.Graph, options: Options) -> None:
        self.graph, self._options = graph, options
        self._given = given = check_given(graph.inputs, options, read_samples(options.inputs))
        self._values = [v for v in graph.inputs if not v.is_initializer() or v.name in given.arrays]
        self._decoder = find_decoder(graph, self._values)
        self._fitters: dict[object, Fitter] = {}

    def choose(self, findings: Findings) -> Inputs:
        fed = self._given.described(self._values, findings.ranks)
        decoder = self._decoder if findings.is_decoder else None
        kept = list(self._kept_by_case(fed, findings))
        steps = (sizes for case in kept for sizes in _steps(case, decoder))
        fitted = [self._fitted(fed, sizes, decoder, findings) for sizes in steps]
        ragged = {name: array for name, array in self._given.arrays.items() if is_ragged(array)}
        fits: list[Fit] = []
        for fit, _ in fitted:
            if all(fit.shapes != other.shapes for other in fits):
                fits.append(fit)
        return Inputs(
            fed=tuple(fed),
            fits=tuple(fits[: 1 if self._options.static else None]),
            fitter=fitted[0][1],
            asked=frozenset(kept[0].keys() - findings.sizes.keys()),
            given=self._given.arrays,
            found={**findings.values, **ragged},
            tried=frozenset(findings.sizes),
            obstacle=python_obstacle(self.graph, fed),
            static=self._options.static,
            decoder=decoder,
        )

    def _kept_by_case(self, fed: Sequence[Input], findings: Findings) -> Iterator[dict[Axis, int]]:
        """A given shape gives its names their sizes. The sizes of a later case change it."""
        first, *others = self._options.dims_by_case
        for each in (each for each in fed if each.name in self._given.shapes):
            named = zip(each.labels, self._given.shapes[each.name], strict=True)
            first = {**{k: n for a, (k, n) in enumerate(named) if each.shared_label(a)}, **first}
        for dims in ({}, *others):
            known, kept = {**first, **dims}, dict(findings.sizes)
            for each in fed:
                shape = self._given.shapes.get(each.name)
                for axis, (dim, label) in enumerate(zip(each.dims, each.labels, strict=True)):
                    terms = [int(w) if w.isdigit() else known.get(w) for w in as_sum(label)]
                    if shape is not None or isinstance(dim, int):
                        kept[each.name, axis] = dims.get(label, shape[axis] if shape else int(dim))
                    elif label in known or (terms and None not in terms):
                        kept[each.name, axis] = known.get(label, sum(filter(None, terms)))
            yield kept

    def _fitted(
        self,
        fed: Sequence[Input],
        kept: Mapping[Axis, int],
        decoder: Decoder | None,
        findings: Findings,
    ) -> tuple[Fit, Fitter]:
        """With the longest of the default lengths that keeps the model's tensors moderate."""
        candidates = (each for each in fed if not (decoder and each.name in decoder.contents))
        settings = {s.input.name: s for each in candidates if (s := setting_of(each, fed))}
        lengths = {
            (name, axis): setting.length
            for name, setting in settings.items()
            for axis in setting.input.dynamic_axes
        }
        kept, last = {**lengths, **kept}, None
        for length in _LENGTHS:
            start = _defaults(fed, kept, self._options.dims_by_case[0], length)
            key = *(len(shape) for shape in start.values()), *map(start.get, settings)
            fitter = self._fitters.setdefault(key, Fitter(self.graph, fed, settings, start))
            values = {**findings.values, **self._given.arrays}
            values = {n: np.resize(a, start[n]) for n, a in values.items() if n in settings}
            fit = fitter.fit(start, kept, values, findings.body_of)
            chosen = max(
                math.prod(size for axis, size in enumerate(shape) if (name, axis) not in kept)
                for name, shape in {"": (), **fit.shapes}.items()
            )
            load = max(fitter.peak(fit) / _MOST_ELEMENTS, chosen / _MOST_OPEN) if chosen > 1 else 0
            if last and load >= last[0]:
                break
            if load <= (_ONCE_CUT if last else 1):
                return fit, fitter
            last = load, fit
        assert last
        return last[1], fitter


def _steps(kept: Mapping[Axis, int], decoder: Decoder | None) -> list[Mapping[Axis, int]]:
    """A decoder has several, unless its lengths are given."""
    if not decoder:
        return [kept]
    return [{**decoder.sizes(step), **kept} for step in decoder.typical_steps(kept)]


def _defaults(
    fed: Sequence[Input], kept: Mapping[Axis, int], dims: Mapping[str, int], length: int
) -> Shapes:
    known = dict(dims)
    for each in fed:
        labels = ((axis, each.shared_label(axis)) for axis in each.dynamic_axes)
        known |= {label: kept[each.name, a] for a, label in labels if (each.name, a) in kept}

    def size(each: Input, axis: int) -> int:
        default, label = each.default(axis, length), each.shared_label(axis)
        if (each.name, axis) in kept or not label:
            return kept.get((each.name, axis), default)
        if label not in known and (words := as_sum(label)):
            return sum(int(w) if w.isdigit() else known.setdefault(w, default) for w in words)
        return known.setdefault(label, default)

    return {each.name: tuple(size(each, axis) for axis in range(len(each.dims))) for each in fed}
