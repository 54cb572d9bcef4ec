"""The libraries' branch of a MatMulNBits that ORT cannot be asked to run.

As ORT's own operator does for a prompt, it unpacks the weights and leaves the product to cuBLAS.
"""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.model.editor import Editor
from onnxweave.planner.branches import is_invocable
from onnxweave.planner.calls import Branch
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.private import private_branch, private_copy
from onnxweave.planner.regions import Site
from onnxweave.runtime.operators import CONTRIB


def unpacking_branch(
    group: Group, facts: KernelFacts, site_of: Callable[[Group, KernelFacts], Site]
) -> Branch | None:
    """None if the group has no such node."""
    packed = (node for node in group.nodes if operator_name(node) == f"{CONTRIB}.MatMulNBits")
    names = {n.name for n in packed if not is_invocable(n.op_type, n.domain, n.inputs, facts)}
    if not names:
        return None
    model, given = private_copy(group, facts)
    graph, editor = model.graph, Editor(model)
    for node in [node for node in graph if node.name in names]:
        _unpack(node, editor)
    own = KernelFacts(graph, facts.inside(graph, given), facts.matrix, with_products=False)
    copy = Group(tuple(graph), tuple(graph.outputs), (), ())
    graph.outputs.clear()
    return private_branch(group, copy, given, own, lambda inner: site_of(inner, own))


def _unpack(node: ir.Node, editor: Editor) -> None:
    x, codes, scales, zero_points, _, bias = (*node.inputs, None, None)[:6]
    given = {name: attribute.value for name, attribute in node.attributes.items()}
    form = {"bits": given.get("bits", 4), "block_size": given["block_size"]}
    editor.move_before(node)
    table, columns = (
        editor.add("Reshape", codes, [given["N"], -1]),
        editor.add("Range", 0, given["N"], 1),
    )
    weights = editor.add(
        "GatherBlockQuantized", table, columns, scales, zero_points, domain=CONTRIB, **form
    )
    if given["K"] % given["block_size"]:
        weights = editor.add("Slice", weights, [0], [given["K"]], [1])
    result = editor.add("FusedMatMul", x, weights, domain=CONTRIB, transB=1)
    editor.replace(node, editor.add("Add", result, bias) if bias else result)
