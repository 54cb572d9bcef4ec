"""The rewrites in their order.

Each is equal on every input, up to rounding. The trial on samples only guards against our bugs.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.facts import Facts
from onnxweave.model.input_shapes import Shapes
from onnxweave.model.workspace import Workspace
from onnxweave.passes.attention import fuse_attention, would_fuse
from onnxweave.passes.draft import Draft, Rewrite, counted
from onnxweave.passes.editor import Editor
from onnxweave.passes.find_attention import Attention, find_attention
from onnxweave.passes.join_heads import apply_joins, find_joins
from onnxweave.passes.launches import planned_launches
from onnxweave.passes.merge import apply_merges, find_merges
from onnxweave.passes.products import find_products, split_bias
from onnxweave.passes.simplify import remove_unused, simplify
from onnxweave.passes.unfold_attention import find_folded, unfold
from onnxweave.planner.kernel_facts import KernelFacts

_UNFOLD = "unfold attention"


@dataclass(frozen=True)
class Rewriter:
    shapes: Shapes
    workspace: Workspace
    matches: Callable[[onnx.ModelProto], bool]  # Whether a model computes the same as the original.

    def rewrite(self, draft: Draft) -> Draft:
        if folded := find_folded(draft.model.graph, draft.facts):
            what = f"{counted(len(folded), 'attention operator')} as plain operators"
            draft = self._try(draft, _UNFOLD, what, partial(self._unfolded, draft))
        if found := _fusable_attention(draft.model, draft.facts):
            what = f"{counted(len(found), 'attention block')} as MultiHeadAttention"
            draft = self._try(draft, "attention", what, partial(self._with_attention, draft))
        draft = self._products(draft)
        if joins := find_joins(draft.model.graph, draft.facts):
            what = f"{counted(len(joins), 'Transpose')} after attention left to cuBLAS"
            draft = self._try(draft, "join heads", what, partial(self._with_joined_heads, draft))
        return draft

    def _try(self, draft: Draft, name: str, what: str, make: Callable[[], ir.Model]) -> Draft:
        def rejected(reason: str) -> Draft:
            record = Rewrite(name, False, f"{what}: {reason}", 0)
            return replace(draft, rewrites=(*draft.rewrites, record))

        model = make()
        simplify(model, self.shapes)
        facts = KernelFacts(model.graph, Facts.of(model.graph, self.shapes), draft.facts.matrix)
        before = planned_launches(draft.model.graph, draft.facts)
        after = planned_launches(model.graph, facts)
        if after > before or (after == before and name != _UNFOLD):  # Ours was asked for.
            return rejected(f"it leaves {after} launches, and fusion alone {before}")
        if not self.matches(self.workspace.serialize(model)):
            return rejected("the result could not be shown to match the original")
        left = {node.name for node in all_nodes(model.graph)}
        gone = (str(node.name) for node in all_nodes(draft.model.graph) if node.name not in left)
        removed = {**dict.fromkeys(gone, f"replaced by the {name} rewrite"), **draft.removed}
        record = Rewrite(name, True, what, before - after)
        return Draft(model, facts, removed, (*draft.rewrites, record))

    def _copy(self, draft: Draft) -> tuple[ir.Model, KernelFacts, Editor]:
        model = self.workspace.deserialize(self.workspace.serialize(draft.model))
        facts = KernelFacts(model.graph, Facts.of(model.graph, self.shapes), draft.facts.matrix)
        return model, facts, Editor(model, self.workspace, draft.removed)

    def _unfolded(self, draft: Draft) -> ir.Model:
        model, facts, editor = self._copy(draft)
        unfold(find_folded(model.graph, facts), facts, editor)
        return model

    def _with_attention(self, draft: Draft) -> ir.Model:
        model, facts, editor = self._copy(draft)
        fuse_attention(_fusable_attention(model, facts), facts, editor)
        remove_unused(model.graph)
        return model

    def _with_joined_heads(self, draft: Draft) -> ir.Model:
        model, facts, editor = self._copy(draft)
        apply_joins(find_joins(model.graph, facts), editor)
        remove_unused(model.graph)
        return model

    def _products(self, draft: Draft) -> Draft:
        """These are exact up to the order of a sum, so they need no trial."""
        products = find_products(draft.model.graph, draft.facts)
        merges = find_merges(products)
        merged = {product.node for merge in merges for product in merge.products}
        biased = [product for product in products if product.bias is not None]
        split = [p for p in biased if p.feeds_kernel or p.node in merged]
        if not (merges or split):
            return draft
        editor = Editor(draft.model, self.workspace, draft.removed)
        removed, records = {**draft.removed, **apply_merges(merges, editor)}, []
        for product in split:
            if product.node not in merged:
                split_bias(product, editor)
        if merges:
            what = f"{len(merged)} products that share inputs as {len(merges)}"
            records.append(Rewrite("merge", True, what, sum(m.launches_saved for m in merges)))
        if split:
            what = f"{counted(len(split), 'bias')} of Conv or Gemm as Add"
            records.append(Rewrite("split bias", True, what, sum(p.feeds_kernel for p in split)))
        unused = remove_unused(draft.model.graph)
        removed.update({str(node.name): "folded into a merged weight" for node in unused})
        facts = KernelFacts(
            draft.model.graph, Facts.of(draft.model.graph, self.shapes), draft.facts.matrix
        )
        return Draft(draft.model, facts, removed, (*draft.rewrites, *records))


def _fusable_attention(model: ir.Model, facts: KernelFacts) -> list[Attention]:
    left = (found for found in find_attention(model.graph, facts) if found.last not in facts.chains)
    return [found for found in left if would_fuse(found, facts)]
