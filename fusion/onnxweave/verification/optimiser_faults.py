"""Finds where ORT's optimiser throws on a model or changes its result, and puts barriers there."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

import numpy as np
import onnx

from onnxweave.analysis.case import Shapes
from onnxweave.analysis.facts import Facts
from onnxweave.errors import Error, InvalidInput
from onnxweave.forecast.lacking import Adapter
from onnxweave.model import barriers, protos
from onnxweave.model.barriers import Edge, with_barriers
from onnxweave.model.normalise import normalise
from onnxweave.model.precision import uses_types, widened
from onnxweave.model.workspace import Workspace, weight_bytes
from onnxweave.runtime.format import DOMAIN
from onnxweave.verification.compare import Verdict
from onnxweave.verification.coverage import Sample, Sampler
from onnxweave.verification.pieces import is_large
from onnxweave.verification.probes import has_branches, with_branches
from onnxweave.verification.records import Comparison
from onnxweave.verification.reference import Reference
from onnxweave.verification.runner import Device, RunFailed, Runner
from onnxweave.verification.samples import PLAIN, Feeds
from onnxweave.verification.substitutes import front_of, substitute

_HALF = onnx.TensorProto.FLOAT16
_MOST_TRIALS = 96  # After that, every barrier that might be needed stays.
_MOST_NAMES = 3
_SMALL = 1 << 22  # Bytes of weights, and elements of all values.
# These rewrites are meant to round in other places, and the last would copy every weight.
_DISABLED = (
    *("DynamicQuantizeMatMulFusion", "MatMulIntegerToFloatFusion", "DoubleQDQPairsRemover"),
    "FuseFp16InitializerToFp32NodeTransformer",
)
_CONFIG = {
    "session.disable_quant_qdq": "1",
    "optimization.disable_specified_optimizers": ";".join(_DISABLED),
    "optimization.constant_folding_max_output_size_in_bytes": str(1 << 20),
}

_T = TypeVar("_T")


class Mended(NamedTuple):
    model: onnx.ModelProto
    notes: Sequence[str] = ()


def mend_original(original: Sampler, shapes: Shapes, is_hurried: bool) -> Mended:
    """With marks, so that the planner does not leave to ORT what ORT would get wrong.

    A job that only plans `is_hurried`: it runs none but a small model, and needs no samples.
    """
    model, workspace, samples = original.model, original.workspace, list[Sample]()
    if not is_hurried and not is_large(model):  # A large one is run once, when it is fused.
        samples = original.samples_for_groups
    elif is_hurried and _is_small(model, shapes, workspace):
        with suppress(InvalidInput):
            samples = original.samples_for_groups
    if not samples:
        return Mended(model)
    if original.samples and not is_hurried:
        samples = [*samples, *_further_samples(original)]
    part = _unchanged if original.samples else front_of
    trial = _Trial.in_fp32(samples, workspace, part) or _Trial(samples, workspace, as_run=part)
    if not (fault := trial.fault(model)):
        return Mended(model)
    simple = workspace.serialize(normalise(model, workspace))
    if not (found := _needed(simple, trial)):
        return Mended(model)
    nodes = list(protos.all_nodes(simple))
    names = list(dict.fromkeys(f"{edge.reader} {nodes[edge.node].name!r}" for edge in found))
    more = len(names) - _MOST_NAMES
    note = (
        f"ONNX Runtime's optimiser gets the original wrong at {', '.join(names[:_MOST_NAMES])}"
        f"{f' and {more} more' * (more > 0)} ({fault}). The fused model keeps it from that rewrite,"
        " and the original's launches and time are estimated without it"
    )
    return Mended(barriers.marked(simple, found), [note])


def mend_fused(fused: onnx.ModelProto, original: Sampler, device: Device) -> Mended:
    """With barriers, so that it is right at ORT's default level, with our library and without."""
    notes = []
    for trial in _trials(fused, original, device):
        if not (fault := trial.own_fault(fused)):
            continue
        if not (found := _needed(fused, trial)):
            if not (fault := trial.plain().own_fault(fused)):
                continue  # It is no rewrite: on harsh values, some kernel rounds in another way.
            found = _needed(fused, trial.plain())
        if not found:
            raise Error(
                "ONNX Runtime's optimiser gets this model wrong, and onnxweave found no way to keep"
                f" it from that: {fault}. Run the original with ORT_DISABLE_ALL"
            )
        fused = with_barriers(barriers.marked(fused, found))
        notes = [f"the fused model keeps ONNX Runtime's optimiser from a wrong rewrite ({fault})"]
    return Mended(fused, notes)


def check_optimised(
    fused: onnx.ModelProto, original: Sampler, device: Device
) -> Iterator[Comparison]:
    """Only the checks that fail, and that would pass without ORT's optimiser."""
    for trial in _trials(fused, original, device):
        fault = trial.own_fault(fused)
        if fault and (trial.plain().own_fault(fused) or _needed(fused, trial)):
            yield trial.record(f"at ONNX Runtime's default level of optimisation, {fault}")


def _trials(fused: onnx.ModelProto, original: Sampler, device: Device) -> Iterator[_Trial]:
    samples, is_small = original.samples, not is_large(fused)
    further = _further_samples(original) if samples and is_small else []
    if samples:
        yield _Trial([*samples, *further] if is_small else samples[:1], original.workspace)
    # With the library, the optimiser sees only what lies between the calls.
    are_calls = {n.domain == DOMAIN for graph in protos.all_graphs(fused) for n in graph.node}
    if samples and is_small and len(are_calls) > 1:
        yield _Trial([samples[0], *further], original.workspace, device)


def _further_samples(original: Sampler) -> list[Sample]:
    """Those that take other branches, and for a small model those at the edges of its sizes."""
    model, shapes = original.model, {n: a.shape for n, a in original.samples[0].feeds.items()}
    samples = [*original.samples_at_edges] if _is_small(model, shapes, original.workspace) else []
    if any(node.op_type in ("If", "Loop") for node in protos.all_nodes(model)):
        samples += (sample for sample in original.coverage.samples if sample.kind not in PLAIN)
    return samples


def _unchanged(model: onnx.ModelProto) -> onnx.ModelProto:
    return model


class _Trial:
    """Holds what ORT's optimiser makes of a model against the samples' results."""

    def __init__(
        self,
        samples: Sequence[Sample],
        workspace: Workspace,
        device: Device | None = None,
        as_run: Adapter = _unchanged,
    ) -> None:
        original = samples[0].model
        self._samples, self._workspace, self._device = samples, workspace, device
        self._reference = Reference(original, workspace, trusts_optimiser=False)
        self._names, self._as_run = [value.name for value in original.graph.output], as_run

    @classmethod
    def in_fp32(
        cls, samples: Sequence[Sample], workspace: Workspace, part: Adapter
    ) -> _Trial | None:
        """The CPU provider spares fp16 nodes most of the rewrites that they get on a GPU."""

        def wide(narrow: onnx.ModelProto) -> onnx.ModelProto:
            substitute(narrow := protos.copy(part(narrow)))
            return widened(narrow, workspace, [_HALF])

        if uses_types(model := samples[0].model, [_HALF]):
            with suppress(RunFailed):
                runner, found = Runner(copy := wide(model), workspace), []
                for sample in samples:
                    feeds = _widened(sample.feeds)
                    own = with_branches(copy, sample.forced) if sample.forced else copy
                    results = (Runner(own, workspace) if sample.forced else runner).run(feeds)
                    found.append(replace(sample, feeds=feeds, results=results, model=own))
                return cls(found, workspace, as_run=wide)
        return None

    def plain(self) -> _Trial:
        """Without the harsher samples."""
        samples = [sample for sample in self._samples if sample.kind in PLAIN]
        return _Trial(samples, self._workspace, self._device, self._as_run)

    def own_fault(self, model: onnx.ModelProto) -> str:
        """One that is there without the optimiser too is for the other checks to name."""
        fault = self.fault(model)
        return "" if fault and self.fault(model, optimised=False) else fault

    def record(self, problem: str) -> Comparison:
        subject, sample = "model" if self._device else "fallback", self._samples[0]
        verdict = Verdict(math.inf, problem=problem)
        return self._reference.record(
            subject, self._device or "cpu", sample.kind, sample.feeds, verdict
        )

    def fault(self, model: onnx.ModelProto, optimised: bool = True) -> str:
        model = self._as_run(model)
        for forced in dict.fromkeys(sample.forced for sample in self._samples):
            samples = [sample for sample in self._samples if sample.forced == forced]
            if has_branches(model, forced) and (
                problem := self._problem(with_branches(model, forced), samples, optimised)
            ):
                return problem
        return ""

    def _problem(self, model: onnx.ModelProto, samples: Sequence[Sample], optimised: bool) -> str:
        runner = Runner(model, self._workspace, self._device, optimised, config=_CONFIG)
        try:
            results = [runner.run(sample.feeds) for sample in samples]
        except RunFailed as error:
            return str(error)
        runner.close()
        reference = self._reference
        if samples[0].forced:
            reference = Reference(samples[0].model, self._workspace, trusts_optimiser=False)
        verdicts = (
            reference.judge(self._names, s.feeds, s.results, actual, True, s.kind not in PLAIN)
            for s, actual in zip(samples, results, strict=True)
        )
        return next((verdict.problem for verdict in verdicts if verdict.problem), "")


def _is_small(model: onnx.ModelProto, shapes: Shapes, workspace: Workspace) -> bool:
    if weight_bytes(model) > _SMALL or any(n.op_type == "Loop" for n in protos.all_nodes(model)):
        return False
    facts = Facts.of(normalise(model, workspace).graph, shapes)
    return sum(facts.at_typical(kind.count) for kind in facts.types.values()) <= _SMALL


def _widened(feeds: Feeds) -> Feeds:
    def wide(value: Any) -> Any:
        return value.astype(np.float32) if getattr(value, "dtype", None) == np.float16 else value

    return {name: wide(value) for name, value in feeds.items()}


def _needed(model: onnx.ModelProto, trial: _Trial) -> list[Edge]:
    """Empty if no barriers help. First between which operators they must stand, then where."""
    edges, trials = barriers.edges(model), itertools.count()

    def is_right(chosen: Sequence[Edge]) -> bool:
        return next(trials) < _MOST_TRIALS and not trial.fault(barriers.marked(model, chosen))

    def of_kinds(kinds: Sequence[tuple[str, str]]) -> list[Edge]:
        return [edge for edge in edges if edge[:2] in kinds]

    if not is_right(edges):
        return []
    # The search prefers early ones, and a barrier behind an input would hide that input's shape.
    kinds = sorted(dict.fromkeys(edge[:2] for edge in edges), key=lambda kind: not kind[0])
    return _fewest(of_kinds(_fewest(kinds, lambda some: is_right(of_kinds(some)))), is_right)


def _fewest(
    items: list[_T], is_enough: Callable[[list[_T]], bool], given: Sequence[_T] = ()
) -> list[_T]:
    """Junker's QuickXplain. `given` is enough together with `items`, and not alone."""
    if len(items) == 1:
        return items
    front, back = items[: len(items) // 2], items[len(items) // 2 :]
    if is_enough([*given, *front]):
        return _fewest(front, is_enough, given)
    back = _fewest(back, is_enough, [*given, *front])
    if is_enough([*given, *back]):
        return back
    return [*_fewest(front, is_enough, [*given, *back]), *back]
