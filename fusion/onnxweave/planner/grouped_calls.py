"""GroupQueryAttention as a call: one launch of ours for few queries, and else ORT's operator."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.contrib_shapes import TOTAL_LENGTH
from onnxweave.analysis.facts import Facts
from onnxweave.attention.grouped import POSITIONS, RESULTS, Grouped, shapes_of
from onnxweave.cost.gpus import Target
from onnxweave.kernels.emit import WIDEST_ACCESS
from onnxweave.kernels.generate import Source
from onnxweave.kernels.loops import TensorType
from onnxweave.kernels.matrix import grouped as kernel
from onnxweave.kernels.matrix.grouped import Extents, Form
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.region import Part, Region
from onnxweave.kernels.variants import Variant
from onnxweave.planner.calls import Branch, Call, Delegated, call_of
from onnxweave.planner.grouped_limits import Limits
from onnxweave.planner.groups import Group
from onnxweave.planner.regions import Site
from onnxweave.runtime.operators import attribute_value

_NAMES = [sizes.symbol(f"u{number}") for number in range(len(Extents._fields))]
_SYMBOLS = Extents(*_NAMES)
_NORMS = "query_norm", "key_norm"


class GroupedCall:
    def __init__(self, found: Grouped, facts: Facts, gpu: Target) -> None:
        self.found, self._facts, self._gpu = found, facts, gpu

    @property
    def kind(self) -> str:
        """Equal for calls that can share their code."""
        return repr((self.found.form, self.found.split is None))

    def call(self, name: str, limits: Limits | None) -> Call:
        """Without limits, our kernel takes every size that it can."""
        found, ours = self.found, self._attending()
        if limits:
            ours = replace(ours, condition=ours.condition * limits.hold_for(found.extents))
        operator = self._operator(found.inputs)
        branches = [ours, Branch((operator,))]
        if found.form.epsilons:
            branches.append(self._normalising_first())
        return call_of(name, operator, self._facts, branches)

    # ---- Branches ----

    def _attending(self) -> Branch:
        found, shares = self.found, ir.Value(name="shares")
        made = {**dict(zip(RESULTS, found.node.outputs, strict=False)), "shares": shares}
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


@functools.lru_cache(64)
def _attending(form: Form, read: tuple[str, ...], gpu: Target) -> Source:
    return kernel.attending(form, _SYMBOLS, _numbered(*read, *RESULTS, "shares"), gpu)


@functools.lru_cache(64)
def _normalising(form: Form, read: tuple[str, ...]) -> Source:
    return kernel.normalising(form, _SYMBOLS.batch * _SYMBOLS.queries, _numbered(*read, "result"))


def _numbered(*names: str) -> dict[str, int]:
    return {name: number for number, name in enumerate(names)}
