"""The check that times a whole model without ORT's CUDA provider, beside PyTorch.

`--matmul own` covers the encoder entirely, so its launch plans can be replayed in one CUDA graph.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, partial

import onnx_ir as ir

from benchmarks.gpu_checks.device import Array, Device
from benchmarks.gpu_checks.encoder import Encoder
from benchmarks.gpu_checks.outcome import Outcome, Parts
from benchmarks.gpu_checks.race import ROUNDS, TORCH_COMPILE, TORCH_GRAPH, Race
from benchmarks.gpu_checks.target import Target
from onnxweave import Options, Unsupported, session
from onnxweave.analysis.weights import is_weight, read_weight
from onnxweave.build.compiled import typical_call
from onnxweave.forecast.timeline import Forecast
from onnxweave.kernels.operators.base import Kind
from onnxweave.measure.measurements import Measurements
from onnxweave.measure.measurer import Measurer
from onnxweave.measure.programs import Program, ProgramWriter
from onnxweave.measure.unfused import site_of_one, write_call, write_view
from onnxweave.model.choose_inputs import resolve_inputs
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import temporary_workspace
from onnxweave.passes.run import run_passes
from onnxweave.planner.plan import Plan, Planner
from onnxweave.planner.policy import Evidence, Policy
from onnxweave.progress import Stages

TUNE_SECONDS = 20


def parts(target: Target, encoder: Encoder | None = None, rounds: int = ROUNDS) -> Parts:
    """`torch.compile` can take minutes, so it has a part of its own."""
    race, model = Race(target, Device(target), rounds), encoder or Encoder()
    tuned = cache(partial(_program, model, target))

    def against(rival: str) -> Outcome:
        original, x = session(model.in_onnx().SerializeToString(), "cpu"), model.sample()
        ours, (expected,) = race.ours(*tuned(), shared={}), original.run(None, {"x0": x})
        rivals = {rival: lambda: (model.in_torch("cuda"), [x])}
        return race.against_torch(f"encoder, against {rival}", ours, rivals, expected)

    return {rival: partial(against, rival) for rival in (TORCH_GRAPH, TORCH_COMPILE)}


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
