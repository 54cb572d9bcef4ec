"""The faults that can be planted in a kernel's source, and in a graph as a rewrite would."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.build import kernels as build
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.variants import variants
from onnxweave.passes.simplify import remove_unused, simplify
from onnxweave.planner import regions

KINDS = ("sign", "index", "bound", "dropped")

_VALUE = r"((?:const )?(?:float|double|[iu](?:8|16)|i32|i64) v\d+ = )"
_INDEX = r"(const u(?:32|64) v\d+ = )"
_EDITS = (
    ("sign", _VALUE + r"(.*);", r"\1-(\2);"),
    ("sign", r"(v\d+) - (v\d+)", r"\1 + \2"),
    ("index", _INDEX + r"([^<\n]*);", r"\1(\2) + 1;"),
    ("index", _INDEX + r"([^<\n]*);", r"\1(\2) ^ 1;"),
    ("index", _INDEX + r"([^<\n]*) \+ [^+()\n]*;", r"\1\2;"),
    ("index", r"\.at\[[1-9]\]", ".at[0]"),
    ("bound", r" < ", " <= "),
    ("bound", r" < ", " + 1 < "),
    ("bound", r" > ", " >= "),
    ("bound", r" \+= ", " += 2 * "),
    ("bound", r"(const float v\d+ = )(.*);", r"\1fminf(\2, 6.0f);"),
    ("bound", r"float\((-?0x1\.[0-9a-f]+p[-+]\d+)\)", r"float(2 * \1)"),
    ("dropped", _VALUE + r"(?!float\(v\d+(?:\.at\[\d\])?\);)[^*\n]*?(v\d+)\b.*;", r"\1\2;"),
)
_OPPOSITES = {
    "Add": "Sub",
    "Sub": "Add",
    "Mul": "Div",
    "Div": "Mul",
    "Max": "Min",
    "Min": "Max",
    "Greater": "Less",
    "Less": "Greater",
    "Neg": "Abs",
    "Abs": "Neg",
    "ReduceMax": "ReduceMin",
}


@dataclass(frozen=True)
class Fault:
    where: str  # "kernel" or "rewrite".
    kind: str
    description: str
    plant: Callable[[], AbstractContextManager[Any]]
    expose: Callable[[], AbstractContextManager[Any]] = ExitStack  # Makes the faulty code run.


def kernel_faults(source: str) -> Iterator[Fault]:
    """Only this kernel has the fault, and not the other variants of its group."""

    def from_this_variant(region: Any) -> Any:
        launches = variants(region)
        places = [[any(s.text == source for s in v.sources) for v in each] for each in launches]
        return [
            each[p.index(True) if any(p) else 0 :] for each, p in zip(launches, places, strict=True)
        ]

    def planted(faulty: str) -> Callable[[], AbstractContextManager[Any]]:
        def compiled(text: str, arch: str) -> str:
            return compile_ptx(faulty if text == source else text, arch)

        return lambda: mock.patch.object(build, "compile_ptx", compiled)

    for kind, pattern, change in _EDITS:
        for found in re.compile(pattern).finditer(source, source.rindex('extern "C"')):
            start, end = source.rfind("\n", 0, found.start()), source.find("\n", found.end())
            line = source[start : found.start()] + found.expand(change) + source[found.end() : end]
            yield Fault(
                "kernel",
                kind,
                f"{source[start:end].strip()}  ->  {line.strip()}",
                planted(source[:start] + line + source[end:]),
                lambda: mock.patch.object(regions, "variants", from_this_variant),
            )


def rewrite_faults(graph: ir.Graph) -> Iterator[Fault]:
    """`graph` is simplified. The fault is in the simplifier, which verification uses too."""
    for node in all_nodes(graph):
        for kind, description, change in _changes(node):
            what = f"{node.op_type} {node.name!r}: {description}"
            yield Fault("rewrite", kind, what, _in_simplifier(node, change))


def _in_simplifier(
    target: ir.Node, change: Callable[[ir.Node], None]
) -> Callable[[], AbstractContextManager[Any]]:
    def faulty(model: ir.Model, shapes: Any) -> Any:
        removed = simplify(model, shapes)
        for node in list(all_nodes(model.graph)):
            if (node.name, node.op_type) == (target.name, target.op_type):
                change(node)
        return {**remove_unused(model.graph), **removed}

    def plant() -> ExitStack:
        stack = ExitStack()
        for module in ("passes.run", "verification.search"):
            stack.enter_context(mock.patch(f"onnxweave.{module}.simplify", faulty))
        return stack

    return plant


def _changes(node: ir.Node) -> Iterator[tuple[str, str, Callable[[ir.Node], None]]]:
    def become(op_type: str, inputs: int | None = None) -> Callable[[ir.Node], None]:
        def change(node: ir.Node) -> None:
            node.op_type = op_type
            if inputs:
                node.attributes.clear()
                node.resize_inputs(inputs)

        return change

    def swap(node: ir.Node) -> None:
        first, second = node.inputs[-2:]
        node.replace_input_with(len(node.inputs) - 2, second)
        node.replace_input_with(len(node.inputs) - 1, first)

    def swap_branches(node: ir.Node) -> None:
        bodies = [node.attributes.pop(f"{name}_branch").as_graph() for name in ("then", "else")]
        for name, body in zip(("else", "then"), bodies, strict=True):
            node.attributes.add(ir.AttrGraph(f"{name}_branch", body))

    if node.op_type in _OPPOSITES:
        yield "sign", f"as {_OPPOSITES[node.op_type]}", become(_OPPOSITES[node.op_type])
    if node.op_type in ("Greater", "Less"):
        yield "bound", "or equal", become(f"{node.op_type}OrEqual")
    if node.op_type == "Clip":
        yield "bound", "as Relu", become("Relu", 1)
    if node.op_type in ("Sub", "Div", "Where", "Concat", "MatMul", "LayerNormalization"):
        yield "index", "its last operands swapped", swap
    if node.op_type == "If":
        yield "index", "its branches swapped", swap_branches
    elif len(node.outputs) == 1 and node.inputs:
        yield "dropped", "left out", become("Identity", 1)
    if "axis" in node.attributes or "perm" in node.attributes:
        yield "index", "along another axis", _other_axis
    for position, value in enumerate(node.inputs):
        if value is not None and value.const_value is not None and not value.is_graph_input():
            if value.const_value.dtype.is_floating_point():
                yield "sign", f"constant {position} negated", _constant(position, np.negative)
                yield "bound", f"constant {position} doubled", _constant(position, lambda a: a * 2)
            if value.const_value.size > 1:
                yield (
                    "index",
                    f"constant {position} rolled",
                    _constant(position, lambda a: np.roll(a, 1)),
                )


def _other_axis(node: ir.Node) -> None:
    if order := node.attributes.get_ints("perm"):
        node.attributes.add(ir.AttrInt64s("perm", [order[1], order[0], *order[2:]]))
    else:
        axis = node.attributes.get_int("axis") or 0
        node.attributes.add(ir.AttrInt64("axis", axis - 1 if axis else 1))


def _constant(position: int, change: Callable[[Any], Any]) -> Callable[[ir.Node], None]:
    def changed(node: ir.Node) -> None:
        old = node.inputs[position]
        assert old is not None and old.const_value is not None and node.graph is not None
        tensor = ir.tensor(np.asarray(change(old.const_value.numpy())), name=f"{old.name}_faulty")
        new = ir.val(str(tensor.name), tensor.dtype, tensor.shape.numpy(), const_value=tensor)
        node.graph.register_initializer(new)
        node.replace_input_with(position, new)

    return changed
