"""A group as a branch in which its plain attention goes to ORT's MultiHeadAttention.

That operator is right only at some sizes, so it stands in a private copy of the group, which stock
ORT never sees.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.attention.match import find_attention
from onnxweave.attention.multi_head import as_multi_head, fold
from onnxweave.cost.gpus import Target
from onnxweave.errors import Unsupported
from onnxweave.model.editor import Editor, Input
from onnxweave.model.normalise import FUNCTIONS_IR_VERSION
from onnxweave.planner.branches import library_branch
from onnxweave.planner.calls import Branch
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.ranges import near_typical
from onnxweave.planner.regions import Site, outside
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
        model, given = _copy(group, facts)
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
        self._facts = own = KernelFacts(graph, after, facts.matrix, with_products=False)
        nodes = tuple(node for node in graph if node.outputs[0] not in own.constant)
        private = Group(nodes, tuple(graph.outputs), (), ())
        graph.outputs.clear()  # Or a view that is one would be copied.
        plain = library_branch(private, own, lambda inner: near_typical(site_of(inner, own)))
        sites = [step for step in plain.steps if isinstance(step, Site)]
        needs = (holds for site in sites for holds in site.conditions())
        results = dict(zip(group.outputs, private.outputs, strict=True))
        originals = {node.name: node for node in group.nodes}
        used = (v for step in plain.steps for v in (*step.inputs, *step.outputs) if v)
        self.branch = Branch(
            tuple(_named(s, originals) if isinstance(s, Site) else s for s in plain.steps),
            sizes.product({*(form.condition for form in forms), *needs}),
            plain.views_outside(given, results),
            {value: own.types[value] for value in used},
        )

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


def _copy(group: Group, facts: Facts) -> tuple[ir.Model, dict[ir.Value, ir.Value]]:
    """Also the value that each of its inputs stands for."""
    made = {value for node in group.nodes for value in node.outputs}
    read = outside((value for node in group.nodes for value in node.inputs if value), made)
    copies = {value: ir.Value(name=value.name, const_value=value.const_value) for value in read}
    given, nodes = {copy: value for value, copy in copies.items()}, []
    for node in group.nodes:
        outputs = [ir.Value(name=value.name) for value in node.outputs]
        inputs, attributes = [v and copies[v] for v in node.inputs], node.attributes.values()
        nodes.append(
            ir.Node(node.domain, node.op_type, inputs, attributes, outputs=outputs, name=node.name)
        )
        copies.update(zip(node.outputs, outputs, strict=True))
    results = [copies[value] for value in group.outputs]
    graph = ir.Graph([*given], results, nodes=nodes, opset_imports={**facts.opsets})
    return ir.Model(graph, ir_version=FUNCTIONS_IR_VERSION), given


def _cancel_transposes(graph: ir.Graph, editor: Editor) -> None:
    def order(node: ir.Node) -> Sequence[int]:
        return node.attributes.get_ints("perm", ()) if node.op_type == "Transpose" else ()

    for node in filter(order, list(graph)):
        first = node.inputs[0].producer() if node.inputs[0] else None
        if first and order(first) and all(order(first)[a] == n for n, a in enumerate(order(node))):
            editor.move_before(node)
            editor.replace(node, editor.add("Identity", first.inputs[0]))


def _named(site: Site, originals: Mapping[str | None, ir.Node]) -> Site:
    """With the model's own nodes for a report to show, in place of their copies."""

    def own(nodes: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
        """The editor names a node after the one that it stands before."""
        names = (name for node in nodes for name in (node.name, str(node.name).rpartition("/")[0]))
        return tuple(dict.fromkeys(originals[name] for name in names if name in originals))

    group = replace(site.group, launching=own(site.group.launching))
    return replace(site, group=group, members=tuple(map(own, site.members)))
