"""What a fused group must beat to stay."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import onnx
from onnx import helper

from onnxweave.analysis.weights import is_weight
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.inject import isolate
from onnxweave.cuda.stream import Array
from onnxweave.measure.gpu_process import Failed
from onnxweave.measure.inputs import store
from onnxweave.measure.programs import BlasStep
from onnxweave.measure.sessions import Entrant, Mode, model_times
from onnxweave.measure.timing import Timing
from onnxweave.measure.trials import Trial
from onnxweave.measure.unfused import unfused_program
from onnxweave.model import protos
from onnxweave.runtime.ort import ort

_RUN_MICROSECONDS = 1000  # So that the 10 us or so which a run costs the host hardly count.
_MOST_BYTES = 256 << 20
_SESSION_SECONDS = 300


@dataclass(frozen=True)
class Rival:
    """`contest` is told roughly our time. It gives ours and the rival's, taken in turn."""

    name: str
    contest: Callable[[Trial, BuiltCall, float], list[Timing]]


def rival_for(has_cuda_provider: bool, has_blas: bool) -> Rival:
    if has_cuda_provider:
        return Rival(f"ONNX Runtime {ort.__version__}'s CUDA provider", _against_ort)
    ours = f"onnxweave's own unfused kernels{' and cuBLAS' * has_blas}"
    return Rival(f"{ours}, because ONNX Runtime had no CUDA provider", _against_unfused)


def _against_unfused(trial: Trial, call: BuiltCall, microseconds: float) -> list[Timing]:
    facts, arch = trial.facts, trial.process.setup.gpu.arch
    rival = unfused_program(trial.site, trial.inputs, facts, arch)
    trial.check(rival, tf32=any(isinstance(step, BlasStep) for step in rival.steps))
    return trial.times(trial.program(call), rival)


def _against_ort(trial: Trial, call: BuiltCall, microseconds: float) -> list[Timing]:
    """One model runs with our library and without it, when ORT optimises the functions' bodies."""
    setup, size = trial.process.setup, sum(array.nbytes for array in trial.inputs.values())
    copies = min(_RUN_MICROSECONDS / max(microseconds, 1), _MOST_BYTES / (size or 1))
    copies = max(min(int(copies), setup.most_repeats), 1)
    model, feeds = _side_by_side(trial, call, copies)
    path, inputs = trial.workspace.write(model), store(feeds, trial.workspace)
    entrants = Entrant(path, True), Entrant(path, False)
    try:
        for mode in (Mode(cuda_graph=True), Mode(cuda_graph=False)):
            found = trial.process.run(
                _SESSION_SECONDS, model_times, inputs, entrants, mode, setup.rounds
            )
            if len(timings := [one for one in found if isinstance(one, Timing)]) == len(found):
                return [
                    replace(t, median=t.median / copies, spread=t.spread / copies) for t in timings
                ]
            trial.process.stop()  # A capture that failed can spoil the process.
    finally:
        inputs.unlink()
    raise Failed(next(problem for problem in found if isinstance(problem, str)))


def _side_by_side(
    trial: Trial, call: BuiltCall, copies: int
) -> tuple[onnx.ModelProto, dict[str, Array]]:
    """Each copy of the call has tensors of its own. Weights stay weights, which ORT may fold."""
    whole = trial.whole
    model = isolate(whole, call, trial.facts)
    graph, template = model.graph, protos.copy(model).graph
    weights = {t.name: t for scope in protos.all_graphs(whole) for t in scope.initializer}
    feeds: dict[str, Array] = {}
    for field in ("node", "input", "output"):
        graph.ClearField(field)
    for copy in range(copies):
        node = graph.node.add()
        node.CopyFrom(template.node[0])
        node.name = f"call_{copy}"
        node.input[2:] = [f"{name}_{copy}" for name in node.input[2:]]
        node.output[:] = [f"{name}_{copy}" for name in node.output]
        for name, value in zip(node.input[2:], call.inputs, strict=True):
            if is_weight(value):
                graph.initializer.append(weights[str(value.name)])
                graph.initializer[-1].name = name
            else:
                array = feeds[name] = trial.inputs[str(value.name)]
                kind = trial.facts.types[value].dtype
                graph.input.append(helper.make_tensor_value_info(name, kind, array.shape))
        for name, output in zip(node.output, template.output, strict=True):
            graph.output.add(name=name, type=output.type)
    return model, feeds
