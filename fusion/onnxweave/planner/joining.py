"""Whether a node may compute its inputs itself, instead of reading them from memory."""

from __future__ import annotations

import functools
from collections.abc import Hashable, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxweave.analysis.facts import Facts
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.cost.work import Unit, Work
from onnxweave.kernels.dtypes import item_bytes
from onnxweave.kernels.loops import Rows, Shape
from onnxweave.kernels.operators.base import Kind, Operator
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.planner import neighbours
from onnxweave.planner.cone import Cone, Path
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.sizes import product

# Bounds a kernel's code and registers.
_MOST_TERMS = 160
_LOAD_COST = 2
_POINTS_OF_A_BLOCK = 4 * BLOCK_THREADS


def data_inputs(node: ir.Node, facts: Facts) -> dict[int, ir.Value]:
    """The tensors that the node's kernel reads, by position. Known scalars are part of its code."""
    if (operator := facts.operators.get(node)) is None:
        return {}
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
    paths: list[tuple[Path, ...]] | None = [()] * len(node.outputs)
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
        if is_repeated and _is_wasteful(cone, value, repeats, facts):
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
            rows=(along := operator.rows_of(number, rows.rows)),
            per_row=along is not None and operator.outputs[number].count != product(along.shape),
            paths=leaving,
        )
        for number, (value, leaving) in enumerate(zip(node.outputs, paths, strict=True))
    }


def _grow_product(
    node: ir.Node, inside: Mapping[ir.Value, Cone], facts: KernelFacts
) -> dict[ir.Value, Cone] | None:
    """Its operands are not evaluated for each element, so they cost what follows it nothing."""
    if any(o is None or _is_wasteful(*o, facts) for o in neighbours.operands(node, inside, facts)):
        return None
    sources = (inside[value] for value in data_inputs(node, facts).values() if value in inside)
    values = (*(source for cone in sources for source, _ in cone.terms), *node.outputs)
    terms: dict[tuple[ir.Value, Hashable], int] = {(value, None): 0 for value in values}
    chain = facts.chains.get(node)
    paths = (Path(node),) if chain is None or node is chain.nodes[-1] else ()
    return {node.outputs[0]: Cone(terms, paths=paths)}


def _is_wasteful(cone: Cone, value: ir.Value, repeats: int, facts: KernelFacts) -> bool:
    """Whether computing it that many more times takes longer than a launch that stores it."""
    kind = facts.types[value]
    count = facts.at_typical(kind.count)
    return repeats > 0 and _recomputing_loses(
        count, repeats, cone.cost, item_bytes(kind.dtype), facts.matrix.gpu
    )


@functools.lru_cache(4096)
def _recomputing_loses(count: int, repeats: int, cost: int, item: int, gpu: Target) -> bool:
    def time(points: int, instructions: int) -> float:
        blocks, moved = -(-points // _POINTS_OF_A_BLOCK), (points + count) * item
        work = Work(Unit.FP32, blocks, BLOCK_THREADS, moved, 2 * points * instructions, 1)
        return launch_time([work], gpu).microseconds

    return time(count + repeats, cost) > time(count, cost) + time(count + repeats, _LOAD_COST)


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
    return is_plain and Rows.of(target, stretched) == cone.rows


def cones_of(nodes: list[ir.Node], facts: KernelFacts) -> dict[ir.Value, Cone] | None:
    """The cones within one launch of `nodes`, which are sorted, if they can share one."""
    cones: dict[ir.Value, Cone] = {}
    for node in nodes:
        if (grown := grow(node, cones, facts)) is None:
            return None
        cones.update(grown)
    return cones
