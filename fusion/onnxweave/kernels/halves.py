"""Where a kernel rounds the fp16 and bf16 values that it holds in fp32.

ONNX rounds after every operator. ORT's CPU provider runs most operators in fp32, and rounds only
around those that it has fp16 kernels for (see its InsertCastTransformer). Kernels round where both
do, so that IsInf sees an overflow, and `x * x / x` still gives x.
"""

from __future__ import annotations

from collections import defaultdict

from onnx_ir import DataType

from onnxweave.kernels.dtypes import HALVES
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.region import Region, Step

# With the views, these have such kernels. The first set gives halves for halves without rounding.
_EXACT = frozenset(
    {"Concat", "Expand", "Gather", "GatherElements", "GatherND", "Slice", "Split", "Transpose"}
    | {"Clip", "IsInf", "IsNaN", "Max", "Min", "Round", "Sign"}
)
_INEXACT = frozenset(
    {"DequantizeLinear", "Mod", "QuantizeLinear", "ScatterND", "Shrink"}
    | {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization"}
    | {"com.microsoft.SkipLayerNormalization", "com.microsoft.SkipSimplifiedLayerNormalization"}
    | {"RotaryEmbedding", "com.microsoft.RotaryEmbedding"}
    | {"com.microsoft.GatherBlockQuantized", "com.microsoft.MatMulNBits"}
)


def rounded_reads(region: Region) -> set[tuple[int, int]]:
    """Each step, by its first output, with each tensor that it must round as it reads it."""
    narrow, stored = _narrow_steps(region), set(region.outputs)
    made = {tensor for step in narrow for tensor in step.outputs}
    in_memory = stored.union(*(step.inputs for step in narrow))

    def rounds(step: Step, tensor: int) -> bool:
        if step.operator.name == "Cast" and tensor in in_memory and tensor not in made:
            return step.operator.dtype != DataType.FLOAT or step.outputs[0] in stored
        return step.outputs[0] in made or tensor in made

    wide: set[int] = set()  # Tensors that may hold more than their type does.
    found: set[tuple[int, int]] = set()
    for step in region.steps:
        arriving = wide.intersection(step.inputs)
        rounded = {tensor for tensor in arriving if rounds(step, tensor)}
        found.update((step.outputs[0], tensor) for tensor in rounded)
        if step.operator.name != "Cast" and (arriving - rounded or not _is_exact(step)):
            wide.update(t for t in step.outputs if region.tensors[t].dtype in HALVES)
    return found


def _narrow_steps(region: Region) -> list[Step]:
    """Even with an fp16 kernel, ORT runs an operator in fp32 between others that have none."""
    makers = {tensor: step for step in region.steps for tensor in step.outputs}
    readers = defaultdict(list)
    for step in region.steps:
        for tensor in step.inputs:
            readers[tensor].append(step)
    stored = set(region.outputs)

    def is_widened(step: Step) -> bool:
        first, *_ = step.inputs
        neighbours = [reader for tensor in step.outputs for reader in readers[tensor]]
        neighbours += [makers[first]] if first in makers else []
        return (
            step.operator.x.dtype in HALVES
            and step.operator.dtype in HALVES
            and any(tensor in makers for tensor in step.inputs)
            and stored.isdisjoint(step.outputs)
            and not any(_has_kernel(s) or s.operator.name == "Cast" for s in neighbours)
        )

    return [step for step in region.steps if _has_kernel(step) and not is_widened(step)]


def _is_exact(step: Step) -> bool:
    return step.operator.kind is Kind.VIEW or step.operator.name in _EXACT


def _has_kernel(step: Step) -> bool:
    return _is_exact(step) or step.operator.name in _INEXACT
