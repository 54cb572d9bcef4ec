"""GroupQueryAttention as a call: one launch of ours for few queries, and else ORT's operator."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.case import Case
from onnxweave.analysis.contrib_shapes import TOTAL_LENGTH
from onnxweave.analysis.facts import Facts
from onnxweave.attention.grouped import POSITIONS, Grouped, shapes_of
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.forecast.operation import Operation, Tensor, operation_of
from onnxweave.forecast.operators import operation_times
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.generate import Source
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.matrix import grouped as kernel
from onnxweave.kernels.matrix.grouped import MOST_QUERIES, Extents, Form
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.region import Part, Region
from onnxweave.kernels.variants import Variant
from onnxweave.planner.calls import Branch, Call, Delegated, call_of
from onnxweave.planner.groups import Group
from onnxweave.planner.policy import SLACK
from onnxweave.planner.regions import Site
from onnxweave.planner.times import MARGIN
from onnxweave.runtime.operators import attribute_value
from onnxweave.sizes import Size

_NAMES = [sizes.symbol(f"u{number}") for number in range(len(Extents._fields))]
_SYMBOLS = Extents(*_NAMES)
_RESULTS = "result", "present_key", "present_value"
_NORMS = "query_norm", "key_norm"
_BATCHES = [2**power for power in range(17)]
_LENGTHS = [4**power for power in range(2, 9)]


@dataclass(frozen=True)
class Limits:
    """Of the sizes that our kernel gets. The cache has none: only the GPU knows how full it is."""

    batch: int
    queries: int


class GroupedCall:
    def __init__(self, found: Grouped, facts: Facts, gpu: Target) -> None:
        self.found, self._facts, self._gpu = found, facts, gpu

    @property
    def kind(self) -> str:
        """Equal for calls that can share their code."""
        return repr((self.found.form, self.found.split is None))

    def sized_kind(self, cases: Sequence[Case]) -> str:
        """Equal for calls that have the same limits."""
        return repr((self.kind, self._typical(cases)))

    def winning_limits(self, cases: Sequence[Case], targets: Sequence[Target]) -> Limits | None:
        """None if it wins at no typical size. Within them, it is no slower at any length."""
        typical = self._typical(cases)

        def wins(batch: Size, queries: Size) -> bool:
            def beats(at: Extents, margin: float) -> bool:
                return all(self._ours(at, t) * margin <= self._theirs(at, t) for t in targets)

            usual = (self._resized(at, batch, queries) for at in typical)
            return any(beats(at, MARGIN) for at in usual) and all(
                beats(self._filled(batch, queries, n), 1 / SLACK) for n in _LENGTHS
            )

        if not any(wins(at.batch, at.queries) for at in typical):
            return None
        batch = next((n // 2 for n in _BATCHES if not wins(n, 1)), _BATCHES[-1])
        queries = next((n - 1 for n in range(2, MOST_QUERIES + 1) if not wins(1, n)), MOST_QUERIES)
        return Limits(batch, queries) if batch else None

    def call(self, name: str, limits: Limits | None) -> Call:
        """Without limits, our kernel takes every size that it can."""
        found, (batch, queries, *_) = self.found, self.found.extents
        ours = self._attending()
        if limits:
            within = sizes.less(batch, limits.batch + 1) * sizes.less(queries, limits.queries + 1)
            ours = replace(ours, condition=ours.condition * within)
        operator = self._operator(found.inputs)
        branches = [ours, Branch((operator,))]
        if found.form.epsilons:
            branches.append(self._normalising_first())
        return call_of(name, operator, self._facts, branches)

    # ---- Branches ----

    def _attending(self) -> Branch:
        found, shares = self.found, ir.Value(name="shares")
        made = {**dict(zip(_RESULTS, found.node.outputs, strict=False)), "shares": shares}
        site = self._site(found.inputs, made, _attending(found.form, (*found.inputs,), self._gpu))
        size = kernel.scratch_bytes(found.form, found.extents, self._gpu)
        return Branch((site,), found.fits, types={shares: TensorType(ir.DataType.UINT8, (size,))})

    def _normalising_first(self) -> Branch:
        """For ORT's CPU provider, whose operator has no norms."""
        found, packed = self.found, ir.Value(name="normalised")
        read = {r: v for r, v in found.inputs.items() if r in ("query", "key", "value", *_NORMS)}
        site = self._site(read, {"result": packed}, _normalising(found.form, (*read,)))
        rest = {role: value for role, value in found.inputs.items() if role not in read}
        shapes, given = shapes_of(found.form, found.extents), self._facts.types
        agree = (map(sizes.equal, given[v].shape, shapes[role]) for role, v in read.items())
        kind = shapes_of(replace(found.form, is_packed=True), found.extents)["query"]
        return Branch(
            (site, self._operator({"query": packed, **rest})),
            sizes.product(holds for each in agree for holds in each),
            types={packed: TensorType(found.form.dtype, kind)},
        )

    def _operator(self, inputs: Mapping[str, ir.Value]) -> Delegated:
        node, split = self.found.node, self.found.split
        placed = {POSITIONS[role]: value for role, value in inputs.items()}
        attributes = map(ir.serde.serialize_attribute, node.attributes.values())
        return Delegated(
            node,
            node.op_type,
            node.domain,
            {attribute.name: attribute_value(attribute) for attribute in attributes},
            tuple(map(placed.get, range(len(node.inputs)))),
            node,
            before=(split,) if split else (),
            lengths={TOTAL_LENGTH: self.found.extents.total},
        )

    def _site(
        self, read: Mapping[str, ir.Value], made: Mapping[str, ir.Value], source: Source
    ) -> Site:
        """Its region has no steps: the kernel is written by hand."""
        found, values = self.found, (*read.values(), *made.values())
        nodes = (found.split, found.node) if found.split else (found.node,)
        meanings = dict(zip(_NAMES, found.extents, strict=True))
        shapes = shapes_of(found.form, _SYMBOLS)
        region = Region(
            tuple(TensorType(found.form.dtype, shapes.get(role, ())) for role in (*read, *made)),
            len(read),
            (),
            (Part(tuple(range(len(read), len(values)))),),
            {symbol: self._facts.at_typical(size) for symbol, size in meanings.items()},
            MatrixOptions(self._gpu),
        )
        return Site(
            Group(nodes, tuple(made.values()), nodes, (0,) * len(nodes)),
            region,
            repr((found.form, self._gpu, *made)),
            tuple(read.values()),
            tuple(made.values()),
            meanings,
            (nodes,),
            [[Variant((source,), source.condition, WIDEST_ACCESS)]],
        )

    # ---- Times ----

    def _typical(self, cases: Sequence[Case]) -> list[Extents]:
        found = self.found
        return [Extents(*map(case.size, found.extents)) for case in cases if case.size(found.fits)]

    def _resized(self, at: Extents, batch: Size, queries: Size) -> Extents:
        return at._replace(batch=batch, queries=queries, total=sizes.maximum(at.total, queries + 1))

    def _filled(self, batch: Size, queries: Size, length: int) -> Extents:
        rows = self.found.form.window if self.found.form.evicts else length
        return Extents(batch, queries, length, rows, rows, length)

    def _ours(self, at: Extents, target: Target) -> float:
        return launch_time([kernel.work(self.found.form, at, self._gpu)], target).microseconds

    def _theirs(self, at: Extents, target: Target) -> float:
        op = operation_of(self.found.node, self._facts)
        times = operation_times(_at(op, self.found.form, at), target)
        return sum(time.microseconds for time in times)


def _at(op: Operation, form: Form, at: Extents) -> Operation:
    shapes, roles = shapes_of(form, at), {place: role for role, place in POSITIONS.items()}

    def inputs() -> Iterator[Tensor | None]:
        for place, tensor in enumerate(op.inputs):
            if place == TOTAL_LENGTH:
                yield Tensor(ir.DataType.INT32, (), at.total)
            else:
                yield tensor and Tensor(tensor.dtype, shapes[roles[place]])

    outputs = tuple(Tensor(form.dtype, shapes[role]) for role in _RESULTS)
    return op._replace(inputs=tuple(inputs()), outputs=outputs)


@functools.lru_cache(64)
def _attending(form: Form, read: tuple[str, ...], gpu: Target) -> Source:
    return kernel.attending(form, _SYMBOLS, _numbered(*read, *_RESULTS, "shares"), gpu)


@functools.lru_cache(64)
def _normalising(form: Form, read: tuple[str, ...]) -> Source:
    return kernel.normalising(form, _SYMBOLS.batch * _SYMBOLS.queries, _numbered(*read, "result"))


def _numbered(*names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
