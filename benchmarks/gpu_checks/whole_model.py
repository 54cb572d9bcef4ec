"""The check that times a whole model without ORT's CUDA provider, beside PyTorch.

`--matmul own` covers the encoder entirely, so its launch plans can be replayed in one CUDA graph.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from benchmarks.gpu_checks.compare import as_original
from benchmarks.gpu_checks.device import Array
from benchmarks.gpu_checks.encoder import Encoder
from benchmarks.gpu_checks.outcome import Outcome, Timing
from benchmarks.gpu_checks.target import Target
from onnxweave import Options, Unsupported, build, session
from onnxweave.cuda.stream import Stream
from onnxweave.graph.regions import Site
from onnxweave.graph.weights import is_weight, read_weight
from onnxweave.graph.workspace import temporary_workspace
from onnxweave.kernels.operators.base import Kind
from onnxweave.measure.facility import Facility
from onnxweave.measure.programs import KernelStep, Program, ProgramWriter
from onnxweave.measure.replay import load_code
from onnxweave.measure.unfused import site_of_one, write_call, write_view
from onnxweave.planning import Planner
from onnxweave.progress import Stages

SECONDS = 180
TUNE_SECONDS = 20
ROUNDS, WARM_UP_ROUNDS = 200, 20

Replay = Callable[[], float]


def time_encoder(target: Target, encoder: Encoder | None = None, rounds: int = ROUNDS) -> Outcome:
    encoder, outcome = encoder or Encoder(), Outcome()
    model, feeds = encoder.in_onnx(), {"x0": encoder.sample()}
    expected = session(model.SerializeToString(), "cpu").run(None, feeds)
    program, inputs = _program(encoder, target)
    rivals: dict[str, Callable[[], Any]] = {"onnxweave": lambda: _ours(program, inputs, target)}
    if target.is_hardware and importlib.util.find_spec("torch"):
        rivals["torch graph"] = lambda: _torch(encoder, compiled=False)
        rivals["torch.compile"] = lambda: _torch(encoder, compiled=True)
    else:
        outcome.skipped.append("PyTorch: it needs to be installed, and a GPU")
    replays: dict[str, Replay] = {}
    for name, make in rivals.items():
        try:
            replay, result = make()
        except Exception as error:  # PyTorch's errors share no narrower base.
            if name == "onnxweave":
                raise
            outcome.skipped.append(f"{name}: {error}")
            continue
        finding = as_original(f"encoder, {name}", [result], expected)
        outcome.findings.append(finding)
        replays |= {name: replay} if finding.passed else {}
    samples = [[replay() for replay in replays.values()] for _ in range(WARM_UP_ROUNDS + rounds)]
    for name, times in zip(replays, zip(*samples[WARM_UP_ROUNDS:], strict=True), strict=True):
        launches = len(program.steps) if name == "onnxweave" else 0  # PyTorch's are not counted.
        quantiles = np.percentile(times, [50, 10, 90]).round(3).tolist()
        outcome.timings.append(Timing("encoder", name, launches, *quantiles))
    return outcome


def _program(encoder: Encoder, target: Target) -> tuple[Program, dict[str, Array]]:
    """Tuned afresh, without the user's tuning database."""
    arch, stage = (
        target.gpu.arch,
        Stages(dict.fromkeys(("load", "prepare", "plan", "measure"), 1), None),
    )
    with temporary_workspace() as workspace:
        database = workspace.new_path(".sqlite")
        options = Options(arch=[arch], matmul="own", tune_seconds=TUNE_SECONDS, tuning_db=database)
        with Facility(options, workspace) as facility:
            knowledge = facility.knowledge
            # Groups are taken before any can lose: one that went back to ORT could not be replayed.
            planner = Planner(encoder.in_onnx(), options, knowledge, None, workspace, stage)
            sites = planner.plan().sites
            if facility.tuner:
                with stage("measure"):
                    facility.tuner.measure(sites, planner.prepared, None, stage)
        weights = filter(is_weight, planner.prepared.graph.initializers.values())
        inputs = {"x0": encoder.sample(), **{str(v.name): read_weight(v) for v in weights}}
        return _in_order(planner, sites, inputs, arch), inputs


def _in_order(
    planner: Planner, sites: Mapping[str, Site], inputs: Mapping[str, Array], arch: str
) -> Program:
    """A step runs once its inputs are there. An operator in no group gets a kernel to itself."""
    graph, facts, writer = planner.prepared.graph, planner.prepared.facts, ProgramWriter(inputs)
    grouped = {node for site in sites.values() for node in site.group.nodes}
    views, waiting = [], list(sites.values())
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
            call = build.typical_call(site, planner.knowledge.setting(site), "auto", arch)
            write_call(call, writer)
    return writer.finish([str(value.name) for value in graph.outputs])


def _ours(program: Program, inputs: Mapping[str, Array], target: Target) -> tuple[Replay, Array]:
    stream = Stream(target.open_driver())
    addresses = {buffer.name: stream.allocate(buffer.size) for buffer in program.buffers}
    addresses |= {name: stream.copy_of(array) for name, array in inputs.items()}
    modules: dict[bytes, Any] = {}
    launches = []
    for step in program.steps:
        assert isinstance(step, KernelStep)
        if step.code not in modules:
            modules[step.code] = load_code(stream, step.code, target.gpu.arch)
        values = [addresses[a] if isinstance(a, str) else a for a in step.arguments]
        launches.append(stream.launcher(modules[step.code], step.entry, step.shape, values))
    stream.synchronize()
    replay, (output,) = stream.timed_graph(launches), program.outputs
    replay()
    return replay, stream.download(addresses[output.name], output.shape, output.dtype)


def _torch(encoder: Encoder, compiled: bool) -> tuple[Replay, Array]:
    """In one CUDA graph, timed as ours is."""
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
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))

    def replay(held: object = (forward, x, result)) -> float:  # The graph has their addresses.
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1000

    replay()
    return replay, result.cpu().numpy()
