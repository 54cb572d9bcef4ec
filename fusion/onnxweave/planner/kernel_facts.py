"""The facts as the planner sees them: with an operator only where a kernel of ours may take it."""

from __future__ import annotations

import copy
from collections.abc import Set

import onnx_ir as ir

from onnxweave.analysis.case import Shapes
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.attention.match import gather_chains
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.operators.convolution import Conv, ConvTranspose, DepthwiseConv
from onnxweave.kernels.operators.products import Product

_MOST_TAPS = 1024  # Of a depthwise window, which one thread sums.
_WITH_LIBRARY = "it stays with cuBLAS or cuDNN, which offer no PTX to fuse"


class KernelFacts(Facts):
    has_other_branch = True  # For the sizes at which a product's rows are no longer few.

    def __init__(
        self, graph: ir.Graph, facts: Facts, matrix: MatrixOptions, with_products: bool = True
    ) -> None:
        vars(self).update(vars(facts))
        self.matrix, self.operators, self.obstacles = matrix, {}, dict(facts.obstacles)
        self.convolutions = {
            **vars(facts).get("convolutions", {}),
            **{
                n: one
                for n, one in facts.operators.items()
                if isinstance(one, Conv | ConvTranspose)
            },
        }
        for node, operator in facts.operators.items():
            if isinstance(operator, Product) and not with_products:
                self.obstacles[node] = _WITH_LIBRARY
            elif isinstance(operator, Conv) and self._is_direct(operator):
                self.operators[node] = DepthwiseConv.of(operator)
            else:
                self.operators[node] = operator
        self.chains: dict[ir.Node, Attention] = gather_chains(graph, self) if with_products else {}

    @classmethod
    def under(cls, graph: ir.Graph, shapes: Shapes, matrix: MatrixOptions | None) -> KernelFacts:
        """Without `matrix`, products stay with the libraries."""
        return cls(graph, Facts.of(graph, shapes), matrix or MatrixOptions(), matrix is not None)

    def among(self, nodes: Set[ir.Node]) -> KernelFacts:
        """Without the chains that reach outside `nodes`. Their members are ordinary nodes then."""
        facts = copy.copy(self)
        found = ((node, self.chains[node]) for node in nodes if node in self.chains)
        facts.chains = {node: chain for node, chain in found if nodes >= set(chain.nodes)}
        return facts

    def without(self, nodes: Set[ir.Node]) -> KernelFacts:
        """As if we had no kernels for `nodes`."""
        if not nodes:
            return self
        facts = copy.copy(self)
        facts.operators = {node: one for node, one in self.operators.items() if node not in nodes}
        return facts

    def for_any_rows(self) -> KernelFacts:
        facts = copy.copy(self)
        facts.has_other_branch = False
        return facts

    def _is_direct(self, conv: Conv) -> bool:
        return conv.is_depthwise and self.at_typical(conv.problem.depth) <= _MOST_TAPS
