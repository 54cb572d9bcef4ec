"""The conversion from start to end: ranges, rules, accuracy, and the new model."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.model.input_shapes import Inputs, Shapes
from onnxweave.model.lineage import Lineage, Outline, after_removal, names_in, unchanged
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.save import FilePath, save
from onnxweave.model.workspace import Workspace, temporary_workspace, weight_bytes
from onnxweave.options import Options
from onnxweave.passes.simplify import UNUSED, simplify
from onnxweave.precision.accuracy import LIMIT, Accuracy, culprits, errors_of
from onnxweave.precision.choose import Chooser
from onnxweave.precision.findings import Findings
from onnxweave.precision.operators import Floats
from onnxweave.precision.ranges import find_ranges
from onnxweave.precision.records import KeptNode
from onnxweave.precision.rewrite import make_narrow
from onnxweave.verification import variations
from onnxweave.verification.compare import arrays_in
from onnxweave.verification.coverage import Sampler
from onnxweave.verification.records import Comparison
from onnxweave.verification.runner import RunFailed, Runner
from onnxweave.verification.samples import TYPICAL, Feeds
from onnxweave.verification.tryout import runnable_inputs
from onnxweave.wording import counted, option

# The search for lossy nodes runs the model as often as fits this many bytes of weights.
_WORK, _FEWEST_TRIALS, _MOST_TRIALS = 1 << 33, 8, 64


@dataclass(frozen=True)
class Conversion:
    """If no node could be converted, `model` is `original`."""

    original: onnx.ModelProto
    model: onnx.ModelProto
    converted: int  # Nodes.
    kept: Sequence[KeptNode]
    lineage: Lineage  # Nodes go by simplifying, which comes first so that it is in fp32.
    errors: Mapping[str, float]  # By output, if every operator rounds its result.
    decided: frozenset[str]  # The outputs that are not held to the limit: see `Accuracy`.
    worst: float  # Of what is held to it.

    def summary(self, errors: Mapping[str, float]) -> str:
        if not self.converted:
            cause = "every fp32 node must stay" if self.kept else "no node computes in fp32"
            return f"Nothing was converted to fp16: {cause}."
        text = f"{counted(self.converted, 'node')} became fp16, and {len(self.kept)} stay fp32."
        if held := [error for name, error in errors.items() if name not in self.decided]:
            text += f" The largest relative error against the fp32 original is {max(held):.1e}."
        for name in (name for name in errors if name in self.decided and errors[name]):
            size = (
                f"by {errors[name]:.1e}" if math.isfinite(errors[name]) else "from the original's"
            )
            text += f" Output {name!r} differs {size}; rounding can tip a decision before it."
        return text

    def check(self, shapes: Shapes) -> Comparison:
        """Another set of samples may fail it."""
        problem = f"in fp16 it has a relative error of {self.worst:.2g}, over {LIMIT:.0e}"
        return Comparison(
            subject="precision",
            device="cpu",
            sample=TYPICAL,
            shapes={name: list(shape) for name, shape in shapes.items()},
            relative_error=self.worst if math.isfinite(self.worst) else None,
            tolerance=LIMIT,
            noise_floor=0.0,
            passed=self.worst <= LIMIT,
            problem=problem if self.worst > LIMIT else "",
            tf32=False,
        )

    def errors_of(
        self, runs: Sequence[tuple[Feeds, Sequence[Any]]], workspace: Workspace
    ) -> dict[str, float]:
        """By output, of results that another form of the model gave."""
        runner = Runner(self.original, workspace)
        expected = (runner.run(feeds) for feeds, _ in runs)
        names = [output.name for output in self.original.graph.output]
        return errors_of(names, (results for _, results in runs), expected)


def convert(
    original: onnx.ModelProto, inputs: Inputs, workspace: Workspace, known: Findings | None = None
) -> Conversion:
    """`known` repeats an earlier conversion, whatever these samples show."""
    sampler = Sampler(original, inputs, workspace)
    if sampler.has_foreign or inputs.obstacle:
        raise Unsupported(
            f"{option('precision', 'fp16')} must run the model on samples, but {sampler.obstacle}"
        )
    samples = [sample.feeds for sample in sampler.samples_at_every_size]
    masked = [] if known else _with_uniform_masks(sampler, samples[0])
    del sampler
    model = normalise(original, workspace)
    given, lineage = Outline(model.graph), unchanged(model.graph)
    removed = simplify(model, inputs.shapes)
    facts = Facts.of(model.graph, inputs.shapes)
    floats = Floats(model.graph, facts)
    chooser = Chooser(model.graph, facts, floats)
    accuracy = Accuracy(model, chooser, floats, samples, workspace)
    seen = {value.name for value in chooser.inner if _has_elements(value, facts)}
    if blind := [name for name in accuracy.blind if name in seen]:
        raise InvalidInput(
            f"{option('precision', 'fp16')} cannot tell what it would lose: {blind[0]!r} is empty,"
            f" NaN or infinite on every sample. Give real inputs with {option('inputs')}"
        )
    findings = known or find_ranges(model, facts, floats, [*samples, *masked], workspace)
    choice = chooser.choose(findings)
    if accuracy.worst(errors := accuracy.errors(choice.narrow)) > LIMIT and not known:
        names = [str(n.name) for n in choice.narrow if n.outputs[0] not in facts.constant]

        def is_fine(some: set[str]) -> bool:
            tried = replace(findings, lossy=tuple(set(names) - some))
            return accuracy.worst(accuracy.errors(chooser.choose(tried).narrow)) <= LIMIT

        trials = max(min(_WORK // (weight_bytes(original) or 1), _MOST_TRIALS), _FEWEST_TRIALS)
        findings = replace(findings, lossy=tuple(culprits(names, is_fine, trials)))
        choice = chooser.choose(findings)
        errors = accuracy.errors(choice.narrow)
    kept = [
        KeptNode(
            node=str(node.name),
            operator=operator_name(node),
            value=str(why.value.name),
            cause=why.cause,
            reason=why.reason,
        )
        for node, why in choice.kept.items()
    ]
    result = original
    if choice.narrow:
        make_narrow(model, choice.narrow, floats, workspace, lineage)
        findings.record_in(result := workspace.serialize(model))
        lineage = after_removal(given, names_in(model.graph), removed, UNUSED)
    of_outputs = {name: errors[name] for name in accuracy.outputs}
    judged = of_outputs, accuracy.decided, accuracy.worst(errors)
    return Conversion(original, result, len(choice.narrow), kept, lineage, *judged)


def _with_uniform_masks(sampler: Sampler, feeds: Feeds) -> list[Feeds]:
    """A mask that hides everything lets its huge number through, as to a pool's result."""
    masks = {name: a.reshape(-1) for name, a in feeds.items() if variations.is_mask(name, a)}
    runner, found = Runner(sampler.model, sampler.workspace), list[Feeds]()
    for rows in variations.with_whole_rows(masks, masks) if masks else ():
        changed = {**feeds, **{name: row.reshape(feeds[name].shape) for name, row in rows.items()}}
        with suppress(RunFailed):
            floats = (a for a in arrays_in(runner.run(changed)) if a.dtype.kind == "f")
            found += [changed] * all(np.isfinite(array).all() for array in floats)
    return found


def _has_elements(value: ir.Value, facts: Facts) -> bool:
    return value not in facts.types or facts.types[value].count != 0


def convert_file(source: FilePath, target: FilePath, **options: Any) -> Conversion:
    """Writes the converted model, with nothing fused."""
    with temporary_workspace() as workspace:
        loaded = load(Path(source), workspace)
        model, chosen = normalise(loaded.proto, workspace), Options.from_keywords(options)
        done = convert(loaded.proto, runnable_inputs(model, chosen, workspace), workspace)
        needed = [Path(source), *loaded.data_files]
        save(done.model, workspace, Path(target), needed, external=bool(loaded.data_files))
    return done
