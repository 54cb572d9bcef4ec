"""One group with real inputs and right answers: programs for it are checked, then timed."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from onnxweave.build.compiled import BuiltCall, outlined
from onnxweave.build.inject import isolate
from onnxweave.build.sharing import typical_variants
from onnxweave.cuda.stream import Array
from onnxweave.measure.gpu_process import Failed, GpuProcess
from onnxweave.measure.inputs import store
from onnxweave.measure.programs import Program, ProgramWriter
from onnxweave.measure.replay import results_of, times_of
from onnxweave.measure.timing import Timing
from onnxweave.model.workspace import Workspace
from onnxweave.planner.calls import call_of
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import Site, scheduled
from onnxweave.verification.groups import made_up_inputs
from onnxweave.verification.intermediates import real_inputs, with_weights
from onnxweave.verification.reference import Reference
from onnxweave.verification.runner import RunFailed
from onnxweave.verification.samples import Feeds


class Trial:
    """It holds its inputs, weights among them, only until `rest`."""

    def __init__(
        self,
        call: BuiltCall,
        inputs: Sequence[Any],
        model: onnx.ModelProto,
        facts: KernelFacts,
        process: GpuProcess,
        workspace: Workspace,
    ) -> None:
        (self.site,), self.call, self.whole, self.facts = call.sites, call, model, facts
        self.process, self.workspace, self._given = process, workspace, inputs
        self._model = isolate(model, call, facts)

    @functools.cached_property
    def inputs(self) -> dict[str, Array]:
        """By the values' names, in the types that the GPU holds."""
        types, arrays = self.facts.types, self._feeds.values()
        return {
            str(value.name): np.asarray(array, types[value].dtype.numpy())
            for value, array in zip(self.call.inputs, arrays, strict=True)
        }

    @property
    def outputs(self) -> list[str]:
        return [str(value.name) for value in self.site.outputs]

    def program(self, call: BuiltCall) -> Program:
        writer = ProgramWriter(self.inputs)
        writer.call(call.plan, call.code.image, list(self.inputs), self.outputs)
        return writer.finish(self.outputs)

    def check(self, program: Program, tf32: bool = False) -> None:
        """Raises unless it computes what the group's operators do."""
        expected = self._expected
        found = self.process.run(
            self.process.setup.patience_seconds, results_of, self._file, program
        )
        # The reference runs bf16 as fp32.
        actual = [a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in found]
        reference = Reference(self._model, self.workspace, True) if tf32 else self._reference
        verdict = reference.judge(self.outputs, self._feeds, expected, actual)
        if verdict.problem:
            raise Failed(verdict.problem)

    def times(self, *programs: Program) -> list[Timing]:
        seconds = self.process.setup.patience_seconds * len(programs)
        return self.process.run(seconds, times_of, self._file, programs)

    def rest(self) -> None:
        if "_file" in vars(self):
            self._file.unlink()
        for name in ("inputs", "_feeds", "_reference", "_expected", "_file"):
            vars(self).pop(name, None)

    @functools.cached_property
    def _reference(self) -> Reference:
        return Reference(
            self._model, self.workspace, any(v.needs_tf32 for v in typical_variants(self.site))
        )

    @functools.cached_property
    def _feeds(self) -> Feeds:
        return with_weights(self.call, self._given)

    @functools.cached_property
    def _expected(self) -> list[Any]:
        return self._reference.runner.run(self._feeds)

    @functools.cached_property
    def _file(self) -> Path:
        return store(self.inputs, self.workspace)


def trials_of(
    sites: Iterable[Site],
    model: onnx.ModelProto,
    facts: KernelFacts,
    feeds: Feeds | None,
    process: GpuProcess,
    workspace: Workspace,
) -> Iterator[Trial]:
    """With the inputs that each gets from `feeds`, or else with generated ones."""
    calls = [
        outlined(call_of(str(n), scheduled(site, {}), facts), facts) for n, site in enumerate(sites)
    ]
    real: dict[str, list[Any]] = {}
    if feeds is not None:
        with suppress(RunFailed):
            real = {c.name: x for c, x in real_inputs(model, calls, feeds, workspace)}
    for call in calls:
        inputs = real.get(call.name) or made_up_inputs(call, facts)
        yield Trial(call, inputs, model, facts, process, workspace)
