"""What a set of nodes needs of a GPU however they are fused: each source and result moves once."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container, Iterable
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import floor_time
from onnxweave.cost.work import Unit
from onnxweave.forecast.operation import Operation
from onnxweave.forecast.operators import is_view, multiplied


@dataclass(frozen=True)
class Needs:
    moved: int  # Bytes.
    weights: int  # Of those.
    operations: Counter[Unit]  # Of the matrix products.

    def floor(self, target: Target) -> float:
        memory = floor_time(self.moved, self.weights, 0, Unit.FP32, target)
        return max(memory, sum(n / target.rate(unit) for unit, n in self.operations.items()))


def needs_of(
    nodes: Iterable[tuple[ir.Node, Operation]],
    sources: Container[ir.Value],
    results: Container[ir.Value],
    weights: Container[ir.Value],
) -> Needs:
    """`nodes` are sorted, and their sizes are numbers."""
    viewed: dict[ir.Value | None, ir.Value | None] = {}
    read, operations, written = Counter[ir.Value | None](), Counter[Unit](), 0
    for node, op in nodes:
        made = [
            t.bytes for v, t in zip(node.outputs, op.outputs, strict=True) if t and v in results
        ]
        written += op.y.bytes * (node.outputs[0] in results) if op.shares_cache else sum(made)
        inputs = [viewed.get(value, value) for value in node.inputs]
        if is_view(op) and not made:
            viewed[node.outputs[0]] = inputs[0]
            continue
        for position, (value, tensor) in enumerate(zip(inputs, op.inputs, strict=True)):
            if tensor and value in sources:
                read[value] = min(read[value] + op.read(position), tensor.bytes)
        operations[op.x.unit] += multiplied(op)
    cold = sum(size for value, size in read.items() if value in weights)
    return Needs(read.total() + written, cold, +operations)
