"""Estimates the launches that a graph takes on the CUDA provider once it is fused."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, has_body, operator_name
from onnxweave.passes.standard_attention import EXPANDED_OPSET
from onnxweave.planner.groups import plan
from onnxweave.planner.kernel_facts import KernelFacts

_VIEWS = frozenset({"Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Dropout"})
_WITH_BIAS = frozenset({"Conv", "ConvTranspose", "Gemm"})
# Three transposes, two products, a softmax and a transpose.
_UNFUSED_ATTENTION = 7
_EXPANDED_ATTENTION = 23  # ONNX's definition of its Attention, once ORT has optimised it.
_SHORTEST_FUSED_FP32 = 256
_BIAS_ALIGNMENT_FP32 = 16


def planned_launches(graph: ir.Graph, facts: KernelFacts) -> int:
    chosen = plan(graph, facts, {})
    return len(chosen.groups) + sum(_launches(node, facts) for node in chosen.skipped)


def extra_attention_launches(graph: ir.Graph, facts: KernelFacts) -> int:
    """What attention operators launch beyond one a node, unless ORT expands them into nodes."""
    nodes = (node for node in all_nodes(graph) if not _is_expanded(node, facts))
    return sum(_attention_launches(node, facts) - 1 for node in nodes)


def has_fused_attention(
    dtype: ir.DataType, lengths: Sequence[int], head_sizes: Sequence[int], has_bias: bool
) -> bool:
    """Whether MultiHeadAttention is one launch. `lengths` are the query's and the key's."""
    if any(size % 8 for size in head_sizes):
        return False
    if dtype == ir.DataType.FLOAT:
        is_aligned = not has_bias or lengths[0] % _BIAS_ALIGNMENT_FP32 == 0
        return max(lengths) >= _SHORTEST_FUSED_FP32 and is_aligned
    return dtype == ir.DataType.FLOAT16


def _launches(node: ir.Node, facts: KernelFacts) -> int:
    name, output = operator_name(node), node.outputs[0]
    if output in facts.constant or output in facts.on_host or has_body(node):
        return 0
    if name in _VIEWS:
        return int(output.is_graph_output())
    return 1 + _has(node, 2) if name in _WITH_BIAS else _attention_launches(node, facts)


def _attention_launches(node: ir.Node, facts: KernelFacts) -> int:
    """1 for any other operator."""
    name = operator_name(node)
    if name == "Attention":
        return _EXPANDED_ATTENTION if _is_expanded(node, facts) else _standard_launches(node, facts)
    if name not in ("com.microsoft.Attention", "com.microsoft.MultiHeadAttention"):
        return 1
    projects = node.op_type == "Attention"
    sources = [*node.inputs[: 1 if projects else 2], node.outputs[0]]
    kinds = [facts.types[value] for value in sources if value is not None and value in facts.types]
    if len(kinds) < 2 or any(len(kind.shape) < 3 for kind in kinds):
        return _UNFUSED_ATTENTION
    lengths = [facts.at_typical(kind.shape[1]) for kind in kinds]
    head_size = facts.at_typical(kinds[-1].shape[2]) // (node.attributes.get_int("num_heads") or 1)
    # A mask of keys, unlike a bias, is taken only by the unfused kernels.
    is_fused = not _has(node, 3 if projects else 4) and has_fused_attention(
        kinds[0].dtype, lengths, [head_size], _has(node, 5)
    )
    if projects:  # Its product, then one kernel that adds the biases and transposes.
        return 3 if is_fused else 6
    return 1 + _has(node, 3) + _has(node, 6) if is_fused else _UNFUSED_ATTENTION


def _standard_launches(node: ir.Node, facts: KernelFacts) -> int:
    """A fused kernel, and those around it.

    A mask of an odd length takes a path with one fewer, and grouped heads may take several more.
    """
    kinds = {place: facts.types.get(value) for place, value in enumerate(node.inputs) if value}
    query, mask = kinds.get(0), kinds.get(3)
    transposes = 2 if query and len(query.shape) == 4 else 0
    masking = 0 if mask is None else 1 + (mask.dtype == ir.DataType.BOOL)
    return 1 + transposes + masking + 4 * _has(node, 4)


def _is_expanded(node: ir.Node, facts: KernelFacts) -> bool:
    return operator_name(node) == "Attention" and facts.opsets[""] >= EXPANDED_OPSET


def _has(node: ir.Node, position: int) -> bool:
    return position < len(node.inputs) and node.inputs[position] is not None
