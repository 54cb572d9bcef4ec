"""A branch from a rewritten copy of a group, which stock ORT never sees."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.model.normalise import FUNCTIONS_IR_VERSION
from onnxweave.planner.branches import library_branch
from onnxweave.planner.calls import Branch
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import Site, outside


def private_copy(group: Group, facts: Facts) -> tuple[ir.Model, dict[ir.Value, ir.Value]]:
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


def private_branch(
    group: Group,
    copy: Group,
    given: Mapping[ir.Value, ir.Value],
    own: KernelFacts,
    site_of: Callable[[Group], Site],
) -> Branch:
    """As the libraries would do `copy`, whose facts are `own`, in place of `group`."""
    plain = library_branch(copy, own, site_of)
    originals = {node.name: node for node in group.nodes}
    used = (v for step in plain.steps for v in (*step.inputs, *step.outputs) if v)
    return Branch(
        tuple(_named(s, originals) if isinstance(s, Site) else s for s in plain.steps),
        views=plain.views_outside(given, dict(zip(group.outputs, copy.outputs, strict=True))),
        types={value: own.types[value] for value in used},
        facts=own,
    )


def _named(site: Site, originals: Mapping[str | None, ir.Node]) -> Site:
    """With the model's own nodes for a report to show, in place of their copies."""

    def own(nodes: Sequence[ir.Node]) -> tuple[ir.Node, ...]:
        """The editor names a node after the one that it stands before."""
        names = (name for node in nodes for name in (node.name, str(node.name).rpartition("/")[0]))
        return tuple(dict.fromkeys(originals[name] for name in names if name in originals))

    group = replace(site.group, launching=own(site.group.launching))
    return replace(site, group=group, members=tuple(map(own, site.members)))
