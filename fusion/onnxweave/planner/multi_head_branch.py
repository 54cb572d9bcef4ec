"""A group as a branch in which its plain attention goes to ORT's MultiHeadAttention.

That operator is right only at some sizes, so it stands in a private copy of the group, which stock
ORT never sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.attention.match import find_attention
from onnxweave.attention.multi_head import as_multi_head, fold
from onnxweave.cost.gpus import Target
from onnxweave.errors import Unsupported
from onnxweave.model.editor import Editor, Input
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.private import private_branch, private_copy
from onnxweave.planner.ranges import near_typical
from onnxweave.planner.regions import Site
from onnxweave.planner.times import steps_time
from onnxweave.sizes import Expr


class MultiHeadBranch:
    """Raises `Unsupported` if the operator cannot take the group at its typical sizes."""

    def __init__(
        self,
        group: Group,
        facts: KernelFacts,
        targets: Sequence[Target],
        site_of: Callable[[Group, KernelFacts], Site],
    ) -> None:
        model, given = private_copy(group, facts)
        graph, before = model.graph, facts.inside(model.graph, given)
        found = (as_multi_head(one, before, targets) for one in find_attention(graph, before))
        if not (forms := list(filter(None, found))):
            raise Unsupported("MultiHeadAttention cannot take it")
        editor = _SizingEditor(model)
        for form in reversed(forms):
            fold(form, before, editor)
        _cancel_transposes(graph, editor)
        common.RemoveUnusedNodesPass()(model)

        after = facts.inside(graph, given, editor.sizes)
        own = KernelFacts(graph, after, facts.matrix, with_products=False)
        nodes = tuple(node for node in graph if node.outputs[0] not in own.constant)
        private = Group(nodes, tuple(graph.outputs), (), ())
        graph.outputs.clear()  # Or a view that is one would be copied.
        plain = private_branch(group, private, given, own, lambda g: near_typical(site_of(g, own)))
        sites = [step for step in plain.steps if isinstance(step, Site)]
        needs = (holds for site in sites for holds in site.conditions())
        condition = sizes.product({*(form.condition for form in forms), *needs})
        self.branch, self._facts = replace(plain, condition=condition), own

    def time(self, case: Case, target: Target) -> float:
        """Infinite at sizes that it leaves to the next branch."""
        applies = case.size(self.branch.condition)
        return steps_time(self.branch.steps, self._facts, case, target) if applies else math.inf


class _SizingEditor(Editor):
    """A list with dynamic sizes becomes an input, whose contents the facts are to be told."""

    def __init__(self, model: ir.Model) -> None:
        super().__init__(model)
        self.sizes: dict[ir.Value, Sequence[sizes.Size]] = {}

    def _value(self, given: Input) -> ir.Value | None:
        if not (isinstance(given, Sequence) and any(isinstance(size, Expr) for size in given)):
            return super()._value(given)
        self.graph.inputs.append(value := ir.Value(name=self._values.fresh("sizes")))
        self.sizes[value] = given
        return value


def _cancel_transposes(graph: ir.Graph, editor: Editor) -> None:
    def order(node: ir.Node) -> Sequence[int]:
        return node.attributes.get_ints("perm", ()) if node.op_type == "Transpose" else ()

    for node in filter(order, list(graph)):
        first = node.inputs[0].producer() if node.inputs[0] else None
        if first and order(first) and all(order(first)[a] == n for n, a in enumerate(order(node))):
            editor.move_before(node)
            editor.replace(node, editor.add("Identity", first.inputs[0]))
