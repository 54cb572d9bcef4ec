"""What may share a product's kernel: before it, as an operand, or on the way to a store."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.analysis.unit_norms import UnitNorm
from onnxweave.kernels.loops import Rows
from onnxweave.kernels.matrix.routes import is_move
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.operators.base import Kind, Operator
from onnxweave.kernels.operators.products import Product
from onnxweave.planner.cone import Cone, Path
from onnxweave.planner.folded_norms import folded_norm
from onnxweave.planner.kernel_facts import KernelFacts

_TILE_SIDE = 64  # A middling one. An operand is read again for each tile along the other operand.
_MOST_PATHS = 32
_MOST_READS = 2  # A window's loop would hold up the pipeline.


def is_matrix(node: ir.Node, facts: KernelFacts) -> bool:
    operator = facts.operators.get(node)
    return node in facts.chains or (operator is not None and operator.kind is Kind.MATRIX)


def is_product(node: ir.Node, facts: Facts) -> bool:
    """Whether it is a matrix product or a Conv that we have a kernel for, and may take."""
    return isinstance(facts.operators.get(node), Product)


def products_among(nodes: Iterable[ir.Node], facts: Facts) -> list[ir.Node]:
    return [node for node in nodes if is_product(node, facts)]


def operands(
    node: ir.Node, inside: Mapping[ir.Value, Cone], facts: KernelFacts
) -> Iterator[tuple[Cone, ir.Value, int] | None]:
    """Each cone that the kernel would compute, with its extra evaluations; None if it cannot.

    An attention chain's first node answers for all, which therefore never part.
    """
    chain = facts.chains.get(node)
    members = (node,) if chain is None else chain.nodes if node is chain.nodes[0] else ()
    for member in members:
        for position, value in enumerate(member.inputs):
            if value is None or (cone := inside.get(value)) is None:
                continue
            makers = (source.producer() for source, _ in cone.terms if source in inside)
            reads = (facts.at_typical(facts.operators[maker].reads()) for maker in makers if maker)
            if cone.paths or max(reads, default=1) > _MOST_READS:
                yield None
            elif cone.rows:
                is_taken = position == 0 and _takes_norm(member, cone, inside, facts)
                yield (cone, value, 0) if is_taken else None
            else:
                count = facts.at_typical(facts.types[value].count)
                yield cone, value, _evaluations(facts.operators[member], position, facts) - count


def paths_after(
    node: ir.Node, within: Mapping[int, Cone], facts: KernelFacts
) -> list[tuple[Path, ...]] | None:
    """For each output, if the kernels that hold the node's inputs can go on to compute it."""
    operator = facts.operators[node]
    held = {position: cone.paths for position, cone in within.items() if cone.paths}
    if operator.kind is Kind.ROW or any(cone.rows for cone in within.values()):
        return None
    if _widens_rows(node, facts):
        return None
    if is_move(operator):
        return _moved(node, held, operator)
    if len(node.outputs) > 1 or not all(_keeps_order(operator, position) for position in held):
        return None
    # One element must need one place among the accumulators, and no other element the same.
    if len(found := dict.fromkeys(held.values())) == 1:
        return [*found]
    pair = _paired([path for paths in found for path in paths], facts)
    return [(pair,)] if pair else None


def _widens_rows(node: ir.Node, facts: KernelFacts) -> bool:
    """A Cast to fp32 for a norm goes with that norm, so that half as much is stored."""
    operator = facts.operators[node]
    if operator.name != "Cast" or operator.x.dtype.bitwidth >= operator.dtype.bitwidth:
        return False
    near = (reader for user in node.successors() for reader in (user, *user.successors()))
    return any(n in facts.operators and facts.operators[n].kind is Kind.ROW for n in near)


def _paired(paths: Sequence[Path], facts: KernelFacts) -> Path | None:
    """The thin kernel sums two products at once, if only the values of their weights differ."""
    found = dict.fromkeys(n for path in paths for n in (path.product, path.partner) if n)
    if len(found) != 2 or any(path.moves for path in paths):
        return None
    first, second = found
    operator = facts.operators[first]
    is_pair = (
        first.inputs[0] is second.inputs[0]
        and operator == facts.operators[second]
        and facts.constant.issuperset(v for node in found for v in node.inputs[1:] if v)
        and all(_is_thin(node, facts) for node in found)
    )
    return Path(first, partner=second) if is_pair else None


def _moved(
    node: ir.Node, held: Mapping[int, tuple[Path, ...]], operator: Operator
) -> list[tuple[Path, ...]] | None:
    sources = [
        (position, path)
        for position in operator.data_positions()
        if 0 not in operator.operand(position).shape or position in held
        for path in held.get(position, [Path(None)])
    ]
    # It would copy again what no product made, such as a whole cache.
    recopies = operator.name != "Concat" and any(path.product is None for _, path in sources)
    if recopies or len(sources) > _MOST_PATHS:
        return None
    return [
        tuple(replace(path, moves=(*path.moves, (node, p, output))) for p, path in sources)
        for output in range(len(node.outputs))
    ]


def _keeps_order(operator: Operator, position: int) -> bool:
    shape = operator.operand(position).shape
    padded = (1,) * (len(operator.shape) - len(shape)) + shape
    return operator.kind is Kind.VIEW or (operator.aligned(position) and padded == operator.shape)


def tiled_norm(node: ir.Node, facts: KernelFacts) -> UnitNorm | None:
    return None if node in facts.chains else folded_norm(node, facts, facts.matrix)


def _takes_norm(
    node: ir.Node, cone: Cone, inside: Mapping[ir.Value, Cone], facts: KernelFacts
) -> bool:
    """The tiled kernel takes a plain one of a stored tensor, and the thin kernel any."""
    if norm := tiled_norm(node, facts):
        return norm.source not in inside and any(read is norm.source for read, _ in cone.terms)
    operator = facts.operators[node]
    if not isinstance(operator, Product) or not _is_thin(node, facts):
        return False
    return cone.rows == Rows(operator.problem.rows, operator.problem.depth, 1) and not cone.per_row


def _is_thin(node: ir.Node, facts: KernelFacts) -> bool:
    """Whether the thin kernel may be all that the product has."""
    operator = facts.operators[node]
    return (
        isinstance(operator, Product)
        and node not in facts.chains
        and operator.sums_rows
        and has_few_rows(operator, facts)
        and (facts.has_other_branch or isinstance(operator.problem.rows, int))
    )


def has_few_rows(operator: Product, facts: Facts) -> bool:
    return 0 < facts.at_typical(operator.problem.rows) <= THIN


def _evaluations(operator: Operator, position: int, facts: KernelFacts) -> int:
    if not isinstance(operator, Product) or (side := operator.side(position)) is None:
        return facts.at_typical(operator.outputs[0].count)
    problem = operator.problem
    own, other = (problem.columns, problem.rows) if side else (problem.rows, problem.columns)
    passes = math.ceil(facts.at_typical(other) / _TILE_SIDE)
    return facts.at_typical(problem.batch * own * problem.depth) * passes
