"""What a model tests its values for. The samples should make each test come out both ways."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name, subgraphs, values_read
from onnxweave.model.settings import SIZE_OPERANDS
from onnxweave.verification.tolerances import rounded_values

Branch = tuple[str, bool]  # An If by its first output, and the value of its condition.

COMPARISONS = frozenset({"Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual"})
STEPS = (1.0, -1.0, 0.5, -1.5, 2.5)  # Where the ways of rounding part.
SPECIAL_TESTS = frozenset({"IsNaN", "IsInf"})

_AT_ZERO = frozenset({"Abs", "Celu", "Elu", "LeakyRelu", "PRelu", "Relu", "Selu", "Sign"})
_MAY_OVERFLOW = frozenset(
    """Add Cast Conv ConvTranspose CumSum Div Einsum Exp Gemm MatMul Mul Pow Reciprocal ReduceL1
    ReduceL2 ReduceProd ReduceSum ReduceSumSquare Sub Sum Attention FusedMatMul GroupQueryAttention
    MatMulNBits MultiHeadAttention SkipLayerNormalization SkipSimplifiedLayerNormalization
    """.split()  # noqa: SIM905
)
_MOVES = frozenset({"Expand", "Gather", "Reshape", "Slice", "Squeeze", "Unsqueeze"})
_EXPLODES = frozenset({"Cosh", "Exp", "Pow", "ReduceProd", "Sinh"})
# On the CPU provider, these keep or drop a NaN depending on where it stands.
_UNSURE_OF_NAN = frozenset(
    {"ArgMax", "ArgMin", "GlobalMaxPool", "MaxPool", "ReduceMax", "ReduceMin", "TopK"}
)
_MARGIN = 0.1  # A value that only just passes a bound changes the result less than the tolerance.
_UNBOUNDED = 1e30
_LARGEST_HALF = 65504.0
_LARGEST_SQUARED = 1e18  # Past this, it depends on the order of the arithmetic what overflows.
_MASK_STEPS, _ENDS_A_MASK = 12, frozenset({"Conv", "Gather", "Gemm", "MatMul", "Shape"})
_NEAR = 4  # In nodes.


@dataclass(frozen=True)
class Condition:
    """Met if, for some element, `value` is `relation` to `other`.

    The relations are ONNX's Greater and Less; `outside`, for what is not within `other` of 0; `all`
    and `none`, of booleans; and `smaller`, for fewer elements. `level` and `peak` are figures.
    """

    value: ir.Value
    relation: str
    other: ir.Value | float = 0.0


@dataclass(frozen=True, eq=False)
class Goal:
    """An outcome at a node: `condition` is met, or `body` runs."""

    node: ir.Node
    outcome: str  # It completes "no sample ...".
    inputs: frozenset[str]  # Those whose values it depends on.
    depends_on_sizes: bool
    path: tuple[Branch, ...]  # The branches that lead to it.
    parent: Goal | None  # That of the body that holds the node.
    condition: Condition | None = None
    body: ir.Graph | None = None
    selected: ir.Value | None = None  # What a Where then gives.

    @property
    def constants(self) -> list[float]:
        """The numbers at and just before the node, which hint at the values that reach it."""
        tested = self.node.inputs[:2] if self.node.op_type == "Loop" else self.node.inputs[:1]
        is_choice = self.body is not None or self.selected is not None
        near = _ancestors(tested) if is_choice else [self.node, *_ancestors(tested)]
        found = [_scalar(v) for node in near if node.op_type not in _MOVES for v in node.inputs]
        found += [_scalar(self.node.inputs[2])] if _slice_end(self.node) else []
        found += _bounds_in_attributes(self.node)
        return list(dict.fromkeys(c for c in found if c is not None and abs(c) < _UNBOUNDED))

    @property
    def is_about_nan(self) -> bool:
        tester = self.node.inputs[0].producer() if self.selected and self.node.inputs[0] else None
        return (tester or self.node).op_type == "IsNaN"

    @property
    def near_inputs(self) -> set[str]:
        near = [self.node, *_ancestors(self.node.inputs)]
        return {str(value.name) for node in near for value in node.inputs if value} & self.inputs


class Goals:
    """Those of a simplified graph.

    A sample that meets one of the `hazards` has no single right answer: ONNX does not define a cast
    to an integer that does not fit, and the CPU provider hides most overflows of fp16, and
    some NaNs.
    """

    def __init__(self, graph: ir.Graph) -> None:
        self.wanted: list[Goal] = []
        self.hazards: list[Goal] = []
        self._names = [str(value.name) for value in graph.inputs]
        # For each value, a bit for each input whose values it depends on; the last is for sizes.
        self._sizes = 1 << len(self._names)
        self._sources = {value: 1 << number for number, value in enumerate(graph.inputs)}
        self._setting, self._halves = 0, rounded_values(graph)
        self._indexing = 0
        self._masks = self._sources_of(
            v for v in graph.inputs if v.dtype == ir.DataType.BOOL or "mask" in str(v.name).lower()
        )
        self._visit(graph, (), None)
        self.size_setters, self.indices = self._named(self._setting), self._named(self._indexing)

    def _visit(self, graph: ir.Graph, path: tuple[Branch, ...], parent: Goal | None) -> None:
        for node in graph:
            sources = self._sources_of(values_read(node))
            if node.op_type in ("Shape", "Size"):
                sources = self._sizes
            self._sources.update(dict.fromkeys(node.outputs, sources))
            positions = SIZE_OPERANDS.get(operator_name(node), ())
            self._setting |= self._sources_of(
                v for p, v in enumerate(node.inputs) if p in positions
            )
            if node.domain or node.op_type.startswith(("Gather", "Scatter")):
                self._indexing |= self._sources_of(node.inputs[not node.domain :])
            for outcome, branch, body in _bodies(node):
                inner = (*path, branch) if branch else path
                goal = self._goal(node, outcome, node.inputs[: 1 if branch else 2], inner, parent)
                self.wanted.append(goal := replace(goal, body=body))
                self._sources.update(dict.fromkeys(body.inputs, sources | self._sizes))
                self._visit(body, inner, goal)
            if sources and node.inputs:
                self._add_tests(node, path, parent)

    def _add_tests(self, node: ir.Node, path: tuple[Branch, ...], parent: Goal | None) -> None:
        on_sizes_only = self._sources[node.outputs[0]] == self._sizes
        if on_sizes_only and node.op_type in ("Equal", "Where"):  # As exporters spell an Expand.
            return
        tests = [] if node.domain else list(_tests(node))
        sources, result = self._sources[node.outputs[0]], node.outputs[0]
        if node.op_type in COMPARISONS and not (on_sizes_only or sources & self._masks):
            # A mask that the model makes itself, from token ids or from lengths.
            kinds = (("all", "true"), ("none", "false")) if _leads_to_softmax(result) else ()
            tests += [
                (f"makes it {word} throughout", Condition(result, r), None) for r, word in kinds
            ]
        for outcome, condition, selected in tests:
            tested = node.inputs[:1] if selected else node.inputs
            goal = self._goal(node, outcome, tested, path, parent)
            if condition.relation == "smaller":  # Its values do not matter.
                goal = replace(goal, inputs=frozenset(), depends_on_sizes=True)
            if goal.inputs or goal.depends_on_sizes:
                self.wanted.append(replace(goal, condition=condition, selected=selected))
        if not on_sizes_only and (hazard := self._hazard(node)):
            goal = self._goal(node, "overflows", node.inputs, path, parent)
            self.hazards.append(replace(goal, condition=hazard))

    def _hazard(self, node: ir.Node) -> Condition | None:
        source, result = node.inputs[0], node.outputs[0]
        to = ir.DataType(node.attributes.get_int("to") or 0) if node.op_type == "Cast" else None
        if source is None or source.dtype == ir.DataType.STRING:
            return None
        if to and to.is_integer():
            return Condition(source, "outside", 2.0 ** (min(to.bitwidth, 32) - to.is_signed()))
        if node.op_type in _UNSURE_OF_NAN:
            return Condition(source, "outside", math.inf)
        if any(user.op_type == "IsInf" for user in result.consumers()):
            return None
        if node.op_type in _MAY_OVERFLOW and self._halves.get(result):
            return Condition(result, "outside", _LARGEST_HALF)
        return Condition(result, "outside", _LARGEST_SQUARED) if node.op_type in _EXPLODES else None

    def _goal(
        self,
        node: ir.Node,
        outcome: str,
        tested: Iterable[ir.Value | None],
        path: tuple[Branch, ...],
        parent: Goal | None,
    ) -> Goal:
        sources = self._sources_of(tested)
        return Goal(node, outcome, self._named(sources), sources >= self._sizes, path, parent)

    def _sources_of(self, values: Iterable[ir.Value | None]) -> int:
        sources = 0
        for value in filter(None, values):
            sources |= self._sources.get(value, 0)
        return sources

    def _named(self, sources: int) -> frozenset[str]:
        return frozenset(name for bit, name in enumerate(self._names) if sources >> bit & 1)


def compared_with(value: ir.Value) -> list[float]:
    """The constants that it is compared with as it is, so that no rounding comes between."""
    users = (user for user in value.consumers() if user.op_type in COMPARISONS)
    found = [c for user in users for other in user.inputs if (c := _scalar(other)) is not None]
    is_rounded = any(user.op_type in ("Ceil", "Floor", "Round") for user in value.consumers())
    return [*found, *(STEPS if is_rounded else ())]


def _bodies(node: ir.Node) -> Iterator[tuple[str, Branch | None, ir.Graph]]:
    if operator_name(node) == "If":
        for name, taken in (("then", True), ("else", False)):
            body = node.attributes[f"{name}_branch"].as_graph()
            yield f"takes its {name} branch", (str(node.outputs[0].name), taken), body
    elif operator_name(node) in ("Loop", "Scan"):
        yield from (("runs its body", None, body) for body in subgraphs(node))


def _tests(node: ir.Node) -> Iterator[tuple[str, Condition, ir.Value | None]]:
    name, result = node.op_type, node.outputs[0]
    if not node.inputs or (first := node.inputs[0]) is None:
        return
    if name in COMPARISONS | SPECIAL_TESTS:
        yield "makes it true", Condition(result, "Greater", 0.5), None
        yield "makes it false", Condition(result, "Less", 0.5), None
    elif name == "Where":
        yield "makes its condition true", Condition(first, "Greater", 0.5), node.inputs[1]
        yield "makes its condition false", Condition(first, "Less", 0.5), node.inputs[2]
    elif end := _slice_end(node):
        yield f"is longer than its end, {end}", Condition(result, "smaller", first), None
    bounds: list[ir.Value | float] = [*_bounds_in_attributes(node)]
    if name in ("Clip", "Min", "Max"):
        operands = list(filter(None, node.inputs))
        first = next((value for value in operands if _scalar(value) is None), first)
        others = (value for value in operands if value is not first)
        bounds += [value if (number := _scalar(value)) is None else number for value in others]
    for bound in bounds:
        for word, relation, sign in (("above", "Greater", 1), ("below", "Less", -1)):
            if isinstance(bound, ir.Value):
                yield f"takes one operand {word} another", Condition(first, relation, bound), None
            elif abs(bound) < _UNBOUNDED:
                past = Condition(first, relation, bound + sign * _MARGIN * abs(bound))
                yield f"takes its input {'well ' * bool(bound)}{word} {bound:g}", past, None


def _slice_end(node: ir.Node) -> int:
    """0 unless it keeps the first so many elements."""
    start, end, *_ = [*map(_scalar, node.inputs[1:]), None, None]
    return int(end) if node.op_type == "Slice" and start == 0 and end and 0 < end < 2**24 else 0


def _leads_to_softmax(mask: ir.Value) -> bool:
    values = [mask]
    for _ in range(_MASK_STEPS):
        users = {user for value in values for user in value.consumers()}
        if any(user.op_type.endswith(("Softmax", "Attention")) for user in users):
            return True
        values = [user.outputs[0] for user in users if user.op_type not in _ENDS_A_MASK]
    return False


def _bounds_in_attributes(node: ir.Node) -> list[float]:
    def number(name: str, default: float) -> float:
        return float(node.attributes[name].value) if name in node.attributes else default

    match node.op_type:
        case "Clip":
            return [number("min", -_UNBOUNDED), number("max", _UNBOUNDED)]
        case "HardSigmoid" if slope := number("alpha", 0.2):
            return [(end - number("beta", 0.5)) / slope for end in (0, 1)]
        case "HardSwish":
            return [-3.0, 3.0]
        case "Shrink":
            return [-number("lambd", 0.5), number("lambd", 0.5)]
        case "ThresholdedRelu":
            return [number("alpha", 1.0)]
    return [0.0] if node.op_type in _AT_ZERO else []


def _scalar(value: ir.Value | None) -> float | None:
    if value is None or value.is_graph_input():
        return None
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or tensor.size != 1 or tensor.dtype == ir.DataType.STRING:
        return None
    return float(np.real(tensor.numpy()).item())


def _ancestors(values: Sequence[ir.Value | None]) -> list[ir.Node]:
    """The nearest first."""
    found: dict[ir.Node, None] = {}
    for _ in range(_NEAR):
        makers = [node for value in values if value and (node := value.producer())]
        values = [value for node in makers if node not in found for value in node.inputs]
        found.update(dict.fromkeys(makers))
    return list(found)
