"""Which of ORT's attention operators become calls of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxweave.analysis.case import Case
from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.attention.grouped import is_grouped, read_grouped
from onnxweave.attention.match import find_attention
from onnxweave.errors import Error, Unsupported
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.planner import ranges
from onnxweave.planner.attention_calls import AttentionCall
from onnxweave.planner.calls import Call
from onnxweave.planner.grouped_calls import GroupedCall
from onnxweave.planner.grouped_limits import Limits, winning_limits
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.policy import Evidence, Policy
from onnxweave.planner.regions import Site
from onnxweave.planner.times import MARGIN
from onnxweave.runtime.format import MAX_FUNCTIONS
from onnxweave.wording import option

TOO_MANY = f"a model can hold at most {MAX_FUNCTIONS} different fused kernels"
_READ_PACKED = "the attention after it reads the packed tensor"
_STAYS_FOLDED = (
    f"it stays ORT's own operator: our kernels are not estimated to be {MARGIN} times as fast at"
    f" a typical size. {option('matmul', 'own')} takes it"
)


class GroupedChoices:
    """Made before the graph is grouped, because such a call takes in the Split before it."""

    def __init__(
        self,
        graph: ir.Graph,
        facts: Facts,
        cases: Sequence[Case],
        policy: Policy,
        evidence: Evidence,
    ) -> None:
        self.taken: dict[ir.Node, tuple[GroupedCall, Limits | None]] = {}
        self.left: dict[ir.Node, str] = {}
        gpu = MatrixOptions.for_targets(policy.targets, policy.tf32).gpu
        is_forced = policy.matmul == "own"
        for node in filter(is_grouped, all_nodes(graph) if policy.matmul != "library" else ()):
            try:
                if reason := evidence.rejections.nodes.get(str(node.name)):
                    raise Unsupported(reason)
                found = read_grouped(node, facts)
                limits = None if is_forced else winning_limits(found, cases, gpu, policy.targets)
                if not (is_forced or limits):
                    raise Unsupported(_STAYS_FOLDED)
                self.taken[node] = GroupedCall(found, facts, gpu), limits
            except Unsupported as objection:
                self.left[node] = str(objection)

    @property
    def splits(self) -> dict[str, str]:
        """By name, with the reason that no group gets them."""
        found = (plan.found.split for plan, _ in self.taken.values())
        return {str(split.name): _READ_PACKED for split in found if split}


@dataclass(frozen=True)
class OperatorCalls:
    grouped: GroupedChoices
    by_case: Sequence[KernelFacts]  # Made for each typical size.
    policy: Policy
    evidence: Evidence
    site_of: Callable[[Group, KernelFacts], Site]
    kinds: set[str]  # Of the plan's calls so far. It grows.
    _ranges: dict[str, ranges.Ranges | None] = field(default_factory=dict)

    def of(self, graph: ir.Graph, facts: Facts) -> Iterator[tuple[ir.Node, Call | str]]:
        """Each operator with its call, which has no name yet, or with the reason for none."""
        yield from self.grouped.left.items()
        for node, (plan, limits) in self.grouped.taken.items():
            yield node, plan.call("", limits) if self._has_room(plan.kind) else TOO_MANY
        for found in find_attention(graph, facts):
            if found.is_operator and self.policy.matmul != "library":
                try:
                    yield found.nodes[0], self._call(found)
                except Error as objection:
                    yield found.nodes[0], str(objection)

    def _call(self, found: Attention) -> Call:
        """Made for the first typical size at which our kernels win. Else `Unsupported`."""
        if reason := self.evidence.rejections.nodes.get(str(found.nodes[0].name)):
            raise Unsupported(reason)
        is_forced, known = self.policy.matmul == "own", self._ranges
        for facts in self.by_case:
            plan = AttentionCall(found, facts, self.site_of)
            if plan.kind not in known:
                known[plan.kind] = None if is_forced else plan.winning_ranges(self.policy.targets)
            if is_forced or known[plan.kind] is not None:
                if not self._has_room(plan.kind):
                    raise Unsupported(TOO_MANY)
                return plan.call("", known[plan.kind])
        raise Unsupported(_STAYS_FOLDED)

    def _has_room(self, kind: str) -> bool:
        """If so, it is taken."""
        if len(self.kinds) < MAX_FUNCTIONS:
            self.kinds.add(kind)
        return kind in self.kinds
