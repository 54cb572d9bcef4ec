"""A plan that has been confirmed: ORT's optimiser leaves no more launches with it than without."""

from __future__ import annotations

from collections.abc import Container, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.build.inject import Call, inject
from onnxweave.forecast.optimiser import Survey, estimate_launches
from onnxweave.kernels.operators.base import Kind
from onnxweave.model.normalise import CALL_PREFIX
from onnxweave.model.workspace import Workspace
from onnxweave.passes.launches import extra_attention_launches
from onnxweave.passes.prepare import Prepared
from onnxweave.planner.groups import plan
from onnxweave.planner.neighbours import is_product
from onnxweave.planner.regions import Site, lift
from onnxweave.runtime.format import MAX_FUNCTIONS
from onnxweave.runtime.plan import LaunchPlan


@dataclass(frozen=True)
class Savings:
    """The launches that a group saves, beyond what ORT's own rewrites would."""

    producer_consumer: int
    horizontal: int
    rewrites: int  # Of nodes that a rewrite made, counting on fusion to absorb them.

    @property
    def total(self) -> int:
        return self.producer_consumer + self.horizontal + self.rewrites


@dataclass(frozen=True)
class Fusion:
    """The groups by name, the nodes that are in none, and the launches that are left."""

    sites: Mapping[str, Site]
    savings: Mapping[str, Savings]
    skipped: Mapping[ir.Node, str]
    launches: int


def plan_fusion(
    prepared: Prepared, survey: Survey, excluded: Mapping[str, str], workspace: Workspace
) -> Fusion:
    """`excluded` has the names of further nodes to leave alone, with the reasons."""
    absorbed = _still_absorbed(prepared, survey, excluded)
    reserved = dict.fromkeys(absorbed, "ORT folds it into a neighbour by itself")
    chosen = plan(prepared.graph, prepared.facts, {**reserved, **excluded})
    skipped = dict(chosen.skipped)
    sites: dict[str, Site] = {}
    kinds: set[str] = set()
    insists = prepared.facts.matrix.mode == "own"  # Even on a split sum, with its second launch.
    for group in chosen.groups:
        site = lift(group, prepared.facts)
        is_wanted = insists and site.region.has_products
        if not is_wanted and _savings(site, survey).total < (site.launches > 1):
            reason = "ORT needs no more launches for it than a fused kernel would"
        elif len(kinds) == MAX_FUNCTIONS and site.kind not in kinds:
            reason = f"a model can hold at most {MAX_FUNCTIONS} different fused kernels"
        else:
            sites[f"{CALL_PREFIX}{len(sites)}"] = site
            kinds.add(site.kind)
            continue
        skipped.update(dict.fromkeys(group.nodes, reason))
    launches = _launches(prepared, sites, survey, workspace)
    split = sum(site.launches - 1 for site in sites.values() if site.region.has_products)
    if sites and launches - split * insists > prepared.launches_before:
        nodes = (node for site in sites.values() for node in site.group.nodes)
        skipped.update(dict.fromkeys(nodes, "ORT's own rewrites leave fewer launches than ours"))
        sites, launches = {}, _launches(prepared, {}, survey, workspace)
    return Fusion(
        sites,
        {name: _savings(site, survey, prepared.added) for name, site in sites.items()},
        skipped,
        launches,
    )


def _still_absorbed(
    prepared: Prepared, survey: Survey, excluded: Container[str | None]
) -> frozenset[str]:
    """Without what ORT would fold into a product that is ours, directly or across a view."""
    facts, nodes = prepared.facts, all_nodes(prepared.graph)
    reached = {node for node in nodes if is_product(node, facts) and node.name not in excluded}
    pending = list(reached)
    while pending:
        node = pending.pop()
        for other in {*node.predecessors(), *node.successors()} - reached:
            operator = facts.operators.get(other)
            if operator and (other.name in survey.absorbed or operator.kind is Kind.VIEW):
                reached.add(other)
                pending.append(other)
    return survey.absorbed - {node.name for node in reached}


def _savings(site: Site, survey: Survey, made: Container[str | None] = ()) -> Savings:
    group = site.group
    clusters = {
        survey.kernels[str(node.name)]: cluster
        for node, cluster in zip(group.launching, group.clusters, strict=True)
        if node.name in survey.kernels
    }
    horizontal = max(len(set(clusters.values())) - 1, 0)
    biases = sum(n.op_type in ("Conv", "Gemm") and any(n.inputs[2:]) for n in group.launching)
    vertical = max(len(clusters), 1) + biases - site.launches - horizontal
    added = {survey.kernels.get(str(node.name)) for node in group.launching if node.name in made}
    rewrites = max(min(len(added - {None}), vertical), 0)
    return Savings(vertical - rewrites, horizontal, rewrites)


def _launches(
    prepared: Prepared, sites: Mapping[str, Site], survey: Survey, workspace: Workspace
) -> int:
    """Calls without code are enough to count with. ORT cannot be shown one inside a body."""
    outer = {n: site for n, site in sites.items() if site.group.nodes[0].graph is prepared.graph}
    calls = [Call(name, site, b"\0", LaunchPlan((), (), ())) for name, site in outer.items()]
    estimate = estimate_launches(inject(prepared.proto, calls, prepared.facts), workspace)
    estimate += extra_attention_launches(prepared.graph, prepared.facts)
    in_bodies = (_savings(site, survey).total for name, site in sites.items() if name not in outer)
    return estimate + sum(site.launches - 1 for site in outer.values()) - sum(in_bodies)
