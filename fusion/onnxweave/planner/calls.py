"""A fused call as planned: its nodes, and the ways to compute them that a run chooses from."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.index_bounds import index_checks
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.operators.base import Operator
from onnxweave.planner.regions import Site, outside
from onnxweave.planner.waves import tensors_needed
from onnxweave.sizes import Atom, Expr, Size


@dataclass(frozen=True)
class Delegated:
    """ORT's own operator for `node`, perhaps in a form that takes in its neighbours too."""

    node: ir.Node
    op_type: str
    domain: str
    attributes: Mapping[str, Any]
    inputs: tuple[ir.Value | None, ...]
    last: ir.Node  # Whose results it gives.
    before: tuple[ir.Node, ...] = ()  # What no branch needs to compute, if it is a call's subject.
    lengths: Mapping[int, Size] = field(default_factory=dict)  # Inputs that it reads on the CPU.

    @property
    def outputs(self) -> tuple[ir.Value | None, ...]:
        """ORT can be spared only the last ones. Others that nothing reads go to scratch."""
        results = self.last.outputs
        return tuple(v if any(w.name for w in results[n:]) else None for n, v in enumerate(results))


@dataclass(frozen=True)
class Branch:
    steps: tuple[Site | Delegated, ...]
    condition: Size = 1  # On the graph's sizes.
    views: Mapping[ir.Value, ir.Value] = field(default_factory=dict)  # Whose memory each is.
    types: Mapping[ir.Value, TensorType] = field(default_factory=dict)  # Of values of its own.
    facts: Facts | None = None  # If its steps are those of a private graph.

    def views_outside(
        self, given: Mapping[ir.Value, ir.Value], results: Mapping[ir.Value, ir.Value]
    ) -> dict[ir.Value, ir.Value]:
        """Of a private graph: `given` maps its inputs to ours, `results` our outputs to its."""
        return {
            **given,
            **{view: given.get(root, root) for view, root in self.views.items()},
            **{output: self.views.get(result, result) for output, result in results.items()},
        }


@dataclass(frozen=True)
class Complaint:
    """What a run says when a check fails. Without a `node`, it is about the whole call."""

    message: str
    node: ir.Node | None = None
    operator: Operator | None = None  # The node's, in the sizes of the call.


_APART = Complaint("the shapes of its inputs do not belong together")


@dataclass(frozen=True)
class Call:
    """A run takes the first branch that applies. Sizes are in the symbols of the inputs' types."""

    name: str
    nodes: tuple[ir.Node, ...]
    inputs: tuple[ir.Value, ...]  # The last ones may be passed only for their shapes.
    outputs: tuple[ir.Value, ...]
    branches: tuple[Branch, ...]
    types: Mapping[ir.Value, TensorType]  # Of every value that a step reads or writes.
    bindings: Mapping[Atom, Size]  # What the graph's sizes are here.
    checks: Mapping[Size, Complaint]  # Together they keep every access in bounds, whatever arrives.
    opsets: Mapping[str, int]

    @property
    def sites(self) -> list[Site]:
        return [step for b in self.branches for step in b.steps if isinstance(step, Site)]

    @property
    def main(self) -> int:
        """Which of its sites a report shows. An attention operator may have others before it."""
        return next((n for n, site in enumerate(self.sites) if site.has_attention), 0)

    def bind(self, size: Size) -> Size:
        return sizes.map_atoms(size, self.bindings.__getitem__)


def call_of(
    name: str,
    subject: Site | Delegated,
    facts: Facts,
    branches: Sequence[Branch] = (),
    needs: Mapping[Size, str] | None = None,
) -> Call:
    """For the nodes of `subject`, which is the only branch unless others are given."""
    nodes = subject.group.nodes if isinstance(subject, Site) else (*subject.before, subject.node)
    branches = tuple(branches) or (Branch((subject,)),)
    steps = [step for branch in branches for step in branch.steps]
    named = (v for node in nodes for v in node.outputs if v.name)
    made = dict.fromkeys((*named, *(v for step in steps for v in step.outputs if v)))
    roots = (b.views.get(v, v) for b in branches for step in b.steps for v in step.inputs if v)
    read = outside(roots, made)
    measured = outside((v for n in nodes for v in tensors_needed(n, facts)), made)
    binder = _Binder(facts, dict.fromkeys([*read, *measured]))
    own = {value: kind for branch in branches for value, kind in branch.types.items()}
    kinds = {**{v: facts.types[v] for v in (*read, *made) if v not in own}, **own}
    types = {v: TensorType(k.dtype, tuple(map(binder.bind, k.shape))) for v, k in kinds.items()}
    for size in (
        *(branch.condition for branch in branches),
        *(size for s in steps for size in (s.sizes if isinstance(s, Site) else s.lengths).values()),
    ):
        binder.bind(size)

    def checks() -> Iterator[tuple[Size, Complaint]]:
        if isinstance(subject, Site):
            symbols = {symbol: binder.bind(size) for symbol, size in subject.sizes.items()}
            bound = functools.cache(sizes.substitution(symbols))
            for node, step in zip(nodes, subject.region.steps, strict=True):
                found = [(bound(holds), text) for holds, text in step.conditions()]
                found += ((binder.bind(holds), text) for holds, text in index_checks(node, facts))
                operator = step.operator.map_sizes(bound) if found else None
                yield from ((holds, Complaint(text, node, operator)) for holds, text in found)
        yield from ((binder.bind(c), Complaint(text)) for c, text in (needs or {}).items())
        for value in read:
            for extents in zip(types[value].shape, binder.inputs[value].shape, strict=True):
                yield sizes.equal(*extents), _APART

    conditions: dict[Size, Complaint] = {}
    for condition, complaint in (check for check in checks() if check[0] != 1):
        conditions.setdefault(condition, complaint)  # The first node is where ORT would fail.
    return Call(
        name,
        nodes,
        tuple(binder.inputs),
        tuple(filter(None, subject.outputs)),
        branches,
        {**types, **binder.inputs},
        binder.known,
        conditions,
        facts.opsets,
    )


class _Binder:
    """Finds the graph's sizes in the shapes of a call's inputs, adding inputs where it must."""

    def __init__(self, facts: Facts, inputs: Iterable[ir.Value]) -> None:
        self.inputs: dict[ir.Value, TensorType] = {}
        self._facts = facts
        self._dimensions: dict[Size, Expr] = {}
        self.known: dict[Atom, Size] = {}
        for value in inputs:
            self._add_input(value)

    def bind(self, size: Size) -> Size:
        return sizes.map_atoms(size, self._express)

    def _express(self, atom: Atom) -> Size:
        if atom not in self.known:
            if atom.op == "symbol":
                self._add_input(self._facts.origins[sizes.of_atom(atom)][0])
            else:
                arguments = self._broadcast_sources(atom) if atom.op == "broadcast" else atom.args
                self.known[atom] = sizes.apply(atom.op, *map(self.bind, arguments))
        return self.known[atom]

    def _broadcast_sources(self, atom: Atom) -> list[Size]:
        """Its arguments, with those that an input has already broadcast taken together."""
        known = [k for k in self.known if k.op == "broadcast" and set(k.args) <= set(atom.args)]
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
                self.known.setdefault(atom, (name - offset) // scale)
        return name
