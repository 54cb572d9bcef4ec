"""Prepares a model, and compares the result with the original on stock ORT."""

from collections import Counter
from dataclasses import dataclass

import onnx

from onnxweave.forecast.timeline import Forecast
from onnxweave.model.choose_inputs import resolve_inputs
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.passes.run import run_passes
from onnxweave.planner.policy import Evidence, Policy
from tests.helpers import assert_same, save, stock


@dataclass
class Rewritten:
    original: onnx.ModelProto
    model: onnx.ModelProto
    rewrites: dict

    @property
    def operators(self):
        return Counter(node.op_type for node in self.model.graph.node)

    @property
    def kept(self):
        return {name for name, item in self.rewrites.items() if item.kept}

    def check(self, tolerance=2e-5, /, **feeds):
        expected = stock(self.original).run(None, feeds)
        assert_same(stock(self.model).run(None, feeds), expected, tolerance)


def rewritten(model, folder, matmul="library", **options):
    (scratch := folder / "workspace").mkdir()
    workspace = Workspace(scratch)
    proto = load(save(model, folder), workspace).proto
    graph = normalise(proto, workspace)
    chosen = Options(**options)
    inputs = resolve_inputs(graph.graph, chosen)
    policy = Policy(matmul, False, chosen.targets, inputs.cases)
    before = Forecast(workspace.serialize(graph), inputs.shapes, workspace)
    prepared = run_passes(graph, inputs, policy, Evidence(), {}, workspace, before)
    result = onnx.load(workspace.write(prepared.proto))
    left = {node.name for node in result.graph.node}
    removed = {name for name, fate in prepared.lineage.items() if fate.kind != "kept"}
    assert removed == {node.name for node in model.graph.node} - left
    assert [v.name for v in result.graph.output] == [v.name for v in model.graph.output]
    return Rewritten(model, result, {item.source.name: item for item in prepared.rewrites})
