"""The mark on a node that ORT's CPU provider cannot run, such as a TensorRT plugin.

No pass changes such a node. The mark says what can stand in for it when the model is checked.
"""

from __future__ import annotations

import json
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import FOREIGN
from onnxweave.model import protos

Extent = int | Sequence[int]  # A size, or the position of an input and one of its axes.


class Result(NamedTuple):
    dtype: int
    shape: Sequence[Extent] | None  # Without one, it has that of the first input.


class Signature(NamedTuple):
    floats: Sequence[int]  # The positions of the inputs that are floats, and no constants.
    results: Sequence[Result] | None  # None if nothing tells them well enough.


def mark(node: ir.Node, signature: Signature) -> None:
    node.metadata_props[FOREIGN] = json.dumps(signature)


def signature_of(node: onnx.NodeProto) -> Signature | None:
    for entry in node.metadata_props:
        if entry.key == FOREIGN:
            floats, results = json.loads(entry.value)
            return Signature(floats, results and [Result(*result) for result in results])
    return None


def foreign_nodes(model: onnx.ModelProto) -> list[onnx.NodeProto]:
    return [node for node in protos.all_nodes(model) if signature_of(node)]


def unmarked(model: onnx.ModelProto) -> onnx.ModelProto:
    """A copy, if it has marks."""
    if foreign_nodes(model):
        for node in foreign_nodes(model := protos.copy(model)):
            protos.assign(node.metadata_props, (e for e in node.metadata_props if e.key != FOREIGN))
    return model


def values_after(nodes: Iterable[onnx.NodeProto], sources: Collection[str]) -> set[str]:
    """`sources`, and what these sorted nodes compute from them, also by way of their bodies."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(protos.names_read(node)):
            found.update(filter(None, node.output))
    return found
