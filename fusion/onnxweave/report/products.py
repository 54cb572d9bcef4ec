"""Whose kernels a plan gives the products, and what the other choices would add."""

from __future__ import annotations

from dataclasses import replace

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.kernels.matrix.precision import uses_tf32
from onnxweave.kernels.operators import PRODUCTS
from onnxweave.model.input_shapes import Shapes
from onnxweave.passes.draft import counted
from onnxweave.passes.launches import planned_launches
from onnxweave.passes.prepare import Prepared
from onnxweave.planner.fusion import Fusion
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.neighbours import is_product
from onnxweave.report.schema import Matmul


def matmul_report(prepared: Prepared, fusion: Fusion, shapes: Shapes, mode: str) -> Matmul:
    facts = prepared.facts
    products = [
        node
        for node in all_nodes(prepared.graph)
        if operator_name(node) in PRODUCTS and node.outputs[0] not in facts.constant
    ]
    left = [node for node in products if node in fusion.skipped]
    regions = {site.kind: site.region for site in fusion.sites.values()}
    tf32, own = any(map(uses_tf32, regions.values())), len(products) - len(left)
    launches, advice = None, ""
    if own:
        advice = f"Our kernels take {own} of {counted(len(products), 'product')}"
        advice += ", with fp32 rounded to TF32. " if tf32 else ". "
    if facts.matrix.mode == "auto" and left:
        eager = KernelFacts(
            prepared.graph, Facts.of(prepared.graph, shapes), replace(facts.matrix, mode="own")
        )
        if more := sum(is_product(node, eager) for node in left):
            launches = planned_launches(prepared.graph, eager)
            advice += (
                f"--matmul own would take {more}{' more' * bool(own)} from cuBLAS and cuDNN and"
                f" leave an estimated {launches} launches, which need not be faster. On a GPU, auto"
                " takes those that it measures to be faster."
            )
    return Matmul(
        mode=mode,
        tf32=tf32,
        own=own,
        library=len(left),
        launches_with_own=launches,
        advice=advice.strip(),
    )
