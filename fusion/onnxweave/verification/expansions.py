"""Spells out what the CUDA provider computes, where the CPU provider refuses it or differs."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxweave.model import protos

_NORMS = slice(14, 16)  # GroupQueryAttention's inputs with the weights of Q's norm and of K's.
_EPSILONS = ("qk_norm_epsilon", "q_norm_epsilon", "k_norm_epsilon")
_DEFAULT_EPSILON = 1e-6


def expand(model: onnx.ModelProto) -> None:
    for node in protos.all_nodes(model):
        if _is(node, "MatMulNBits"):
            # It lets the CPU provider round activations to int8. The CUDA provider ignores it.
            for attribute in (a for a in node.attribute if a.name == "accuracy_level"):
                attribute.i = 0
    holders: list[Any] = [*list(protos.all_graphs(model))[::-1], *model.functions]
    for holder in holders:
        if any(map(_has_norms, holder.node)):
            nodes = (_norms_outside(node) if _has_norms(node) else [node] for node in holder.node)
            protos.assign(holder.node, (node for some in nodes for node in some))


def expansion_notes(model: onnx.ModelProto) -> list[str]:
    note = (
        "ONNX Runtime's CPU provider cannot run GroupQueryAttention with norms of Q and K, so the"
        " reference and the fallback were run with those norms as operators of their own"
    )
    return [note] * any(map(_has_norms, protos.all_nodes(model)))


def _is(node: onnx.NodeProto, op_type: str) -> bool:
    return (node.domain, node.op_type) == ("com.microsoft", op_type)


def _has_norms(node: onnx.NodeProto) -> bool:
    return _is(node, "GroupQueryAttention") and len([*filter(None, node.input[_NORMS])]) == 2


def _norms_outside(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    """Each head of Q and of the new K is normalised, before it turns and enters the cache."""
    settings = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    nodes: list[onnx.NodeProto] = []

    def add(op_type: str, *inputs: str | list[int], **attributes: Any) -> str:
        names = [
            item
            if isinstance(item, str)
            else add("Constant", value=numpy_helper.from_array(np.array(item, np.int64)))
            for item in inputs
        ]
        name = f"{node.output[0]}/onnxweave_expanded_{len(nodes)}"
        nodes.append(helper.make_node(op_type, names, [name], **attributes))
        return name

    counts = [settings["num_heads"], *[settings["kv_num_heads"]] * 2]
    if node.input[1]:
        heads = [add("Reshape", x, [0, 0, n, -1]) for x, n in zip(node.input, counts, strict=False)]
    else:
        packed = add("Reshape", node.input[0], [0, 0, sum(counts), -1])
        places = np.split(np.arange(sum(counts)), np.cumsum(counts[:2]))
        heads = [add("Gather", packed, some.tolist(), axis=2) for some in places]
    shared = settings.get(_EPSILONS[0], _DEFAULT_EPSILON)
    for place, (weight, own) in enumerate(zip(node.input[_NORMS], _EPSILONS[1:], strict=True)):
        norm = {"epsilon": settings.get(own, shared), "axis": -1, "stash_type": 1}
        heads[place] = add("SimplifiedLayerNormalization", heads[place], weight, **norm)
    rest = onnx.NodeProto()
    rest.CopyFrom(node)
    rest.input[:3] = [add("Reshape", x, [0, 0, -1]) for x in heads]
    rest.input[_NORMS] = "", ""
    protos.assign(rest.attribute, (a for a in node.attribute if a.name not in _EPSILONS))
    yield from (*nodes, rest)
