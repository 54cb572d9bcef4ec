"""Gives attention another spelling: plain operators, or MultiHeadAttention.

Each rewrite goes from the last to the first, since facts know nothing of a replaced result.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.attention import multi_head, plain
from onnxweave.attention.found import Attention
from onnxweave.attention.match import find_attention
from onnxweave.attention.multi_head import MultiHead, as_multi_head
from onnxweave.forecast.attention import EXPANDED_OPSET
from onnxweave.model.editor import Editor
from onnxweave.planner.policy import Policy
from onnxweave.wording import counted


def find_folded(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Attention]:
    """Under `auto`, only those that ORT would unfold itself. The planner takes the others whole."""
    is_expanded = policy.matmul == "auto" and facts.opsets.get("", 0) >= EXPANDED_OPSET
    return [
        found
        for found in find_attention(graph, facts)
        if found.is_operator and found.fits_our_kernel
        if policy.matmul == "own" or (is_expanded and not found.nodes[0].domain)
    ]


def unfold(found: Sequence[Attention], facts: Facts, editor: Editor) -> str:
    for attention in reversed(found):
        plain.unfold(attention, facts, editor)
    return f"{counted(len(found), 'attention operator')} as plain operators"


def find_foldable(graph: ir.Graph, facts: Facts, policy: Policy) -> list[MultiHead]:
    """A form that holds only at some sizes becomes a branch of a call instead."""
    found = find_attention(graph, facts)
    left = (one for one in found if policy.matmul != "own" or not one.fits_our_kernel)
    forms = (as_multi_head(one, facts, policy.targets) for one in left)
    return [form for form in forms if form and form.condition == 1]


def fold(forms: Sequence[MultiHead], facts: Facts, editor: Editor) -> str:
    for form in reversed(forms):
        multi_head.fold(form, facts, editor)
    return f"{counted(len(forms), 'attention block')} as MultiHeadAttention"
