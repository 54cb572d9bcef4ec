"""The facts as the planner sees them: with an operator only where a kernel of ours may take it."""

from __future__ import annotations

import copy
from collections.abc import Set

import onnx_ir as ir

from onnxweave.analysis.case import Shapes
from onnxweave.analysis.facts import Facts
from onnxweave.errors import Unsupported
from onnxweave.planner.chains import Chain, gather_chains
from onnxweave.planner.policy import Policy


class KernelFacts(Facts):
    def __init__(self, graph: ir.Graph, facts: Facts, policy: Policy) -> None:
        vars(self).update(vars(facts))
        self.matrix, self.operators, self.obstacles = policy, {}, dict(facts.obstacles)
        for node, operator in facts.operators.items():
            try:
                self.operators[node] = policy.admit(operator, self.at_typical)
            except Unsupported as error:
                self.obstacles[node] = str(error)
        self.chains: dict[ir.Node, Chain] = gather_chains(graph, self, policy)

    @classmethod
    def under(cls, graph: ir.Graph, shapes: Shapes, policy: Policy) -> KernelFacts:
        return cls(graph, Facts.of(graph, shapes), policy)

    def among(self, nodes: Set[ir.Node]) -> KernelFacts:
        """Without the chains that reach outside `nodes`. Their members are ordinary nodes then."""
        facts = copy.copy(self)
        found = ((node, self.chains[node]) for node in nodes if node in self.chains)
        facts.chains = {node: chain for node, chain in found if nodes >= set(chain.nodes)}
        return facts
