"""The original model's samples with their right answers, and what they leave unchecked."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxweave.analysis.weights import read_tensor
from onnxweave.errors import InvalidInput
from onnxweave.model.foreign import foreign_nodes
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.save import is_ours
from onnxweave.model.workspace import Workspace, data_bytes
from onnxweave.verification import samples as generated
from onnxweave.verification import substitutes
from onnxweave.verification.caches import own_caches
from onnxweave.verification.compare import shows_something
from onnxweave.verification.expansions import expansion_notes
from onnxweave.verification.goals import Branch, Goal
from onnxweave.verification.interface import overridable
from onnxweave.verification.likeness import without_twin
from onnxweave.verification.probes import with_branches
from onnxweave.verification.runner import RunFailed, Runner, TooLong, with_unrunnable_marked
from onnxweave.verification.samples import OTHER, TYPICAL, Feeds
from onnxweave.verification.search import Search, described
from onnxweave.verification.tryout import refusal
from onnxweave.verification.variations import overridden
from onnxweave.wording import shapes_text

_MOST_FORCED = 16
_MOST_EDGES = 16
_MOST_LEVELS = 6
_MOST_OVERRIDDEN_BYTES = 1 << 26


@dataclass(frozen=True)
class Sample:
    kind: str
    feeds: Feeds
    results: Sequence[Any]
    model: onnx.ModelProto  # What gave the results.
    forced: tuple[Branch, ...] = ()


@dataclass(frozen=True)
class Coverage:
    samples: list[Sample]  # Each shows something in some output.
    unchecked: list[str]
    is_enough: bool  # Whether each output showed, and the models test alike where nothing reached.


class Sampler:
    """`other` is a model that may test for other things than this one, and not just fewer."""

    def __init__(
        self,
        model: onnx.ModelProto,
        inputs: Inputs,
        workspace: Workspace,
        other: onnx.ModelProto | None = None,
    ) -> None:
        self.model, self.workspace = with_unrunnable_marked(model, workspace), workspace
        self.notes = expansion_notes(model)
        self.has_foreign = bool(foreign_nodes(self.model))
        self._inputs, self._other = inputs, other

    @property
    def samples(self) -> list[Sample]:
        """The plain ones, typical first. None if a foreign node has no substitute that runs."""
        if isinstance(self._plain, InvalidInput):
            raise self._plain
        return self._plain

    @property
    def obstacle(self) -> str:
        """Why there are no true samples."""
        return self._inputs.obstacle or substitutes.obstacle(self.model)

    @property
    def true_samples(self) -> list[Sample]:
        """None if the model has foreign nodes: the results are then those of their substitutes."""
        return [] if self.has_foreign else self.samples

    @functools.cached_property
    def samples_for_groups(self) -> list[Sample]:
        """If the whole model has none, those of the part before its foreign nodes."""
        if self.samples or not (front := substitutes.front_of(self.model)).graph.output:
            return self.samples
        found = Sampler(front, self._inputs, self.workspace)._plain
        return [] if isinstance(found, InvalidInput) else found

    @property
    def samples_at_every_size(self) -> list[Sample]:
        return self.samples and [*self.samples, *self._at_further_sizes()[0]]

    @functools.cached_property
    def samples_at_edges(self) -> list[Sample]:
        """Where a broadcast changes its meaning: with an axis of 1, and one as long as another."""
        if not self.samples or self._inputs.decoder:
            return []
        sizes = {1, *(size for shape in self._inputs.shapes.values() for size in shape if size)}
        runner, found = Runner(self.model, self.workspace), list[Sample]()
        seen = [[array.shape for array in sample.feeds.values()] for sample in self.samples]
        for feeds in itertools.islice(
            generated.sized_samples(self._inputs, sorted(sizes)), _MOST_EDGES
        ):
            if (shapes := [array.shape for array in feeds.values()]) not in seen:
                seen.append(shapes)
                with suppress(RunFailed):
                    found.append(self._first(runner, OTHER, [feeds]))
        return found

    @functools.cached_property
    def coverage(self) -> Coverage:
        if not (samples := list(self.samples)):
            unrun = self._inputs.obstacle and f"the whole model was not run: {self.obstacle}"
            return Coverage([], [unrun or substitutes.unchecked(self.model, has_run=False)], False)
        models = [self.model, *filter(None, [self._other])]
        search = Search(models, [s.feeds for s in samples], self.workspace, self._inputs.static)
        runner = Runner(self.model, self.workspace)
        further, unchecked = self._at_further_sizes()
        for sample in further:
            search.count(sample.feeds)
        unchecked += self._seek(search)
        forced = list(self._forced(search))
        search.close()
        for kind, feeds in search.found:
            samples.append(Sample(kind, feeds, runner.run(feeds), self.model))
        samples = [s for s in (*samples, *further, *forced) if any(map(shows_something, s.results))]
        blind = [
            f"output {output.name!r} is empty, NaN or infinite on every sample"
            for number, output in enumerate(self.model.graph.output)
            if not any(shows_something(sample.results[number]) for sample in samples)
            and not (samples and _is_always_empty(output))
        ]
        unlike = self._unlike(search) if self._other else []
        unchecked += _partly_blind(self.model, samples)
        unchecked += [f"{line}, and the models differ there" for line in described(unlike)]
        unchecked += described(goal for goal in search.unmet(0) if goal not in unlike)
        unchecked += [substitutes.unchecked(self.model, has_run=True)] if self.has_foreign else []
        return Coverage(samples, [*blind, *unchecked], not (blind or unlike))

    @functools.cached_property
    def _plain(self) -> list[Sample] | InvalidInput:
        if self._inputs.obstacle or not substitutes.can_substitute(self.model):
            return []
        if self._inputs.refusal and not self.has_foreign:
            return InvalidInput(self._inputs.refusal)
        self._fill_caches(runner := Runner(self.model, self.workspace))
        try:
            samples = [self._first(runner, TYPICAL, [generated.typical_sample(self._inputs)])]
        except RunFailed as error:
            return [] if self.has_foreign else InvalidInput(refusal(self._inputs, error))
        try:
            samples.append(self._first(runner, OTHER, generated.other_samples(self._inputs)))
        except RunFailed:
            self.notes.append("verified at one size only: the model refuses generated inputs")
        return samples

    def _fill_caches(self, runner: Runner) -> None:
        """They stay random if the model takes no prompt."""
        names = self._inputs.decoder.caches if self._inputs.decoder else ()
        for feeds in generated.short_prompts(self._inputs) if names else ():
            with suppress(RunFailed):
                results = runner.run(feeds, runner.first_limit)
                named = {v.name: r for v, r in zip(self.model.graph.output, results, strict=True)}
                caches = own_caches({name: feeds[name] for name in names}, named)
                self._inputs = replace(self._inputs, caches=caches)
                return

    def _at_further_sizes(self) -> tuple[list[Sample], list[str]]:
        samples, refusals, runner = [], [], Runner(self.model, self.workspace)
        for fit in self._inputs.fits[1:]:
            inputs, shapes = replace(self._inputs, fits=(fit,), given={}), fit.shapes
            try:
                samples.append(self._first(runner, TYPICAL, [generated.typical_sample(inputs)]))
            except RunFailed as error:
                refusals.append(f"the original does not run at {shapes_text(shapes)}: {error}")
        return samples, refusals

    def _unlike(self, search: Search) -> list[Goal]:
        """The tests that nothing reached and that one model lacks."""
        assert self._other
        unmet = [search.unmet(0), search.unmet(1)]
        feeds = [*(s.feeds for s in self.samples), *(f for _, f in search.found[:_MOST_LEVELS])]
        if is_ours(self._other):  # The attention rewrite spells guards against NaN in its own way.
            unmet = [[goal for goal in unmet[0] if not goal.is_about_nan], []]
        pairs = zip(unmet, search.probed, search.probed[::-1], strict=True)
        return [goal for pair in pairs for goal in without_twin(*pair, feeds)]

    def _first(self, runner: Runner, kind: str, candidates: Iterable[Feeds]) -> Sample:
        failures = []
        for feeds in candidates:
            try:
                return Sample(kind, feeds, runner.run(feeds, runner.first_limit), self.model)
            except TooLong:
                raise
            except RunFailed as error:
                failures.append(error)
        raise failures[0]

    def _seek(self, search: Search) -> list[str]:
        base = self.samples[0].feeds
        if not self._inputs.given:
            base = next(filter(search.shows, generated.short_samples(self._inputs)), base)
        fixed = [tensor.name for tensor in overridable(self.model)]
        fixed += self._inputs.decoder.contents if self._inputs.decoder else ()
        fixed += self._inputs.caches
        unchecked = search.vary(base, fixed)
        search.seek("sizes that reach a test", lambda: self._at_tested_sizes(search))
        optional = {f.name for f in self._inputs.fed if isinstance(f.value.type, ir.OptionalType)}
        if optional:
            search.add("optional inputs left out", [{n: base[n] for n in base.keys() - optional}])
        defaults, left = {}, _MOST_OVERRIDDEN_BYTES
        for tensor in sorted(overridable(self.model), key=data_bytes):
            if (left := left - data_bytes(tensor)) >= 0 and tensor.data_type != tensor.STRING:
                stored = ir.serde.deserialize_tensor(tensor, self.workspace.folder)
                defaults[tensor.name] = read_tensor(stored)
        if defaults:
            search.add("initializers replaced", overridden(base, defaults))
        fed = {name for _, feeds in search.found for name in feeds} | set(self._inputs.given)
        if kept := [tensor.name for tensor in overridable(self.model) if tensor.name not in fed]:
            more = f" and {len(kept) - 1} more" * (len(kept) > 1)
            unchecked.append(f"input {kept[0]!r}{more}: no sample replaces its initializer")
        return unchecked

    def _at_tested_sizes(self, search: Search) -> Iterator[Feeds]:
        tested = (c for goal in search.unmet() if goal.depends_on_sizes for c in goal.constants)
        near = (size for c in tested for size in (c, c + 1, c - 1, math.ceil(c * 1.125)))
        sizes = dict.fromkeys(int(size) for size in near if size >= 1)
        return generated.sized_samples(self._inputs, sizes)

    def _forced(self, search: Search) -> Iterator[Sample]:
        """For branches that no sample takes. They may well refuse what was not meant for them."""
        tried, feeds = set[tuple[Branch, ...]](), self.samples[0].feeds
        while len(tried) < _MOST_FORCED:
            branches = (goal for goal in search.unmet(0) if goal.node.op_type == "If")
            if not (goal := next((goal for goal in branches if goal.path not in tried), None)):
                return
            tried.add(goal.path)
            if search.force(goal, feeds):
                model = with_branches(search.probed[0].model, goal.path)
                kind = f"a forced branch of {goal.node.name!r}"
                with suppress(RunFailed):
                    results = Runner(model, self.workspace).run(feeds)
                    yield Sample(kind, feeds, results, model, goal.path)


def _partly_blind(model: onnx.ModelProto, samples: Sequence[Sample]) -> Iterator[str]:
    for number, output in enumerate(model.graph.output):
        columns: list[Any] = [
            np.isnan(array).reshape(-1, array.shape[-1]).all(0)
            for sample in samples
            if isinstance(array := sample.results[number], np.ndarray)
            if array.dtype.kind == "f" and array.ndim and array.size
        ]
        count = np.all(columns, 0).sum() if len(set(map(len, columns))) == 1 else 0
        if count and count < len(columns[0]):
            yield f"output {output.name!r} is NaN on every sample in {count} of its columns"


def _is_always_empty(output: onnx.ValueInfoProto) -> bool:
    return any(
        d.HasField("dim_value") and not d.dim_value for d in output.type.tensor_type.shape.dim
    )
