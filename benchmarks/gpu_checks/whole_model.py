"""The check that times a whole model without ORT's CUDA provider, beside PyTorch.

`--matmul own` covers the encoder entirely, so its launch plans can be replayed in one CUDA graph.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from typing import Any

import onnx_ir as ir

from benchmarks.gpu_checks.compare import as_original
from benchmarks.gpu_checks.device import Array, Device
from benchmarks.gpu_checks.encoder import Encoder
from benchmarks.gpu_checks.outcome import IN_DRAM, IN_L2, Outcome, Parts, Timing
from benchmarks.gpu_checks.target import Target
from onnxweave import Options, Unsupported, session
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.build.compiled import typical_call
from onnxweave.cuda.stream import Stream
from onnxweave.forecast.timeline import Forecast
from onnxweave.kernels.operators.base import Kind
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import Measurer
from onnxweave.measure.programs import KernelStep, Program, ProgramWriter, bound
from onnxweave.measure.replay import load_code
from onnxweave.measure.timing import samples_in_turn
from onnxweave.measure.unfused import site_of_one, write_call, write_view
from onnxweave.model.input_shapes import resolve_inputs
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import temporary_workspace
from onnxweave.passes.run import run_passes
from onnxweave.planner.plan import Plan, Planner
from onnxweave.planner.policy import Evidence, Policy
from onnxweave.progress import Stages

TUNE_SECONDS = 20
ROUNDS, WARM_UP_ROUNDS = 200, 20
OURS, TORCH_GRAPH, TORCH_COMPILE = "onnxweave", "torch graph", "torch.compile"

Replay = Callable[[], None]


def parts(target: Target, encoder: Encoder | None = None, rounds: int = ROUNDS) -> Parts:
    """`torch.compile` can take minutes, so it has a part of its own."""
    race = _Race(target, encoder or Encoder(), rounds)
    return {rival: partial(race.against, rival) for rival in (TORCH_GRAPH, TORCH_COMPILE)}


class _Race:
    def __init__(self, target: Target, encoder: Encoder, rounds: int) -> None:
        self._target, self._encoder, self._rounds = target, encoder, rounds
        self._device = Device(target)

    def against(self, rival: str) -> Outcome:
        encoder, device, outcome = self._encoder, self._device, Outcome()
        original = session(encoder.in_onnx().SerializeToString(), "cpu")
        subject, (program, inputs) = f"encoder, against {rival}", self._tuned
        expected = original.run(None, {"x0": encoder.sample()})
        entrants = {OURS: _ours(program, inputs, device, self._target.gpu.arch)}
        try:
            if not (self._target.is_hardware and importlib.util.find_spec("torch")):
                raise Unsupported("it needs PyTorch, and a GPU")
            entrants[rival] = _torch(encoder, device, compiled=rival == TORCH_COMPILE)
        except Exception as error:  # PyTorch's errors share no narrower base.
            outcome.skipped.append(f"{rival}: {error}")
        replays = {}
        for name, (replay, result) in entrants.items():
            outcome.findings.append(as_original(f"{subject}, {name}", [result], expected))
            if outcome.findings[-1].passed:
                replays[name] = replay
        for place in (IN_L2, IN_DRAM):
            timers = [device.timer_with_weights(place, replay) for replay in replays.values()]
            samples = samples_in_turn(timers, WARM_UP_ROUNDS, self._rounds)
            for name, times in zip(replays, samples, strict=True):
                launches = len(program.steps) if name == OURS else 0  # PyTorch's are not counted.
                outcome.timings.append(Timing.of(subject, name, launches, times, weights_in=place))
        return outcome

    @cached_property
    def _tuned(self) -> tuple[Program, dict[str, Array]]:
        return _program(self._encoder, self._target)


def _program(encoder: Encoder, target: Target) -> tuple[Program, dict[str, Array]]:
    """Tuned afresh, without the user's tuning database."""
    arch, stage = target.gpu.arch, Stages(["measure"], None)
    with temporary_workspace() as workspace:
        database = workspace.new_path(".sqlite")
        options = Options(arch=[arch], matmul="own", tune_seconds=TUNE_SECONDS, tuning_db=database)
        model = normalise(encoder.in_onnx(), workspace)
        given = resolve_inputs(model.graph, options)
        policy = Policy("own", False, options.targets, given.cases)
        before = Forecast(workspace.serialize(model), given.shapes, workspace)
        prepared = run_passes(model, given, policy, Evidence(), {}, workspace, before)
        # Groups are taken before any can lose: one that went back to ORT could not be replayed.
        plan = Planner(prepared.graph, prepared.facts, policy, Evidence(), {}).plan()
        with Measurer(options, workspace) as measurer:
            if measurer.tuner:
                with stage("measure"):
                    measurer.tuner.measure(plan, prepared.proto, None, stage)
        weights = filter(is_weight, prepared.graph.initializers.values())
        inputs = {"x0": encoder.sample(), **{str(v.name): read_weight(v) for v in weights}}
        return _in_order(prepared.graph, plan, measurer.measurements, inputs, arch), inputs


def _in_order(
    graph: ir.Graph, plan: Plan, measurements: Measurements, inputs: Mapping[str, Array], arch: str
) -> Program:
    """A step runs once its inputs are there. An operator in no group gets a kernel to itself."""
    facts, writer = plan.facts, ProgramWriter(inputs)
    grouped = {node for call in plan.calls for node in call.nodes}
    views, waiting = [], [call.sites[0] for call in plan.calls]
    for node in (node for node in graph if node not in grouped):
        if node not in facts.operators:
            raise Unsupported(f"there is no kernel for {node.op_type}")
        if facts.operators[node].kind is Kind.VIEW:
            views.append(node)
        else:
            waiting.append(site_of_one(node, facts))
    for _ in range(len(waiting) + len(views)):
        for node in [v for v in views if getattr(v.inputs[0], "name", None) in writer.tensors]:
            views.remove(node)
            write_view(node, writer, facts)
        for site in [s for s in waiting if all(v.name in writer.tensors for v in s.inputs)]:
            waiting.remove(site)
            setting = record.setting if (record := measurements.find(site.kind)) else {}
            write_call(typical_call(site, facts, setting, "auto", arch), writer)
    return writer.finish([str(value.name) for value in graph.outputs])


def _ours(
    program: Program, inputs: Mapping[str, Array], stream: Stream, arch: str
) -> tuple[Replay, Array]:
    addresses = {
        buffer.name: stream.allocate(buffer.size, buffer.is_zeroed) for buffer in program.buffers
    }
    addresses |= {name: stream.copy_of(array) for name, array in inputs.items()}
    modules: dict[bytes, Any] = {}
    launches = []
    for step in program.steps:
        assert isinstance(step, KernelStep)
        if step.code not in modules:
            modules[step.code] = load_code(stream, step.code, arch)
        values = bound(step.arguments, addresses)
        launches.append(stream.launcher(modules[step.code], step.entry, step.shape, values))
    stream.synchronize()
    replay, (output,) = stream.graph(launches), program.outputs
    replay()
    stream.synchronize()
    return replay, stream.download(addresses[output.name], output.shape, output.dtype)


def _torch(encoder: Encoder, stream: Stream, compiled: bool) -> tuple[Replay, Array]:
    """In one CUDA graph, which is replayed on our stream so that it is timed as ours is."""
    import torch

    forward, x = encoder.in_torch("cuda"), torch.from_numpy(encoder.sample()).cuda()
    forward = torch.compile(forward) if compiled else forward
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(3):
                forward(x)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = forward(x)
    ours = torch.cuda.ExternalStream(stream.handle.value)

    def replay(held: object = (forward, x, result)) -> None:  # The graph has their addresses.
        with torch.cuda.stream(ours):
            graph.replay()

    stream.synchronize()
    replay()
    stream.synchronize()
    return replay, result.cpu().numpy()
