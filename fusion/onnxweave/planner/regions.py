"""Lifts a group out of its graph, in a form that is equal for the layers of a model."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.errors import InvalidInput
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.region import Part, Region, Step
from onnxweave.kernels.settings import choices, tuned
from onnxweave.kernels.variants import Variant, variants
from onnxweave.planner.cone import Cone
from onnxweave.planner.groups import Group
from onnxweave.planner.joining import cones_of, data_inputs
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.parts import routed_parts
from onnxweave.planner.union_find import connected
from onnxweave.sizes import Atom, Evaluator, Expr, Size

Setting = Mapping[str, int]  # A tuner's choices for a site. Empty is the default.

_MOST_STORES = 6  # To one kernel: each holds a vector in registers.


@dataclass(frozen=True)
class Site:
    """A region where it stands in the graph."""

    group: Group
    region: Region
    kind: str  # Equal for sites that can share their code.
    inputs: tuple[ir.Value, ...]
    outputs: tuple[ir.Value, ...]
    sizes: Mapping[Expr, Size]  # The region's symbols in terms of the graph's.
    members: tuple[tuple[ir.Node, ...], ...]  # The nodes behind each part.
    launches: Sequence[Sequence[Variant]] = ()  # Once it is scheduled: the variants of each.
    setting: Setting = field(default_factory=dict)

    @property
    def has_attention(self) -> bool:
        return any(part.attention for part in self.region.parts)

    @property
    def has_norm(self) -> bool:
        """Beside a product."""
        kinds = {step.operator.kind for step in self.region.steps}
        return {Kind.ROW, Kind.MATRIX} <= kinds and not self.has_attention

    @property
    def has_tf32(self) -> bool:
        return any(variant.needs_tf32 for variants in self.launches for variant in variants)

    def conditions(self) -> Iterator[Size]:
        """Those of its region, on the graph's sizes."""
        return (sizes.substitute(holds, self.sizes) for holds, _ in self.region.conditions())

    def evaluator(self, case: Case) -> Evaluator:
        """Of the sizes in its region and its kernels."""
        return Evaluator({symbol: max(case.size(size), 0) for symbol, size in self.sizes.items()})


def scheduled(site: Site, setting: Setting) -> Site:
    """With its kernels written. A key such as `0.width` is a setting of the region's first part."""
    region, by_part = site.region, defaultdict[str, dict[str, int]](dict)
    for key, value in setting.items():
        part, is_of_part, name = key.partition(".")
        if is_of_part:
            by_part[part][name] = value
    if by_part:
        known = {str(n): [c.setting for c in found] for n, found in enumerate(choices(region))}
        if any(own not in known.get(part, ()) for part, own in by_part.items()):
            raise InvalidInput(
                f"the tuning database has a setting that no kernel has: {dict(setting)}"
            )
        region = tuned(region, {int(part): own for part, own in by_part.items()})
    return replace(site, region=region, launches=variants(region), setting=setting)


def lift(group: Group, facts: KernelFacts) -> Site:
    nodes, facts = list(group.nodes), facts.among(set(group.nodes))
    cones = cones_of(nodes, facts)
    assert cones is not None, "the planner makes only groups that can share a launch"
    read = outside((v for node in nodes for v in data_inputs(node, facts).values()), cones)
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
        target=facts.matrix
        if _multiplies_fp32(nodes, facts)
        else replace(facts.matrix, tf32=False),
    )
    symbols: dict[Atom, Expr] = {}
    region = region.map_sizes(functools.cache(lambda size: _renamed(size, symbols)))
    typical = {name: facts.at_typical(sizes.of_atom(atom)) for atom, name in symbols.items()}
    region = replace(region, typical=typical)
    values = list(numbers)
    behind = [_behind(part, nodes, values, cones) for part in parts]
    return Site(
        group,
        region,
        repr(region),
        tuple(read),
        tuple(values[tensor] for tensor in region.outputs),
        {name: sizes.of_atom(atom) for atom, name in symbols.items()},
        tuple(tuple(node for node in nodes if node in producers) for producers in behind),
    )


def _multiplies_fp32(nodes: Sequence[ir.Node], facts: KernelFacts) -> bool:
    """Other kernels, and so the keys of their measurements, are the same with and without TF32."""
    operators = (facts.operators[node] for node in nodes)
    return any(one.kind is Kind.MATRIX and one.dtype == ir.DataType.FLOAT for one in operators)


def _behind(
    part: Part, nodes: Sequence[ir.Node], values: Sequence[ir.Value], cones: Mapping[ir.Value, Cone]
) -> set[ir.Node | None]:
    """Of what goes into a Concat, other products have parts of their own."""
    products = [nodes[step] for step in (part.product, part.partner) if step is not None]
    own: Sequence[ir.Node | None] = products or [None]  # Paths without a product, if it has none.
    sources = {source for tensor in part.outputs for source, _ in cones[values[tensor]].terms}
    return {
        source.producer()
        for source in sources
        if source not in cones
        or not cones[source].paths
        or any(path.product in own for path in cones[source].paths)
    }


def outside(values: Iterable[ir.Value], inside: Container[ir.Value]) -> list[ir.Value]:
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
        if (cone := cones[value]).rows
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
