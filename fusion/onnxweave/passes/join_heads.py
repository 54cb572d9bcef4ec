"""Attention's heads side by side without a Transpose, where cuBLAS has the products around it.

The transposed product, [batch, heads, size, tokens], is already the transpose of what the next
product wants, and cuBLAS reads a transposed operand in place.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import Target
from onnxweave.cost.libraries import product_time, stream_time
from onnxweave.forecast.operation import Tensor
from onnxweave.model.editor import Editor
from onnxweave.planner.policy import Policy
from onnxweave.wording import counted

_TYPES = (ir.DataType.FLOAT, ir.DataType.FLOAT16)
_ALIGNMENT = 16  # Bytes in a row of tokens. With less, cuBLAS takes slower kernels.
_LARGE_BATCH = 64  # Stands for those sizes of a dynamic batch that the plan does not time.


@dataclass(frozen=True)
class Join:
    mix: ir.Node  # The product of the shares and the values.
    reshape: ir.Node
    projection: ir.Node
    width: int
    tokens: int


def find_joins(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Join]:
    mixes = (n for n in all_nodes(graph) if operator_name(n) == "MatMul" and policy.matmul != "own")
    return [join for mix in mixes for join in _join_after(mix, facts, policy.targets)]


def apply_joins(joins: Sequence[Join], facts: Facts, editor: Editor) -> str:
    def product(a: ir.Value | None, b: ir.Value | None, flips_b: int) -> ir.Value:
        return editor.add("FusedMatMul", a, b, domain="com.microsoft", transA=1, transB=flips_b)

    for join in joins:
        (shares, values), projection = join.mix.inputs, join.projection
        editor.move_before(projection)
        shape = [0, join.width, join.tokens]
        joined = editor.add("Reshape", product(values, shares, 1), shape)
        result = product(joined, projection.inputs[1], projection.attributes.get_int("transB") or 0)
        attributes = {name: item.value for name, item in join.reshape.attributes.items()}
        result = editor.add("Reshape", result, join.reshape.inputs[1], **attributes)
        editor.replace(projection, result)
    return f"{counted(len(joins), 'Transpose')} after attention left to cuBLAS"


def _join_after(mix: ir.Node, facts: Facts, targets: Sequence[Target]) -> Iterator[Join]:
    chain = [mix]
    for names in (["Transpose"], ["Reshape"], ["MatMul", "Gemm"]):
        uses = list((value := chain[-1].outputs[0]).uses())
        if len(uses) != 1 or uses[0].idx or value.is_graph_output():
            return
        if operator_name(user := uses[0].node) not in names or user.graph is not mix.graph:
            return
        chain.append(user)
    _, transpose, reshape, projection = chain
    values = (*mix.inputs, mix.outputs[0], reshape.outputs[0], projection.inputs[1])
    kinds = [facts.types[value] for value in values if value is not None and value in facts.types]
    if len(kinds) < len(values):
        return
    mixed, joined, weight = kinds[2:]
    if len(mixed.shape) != 4 or list(transpose.attributes.get_ints("perm") or ()) != [0, 2, 1, 3]:
        return
    batch, heads, tokens, size = mixed.shape
    attributes = projection.attributes
    if (
        isinstance(width := heads * size, int)
        and width > 0
        and isinstance(tokens, int)
        and mixed.dtype in _TYPES
        and tokens * mixed.dtype.bitwidth // 8 % _ALIGNMENT == 0
        # With fewer axes on its left, the provider's product copies pointers from the host.
        and all(len(kind.shape) == 4 for kind in kinds[:2])
        # Then the Reshape's own target suits the result too.
        and (size != 1 and len(joined.shape) in (2, 3) and joined.shape[-1] == width)
        and tuple(weight.shape) == (width, width)
        and not (any(projection.inputs[2:]) or attributes.get_int("transA"))
        and attributes.get_float("alpha", 1.0) == 1
    ):
        large = Tensor(mixed.dtype, (_LARGE_BATCH, tokens, width))
        if isinstance(batch, int) or all(_gains(large, target) for target in targets):
            yield Join(mix, reshape, projection, width, tokens)


def _gains(result: Tensor, target: Target) -> bool:
    """The Transpose goes, but the projection becomes one product for each item of the batch."""
    (batch, tokens, width), unit = result.shape, result.unit
    after = product_time(batch, tokens, width, width, unit, target)
    before = product_time(1, batch * tokens, width, width, unit, target)
    transposing = stream_time(2 * result.bytes, target)
    return after.microseconds < before.microseconds + transposing.microseconds
