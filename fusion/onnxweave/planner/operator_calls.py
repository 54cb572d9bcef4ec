"""Which of ORT's attention operators become calls of their own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.attention.match import find_attention
from onnxweave.errors import Error, Unsupported
from onnxweave.planner import ranges
from onnxweave.planner.attention_calls import AttentionCall
from onnxweave.planner.calls import Call
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.policy import Evidence, Policy
from onnxweave.planner.regions import Site
from onnxweave.planner.times import MARGIN
from onnxweave.runtime.format import MAX_FUNCTIONS

TOO_MANY = f"a model can hold at most {MAX_FUNCTIONS} different fused kernels"
_STAYS_FOLDED = (
    f"it stays ORT's own operator: our kernels are not estimated to be {MARGIN} times as fast at"
    " a typical size. --matmul own takes it"
)


@dataclass(frozen=True)
class OperatorCalls:
    by_case: Sequence[KernelFacts]  # Made for each typical size.
    policy: Policy
    evidence: Evidence
    site_of: Callable[[Group, KernelFacts], Site]
    kinds: set[str]  # Of the plan's calls so far. It grows.
    _ranges: dict[str, ranges.Ranges | None] = field(default_factory=dict)

    def of(self, graph: ir.Graph, facts: Facts) -> Iterator[tuple[ir.Node, Call | str]]:
        """Each operator with its call, which has no name yet, or with the reason for none."""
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
                if len(self.kinds | {plan.kind}) > MAX_FUNCTIONS:
                    raise Unsupported(TOO_MANY)
                self.kinds.add(plan.kind)
                return plan.call("", known[plan.kind])
        raise Unsupported(_STAYS_FOLDED)
