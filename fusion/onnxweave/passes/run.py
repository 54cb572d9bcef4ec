"""Runs the passes in their order, and keeps those that the time model favours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.normalise import freeze_inputs
from onnxweave.model.workspace import Workspace
from onnxweave.passes import attention, join_heads, merge, products, unfold_attention
from onnxweave.passes.editor import Editor
from onnxweave.passes.simplify import simplify
from onnxweave.planner.plan import Planner, Schedules
from onnxweave.planner.policy import Evidence, Policy

_LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Pass:
    """Each gives the same result on every input, up to rounding."""

    name: str
    find: Callable[[ir.Graph, Facts], Sequence[Any]]
    apply: Callable[[Any, Facts, Editor], str]  # To what `find` found. It says what it did.
    is_intricate: bool = False  # Then its result is also compared with the original on samples.
    wins_ties: bool = False
    modes: tuple[str, ...] = ("auto", "library", "own")  # Of the option `matmul`.


PASSES = (
    Pass(
        "unfold attention",
        unfold_attention.find_folded,
        unfold_attention.unfold,
        True,
        True,
        ("own",),
    ),
    Pass("attention", attention.find_fusable, attention.fuse_attention, True),
    Pass("merge", merge.find_merges, merge.apply_merges),
    Pass("split bias", products.find_biases, products.split_biases, wins_ties=True),
    Pass(
        "join heads", join_heads.find_joins, join_heads.apply_joins, True, modes=("auto", "library")
    ),
)


@dataclass(frozen=True)
class Rewrite:
    source: Pass
    kept: bool
    detail: str
    touched: frozenset[str] = frozenset()  # The nodes that it removed, changed or added.


@dataclass(frozen=True)
class Prepared:
    """`graph` and `proto` are two forms of one model."""

    graph: ir.Graph
    proto: onnx.ModelProto
    facts: Facts
    removed: Mapping[ir.Node, str]  # Nodes of the original, with the reasons.
    rewrites: tuple[Rewrite, ...]


def run_passes(
    model: ir.Model,
    inputs: Inputs,
    policy: Policy,
    evidence: Evidence,
    schedules: Schedules,
    workspace: Workspace,
    show: Callable[[str, ir.Graph, Facts], None] = lambda *_: None,
) -> Prepared:
    """Uses up `model`. `show` is given the result of each pass, kept or not."""

    def time_of(model: ir.Model, facts: Facts) -> float:
        return Planner(model.graph, facts, policy, evidence, schedules).layout.microseconds

    if inputs.static:
        freeze_inputs(model, inputs.shapes)
    originals = {str(node.name): node for node in all_nodes(model.graph)}
    removed = {str(node.name): reason for node, reason in simplify(model, inputs.shapes).items()}
    facts, time, rewrites = Facts.of(model.graph, inputs.shapes), None, []
    show("simplify", model.graph, facts)
    for one in PASSES:
        if policy.matmul not in one.modes or not one.find(model.graph, facts):
            continue
        if reason := evidence.rejections.passes.get(one.name):
            rewrites.append(Rewrite(one, False, reason))
            continue
        changed = workspace.deserialize(workspace.serialize(model))
        found = Facts.of(changed.graph, inputs.shapes)
        what = one.apply(one.find(changed.graph, found), found, Editor(changed, workspace, removed))
        simplify(changed, inputs.shapes)
        found = Facts.of(changed.graph, inputs.shapes)
        show(one.name, changed.graph, found)
        time, after = time_of(model, facts) if time is None else time, time_of(changed, found)
        if after > time * (1 + _LEAST_GAIN if one.wins_ties else 1 - _LEAST_GAIN):
            reason = f"it is estimated to take {after:.1f} us, and fusion alone {time:.1f}"
            rewrites.append(Rewrite(one, False, f"{what}: {reason}"))
            continue
        old, new = (set(_outline(m.graph)) for m in (model, changed))
        gone = {name for name, _ in old} - {name for name, _ in new}
        removed = {**dict.fromkeys(sorted(gone), f"replaced by the {one.name} rewrite"), **removed}
        rewrites.append(Rewrite(one, True, what, frozenset(name for name, _ in old ^ new)))
        model, facts, time = changed, found, after
    if inputs.static:
        _declare_fixed_shapes(model.graph, facts)
    reasons = {originals[name]: why for name, why in removed.items() if name in originals}
    return Prepared(model.graph, workspace.serialize(model), facts, reasons, tuple(rewrites))


def _outline(graph: ir.Graph) -> Iterator[tuple[str, tuple[str, int]]]:
    return ((str(node.name), (node.op_type, len(node.inputs))) for node in all_nodes(graph))


def _declare_fixed_shapes(graph: ir.Graph, facts: Facts) -> None:
    for value in (value for node in graph for value in node.outputs if value.shape is not None):
        if (kind := facts.types.get(value)) and isinstance(kind.count, int):
            value.shape = ir.Shape(map(facts.at_typical, kind.shape))
