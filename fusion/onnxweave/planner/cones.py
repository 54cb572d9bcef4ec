"""Whether a node may compute its inputs itself, instead of reading them from memory.

A value's cone is all that one launch evaluates for one element of it.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.kernels.loops import Rows, Shape
from onnxweave.kernels.operators.base import Kind, Operator
from onnxweave.planner import neighbours
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.sizes import product

# Bounds a kernel's code and registers.
_MOST_TERMS = 160
_LOAD_COST = 2
# A memory-bound kernel has time for about this many instructions an element at no charge.
_FREE_COST = 8
# The instructions that an H100 retires, at a tenth of its peak, in the 2 us of one launch.
_LAUNCH_COST = 6_000_000


@dataclass(frozen=True)
class Cone:
    """A term is a value at one index. Two paths give one term unless they move elements apart.

    A value that comes from a reduction can be used only within the same row: as one element for
    each of the row's (`per_row` is False), or as one for the whole row. One that comes from a
    product exists only in that product's kernel, which it leaves by `paths`.
    """

    terms: Mapping[tuple[ir.Value, Hashable], int]  # With the cost of each.
    rows: Rows | None = None
    per_row: bool = False
    paths: tuple[neighbours.Path, ...] = ()

    @property
    def cost(self) -> int:
        return sum(self.terms.values())


def data_inputs(node: ir.Node, facts: Facts) -> dict[int, ir.Value]:
    """The tensors that the node's kernel reads, by position. Known scalars are part of its code."""
    operator = facts.operators[node]
    return {
        position: value
        for position in operator.data_positions()
        if (value := node.inputs[position]) is not None and not operator.operand(position).contents
    }


def grow(
    node: ir.Node, inside: Mapping[ir.Value, Cone], facts: KernelFacts
) -> dict[ir.Value, Cone] | None:
    """The cones of the node's outputs, if it can join the launch that computes `inside`."""
    operator, inputs = facts.operators[node], data_inputs(node, facts)
    within = {position: inside[value] for position, value in inputs.items() if value in inside}
    if neighbours.is_matrix(node, facts):
        return _grow_product(node, inside, facts)
    paths: list[tuple[neighbours.Path, ...]] | None = [()] * len(node.outputs)
    if any(cone.paths for cone in within.values()):
        paths = neighbours.paths_after(node, within, facts)
    if paths is None or (rows := _rows(operator, within)) is None:
        return None
    reads = facts.at_typical(operator.reads())
    evaluations = reads * sum(facts.at_typical(output.count) for output in operator.outputs)
    terms: dict[tuple[ir.Value, Hashable], int] = {}
    for position, value in inputs.items():
        cone = within.get(position) or Cone({(value, None): _LOAD_COST})
        repeats = evaluations - facts.at_typical(facts.types[value].count)
        is_repeated = position in within and not cone.rows and not (operator.rows and position == 0)
        if is_repeated and _is_wasteful(cone, repeats):
            return None
        for (source, path), cost in cone.terms.items():
            terms[source, path if operator.aligned(position) else (node, position, path)] = (
                cost * reads
            )
    if len(terms) >= _MOST_TERMS and within:
        return None
    own = 0 if operator.kind is Kind.VIEW else facts.at_typical(operator.cost())
    return {
        value: replace(
            rows,
            terms={**terms, **dict.fromkeys(((output, None) for output in node.outputs), own)},
            per_row=rows.rows is not None and output.count != product(rows.rows.shape),
            paths=leaving,
        )
        for value, output, leaving in zip(node.outputs, operator.outputs, paths, strict=True)
    }


def _grow_product(
    node: ir.Node, inside: Mapping[ir.Value, Cone], facts: KernelFacts
) -> dict[ir.Value, Cone] | None:
    """Its operands are not evaluated for each element, so they cost what follows it nothing."""
    if any(o is None or _is_wasteful(*o) for o in neighbours.operands(node, inside, facts)):
        return None
    sources = (inside[value] for value in data_inputs(node, facts).values() if value in inside)
    values = (*(source for cone in sources for source, _ in cone.terms), *node.outputs)
    terms: dict[tuple[ir.Value, Hashable], int] = {(value, None): 0 for value in values}
    chain = facts.chains.get(node)
    paths = (neighbours.Path(node),) if chain is None or node is chain.nodes[-1] else ()
    return {node.outputs[0]: Cone(terms, paths=paths)}


def _is_wasteful(cone: Cone, repeats: int) -> bool:
    return cone.cost > _FREE_COST and repeats * cone.cost > _LAUNCH_COST


def _rows(operator: Operator, within: Mapping[int, Cone]) -> Cone | None:
    """The rows that the results belong to, or None if the operator would leave its inputs' rows."""
    reduced = {position: cone for position, cone in within.items() if cone.rows}
    own = operator.rows if operator.rows and operator.rows.length != 1 else None
    found = {own, *(cone.rows for cone in reduced.values())} - {None}
    if len(found) > 1:
        return None
    for position, cone in reduced.items():
        shape = operator.operand(position).shape
        target = operator.x.shape if operator.kind is Kind.ROW else operator.shape
        if not operator.aligned(position) or (own and cone.per_row):
            return None
        if operator.kind is not Kind.VIEW and not _stays_in_row(cone, shape, target):
            return None
    return Cone({}, found.pop() if found else None)


def _stays_in_row(cone: Cone, shape: Shape, target: Shape) -> bool:
    """Whether broadcasting from `shape` keeps each element, or repeats a row's value along it."""
    padded = (1,) * (len(target) - len(shape)) + shape
    stretched = [axis for axis, extent in enumerate(padded) if extent != target[axis]]
    if not stretched:
        return True
    is_plain = cone.per_row and all(padded[axis] == 1 for axis in stretched)
    along = Rows.of(target, stretched)
    return is_plain and along == cone.rows and not along.scattered


def cones_of(nodes: list[ir.Node], facts: KernelFacts) -> dict[ir.Value, Cone] | None:
    """The cones within one launch of `nodes`, which are sorted, if they can share one."""
    cones: dict[ir.Value, Cone] = {}
    for node in nodes:
        if (grown := grow(node, cones, facts)) is None:
            return None
        cones.update(grown)
    return cones
