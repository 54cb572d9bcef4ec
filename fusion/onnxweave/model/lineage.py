"""What became of each node of a graph, found by comparing the graph before and after a change.

No pass keeps records for this. It is enough that a node which stays keeps its name, and that
whatever replaces a node takes over the names of its results.
"""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Literal, NamedTuple

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name, subgraphs, values_read
from onnxweave.kernels.operators import PRODUCTS

_MOST_HEIRS = 64  # A chain of removed nodes would otherwise list the square of its length.

_Value = tuple[ir.Graph | None, str | None]  # Two bodies may each have a value of one name.


class Fate(NamedTuple):
    operator: str
    kind: Literal["kept", "merged", "removed"]
    into: tuple[str, ...]  # The nodes that do its work, or for a removed one that use what it gave.
    reason: str = ""


Lineage = Mapping[str, Fate]  # By name, of every node of the earlier graph.


class Outline:
    """A graph's nodes and edges as they are now. Later changes to the graph leave it as it is."""

    def __init__(self, graph: ir.Graph) -> None:
        nodes = {str(node.name): node for node in all_nodes(graph)}
        self.operators = {name: operator_name(node) for name, node in nodes.items()}
        self.reads = {name: _keys(values_read(node)) for name, node in nodes.items()}
        self.gives = {name: _keys(node.outputs) for name, node in nodes.items()}
        self.makers = {value: name for name in nodes for value in self.gives[name]}
        self.users: dict[str, list[str]] = defaultdict(list)
        for name in nodes:
            for source in self.sources(name):
                self.users[source].append(name)
        self.holders = {  # Of the nodes that make the results of a body.
            self.makers[value]: name
            for name, node in nodes.items()
            for body in subgraphs(node)
            for value in _keys(body.outputs)
            if value in self.makers
        }

    def sources(self, name: str) -> list[str]:
        return [self.makers[value] for value in self.reads[name] if value in self.makers]


def names_in(graph: ir.Graph) -> set[str]:
    return {str(node.name) for node in all_nodes(graph)}


def unchanged(graph: ir.Graph) -> Lineage:
    return {
        str(node.name): Fate(operator_name(node), "kept", (str(node.name),))
        for node in all_nodes(graph)
    }


def after_removal(
    old: Outline, left: Container[str], reasons: Mapping[ir.Node, str], otherwise: str
) -> Lineage:
    """For a change that leaves some nodes as they are, and puts nothing in place of the rest."""
    why, users = {node.name: reason for node, reason in reasons.items()}, _users(old, left)
    return {
        name: Fate(operator, "kept", (name,))
        if name in left
        else Fate(operator, "removed", users[name], why.get(name, otherwise))
        for name, operator in old.operators.items()
    }


def after_rewrite(
    old: Outline, new: Outline, left: Container[str], workless: Container[str], rewrite: str
) -> Lineage:
    """`new` still has the nodes that the rewrite made idle, which are not among those `left`.

    The `workless` nodes compute only sizes or constants, so that nothing takes over from them.
    """
    heirs = _heirs(old, new, left)
    ends = _users(old, {name for name in old.operators if heirs.get(name)})
    fates: dict[str, Fate] = {}
    seen: dict[str, set[_Value]] = {}  # What an idle node was computed from, of what is still read.
    read = {value for name in new.operators if name in left for value in new.reads[name]}
    for name, operator in old.operators.items():
        if name in left:
            fates[name] = Fate(operator, "kept", _few(_from(name, heirs[name], new)))
            continue
        earlier = (seen.get(source, ()) for source in old.sources(name))
        seen[name] = read.intersection(itertools.chain(old.reads[name], *earlier))
        into = _main_first(heirs.get(name, ()), new) or [
            _likeliest(operator, seen[name], heirs[end], new) for end in ends[name]
        ]
        if heirs.get(name):
            del seen[name]
        if into and name not in workless:
            fates[name] = Fate(operator, "merged", _few(into), f"replaced by the {rewrite} rewrite")
        else:
            reason = f"removed: the {rewrite} rewrite does without it"
            fates[name] = Fate(operator, "removed", _few(into), reason)
    return fates


def chained(first: Lineage, *others: Lineage) -> Lineage:
    """Each of the `others` starts from the graph that the one before it led to."""
    for later in others:
        first = {name: _then(name, fate, later) for name, fate in first.items()}
    return first


def _then(name: str, fate: Fate, later: Lineage) -> Fate:
    steps = [later[heir] for heir in fate.into]
    working = [step for step in steps if step.kind != "removed" and fate.kind != "removed"]
    into = _few(heir for step in working or steps for heir in step.into)
    if fate.kind == "kept":
        return Fate(fate.operator, later[name].kind, into, later[name].reason)
    if fate.kind == "merged" and steps and not working:
        return Fate(fate.operator, "removed", into, steps[0].reason)
    return fate._replace(into=into)


def _heirs(old: Outline, new: Outline, left: Container[str]) -> dict[str, list[str]]:
    """For each node that stayed or was replaced, the nodes that give its results, last first.

    They are the new ones between its results and the heirs of the nodes before it.
    """
    order = {name: place for place, name in enumerate(new.operators)}
    parts: dict[str, set[str]] = {}
    heirs: dict[str, list[str]] = {}
    for name in old.operators:
        last = [new.makers[value] for value in old.gives[name] if value in new.makers]
        pending = [*last, *[name] * (name in new.operators)]
        theirs = {part for source in old.sources(name) for part in parts[source]}
        own, before = set[str](), set[str]()
        while pending:
            part = pending.pop()
            if part in theirs or (part != name and part in old.operators):
                before.add(part)
            elif part not in own:
                own.add(part)
                pending += new.sources(part)
        parts[name] = own
        is_replaced = name not in new.operators
        found = [n for n in own if n in left] or [n for n in before if n in left and is_replaced]
        heirs[name] = sorted(found, key=order.__getitem__, reverse=True)
    return heirs


def _from(name: str, heirs: Sequence[str], new: Outline) -> list[str]:
    """The node, and those of its heirs that finish its work, such as the Add of its bias."""
    found = [name]
    for heir in reversed(heirs):
        found += [heir] * any(source in found for source in new.sources(heir))
    return found


def _likeliest(operator: str, values: set[_Value], heirs: Sequence[str], new: Outline) -> str:
    """Which of a later node's `heirs` does the work of one that computed from `values`.

    It has them all to work on. Of such, it is the earliest of that operator, or else a main one.
    """
    wanted = values.intersection(value for heir in heirs for value in new.reads[heir])
    seen: dict[str, set[_Value]] = {}
    for heir in reversed(heirs):
        earlier = (seen.get(source, ()) for source in new.sources(heir))
        seen[heir] = wanted.intersection(itertools.chain(new.reads[heir], *earlier))
    able = _main_first([heir for heir in seen if seen[heir] == wanted] or heirs, new)
    return next((heir for heir in able if new.operators[heir] == operator), able[0])


def _main_first(names: Iterable[str], new: Outline) -> list[str]:
    def is_main(operator: str) -> bool:
        return operator in PRODUCTS or operator.endswith("Attention")

    return sorted(names, key=lambda name: not is_main(new.operators[name]))


def _users(old: Outline, ends: Container[str]) -> dict[str, tuple[str, ...]]:
    """For each node that is none of the `ends`, the nearest of those that its results reach."""
    found: dict[str, tuple[str, ...]] = {}
    for name in (name for name in reversed(old.operators) if name not in ends):
        users = old.users.get(name, [])
        near = (user for user in (*users, old.holders.get(name, "")) if user in ends)
        found[name] = _few(itertools.chain(near, *(found.get(user, ()) for user in users)))
    return found


def _keys(values: Iterable[ir.Value]) -> list[_Value]:
    return [*dict.fromkeys((value.graph, value.name) for value in values if value.name)]


def _few(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))[:_MOST_HEIRS]
