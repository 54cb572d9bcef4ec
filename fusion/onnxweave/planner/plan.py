"""Chooses among the ways to group a graph, by their estimated times on every target."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import Target
from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.forecast.operators import node_steps
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.operators.base import Kind
from onnxweave.model.channels_last import needs_call
from onnxweave.model.normalise import CALL_PREFIX
from onnxweave.planner import ranges
from onnxweave.planner.branches import few_rows_first, library_branch
from onnxweave.planner.calls import Branch, Call, call_of
from onnxweave.planner.groups import ALONE, Group, find_groups
from onnxweave.planner.joining import cones_of
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.multi_head_branch import MultiHeadBranch
from onnxweave.planner.neighbours import is_product, products_among
from onnxweave.planner.operator_calls import TOO_MANY, GroupedChoices, OperatorCalls
from onnxweave.planner.policy import SLACK, Evidence, Policy, Rejections
from onnxweave.planner.regions import Site, lift, scheduled
from onnxweave.planner.rivals import Choice, Rivals
from onnxweave.planner.survey import Survey
from onnxweave.planner.times import (
    MARGIN,
    Times,
    branch_time,
    margin,
    products_of,
    site_time,
    works_of,
)
from onnxweave.planner.unpacking import unpacking_branch
from onnxweave.runtime.format import MAX_FUNCTIONS
from onnxweave.tuning.records import Record
from onnxweave.wording import option

Schedules = dict[tuple[str, str], Site | Error]  # By kind and setting. It may outlast a plan.

_NO_GAIN = (
    f"it stays with cuBLAS, cuDNN or ORT: our kernel is not estimated to be {MARGIN} times as fast"
    " (with one row, as fast), and no GPU has measured it to be faster."
    f" {option('matmul', 'own')} takes it"
)


@dataclass(frozen=True)
class Plan:
    facts: KernelFacts  # For the sizes that its kernels are made for.
    calls: tuple[Call, ...]
    skipped: Mapping[ir.Node, str]
    notes: tuple[str, ...]
    launches_with_own: int | None  # If `auto` left products to the libraries.
    gains_with_own: Mapping[str, float]  # By such a product: the microseconds that ours might save.


@dataclass(frozen=True)
class Layout:
    """A way to group the graph. Each launch is charged to its nodes."""

    facts: KernelFacts
    sites: Sequence[Site]
    skipped: Mapping[ir.Node, str]
    charges: Mapping[tuple[ir.Node, ...], Times]
    faults: Rejections = field(default_factory=Rejections)

    @property
    def microseconds(self) -> float:
        """The geometric mean, so that a gain of a tenth counts alike at every size."""
        return float(np.exp(np.mean(np.log(sum(self.charges.values(), np.ones(1)))))) - 1


class Planner:
    """`survey` tells what ORT would do by itself. Without one, a plan is only good to compare."""

    def __init__(
        self,
        graph: ir.Graph,
        facts: Facts,
        policy: Policy,
        evidence: Evidence,
        schedules: Schedules,
        survey: Survey | None = None,
    ) -> None:
        self._graph, self._facts, self._policy, self._evidence = graph, facts, policy, evidence
        self._schedules, self._survey = schedules, survey
        self._cases = [facts.typical, *map(facts.case, policy.cases[1:])]
        self._matrix = MatrixOptions.for_targets(policy.targets, policy.tf32)
        self._grouped = GroupedChoices(graph, facts, self._cases, policy, evidence)
        self._sites: dict[tuple[Group, Case], Site] = {}
        self._choices: dict[str, Choice] = {}
        self._multi_heads: dict[tuple[Group, Case], MultiHeadBranch | None] = {}
        self._gains: dict[str, float] = {}
        self._launches_with_own: int | None = None
        self._node_times = functools.cache(self._time_node)
        self._without_products = functools.cache(
            lambda case: KernelFacts(graph, facts.made_for(case), self._matrix, False)
        )

    @functools.cached_property
    def layout(self) -> Layout:
        lead, mode = self._cases[0], self._policy.matmul
        if mode == "own":
            return self._layout(KernelFacts(self._graph, self._facts, self._matrix), {})
        library = self._layout(self._without_products(lead), {})
        if mode == "library" or not any(is_product(n, self._facts) for n in self._facts.operators):
            return library
        mixed = [self._mixed(case, library) for case in self._cases]
        best = min(mixed, key=lambda layout: layout.microseconds)
        if best.microseconds <= library.microseconds:
            return best
        products = products_among(library.skipped, self._facts)
        return replace(library, skipped={**library.skipped, **dict.fromkeys(products, _NO_GAIN)})

    def plan(self) -> Plan:
        layout, calls, kinds = self.layout, list[Call](), set[str]()
        skipped = dict(layout.skipped)
        for site in layout.sites:
            if len(kinds) == MAX_FUNCTIONS and site.kind not in kinds:
                skipped.update(dict.fromkeys(site.group.nodes, TOO_MANY))
                continue
            kinds.add(site.kind)
            branches = self._branches(site, layout.facts)
            calls.append(call_of(f"{CALL_PREFIX}{len(calls)}", site, layout.facts, branches))
        makers = list(map(self._without_products, self._cases))
        operators = OperatorCalls(
            self._grouped, makers, self._policy, self._evidence, self._site, kinds
        )
        for node, outcome in operators.of(self._graph, self._facts):
            if isinstance(outcome, str):
                skipped[node] = outcome
            else:
                calls.append(replace(outcome, name=f"{CALL_PREFIX}{len(calls)}"))
                for inner in outcome.nodes:
                    del skipped[inner]
        gains = {
            str(n.name): gain for n in skipped if (gain := self._gains.get(str(n.name), 0)) > 0
        }
        is_left = any(reason is _NO_GAIN for reason in skipped.values())
        with_own = self._launches_with_own if is_left else None
        return Plan(layout.facts, tuple(calls), skipped, layout.faults.notes, with_own, gains)

    # ---- Which groups there are ----

    def _layout(self, facts: KernelFacts, excluded: Mapping[str, str]) -> Layout:
        """A group that has no kernel is taken out, and the rest are grouped anew."""
        rejected = {**self._evidence.rejections.nodes, **excluded}
        absorbed = _still_absorbed(self._survey, facts, rejected)
        reserved = dict.fromkeys(absorbed, "ORT folds it into a neighbour by itself")
        grouping = find_groups(self._graph, facts, {**reserved, **self._grouped.splits, **rejected})
        sites, faults = [], []
        for group in grouping.groups:
            try:
                sites.append(self._site(group, facts))
            except InvalidInput:
                raise
            except Error as error:
                nodes = products_among(group.nodes, facts) or group.nodes
                faults.append(Rejections.of_fault(nodes, error))
        if found := Rejections.joined(faults):
            layout = self._layout(facts, {**excluded, **found.nodes})
            return replace(layout, faults=Rejections.joined([found, layout.faults]))
        skipped, charges = dict(grouping.skipped), {}
        for site in sites:
            own = self._each(functools.partial(site_time, site))
            theirs = self._ort_time(site.group.nodes)
            if other := self._softmax_branch(site, facts):
                own = np.minimum(own, self._each(functools.partial(branch_time, other, facts)))
            if not products_among(site.group.nodes, facts) and (
                reason := self._objection(site, own, theirs)
            ):
                skipped.update(dict.fromkeys(site.group.nodes, reason))
                own = theirs
            charges[site.group.launching] = own
        left = (
            node
            for node in grouping.skipped
            if node.name not in absorbed or is_product(node, self._facts)
        )
        charges.update({(node,): self._node_times(node) for node in left})
        kept = [site for site in sites if site.group.nodes[0] not in skipped]
        return Layout(facts, kept, skipped, charges)

    def _site(self, group: Group, facts: KernelFacts) -> Site:
        if (key := (group, facts.typical)) not in self._sites:
            site = lift(group, facts)
            setting = record.setting if (record := self._evidence.measured(site.kind)) else {}
            if (kind := (site.kind, repr(setting))) not in self._schedules:
                try:
                    self._schedules[kind] = scheduled(site, setting)
                except Error as error:
                    self._schedules[kind] = error
            if isinstance(alike := self._schedules[kind], Error):
                raise alike
            self._sites[key] = replace(
                site, region=alike.region, launches=alike.launches, setting=setting
            )
        return self._sites[key]

    def _objection(self, site: Site, own: Times, theirs: Times) -> str:
        """Why a group without products is better left to ORT."""
        if any(map(needs_call, site.group.nodes)):
            return ""
        if (record := self._evidence.measured(site.kind)) and record.wins is not None:
            return "" if record.wins else _lost(record)
        if len(site.group.launching) == 1:
            return "" if (own * MARGIN <= theirs).any() and (own <= theirs * SLACK).all() else ALONE
        is_slower = self._policy.matmul != "own" and (own > theirs * SLACK).any()
        return "ORT's own kernels are estimated to be faster for it" if is_slower else ""

    # ---- Whose kernels the products have ----

    def _mixed(self, case: Case, library: Layout) -> Layout:
        """With our kernels for the products that they win at `case`."""
        facts = KernelFacts(self._graph, self._facts.made_for(case), self._matrix)
        excluded: dict[str, str] = {}
        while True:
            layout = self._layout(facts, excluded)
            self._launches_with_own = self._launches_with_own or _launches(layout)
            contenders = [site for site in layout.sites if products_among(site.group.nodes, facts)]
            charges, losers = dict(layout.charges), []
            for site, rival in zip(contenders, _spared(contenders, library), strict=True):
                try:
                    charges[site.group.launching] = self._charge(site, layout, rival)
                except Unsupported as objection:
                    losers.append((site, objection.args[0]))
            if not losers:
                return replace(layout, charges=charges)
            # One with a norm may win once it also gets the epilogue of the product before it.
            for site, reason in [one for one in losers if not one[0].has_norm] or losers:
                products = products_among(site.group.nodes, facts)
                excluded.update({str(node.name): reason for node in products})

    def _charge(self, site: Site, layout: Layout, rival: Times) -> Times:
        """What the call is taken to cost. Raises `Unsupported` if the libraries are better."""
        facts, own = layout.facts, layout.charges[site.group.launching]
        place = self._cases.index(facts.typical)
        charged: Times = own * np.array([[margin(site, case)] for case in self._cases])
        ratios = charged[place] / np.maximum(rival[place], 1e-9)
        # With one row, gains on some targets may pay for a loss on another. The guard bounds that.
        worst = ratios.prod() if margin(site, facts.typical) < 1 else ratios.max()
        objection = _NO_GAIN if worst > 1 else ""
        if (record := self._evidence.measured(site.kind)) and record.wins is not None:
            objection = "" if record.wins else _lost(record)
            charged[place] = rival[place] * min(record.median_us / (record.rival_us or 1), 1)
        if multi_head := self._multi_head(site, facts):
            fused = self._each(multi_head.time)
            charged = fused if objection else np.minimum(charged, fused)
            objection = objection if (charged[place] > rival[place]).any() else ""
        if objection:
            products = products_among(site.group.nodes, facts)
            for node in products if place == 0 and objection is _NO_GAIN else ():
                self._gains.setdefault(str(node.name), (rival - own)[0, 0] / len(products))
            raise Unsupported(objection)
        if not ranges.varying_sizes(site):
            return charged
        theirs = self._each(
            functools.partial(branch_time, self._library_branch(site, facts), facts)
        )
        return np.minimum(charged, theirs)

    def _branches(self, site: Site, facts: KernelFacts) -> Sequence[Branch]:
        """Ours where it wins, then ORT's fused attention, and the libraries at all other sizes."""
        if library := self._softmax_branch(site, facts):
            near = site
        elif self._policy.matmul != "own" and products_of(site) and ranges.varying_sizes(site):
            library, near = self._library_branch(site, facts), ranges.near_typical(site)
        elif cones_of(list(site.group.nodes), apart := facts.for_any_rows()) is None:
            return few_rows_first(site, apart, lambda group: self._site(group, apart))
        elif library := self._fp32_rival(site, facts):
            return [Branch((ranges.near_typical(site),)), library]
        else:
            return ()
        rivals = Rivals(site, facts, self._policy.targets, library, self._multi_head(site, facts))
        if site.kind not in self._choices:
            self._choices[site.kind] = rivals.choice(near, self._evidence.measured(site.kind))
        return rivals.branches(near, self._choices[site.kind])

    def _fp32_rival(self, site: Site, facts: KernelFacts) -> Branch | None:
        """At fixed sizes: the libraries, if a session without TF32 is better off with them."""
        with suppress(Unsupported):
            if self._policy.matmul != "own" and site.has_tf32:
                library = self._library_branch(site, facts)
                rivals = Rivals(site, facts, self._policy.targets, library, None)
                return None if rivals.fp32_ranges() else library
        return None

    def _multi_head(self, site: Site, facts: KernelFacts) -> MultiHeadBranch | None:
        """For attention with dynamic sizes. At fixed ones a pass writes the operator."""
        if not (site.has_attention and ranges.varying_sizes(site)):
            return None
        if (key := (site.group, facts.typical)) not in self._multi_heads:
            self._multi_heads[key] = None
            with suppress(Unsupported):
                targets = self._policy.targets
                self._multi_heads[key] = MultiHeadBranch(site.group, facts, targets, self._site)
        return self._multi_heads[key]

    def _library_branch(self, site: Site, facts: KernelFacts) -> Branch:
        """Made for the first typical size that is another for it, where it is likeliest to run."""
        varying = ranges.varying_sizes(site)
        own = [*map(site.evaluator(facts.typical), varying)]
        others = (case for case in self._cases if [*map(site.evaluator(case), varying)] != own)
        case = next(others, facts.typical)
        plain = self._without_products(case).without(ranges.long_softmaxes(site).keys())
        unpacking = unpacking_branch(site.group, plain, self._site)
        return unpacking or library_branch(site.group, plain, lambda g: self._site(g, plain))

    def _softmax_branch(self, site: Site, facts: KernelFacts) -> Branch | None:
        with suppress(Unsupported):
            if ranges.long_softmaxes(site) and ranges.varying_sizes(site):
                return self._library_branch(site, facts)
        return None

    # ---- Times ----

    def _each(self, time: Callable[[Case, Target], float]) -> Times:
        return np.array([[time(c, target) for target in self._policy.targets] for c in self._cases])

    def _ort_time(self, nodes: Sequence[ir.Node]) -> Times:
        if self._survey:
            return self._survey.time_of(nodes)
        return sum(map(self._node_times, nodes), np.zeros(1))

    def _time_node(self, node: ir.Node) -> Times:
        def time(case: Case, target: Target) -> float:
            return sum(s.time.microseconds for s in node_steps(node, self._facts, case, target))

        return self._each(time)


def _spared(contenders: Sequence[Site], library: Layout) -> list[Times]:
    """For each, its share of the launches that the contenders together leave nothing of."""
    homes = {node: n for n, site in enumerate(contenders) for node in site.group.nodes}
    spared = [np.zeros(1)] * len(contenders)
    for nodes, times in library.charges.items():
        for node in nodes if homes.keys() >= set(nodes) else ():
            spared[homes[node]] = spared[homes[node]] + times / len(nodes)
    return spared


def _launches(layout: Layout) -> int:
    case = layout.facts.typical
    own = sum(len(list(works_of(site, case))) for site in layout.sites)
    left = (nodes[-1] for nodes in layout.charges if nodes[-1] in layout.skipped)
    return own + sum(len(node_steps(n, layout.facts, case, layout.facts.matrix.gpu)) for n in left)


def _lost(record: Record) -> str:
    return f"on {record.gpu.name}, its group was no faster than {record.rival}"


def _still_absorbed(
    survey: Survey | None, facts: KernelFacts, excluded: Mapping[str, str]
) -> frozenset[str]:
    """Without what ORT would fold into a product that is ours, directly or across a view."""
    if survey is None:
        return frozenset()
    reached = {n for n in facts.operators if is_product(n, facts) and n.name not in excluded}
    pending = list(reached)
    while pending:
        node = pending.pop()
        for other in {*node.predecessors(), *node.successors()} - reached:
            operator = facts.operators.get(other)
            if operator and (other.name in survey.absorbed or operator.kind is Kind.VIEW):
                reached.add(other)
                pending.append(other)
    return survey.absorbed - {node.name for node in reached}
