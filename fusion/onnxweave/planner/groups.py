"""Chooses the groups of nodes that will each be one launch, and says why the others are in none."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_graphs, has_body, values_read
from onnxweave.kernels.operators.base import Kind
from onnxweave.model.channels_last import needs_call
from onnxweave.planner.joining import cones_of
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.neighbours import is_matrix, is_product
from onnxweave.planner.waves import find_waves, tensors_needed

# Kernel parameters may take 4 KB, which leaves 24 bytes of sizes beside each address.
_MOST_TENSORS = 128
_MOST_OUTPUTS = 24
_MOST_NODES = 512
_MOST_READS = 1024
_MOST_PRODUCTS = 8  # Each is a few thousand instructions, in each variant.
# Unrelated work shares a launch only up to this many bytes. Beyond, the launch is a few per cent
# of the time, and not worth holding all those buffers at once.
_MOST_SHARED_BYTES = 128 << 20

ALONE = "there is nothing to share a launch with: all else is before or after it"
_TOO_LARGE = "it and the work beside it are too large to gain from one launch, or to fit in one"
_FREE = "it needs no launch: ORT only gives the buffer another shape"


@dataclass(frozen=True)
class Group:
    nodes: tuple[ir.Node, ...]  # Sorted.
    outputs: tuple[ir.Value, ...]
    launching: tuple[ir.Node, ...]  # The nodes that are no mere views.
    clusters: tuple[int, ...]  # For each of those, which connected set of nodes it is in.


@dataclass(frozen=True)
class Grouping:
    groups: tuple[Group, ...]
    skipped: Mapping[ir.Node, str]


def find_groups(graph: ir.Graph, facts: KernelFacts, excluded: Mapping[str, str]) -> Grouping:
    """`excluded` has the names of nodes to leave alone, with the reasons."""
    plans = [_group_one(scope, facts, excluded) for scope in all_graphs(graph)]
    return Grouping(
        tuple(group for one in plans for group in one.groups),
        {node: reason for one in plans for node, reason in one.skipped.items()},
    )


def _group_one(graph: ir.Graph, facts: KernelFacts, excluded: Mapping[str, str]) -> Grouping:
    skipped = {node: why for node in graph if (why := _obstacle(node, facts, excluded))}
    fusable = {node for node in graph if node not in skipped}
    nodes, among = list(graph), facts.among(fusable)
    waves = find_waves(nodes, among, fusable)
    groups = _groups_in(waves, nodes, graph.outputs, among, _may_gain)
    crowded = (wave for wave in waves if sum(bool(_launching(c, facts)) for c in wave) > 1)
    accompanied = {node for wave in crowded for cluster in wave for node in cluster}
    for node in fusable.difference(node for group in groups for node in group.nodes):
        reason = _TOO_LARGE if node in accompanied else ALONE
        skipped[node] = reason if _launching([node], facts) else _FREE
    return Grouping(tuple(groups), {node: skipped[node] for node in graph if node in skipped})


def groups_among(
    nodes: Sequence[ir.Node], fusable: Set[ir.Node], results: Iterable[ir.Value], facts: KernelFacts
) -> list[Group]:
    """`nodes` are sorted, and `results` are those of their values that are read elsewhere."""
    facts = facts.among(fusable)
    return _groups_in(find_waves(nodes, facts, fusable), nodes, results, facts, lambda *_: True)


def _groups_in(
    waves: Sequence[Sequence[list[ir.Node]]],
    nodes: Sequence[ir.Node],
    results: Iterable[ir.Value],
    facts: KernelFacts,
    is_wanted: Callable[[Sequence[ir.Node], KernelFacts], bool],
) -> list[Group]:
    clusters = {node: n for wave in waves for n, cluster in enumerate(wave) for node in cluster}
    batches = (_without_outer_views(b, facts) for wave in waves for b in _batches(wave, facts))
    chosen = [batch for batch in batches if batch and is_wanted(_launching(batch, facts), facts)]
    homes = {node: number for number, members in enumerate(chosen) for node in members}
    stored = _stored_values(nodes, results, facts, homes)
    groups = []
    for members in chosen:
        outputs = tuple(value for node in members for value in node.outputs if value in stored)
        launching = _launching(members, facts)
        groups.append(
            Group(tuple(members), outputs, launching, tuple(map(clusters.__getitem__, launching)))
        )
    return groups


def _may_gain(launching: Sequence[ir.Node], facts: KernelFacts) -> bool:
    """A node alone can gain only where ORT's kernel might leave much of the GPU idle."""
    first = launching[0]
    is_wanted = is_product(first, facts) or needs_call(first)
    return len(launching) > 1 or is_wanted or facts.operators[first].kind is Kind.ROW


def _obstacle(node: ir.Node, facts: KernelFacts, excluded: Mapping[str, str]) -> str:
    if node.outputs[0] in facts.constant:
        return "its inputs are constants: ORT computes it once, on loading the model"
    if node.outputs[0] in facts.on_host:
        return "shape arithmetic: ORT runs it on the CPU"
    if has_body(node):
        return "control flow: it stays with ORT, and its bodies are fused on their own"
    if node in facts.obstacles:
        return facts.obstacles[node]
    if node.name in excluded:
        return excluded[str(node.name)]
    if facts.at_typical(facts.operators[node].reads()) > _MOST_READS:
        return "each element reads too many others for one thread"
    if any(v not in facts.types for v in tensors_needed(node, facts)):
        return "it depends on the shape of a tensor whose rank is not known"
    return ""


def _launching(nodes: Sequence[ir.Node], facts: KernelFacts) -> tuple[ir.Node, ...]:
    """ORT copies a view only if it is an output of the model."""
    return tuple(
        node
        for node in nodes
        if facts.operators[node].kind is not Kind.VIEW or node.outputs[0].is_graph_output()
    )


def _batches(wave: Sequence[list[ir.Node]], facts: KernelFacts) -> Iterator[list[ir.Node]]:
    """Splits a wave where it would pass a limit, between clusters if possible."""
    batch: list[ir.Node] = []
    load = _Load(0, 0, 0, 0, 0)
    for number, piece in (item for cluster in wave for item in enumerate(_pieces(cluster, facts))):
        more = _Load.of(piece, facts)
        total = load + more
        is_full = not total.fits or total.bytes > _MOST_SHARED_BYTES
        if batch and (is_full or (number and cones_of(batch + piece, facts) is None)):
            yield batch
            batch, total = [], more
        batch, load = batch + piece, total
    yield batch


def _pieces(cluster: list[ir.Node], facts: KernelFacts) -> list[list[ir.Node]]:
    """An attention chain is never cut."""
    chains = ((n, facts.chains.get(node)) for n, node in enumerate(cluster) if n)
    cuts = [n for n, chain in chains if chain is None or cluster[n] is chain.nodes[0]]
    # Without one of its products, what follows a Concat may no longer be an epilogue.
    has_paths = any(is_matrix(node, facts) for node in cluster)
    if not cuts or (
        _Load.of(cluster, facts).fits and not (has_paths and cones_of(cluster, facts) is None)
    ):
        return [cluster]
    half = min(cuts, key=lambda cut: abs(cut - len(cluster) // 2))
    return _pieces(cluster[:half], facts) + _pieces(cluster[half:], facts)


@dataclass(frozen=True)
class _Load:
    nodes: int
    tensors: int
    outputs: int
    bytes: int
    products: int

    @classmethod
    def of(cls, nodes: Sequence[ir.Node], facts: KernelFacts) -> _Load:
        inside = set(nodes)
        inputs = {v for n in nodes for v in tensors_needed(n, facts) if v.producer() not in inside}
        outputs = [
            value
            for node in nodes
            for value in node.outputs
            if value.is_graph_output() or not inside.issuperset(value.consumers())
        ]
        kinds = (facts.types[value] for value in (*inputs, *outputs) if value not in facts.constant)
        size = sum(facts.at_typical(kind.count) * kind.dtype.bitwidth // 8 for kind in kinds)
        products = sum(facts.operators[node].kind is Kind.MATRIX for node in nodes)
        return cls(len(nodes), len(inputs) + len(outputs), len(outputs), size, products)

    def __add__(self, other: _Load) -> _Load:
        return _Load(
            *(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True))
        )

    @property
    def fits(self) -> bool:
        return (
            self.nodes <= _MOST_NODES
            and self.tensors <= _MOST_TENSORS
            and self.outputs <= _MOST_OUTPUTS
            and self.products <= _MOST_PRODUCTS
        )


def _without_outer_views(nodes: Sequence[ir.Node], facts: KernelFacts) -> list[ir.Node]:
    """A view that nothing in the launch reads is free in ORT, and would cost a store here."""
    kept: list[ir.Node] = []
    read: set[ir.Value] = set()
    for node in reversed(nodes):
        if _launching([node], facts) or node.outputs[0] in read:
            kept.append(node)
            read.update(tensors_needed(node, facts))
    return kept[::-1]


def _stored_values(
    nodes: Sequence[ir.Node],
    results: Iterable[ir.Value],
    facts: KernelFacts,
    homes: Mapping[ir.Node, int],
) -> set[ir.Value]:
    """The values that are read outside the group that computes them."""
    stored = set(results)
    needed = set(stored)
    for node in reversed(nodes):
        if node in homes or not needed.isdisjoint(node.outputs):
            read = tensors_needed(node, facts) if node in homes else list(values_read(node))
            needed.update(read)
            stored.update(v for v in read if homes.get(v.producer(), -1) != homes.get(node))  # type: ignore[arg-type]
    return stored
