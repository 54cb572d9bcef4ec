"""A group as the libraries would do it: ORT's own operators, with our kernels around them."""

from __future__ import annotations

import graphlib
from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.dependences import operator_name
from onnxweave.attention.multi_head import factor_of
from onnxweave.errors import Unsupported
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.operators import channels_last
from onnxweave.model.channels_last import RANK, UNMOVED
from onnxweave.planner.calls import Branch, Call, Delegated, call_of
from onnxweave.planner.groups import Group, groups_among
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import Site
from onnxweave.planner.times import products_of
from onnxweave.runtime.operators import CUDNN, can_invoke


def library_branch(
    group: Group, facts: KernelFacts, site_of: Callable[[Group], Site], *, keeps_lone: bool = False
) -> Branch:
    """ORT gets what `facts` have no kernel for, and an operator that would be alone in one.

    Raises `Unsupported` if ORT cannot be asked.
    """
    delegated = [_delegated(n, group, facts) for n in group.nodes if n not in facts.operators]
    folded = {
        value.producer()
        for step in delegated
        for value, source in zip(step.node.inputs, step.inputs, strict=True)
        if value and value is not source
    }
    folded.update(step.last for step in delegated)
    fusable = {node for node in group.nodes if node in facts.operators and node not in folded}
    groups = groups_among(group.nodes, fusable, group.outputs, facts)
    lone = {one.launching[0] for one in groups if len(one.launching) == 1 and not keeps_lone}
    if theirs := {
        node for node in lone if is_invocable(node.op_type, node.domain, node.inputs, facts)
    }:
        return library_branch(group, facts.without(theirs), site_of)
    free = fusable.difference(node for inner in groups for node in inner.nodes)

    views: dict[ir.Value, ir.Value] = {}
    made = {value for node in group.nodes for value in node.outputs}
    spare = made.difference(group.outputs)  # These can lie in the memory of an output.
    for node in (node for node in group.nodes if node in free):
        (source, *_), (result,) = node.inputs, node.outputs
        assert source is not None
        root = views.get(source, source)
        if result not in group.outputs or root in spare:
            views[result] = root
            spare -= {root} if result in group.outputs else set()
        else:
            groups.append(Group((node,), (result,), (node,), (0,)))

    steps: list[Site | Delegated] = [*delegated, *map(site_of, groups)]
    makers = {value: number for number, step in enumerate(steps) for value in step.outputs}
    sources = {
        number: [makers[root] for v in step.inputs if v and (root := views.get(v, v)) in makers]
        for number, step in enumerate(steps)
    }
    order = graphlib.TopologicalSorter(sources).static_order()
    return Branch(tuple(steps[number] for number in order), views=views)


def few_rows_first(
    site: Site, apart: KernelFacts, site_of: Callable[[Group], Site]
) -> list[Branch]:
    """For `--matmul own`: past a few rows, the group is cut where only the thin kernel joins it."""
    rows = {sizes.substitute(one.problem.rows, site.sizes) for one in products_of(site)}
    are_few = sizes.product(sizes.less(count, THIN + 1) for count in rows)
    return [Branch((site,), are_few), library_branch(site.group, apart, site_of, keeps_lone=True)]


def convolution_call(node: ir.Node, facts: KernelFacts) -> Call:
    """cuDNN alone, in a call so that ORT puts no Transposes around it. It may be `Unsupported`."""
    step = _delegated(node, Group((node,), tuple(node.outputs), (node,), (0,)), facts)
    needs = dict(facts.convolutions[node].conditions())
    return call_of(str(node.name), step, facts, needs=needs)


def _delegated(node: ir.Node, group: Group, facts: KernelFacts) -> Delegated:
    """cuBLAS reads a transposed operand in place, and scales its result at no cost."""
    op_type, domain, inputs = node.op_type, node.domain, list(node.inputs)
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    attributes.pop("accuracy_level", None)  # Only the CPU provider would round its input for it.
    if op_type == "NhwcConv" or domain == channels_last.DOMAIN:
        op_type, domain = op_type.removeprefix("Nhwc"), CUDNN
        attributes = {name: one for name, one in attributes.items() if name not in (RANK, UNMOVED)}
    for position, value in enumerate(node.inputs if operator_name(node) == "MatMul" else ()):
        source = value.producer() if value and len(value.uses()) == 1 else None
        if source in group.nodes and value not in group.outputs and source and _swaps_last(source):
            op_type, domain = "FusedMatMul", "com.microsoft"
            inputs[position], attributes[f"trans{'AB'[position]}"] = source.inputs[0], 1
    last, (result, *_) = node, node.outputs
    if operator_name(node) == "MatMul" and len(result.uses()) == 1 and result not in group.outputs:
        (user,) = result.consumers()
        is_alike = facts.types[user.outputs[0]] == facts.types[result]
        if is_alike and user in facts.operators and (alpha := factor_of(user, result, facts)):
            op_type, domain, attributes["alpha"], last = "FusedMatMul", "com.microsoft", alpha, user
    if not is_invocable(op_type, domain, inputs, facts):
        raise Unsupported(f"ORT's own {op_type} could not take over at other sizes")
    return Delegated(node, op_type, domain, attributes, tuple(inputs), last)


def is_invocable(
    op_type: str, domain: str, inputs: Sequence[ir.Value | None], facts: KernelFacts
) -> bool:
    types = [facts.types[value].dtype if value else None for value in inputs]
    opset = facts.opsets.get(domain, 1)
    return facts.on_host.isdisjoint(inputs) and can_invoke(op_type, domain, opset, types)


def _swaps_last(node: ir.Node) -> bool:
    order = (
        list(node.attributes.get_ints("perm") or ()) if operator_name(node) == "Transpose" else []
    )
    rank = len(order)
    return rank > 1 and order == [*range(rank - 2), rank - 1, rank - 2]
