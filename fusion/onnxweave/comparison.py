"""Sets a model beside its fused form: their results, and their times."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx.helper import get_attribute_value

from onnxweave.cuda.driver import again_without_a_failing_gpu
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.hub import fetch
from onnxweave.layout import counterparts
from onnxweave.measure.bench import Bench
from onnxweave.measure.measurer import Measurer
from onnxweave.model import protos
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.save import FilePath
from onnxweave.model.value_limits import check_sizes
from onnxweave.model.workspace import Workspace, temporary_workspace
from onnxweave.options import Options
from onnxweave.precision.convert import Conversion, convert
from onnxweave.precision.findings import Findings
from onnxweave.progress import OnProgress, Stages
from onnxweave.runtime.decode import has_tf32
from onnxweave.runtime.format import DOMAIN
from onnxweave.verification.coverage import Sample
from onnxweave.verification.interface import check_interface, frozen_shapes
from onnxweave.verification.optimiser_faults import check_optimised
from onnxweave.verification.place import device, device_name, gpu_notes
from onnxweave.verification.records import Verification
from onnxweave.verification.runner import with_unrunnable_marked
from onnxweave.verification.substitutes import comparable
from onnxweave.verification.tryout import runnable_inputs
from onnxweave.verification.whole import Original, summarise, without_groups


@again_without_a_failing_gpu
def verify(
    original: FilePath, fused: FilePath, *, progress: OnProgress = None, **options: Any
) -> Verification:
    """Checks `fused` against `original`, with its kernels and on stock ORT. Look at `passed`.

    `tf32` is for a model of format 1 whose kernels round to TF32 in every session.
    """
    chosen = Options.from_keywords({"tf32": False, **options})
    stage = Stages(("load", "verify"), progress)
    with temporary_workspace() as workspace:
        with stage("load"):
            first, second, inputs = _pair(original, fused, chosen, workspace)
        with stage("verify"):
            conversion = _repeated(first, second, inputs, chosen, workspace)
            first = conversion.model if conversion else first
            first, second = comparable(
                *(with_unrunnable_marked(m, workspace) for m in (first, second))
            )
            reference = Original(first, inputs, workspace, second)
            _require(reference.samples, reference)
            both = _has_tf32(second)
            checks = [
                *reference.check_kernels(second, device(), always_tf32=chosen.tf32 and not both),
                *(reference.check_tf32(second, device()) if both else ()),
                *reference.check_fallback(second),
                *check_optimised(second, reference, device()),
            ]
            notes = [*gpu_notes(), *reference.notes]
            if conversion:
                checks.append(conversion.check(inputs.shapes))
                errors = conversion.errors_of(reference.last_runs, workspace)
                notes.append(f"the reference is the original in fp16. {conversion.summary(errors)}")
    result = summarise([*map(without_groups, checks)], device_name(), reference.unchecked, notes)
    return {**result, "passed": result["passed"] and reference.coverage.is_enough}


def bench(
    original: FilePath, fused: FilePath, *, progress: OnProgress = None, **options: Any
) -> Bench:
    """Times both models on the GPU. Here `tf32` sets the CUDA provider's `use_tf32`."""
    chosen, stage = (
        Options.from_keywords(options),
        Stages(("load", "bench"), progress),
    )
    with temporary_workspace() as workspace, Measurer(chosen, workspace) as measurer:
        measurer.require_cuda()
        with stage("load"):
            first, second, inputs = _pair(original, fused, chosen, workspace)
            reference = Original(first, inputs, workspace)
            _require(reference.true_samples, reference)
            sample = reference.samples[0]
        with stage("bench"):
            return measurer.bench(first, second, sample, chosen.tf32)[0]


def _pair(
    original: FilePath, fused: FilePath, options: Options, workspace: Workspace
) -> tuple[onnx.ModelProto, onnx.ModelProto, Inputs]:
    paths = counterparts(fetch(original), fetch(fused), options.file_name)
    first, second = (load(path, workspace).proto for path in paths)
    if _calls(first) and not _calls(second):  # No kernel would be checked, and times would swap.
        raise InvalidInput(f"{original} is fused and {fused} is not: give the original first")
    check_interface(first, second)
    if frozen := frozen_shapes(second):
        options = replace(options, shapes={**frozen, **options.shapes}, static=True)
    inputs = runnable_inputs(model := normalise(first, workspace), options, workspace)
    check_sizes(model.graph, inputs.cases)
    check_sizes(normalise(second, workspace).graph, inputs.cases)
    return first, second, inputs


def _calls(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in protos.all_nodes(model) if node.domain == DOMAIN]


def _has_tf32(model: onnx.ModelProto) -> bool:
    calls = _calls(model)
    return any(has_tf32({a.name: get_attribute_value(a) for a in c.attribute}) for c in calls)


def _repeated(
    first: onnx.ModelProto,
    second: onnx.ModelProto,
    inputs: Inputs,
    options: Options,
    workspace: Workspace,
) -> Conversion | None:
    """The conversion that lies between the two models, if any does."""
    found = Findings.recorded_in(second)
    known = None if found == Findings.recorded_in(first) else found
    return convert(first, inputs, workspace, known) if known or options.precision else None


def _require(samples: Sequence[Sample], original: Original) -> None:
    if not samples:
        raise Unsupported(f"the models cannot be compared: {original.obstacle}")
