"""Which nodes become fp16: the products, and what lies between them if it is safe."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name, subgraphs, values_read
from onnxweave.analysis.facts import Facts
from onnxweave.precision.findings import Cause, Findings
from onnxweave.precision.operators import (
    BOUNDS,
    CONVERTIBLE,
    INDIFFERENT,
    MASKS,
    MOVES,
    NORMS,
    PRODUCTS,
    SOFTMAXES,
    UNBOUNDED,
    Floats,
)
from onnxweave.precision.ranges import LARGEST

_LARGE_WEIGHT = 1 << 18  # Elements. Halving so many pays wherever they are read.
_LOOKUPS = ("Gather", "EmbedLayerNormalization")


@dataclass(frozen=True)
class Kept:
    """Why a node stays fp32. `value` is the one that is to blame, or else its result."""

    cause: Cause
    value: ir.Value
    reason: str


@dataclass(frozen=True)
class Choice:
    narrow: tuple[ir.Node, ...]
    kept: Mapping[ir.Node, Kept]


class Chooser:
    """What does not depend on the samples is worked out once."""

    def __init__(self, graph: ir.Graph, facts: Facts, floats: Floats) -> None:
        self._facts, self._floats, self._nodes = facts, floats, list(all_nodes(graph))
        self.seeds = {node for node in self._nodes if self._is_seed(node)}
        self.inner = self._after_seeds()
        self._exact = self._read_only_in_fp32()
        self._scores = self._before_softmax()

    def choose(self, findings: Findings) -> Choice:
        unreached, lossy = set(findings.unreached), set(findings.lossy)
        kept: dict[ir.Node, Kept] = {}
        narrow, fragile, masked = list[ir.Node](), set[ir.Value](), set[ir.Value]()
        for node in filter(self._floats.operands, self._nodes):
            name, result = operator_name(node), node.outputs[0]
            if name in INDIFFERENT or result in self._facts.constant:
                continue
            operands = self._floats.operands(node).values()
            varying = [value for value in operands if value not in self._facts.constant]
            flaw = next(self._flaws(node, findings), None)
            has_bad_constant = flaw is not None and flaw.value in self._facts.constant
            is_masked = node in self._scores and (
                has_bad_constant or any(v in masked or v not in self.inner for v in varying)
            )
            if flaw:
                kept[node] = flaw
            elif rule := self._rule(node, varying, fragile, is_masked):
                kept[node] = Kept("rule", result, rule)
            elif node.name in unreached:
                kept[node] = Kept("unreached", result, f"no sample computes {result.name!r}")
            elif node.name in lossy:
                kept[node] = Kept("accuracy", result, f"rounding {result.name!r} loses too much")
            else:
                narrow.append(node)
            masked.update(node.outputs if is_masked else ())
            is_source = name in UNBOUNDED or has_bad_constant or is_masked
            if node not in self.seeds and (is_source or (varying and fragile.issuperset(varying))):
                fragile.update(node.outputs)
        return Choice((*self._moved_weights(set(narrow)), *narrow), kept)

    def _rule(
        self, node: ir.Node, varying: list[ir.Value], fragile: set[ir.Value], is_masked: bool
    ) -> str:
        name = operator_name(node)
        if name in UNBOUNDED:
            return "sums, and what else may grow without bound, stay fp32"
        if not self._floats.is_convertible(node):
            return "this operator has no fp16 kernel on the GPU, or needs its digits"
        if any(value.is_initializer() for value in varying):
            return "its weights are inputs of the model, which keep their type"
        if node in self.seeds:
            if node.inputs[0] and _maker(node.inputs[0]) == "DequantizeLinear":
                return "it is quantised"
            mask = self._floats.operands(node).get(MASKS.get(name, -1))
            return "its mask may hold numbers that fp16 lacks" if mask in varying else ""
        if is_masked:
            return "a mask may hold numbers that fp16 lacks, so its softmax stays fp32"
        if node in self._exact:
            return "all that reads it needs fp32"
        if not (varying and self.inner.issuperset(varying)):
            return "it reads what no product has rounded yet"
        if not fragile.isdisjoint(varying):
            return "it reads a sum, or another value whose range is not known"
        return ""

    def _flaws(self, node: ir.Node, findings: Findings) -> Iterator[Kept]:
        name, operands = operator_name(node), self._floats.operands(node)
        for place, value in (*operands.items(), *((-1, v) for v in self._floats.results(node))):
            is_constant = value in self._facts.constant
            large, tiny = (found.get(str(value.name)) for found in (findings.large, findings.tiny))
            # A bound that becomes infinite binds no less, if the result is in range.
            if large is not None and not (is_constant and name in BOUNDS):
                size = f"reaches {large:.3g}" if math.isfinite(large) else "is not finite"
                margin = ", too near the largest fp16" * (large <= LARGEST)
                yield Kept("overflow", value, f"{value.name!r} {size}{margin}")
            elif tiny is not None and not (is_constant and self._is_bias(node, place, value)):
                yield Kept("underflow", value, f"{value.name!r} is at most {tiny:.3g}")

    def _is_bias(self, node: ir.Node, place: int, value: ir.Value) -> bool:
        """A tiny one changes nothing. One tiny number is an epsilon, which does."""
        name, kind = operator_name(node), self._facts.types.get(value)
        if name in PRODUCTS | NORMS:
            return place >= 2 and node.op_type != "MatMulNBits"
        return name in ("Add", "Sub") and kind is not None and kind.count != 1

    def _is_seed(self, node: ir.Node) -> bool:
        """Whether fp16 gains time by the node itself, and not only by its neighbours."""
        name, operands = operator_name(node), self._floats.operands(node).values()
        if name not in CONVERTIBLE or not operands or node.outputs[0] in self._facts.constant:
            return False
        if name in PRODUCTS:
            return not self._is_outer_product(node)
        kinds = [self._facts.types.get(v) for v in operands if v in self._facts.constant]
        return any(
            isinstance(kind.count, int) and kind.count >= _LARGE_WEIGHT
            if node.op_type not in _LOOKUPS
            else len(kind.shape) > 1
            for kind in filter(None, kinds)
        )

    def _is_outer_product(self, node: ir.Node) -> bool:
        """Such as positions times frequencies, which need every digit."""
        if node.op_type == "Einsum":
            terms, arrow, result = node.attributes.get_string("equation", "").partition("->")
            letters = [letter for letter in terms if letter.isalpha()]
            return set(letters) <= set(result) if arrow else len(set(letters)) == len(letters)
        kinds = [self._facts.types.get(value) for value in node.inputs[:2] if value]
        ends = (
            k.shape[max(-1 - place, -len(k.shape))]
            for place, k in enumerate(kinds)
            if k and k.shape
        )
        return node.op_type == "MatMul" and 1 in ends

    def _after_seeds(self) -> set[ir.Value]:
        found: set[ir.Value] = set()
        for node in self._nodes:
            read = [*values_read(node), *(v for body in subgraphs(node) for v in body.outputs)]
            if node in self.seeds or not found.isdisjoint(read):
                found.update(value for value in node.outputs if value in self._floats)
        return found

    def _read_only_in_fp32(self) -> set[ir.Node]:
        """What leads only to outputs, to divisors, or to operators that stay fp32 by their kind."""
        found: set[ir.Node] = set()

        def is_exact(maker: ir.Node, reader: ir.Node, place: int) -> bool:
            if reader in found:
                return True
            if operator_name(reader) in UNBOUNDED:
                return maker.op_type in ("Mul", "Pow") or reader.op_type == "Reciprocal"
            return (
                not self._floats.is_convertible(reader)
                or place not in self._floats.operands(reader)
                or (reader.op_type, place) == ("Div", 1)
            )

        for node in reversed(self._nodes):
            uses = (use for value in node.outputs for use in value.uses())
            telling = (use for use in uses if use.node.op_type not in INDIFFERENT - {"Cast"})
            if node not in self.seeds and all(is_exact(node, *use) for use in telling):
                found.add(node)
        return found

    def _before_softmax(self) -> set[ir.Node]:
        """With the softmax itself, back to the product that gives the scores."""
        found: set[ir.Node] = set()
        for node in reversed(self._nodes):
            readers = (reader for value in node.outputs for reader in value.consumers())
            is_float = node.outputs[0] in self._floats
            leads_there = is_float and node not in self.seeds and not found.isdisjoint(readers)
            if leads_there or operator_name(node) in SOFTMAXES:
                found.add(node)
        return found

    def _moved_weights(self, narrow: set[ir.Node]) -> list[ir.Node]:
        """Such as the Transpose of a tied embedding, which must not hold it in both types."""
        found = []
        for node in reversed(self._nodes):
            uses = [use for value in node.outputs for use in value.uses()]
            if (
                node.outputs[0] in self._facts.constant
                and operator_name(node) in MOVES
                and self._floats.is_convertible(node)
                and not any(value.is_graph_output() for value in node.outputs)
                and all(n in narrow and place in self._floats.operands(n) for n, place in uses)
            ):
                narrow.add(node)
                found.append(node)
        return found


def _maker(value: ir.Value) -> str:
    return operator_name(node) if (node := value.producer()) else ""
