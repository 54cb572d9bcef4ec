"""Whose kernels a plan gives the products, and what the other choices would add."""

from __future__ import annotations

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.kernels.operators import PRODUCTS
from onnxweave.report.result import Result
from onnxweave.report.schema import Matmul
from onnxweave.wording import counted, option


def matmul_report(result: Result) -> Matmul:
    plan = result.plan
    products = [
        node
        for node in all_nodes(result.prepared.graph)
        if operator_name(node) in PRODUCTS and node.outputs[0] not in plan.facts.constant
    ]
    ours = {node for call in result.calls for site in call.sites for node in site.group.nodes}
    left = [node for node in products if node not in ours]
    tf32 = any(call.plan.has_tf32 for call in result.calls)
    own, advice = len(products) - len(left), ""
    if own:
        advice = f"Our kernels take {own} of {counted(len(products), 'product')}"
        advice += ", in TF32 unless the session has use_tf32=0. " if tf32 else ". "
    if plan.launches_with_own is not None:
        advice += (
            f"{option('matmul', 'own')} would take {'the rest' if own else 'the products'}"
            " from cuBLAS and cuDNN"
            f" and leave an estimated {counted(plan.launches_with_own, 'launch')}, which need not"
            " be faster. On a GPU, auto takes those that it measures to be faster."
        )
    return Matmul(
        mode=result.policy.matmul,
        tf32=tf32,
        own=own,
        library=len(left),
        launches_with_own=plan.launches_with_own,
        advice=advice.strip(),
    )
