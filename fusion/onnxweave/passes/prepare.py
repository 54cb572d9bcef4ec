"""Makes a loaded model ready for planning."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.forecast.optimiser import estimate_launches
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.normalise import freeze_inputs
from onnxweave.model.workspace import Workspace
from onnxweave.passes.apply import Rewriter
from onnxweave.passes.draft import Draft, Rewrite
from onnxweave.passes.launches import extra_attention_launches
from onnxweave.passes.simplify import simplify
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.policy import LIBRARY, Policy


@dataclass(frozen=True)
class Prepared:
    """`graph` and `proto` are two forms of one model."""

    graph: ir.Graph
    proto: onnx.ModelProto
    facts: KernelFacts
    launches_before: int
    removed: Mapping[ir.Node, str]  # Nodes of the original, with the reasons.
    added: frozenset[str]  # The names of the nodes that rewrites made.
    rewrites: tuple[Rewrite, ...]


def prepare(
    model: ir.Model,
    inputs: Inputs,
    workspace: Workspace,
    matches: Callable[[onnx.ModelProto], bool],
    matrix: Policy = LIBRARY,
) -> Prepared:
    """Uses up `model`. `matches` tells whether a rewritten model computes the same."""
    launches = estimate_launches(workspace.serialize(model), workspace)
    if inputs.static:
        freeze_inputs(model, inputs.shapes)
    originals = {str(node.name): node for node in all_nodes(model.graph)}
    removed = {str(node.name): reason for node, reason in simplify(model, inputs.shapes).items()}
    draft = Draft(
        model, KernelFacts(model.graph, Facts.of(model.graph, inputs.shapes), matrix), removed
    )
    launches += extra_attention_launches(model.graph, draft.facts)
    draft = Rewriter(inputs.shapes, workspace, matches).rewrite(draft)
    model, facts = draft.model, draft.facts
    if inputs.static:
        _declare_fixed_shapes(model.graph, facts)
    proto = workspace.serialize(model)
    return Prepared(
        model.graph,
        proto,
        facts,
        launches,
        {originals[name]: why for name, why in draft.removed.items() if name in originals},
        frozenset(str(node.name) for node in all_nodes(model.graph)).difference(originals),
        draft.rewrites,
    )


def _declare_fixed_shapes(graph: ir.Graph, facts: KernelFacts) -> None:
    for value in (value for node in graph for value in node.outputs if value.shape is not None):
        if (kind := facts.types.get(value)) and isinstance(kind.count, int):
            value.shape = ir.Shape(map(facts.at_typical, kind.shape))
