"""The kernels that store what comes from products: one each, wherever its elements go."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence

import onnx_ir as ir

from onnxweave.attention.hiding import find_band
from onnxweave.kernels.region import Attention, FoldedNorm, Move, Part, Route
from onnxweave.planner.cone import Cone, Path
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.neighbours import tiled_norm


def routed_parts(
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    cones: Mapping[ir.Value, Cone],
    numbers: Mapping[ir.Value, int],
    facts: KernelFacts,
) -> Iterator[Part]:
    steps = {node: number for number, node in enumerate(nodes)}
    by_source: dict[Hashable, list[tuple[ir.Value, Path]]] = defaultdict(list)
    for value in outputs:
        for path in cones[value].paths:
            by_source[path.product or path.moves[0], path.partner].append((value, path))
    for found in by_source.values():
        routes = tuple(
            Route(numbers[value], tuple(Move(steps[node], *ends) for node, *ends in path.moves))
            for value, path in found
        )
        stored = tuple({route.tensor: None for route in routes})
        if (product := found[0][1].product) is None:
            yield Part(stored, routes=routes)
            continue
        attention, partner = None, found[0][1].partner
        if chain := facts.chains.get(product):
            first, softmax = steps[chain.nodes[0]], steps[chain.softmax]
            attention = Attention(first, softmax, chain.zeroes_nan, find_band(chain, facts))
        norm, left = None, product.inputs[0]
        if left and left in cones and cones[left].rows and (unit := tiled_norm(product, facts)):
            norm = FoldedNorm(unit.form, numbers[unit.source])
        yield Part(
            stored,
            routes=routes,
            product=steps[product],
            partner=steps[partner] if partner else None,
            attention=attention,
            norm=norm,
        )
