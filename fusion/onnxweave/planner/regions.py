"""Lifts a group out of its graph, in a form that is equal for the layers of a model."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.index_bounds import index_checks
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.region import Part, Region, Step
from onnxweave.kernels.variants import launch_count
from onnxweave.planner.cones import Cone, cones_of, data_inputs
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.parts import routed_parts
from onnxweave.planner.union_find import connected
from onnxweave.planner.waves import tensors_needed
from onnxweave.sizes import Atom, Expr, Size

_MOST_STORES = 6  # To one kernel: each holds a vector in registers.


@dataclass(frozen=True)
class Site:
    """A region where it stands in the graph.

    `inputs` are the region's, then any that are passed only for their shapes. `input_types` give
    their dimensions symbols of their own, and `bindings` the region's symbols in terms of those.
    """

    group: Group
    region: Region
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    input_types: tuple[TensorType, ...]
    bindings: Mapping[Expr, Size]
    members: tuple[tuple[ir.Node, ...], ...]  # The nodes behind each part.
    index_checks: tuple[tuple[Size, str], ...]  # In the symbols of `input_types`.

    @functools.cached_property
    def launches(self) -> int:
        """At the typical sizes."""
        return launch_count(self.region)

    @functools.cached_property
    def kind(self) -> str:
        """Equal for sites that can share their code."""
        return repr(self.region)


def lift(group: Group, facts: KernelFacts) -> Site:
    nodes, facts = list(group.nodes), facts.among(set(group.nodes))
    cones = cones_of(nodes, facts)
    assert cones is not None, "the planner makes only groups that can share a launch"
    read = _outside((v for node in nodes for v in data_inputs(node, facts).values()), cones)
    numbers = {value: number for number, value in enumerate([*read, *cones])}
    plain = _parts([value for value in group.outputs if not cones[value].paths], cones, facts)
    parts = (
        *routed_parts(nodes, group.outputs, cones, numbers, facts),  # The longest to run go first.
        *(Part(tuple(map(numbers.__getitem__, p)), home.rows) for p, home in plain),
    )
    region = Region(
        tensors=tuple(facts.types[value] for value in numbers),
        input_count=len(read),
        steps=tuple(_step(node, numbers, facts) for node in nodes),
        parts=parts,
        typical={},
        target=facts.matrix.target,
    )
    symbols: dict[Atom, Expr] = {}
    region = region.map_sizes(functools.cache(lambda size: _renamed(size, symbols)))
    typical = {name: facts.at_typical(sizes.of_atom(atom)) for atom, name in symbols.items()}
    binder = _Binder(
        facts, _outside([*read, *(v for n in nodes for v in tensors_needed(n, facts))], cones)
    )
    bindings = {name: binder.express(atom) for atom, name in symbols.items()}
    checks = tuple(
        (sizes.map_atoms(condition, binder.express), message)
        for node in nodes
        for condition, message in index_checks(node, facts)
    )
    values = list(numbers)
    behind = [_behind(part, nodes, values, cones) for part in parts]
    return Site(
        group,
        replace(region, typical=typical),
        tuple(binder.inputs),
        tuple(values[tensor] for tensor in region.outputs),
        tuple(binder.inputs.values()),
        bindings,
        tuple(tuple(node for node in nodes if node in producers) for producers in behind),
        checks,
    )


def _behind(
    part: Part, nodes: Sequence[ir.Node], values: Sequence[ir.Value], cones: Mapping[ir.Value, Cone]
) -> set[ir.Node | None]:
    """Of what goes into a Concat, other products have parts of their own."""
    own = None if part.product is None else nodes[part.product]
    sources = {source for tensor in part.outputs for source, _ in cones[values[tensor]].terms}
    return {
        source.producer()
        for source in sources
        if source not in cones
        or not cones[source].paths
        or any(path.product is own for path in cones[source].paths)
    }


def _outside(values: Iterable[ir.Value], inside: Mapping[ir.Value, Cone]) -> list[ir.Value]:
    return [value for value in dict.fromkeys(values) if value not in inside]


def _step(node: ir.Node, numbers: Mapping[ir.Value, int], facts: KernelFacts) -> Step:
    data = data_inputs(node, facts)
    inputs = (numbers[data[p]] if p in data else None for p in range(len(node.inputs)))
    return Step(facts.operators[node], tuple(inputs), tuple(numbers[v] for v in node.outputs))


def _parts(
    outputs: Sequence[ir.Value], cones: Mapping[ir.Value, Cone], facts: KernelFacts
) -> list[tuple[list[ir.Value], Cone]]:
    """Outputs that have work in common come from one kernel, if they have one size or one set of
    rows. Each part comes with a cone that has its rows."""

    def shared(value: ir.Value) -> list[object]:
        return [term for term in cones[value].terms if term[0] not in facts.constant]

    # What a reduction reads, such as the sum before a norm, can be stored as it goes by.
    passing = {
        (term, sizes.product(cone.rows.shape)): cone
        for value in outputs
        if (cone := cones[value]).rows and not cone.rows.scattered
        for term in shared(value)
    }
    homes = {}
    for value in outputs:
        hosts = (passing.get((term, facts.types[value].count)) for term in shared(value))
        homes[value] = (
            cones[value] if cones[value].rows else next(filter(None, hosts), cones[value])
        )

    def links() -> Iterator[tuple[ir.Value, ir.Value]]:
        first_user: dict[object, ir.Value] = {}
        for value, home in homes.items():
            domain = home.rows or facts.types[value].count
            for term in shared(value):
                yield value, first_user.setdefault((term, domain), value)

    return [
        (related[start : start + _MOST_STORES], homes[related[0]])
        for related in connected(outputs, links())
        for start in range(0, len(related), _MOST_STORES)
    ]


def _renamed(size: Size, symbols: dict[Atom, Expr]) -> Size:
    """Each atom becomes a symbol, whatever is in it, unless it might be negative."""

    def rename(atom: Atom) -> Size:
        if atom.nonnegative:
            return symbols.setdefault(atom, sizes.symbol(f"u{len(symbols)}"))
        return sizes.apply(atom.op, *(_renamed(argument, symbols) for argument in atom.args))

    return sizes.map_atoms(size, rename)


class _Binder:
    """Finds the graph's sizes in the shapes of a call's inputs, adding inputs where it must."""

    def __init__(self, facts: KernelFacts, inputs: Iterable[ir.Value]) -> None:
        self.inputs: dict[ir.Value, TensorType] = {}
        self._facts = facts
        self._dimensions: dict[Size, Expr] = {}
        self._known: dict[Atom, Size] = {}
        for value in inputs:
            self._add_input(value)

    def express(self, atom: Atom) -> Size:
        if atom not in self._known:
            if atom.op == "symbol":
                self._add_input(self._facts.origins[sizes.of_atom(atom)][0])
            else:
                arguments = self._broadcast_sources(atom) if atom.op == "broadcast" else atom.args
                self._known[atom] = sizes.apply(
                    atom.op, *(sizes.map_atoms(a, self.express) for a in arguments)
                )
        return self._known[atom]

    def _broadcast_sources(self, atom: Atom) -> list[Size]:
        """Its arguments, with those that an input has already broadcast taken together."""
        known = [k for k in self._known if k.op == "broadcast" and set(k.args) <= set(atom.args)]
        covered = {argument for other in known for argument in other.args}
        return [*map(sizes.of_atom, known), *(a for a in atom.args if a not in covered)]

    def _add_input(self, value: ir.Value) -> None:
        kind = self._facts.types[value]
        self.inputs[value] = TensorType(kind.dtype, tuple(map(self._dimension, kind.shape)))

    def _dimension(self, size: Size) -> Size:
        if isinstance(size, int):
            return size
        name = self._dimensions.setdefault(size, sizes.symbol(f"d{len(self._dimensions)}"))
        offset = sizes.constant_term(size)
        match sizes.terms(size - offset):
            case [[[atom], scale]] if scale > 0:
                self._known.setdefault(atom, (name - offset) // scale)
        return name
