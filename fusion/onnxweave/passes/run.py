"""Runs the passes in their order, and keeps those that the time model favours."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, is_foreign, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.forecast.step import microseconds
from onnxweave.forecast.timeline import Forecast
from onnxweave.model.channels_last import spelled
from onnxweave.model.editor import Editor
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.lineage import (
    Lineage,
    Outline,
    after_removal,
    after_rewrite,
    chained,
    names_in,
    unchanged,
)
from onnxweave.model.normalise import freeze_inputs, normalise
from onnxweave.model.workspace import Workspace
from onnxweave.passes import (
    assign_slices,
    attention,
    channels_last,
    fold_norms,
    join_heads,
    merge,
    repack,
    split_bias,
)
from onnxweave.passes.simplify import UNUSED, simplify
from onnxweave.planner.plan import Layout, Planner, Schedules
from onnxweave.planner.policy import SLACK, Evidence, Policy

SIMPLIFY = "simplify"  # It comes before the passes, and again after each.
_LEAST_GAIN = 1e-3


@dataclass(frozen=True)
class Pass:
    """Each gives the same result on every input, up to rounding."""

    name: str
    find: Callable[[ir.Graph, Facts, Policy], Sequence[Any]]
    apply: Callable[[Any, Facts, Editor], str]  # To what `find` found. It says what it did.
    is_intricate: bool = False  # Then its result is also compared with the original on samples.
    wins_ties: bool = False  # If a kernel of ours takes one of the nodes that it changed.


_UNFOLD = Pass("unfold attention", attention.find_folded, attention.unfold, is_intricate=True)
_FOLD = Pass("fold norms", fold_norms.find_folds, fold_norms.apply_folds, is_intricate=True)
_MERGE = Pass("merge", merge.find_merges, merge.apply_merges)
_TURN = Pass("channels last", channels_last.find_stretches, channels_last.move_stretches)
PASSES = (
    Pass(
        "assign slices",
        assign_slices.find_assignments,
        assign_slices.assign_slices,
        is_intricate=True,
    ),
    _UNFOLD,
    _FOLD,
    _MERGE,
    Pass("attention", attention.find_foldable, attention.fold, is_intricate=True),
    _MERGE,  # Again, if it lost: its Split may cost nothing now.
    Pass("split bias", split_bias.find_biases, split_bias.split_biases, wins_ties=True),
    Pass("join heads", join_heads.find_joins, join_heads.apply_joins, is_intricate=True),
    Pass("repack", repack.find_weights, repack.repack, wins_ties=True),
    _TURN,  # The last, because no other knows its nodes.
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
    lineage: Lineage
    rewrites: tuple[Rewrite, ...]
    unspelled: onnx.ModelProto  # With the nodes that have their channels last, which ORT lacks.


def unprepared(proto: onnx.ModelProto, inputs: Inputs, workspace: Workspace) -> Prepared:
    """The model with nothing rewritten."""
    graph = (model := normalise(proto, workspace)).graph
    proto = workspace.serialize(model)
    return Prepared(graph, proto, Facts.of(graph, inputs.shapes), unchanged(graph), (), proto)


def run_passes(
    model: ir.Model,
    inputs: Inputs,
    policy: Policy,
    evidence: Evidence,
    schedules: Schedules,
    workspace: Workspace,
    original: Forecast,
    show: Callable[[str, ir.Graph, Facts], None] = lambda *_: None,
) -> Prepared:
    """Uses up `model`. `show` is given the result of each pass, kept or not."""

    def layout_of(model: ir.Model, facts: Facts) -> Layout:
        return Planner(model.graph, facts, policy, evidence, schedules).layout

    def forecast_of(model: ir.Model) -> Forecast:
        return Forecast(spelled(workspace.serialize(model)), inputs.shapes, workspace)

    if inputs.static:
        freeze_inputs(model, inputs.shapes)
    given, as_given = Outline(model.graph), SIMPLIFY in evidence.rejections.passes
    simplified = {} if as_given else simplify(model, inputs.shapes)
    lineage = after_removal(given, names_in(model.graph), simplified, UNUSED)
    facts, time = Facts.of(model.graph, inputs.shapes), None
    rewrites, lost = dict[Pass, Rewrite](), set[Pass]()  # `lost` since the last that was kept.
    show(SIMPLIFY, model.graph, facts)
    for one in () if as_given else PASSES:
        is_settled = one in lost or (one in rewrites and rewrites[one].kept)
        if is_settled or not one.find(model.graph, facts, policy):
            continue
        rewrites.pop(one, None)  # It is listed where it was last tried.
        if reason := evidence.rejections.passes.get(one.name):
            rewrites[one] = Rewrite(one, False, reason)
            continue
        changed = workspace.deserialize(workspace.serialize(model))
        found = Facts.of(changed.graph, inputs.shapes)
        editor, earlier = Editor(changed, workspace, lineage), Outline(changed.graph)
        what = one.apply(one.find(changed.graph, found, policy), found, editor)
        applied, simplified = Outline(changed.graph), simplify(changed, inputs.shapes)
        found = Facts.of(changed.graph, inputs.shapes)
        show(one.name, changed.graph, found)
        time = layout_of(model, facts).microseconds if time is None else time
        layout = layout_of(changed, found)
        old, new = (set(_outline(m.graph)) for m in (model, changed))
        fused = {node.name for site in layout.sites for node in site.group.nodes}
        may_tie = one.wins_ties and any(name in fused for name, _ in new - old)
        # Losing a little by default is worth it: `prefer_nhwc` would add Transposes to the rest.
        limit = SLACK if one is _TURN else 1 + _LEAST_GAIN if may_tie else 1 - _LEAST_GAIN
        if _foreign(model.graph) != _foreign(changed.graph):
            reason = "it would change a node that ONNX Runtime's CPU provider cannot run"
        elif one is _UNFOLD and policy.matmul == "own":
            reason = _left_decomposed(layout, {name for name, _ in new - old})
        elif one is _FOLD and not any(site.has_norm for site in layout.sites):
            reason = "no product with such a norm is estimated to be faster in our kernel"
        elif layout.microseconds > time * limit:
            reason = f"it is estimated to take {layout.microseconds:.1f} us"
            reason += f", and fusion alone {time:.1f}"
        elif policy.matmul != "own":  # The passes before it may have gained what this one loses.
            fallback = forecast_of(changed)
            if reason := _slower(fallback, original, policy):
                reason = _slower(fallback, forecast_of(model), policy) and reason
        if reason:
            rewrites[one] = Rewrite(one, False, f"{what}: {reason}")
            lost.add(one)
            continue
        left, workless = names_in(changed.graph), _workless(model.graph, facts, simplified)
        lineage = chained(lineage, after_rewrite(earlier, applied, left, workless, one.name))
        rewrites[one] = Rewrite(one, True, what, frozenset(name for name, _ in old ^ new))
        lost.clear()
        model, facts, time = changed, found, layout.microseconds
    if inputs.static:
        _declare_fixed_shapes(model.graph, facts)
    proto = workspace.serialize(model)
    return Prepared(model.graph, spelled(proto), facts, lineage, tuple(rewrites.values()), proto)


def _workless(graph: ir.Graph, facts: Facts, simplified: Mapping[ir.Node, str]) -> set[str]:
    """The nodes that compute sizes or constants, and those that a rewrite left with no effect."""
    known = facts.constant | facts.on_host
    idle = (node for node, reason in simplified.items() if reason != UNUSED)
    return {str(n.name) for n in (*idle, *(n for n in all_nodes(graph) if n.outputs[0] in known))}


def _left_decomposed(layout: Layout, added: Set[str]) -> str:
    """Why our kernel does not take one of the operators that were unfolded."""
    for node in (n for n in layout.facts.operators if n.op_type == "Softmax" and n.name in added):
        if (chain := layout.facts.chains.get(node)) is None:
            return "our attention kernel cannot take the result"
        if reason := next(filter(None, map(layout.skipped.get, chain.nodes)), None):
            return reason
    return ""


def _slower(fallback: Forecast, rival: Forecast, policy: Policy) -> str:
    """Stock ORT inlines every call, and so runs the rewritten graph as it stands."""
    for point in itertools.product(policy.cases, policy.targets):
        steps, fewer = fallback.steps(*point), rival.steps(*point)
        if len(steps) > len(fewer) or microseconds(steps) > microseconds(fewer) * SLACK:
            after, before = (f"{len(s)} in {microseconds(s):.1f} us" for s in (steps, fewer))
            return f"stock ORT's launches are estimated to go from {before} to {after}"
    return ""


def _outline(graph: ir.Graph) -> Iterator[tuple[str, tuple[str, int, int]]]:
    for node in all_nodes(graph):
        yield str(node.name), (operator_name(node), len(node.inputs), len(node.attributes))


def _foreign(graph: ir.Graph) -> set[tuple[str | None, str, int]]:
    return {(n.name, n.op_type, len(n.inputs)) for n in all_nodes(graph) if is_foreign(n)}


def _declare_fixed_shapes(graph: ir.Graph, facts: Facts) -> None:
    for value in (value for node in graph for value in node.outputs if value.shape is not None):
        if (kind := facts.types.get(value)) and isinstance(kind.count, int):
            value.shape = ir.Shape(map(facts.at_typical, kind.shape))
