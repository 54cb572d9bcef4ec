"""Sorts the fusable nodes into waves, each of which could be one launch.

Time alternates: at even times ORT runs every other node that is ready, and at odd times a wave runs
every fusable node that is ready, with all that those make ready in turn. No dependence leads back
in time, so merging a wave, or any sorted stretch of it, can never make a cycle.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import values_read
from onnxweave.analysis.facts import Facts
from onnxweave.kernels.operators.base import Kind
from onnxweave.planner.cone import Cone
from onnxweave.planner.joining import cones_of, data_inputs, grow
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.union_find import connected

_LARGEST_MERGE = 256  # Nodes. Trying a merge takes time in proportion.


@dataclass(eq=False)
class _Cluster:
    nodes: list[ir.Node]
    time: int


def size_nodes(node: ir.Node, facts: Facts) -> list[ir.Node]:
    """The shape arithmetic behind the node's settings and scalars, each after what it reads."""
    data = data_inputs(node, facts)
    found: dict[ir.Node, None] = {}

    def visit(value: ir.Value | None) -> None:
        if value in facts.on_host and (producer := value.producer()) and producer not in found:
            if producer.op_type not in ("Shape", "Size"):
                for source in producer.inputs:
                    visit(source)
            found[producer] = None

    for position, value in enumerate(node.inputs):
        if position not in data:
            visit(value)
    return list(found)


def tensors_needed(node: ir.Node, facts: Facts) -> list[ir.Value]:
    """What a launch needs for this node: its data, and the tensors whose shapes it asks for."""
    measured = (n.inputs[0] for n in size_nodes(node, facts) if n.op_type in ("Shape", "Size"))
    return [*data_inputs(node, facts).values(), *(v for v in measured if v is not None)]


def find_waves(
    nodes: Sequence[ir.Node], facts: KernelFacts, fusable: Collection[ir.Node]
) -> list[list[list[ir.Node]]]:
    """Each wave as its clusters: sorted lists of nodes, with no dependence between two lists."""
    inside = set(nodes)
    sources = {
        node: _made_by(inside, _awaited(node, facts) if node in fusable else values_read(node))
        for node in nodes
    }
    times = _earliest_times(sources, facts, fusable)
    links = (
        (node, producer)
        for node in nodes
        for producer in _producers(sources[node])
        if times[node] % 2 and times[producer] == times[node]
    )
    members = connected([node for node in nodes if times[node] % 2], links)
    clusters = _sink([_Cluster(nodes, times[nodes[0]]) for nodes in members], sources, times, facts)
    waves = defaultdict(list)
    for cluster in clusters:
        waves[cluster.time].append(cluster.nodes)
    return [waves[time] for time in sorted(waves)]


def _awaited(node: ir.Node, facts: KernelFacts) -> list[ir.Value]:
    """An attention chain starts once all that it reads is ready, so that it stays in one wave."""
    chain = facts.chains.get(node)
    if chain is None or node is not chain.nodes[0]:
        return tensors_needed(node, facts)
    needed = (value for member in chain.nodes for value in tensors_needed(member, facts))
    return [value for value in needed if value.producer() not in chain.nodes]


def _made_by(nodes: Container[ir.Node | None], values: Iterable[ir.Value]) -> list[ir.Value]:
    """What comes from other nodes is ready before these start."""
    return [value for value in values if value.producer() in nodes]


def _producers(values: Iterable[ir.Value]) -> Iterator[ir.Node]:
    return (producer for value in values if (producer := value.producer()) is not None)


def _earliest_times(
    sources: dict[ir.Node, list[ir.Value]], facts: KernelFacts, fusable: Collection[ir.Node]
) -> dict[ir.Node, int]:
    times: dict[ir.Node, int] = {}
    cones: dict[int, dict[ir.Value, Cone]] = defaultdict(dict)  # By time.
    for node, values in sources.items():
        ready = max((times[producer] for producer in _producers(values)), default=0)
        if node not in fusable:
            times[node] = ready + ready % 2
        elif _is_free_view(node, facts, cones[ready]):
            # It stays with ORT, and so does the shape arithmetic that it reads.
            sources[node] = _made_by(sources, values_read(node))
            ready = max((times[producer] for producer in _producers(sources[node])), default=0)
            times[node] = ready + ready % 2
        else:
            time = ready | 1
            while (grown := grow(node, cones[time], facts)) is None:
                time += 2
            times[node] = time
            cones[time].update(grown)
    return times


def _is_free_view(node: ir.Node, facts: KernelFacts, wave: Collection[ir.Value]) -> bool:
    """A view of something in memory. It must not hold back the nodes that wait for it."""
    is_view = facts.operators[node].kind is Kind.VIEW and not node.outputs[0].is_graph_output()
    return is_view and node.inputs[0] not in wave


def _sink(
    clusters: list[_Cluster],
    sources: dict[ir.Node, list[ir.Value]],
    times: dict[ir.Node, int],
    facts: KernelFacts,
) -> list[_Cluster]:
    """Delays each cluster until it is needed, and merges it into its consumers where it can.

    Its results then live no longer than they must, and often never reach memory.
    """
    position = {node: number for number, node in enumerate(sources)}
    users = defaultdict(list)
    for node, values in sources.items():
        for producer in _producers(values):
            users[producer].append(node)
    home = {node: cluster for cluster in clusters for node in cluster.nodes}
    for cluster in sorted(clusters, key=lambda cluster: -cluster.time):
        outside = [u for node in cluster.nodes for u in users[node] if home.get(u) is not cluster]
        if not outside:
            continue
        deadline = min(home[user].time if user in home else times[user] for user in outside)
        cluster.time = deadline - 1 - deadline % 2
        first = dict.fromkeys(home[u] for u in outside if u in home and home[u].time == deadline)
        merged = [node for part in (cluster, *first) for node in part.nodes]
        if first and len(merged) <= _LARGEST_MERGE:
            merged.sort(key=position.__getitem__)
            if cones_of(merged, facts) is not None:
                cluster.nodes, cluster.time = merged, deadline
                home.update(dict.fromkeys(merged, cluster))
    return list(dict.fromkeys(home.values()))
