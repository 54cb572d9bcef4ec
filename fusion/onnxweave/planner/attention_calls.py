"""One of ORT's attention operators as a call: our kernels where they win, and else the operator.

The plain operators that our kernels compute stand in a private graph, which ORT never sees. So the
call's function is the user's own node.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx_ir as ir
from onnx_ir.passes import common

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.facts import Facts
from onnxweave.attention.found import Attention
from onnxweave.attention.plain import unfold
from onnxweave.cost.gpus import Target
from onnxweave.errors import Unsupported
from onnxweave.kernels.loops import TensorType
from onnxweave.model.editor import Editor
from onnxweave.model.normalise import FUNCTIONS_IR_VERSION
from onnxweave.planner import ranges
from onnxweave.planner.branches import library_branch
from onnxweave.planner.calls import Branch, Call, Delegated, call_of
from onnxweave.planner.groups import Group
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.regions import Site
from onnxweave.planner.times import MARGIN, steps_time
from onnxweave.sizes import Size

_MASKS = ("mask", "score_bias")


class AttentionCall:
    """Raises `Unsupported` if our kernels cannot take it, or the operator could not take over."""

    def __init__(
        self,
        attention: Attention,
        facts: KernelFacts,
        site_of: Callable[[Group, KernelFacts], Site],
    ) -> None:
        (node,), self._attention, self._ties = attention.nodes, attention, _ties(attention, facts)
        outputs = [value for value in node.outputs if value.name]
        if outputs != list(node.outputs[: len(outputs)]):
            raise Unsupported("ORT can be asked for an output only with all those before it")
        graph, private = _unfolded(attention, facts, self._ties)
        self._facts = own = KernelFacts(graph, private, facts.matrix)
        nodes = [n for n in graph if n.outputs[0] not in own.constant | own.on_host]
        if not own.chains or not own.operators.keys() >= set(nodes):
            raise Unsupported("our attention kernel cannot take it")
        steps_of = functools.partial(library_branch, site_of=lambda group: site_of(group, own))
        plain = steps_of(Group(tuple(nodes), tuple(graph.outputs), (), ()), own)
        self._theirs = steps_of(Group((node,), tuple(outputs), (), ()), facts)
        self._sites = [
            replace(site, members=((node,),) * len(site.members))
            for site in plain.steps
            if isinstance(site, Site)
        ]
        given = dict(zip(graph.inputs, attention.inputs.values(), strict=True))
        results = dict(zip(outputs, graph.outputs, strict=True))
        self._views = plain.views_outside(given, results)
        own.types = {**facts.types, **own.types}
        own.types.update({o: _known(o, own.types[r], facts) for o, r in results.items()})
        self._fits = sizes.product(self._conditions(results))

    @property
    def kind(self) -> str:
        """Equal for calls that can share their code."""
        return repr([self._attention.nodes[0].op_type, *(site.kind for site in self._sites)])

    def winning_ranges(self, targets: Sequence[Target]) -> ranges.Ranges | None:
        """None if it does not win at the sizes that it is made for."""
        facts, near = self._facts, list(map(ranges.near_typical, self._sites))

        def wins(case: Case) -> bool:
            return all(
                steps_time(near, facts, case, target) * MARGIN
                <= steps_time(self._theirs.steps, facts, case, target)
                for target in targets
            )

        start = facts.typical
        return ranges.winning_ranges(self._main, facts, wins, start) if wins(start) else None

    def call(self, name: str, within: ranges.Ranges | None) -> Call:
        """Without a range, our kernels take every size."""
        ours = Branch(tuple(self._sites), self._fits, self._views)
        if within is not None:
            near = tuple(map(ranges.near_typical, self._sites))
            ours = Branch(near, self._fits * ranges.within(self._main, within), self._views)
        (operator,) = self._theirs.steps
        assert isinstance(operator, Delegated)
        # ONNX's operator would read past the end of a tensor that has too few of something.
        needed = self._equalities(lambda role: role not in _MASKS)
        checks = dict.fromkeys(needed, "its keys and values do not belong to its queries")
        return call_of(name, operator, self._facts, (ours, self._theirs), checks)

    @property
    def _main(self) -> Site:
        return next(site for site in self._sites if site.has_attention)

    def _equalities(self, is_wanted: Callable[[str], bool]) -> Iterator[Size]:
        for (role, axis), size in self._ties.items():
            if is_wanted(role):
                yield sizes.equal(self._facts.types[self._attention.inputs[role]].shape[axis], size)

    def _conditions(self, results: Mapping[ir.Value, ir.Value]) -> Iterator[Size]:
        """At any other shapes the operator decides, for it may pad what we would broadcast."""
        types = self._facts.types
        yield from self._equalities(_MASKS.__contains__)
        for site in self._sites:
            yield from site.conditions()
        for output, result in results.items():
            yield from map(sizes.equal, types[output].shape, types[result].shape)


def _ties(attention: Attention, facts: Facts) -> dict[tuple[str, int], Size]:
    """By role and axis, the sizes that our kernels take from other inputs."""
    shapes = {role: facts.types[value].shape for role, value in attention.inputs.items()}
    batch, new = shapes["query"][0], shapes.get("key", shapes["query"])[-2]
    old = shapes.get("past_key", shapes.get("past", (0, 0)))[-2]
    ties = {(role, 0): batch for role in ("key", "value", "past_key", "past_value")}
    ties |= {("past", 1): batch, ("value", -2): new, ("past_value", -2): old}
    for role in _MASKS:
        if len(shape := shapes.get(role, ())) > 1 and not facts.at_typical(shape[-1] - old - new):
            ties[role, -1] = old + new
    return {place: size for place, size in ties.items() if place[0] in shapes}


def _unfolded(
    attention: Attention, facts: Facts, ties: Mapping[tuple[str, int], Size]
) -> tuple[ir.Graph, Facts]:
    """The private graph, with facts that have the sizes of `facts`."""
    (node,), inputs = attention.nodes, {role: ir.Value(name=role) for role in attention.inputs}
    copy = ir.Node(node.domain, node.op_type, inputs.values(), node.attributes.values())
    copy.name = node.name
    copy.resize_outputs(sum(bool(value.name) for value in node.outputs))
    for number, output in enumerate(copy.outputs):
        output.name = f"output_{number}"
    graph = ir.Graph([*inputs.values()], copy.outputs, nodes=[copy], opset_imports={**facts.opsets})
    private = _PrivateFacts(graph, {})
    private.typical, private.origins = facts.typical, dict(facts.origins)
    for role, value in inputs.items():
        kind = facts.types[attention.inputs[role]]
        axes = enumerate(kind.shape)
        shape = (ties.get((role, a), ties.get((role, a - len(kind.shape)), n)) for a, n in axes)
        private.types[value] = TensorType(kind.dtype, tuple(shape))
    model = ir.Model(graph, ir_version=FUNCTIONS_IR_VERSION)
    unfold(replace(attention, nodes=(copy,), inputs=inputs), private, Editor(model))
    common.RemoveUnusedNodesPass()(model)
    for value in graph.initializers.values():
        private.add_constant(value)
    for inner in graph:
        private.add_node(inner)
    return graph, private


class _PrivateFacts(Facts):
    def add_node(self, node: ir.Node) -> None:
        """No buffer would hold a Range that is constant, so the kernel that reads it counts."""
        super().add_node(node)
        if node.op_type == "Range":
            self.constant.discard(node.outputs[0])
            self._contents.pop(node.outputs[0], None)


def _known(output: ir.Value, result: TensorType, facts: Facts) -> TensorType:
    """The operator's type, with the private result's sizes where `facts` have only a name."""
    pairs = zip(facts.types.get(output, result).shape, result.shape, strict=True)
    names = {symbol for symbol, (value, _) in facts.origins.items() if value is output}
    return TensorType(result.dtype, tuple(b if a in names else a for a, b in pairs))
