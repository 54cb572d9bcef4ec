"""Runs a large model a few layers at a time.

A session keeps every weight that it has read in memory, beside the copies that the CPU provider and
the emulator make of the largest. In pieces, only one piece's weights are there at a time.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx
from onnx import helper

from onnxweave.analysis.dependences import RANDOM_OPERATORS
from onnxweave.model import protos
from onnxweave.model.workspace import data_bytes
from onnxweave.runtime.ort import ort

LARGE_BYTES = 1 << 29  # Of the main graph's weights. A piece has about a quarter of that.


def is_large(model: onnx.ModelProto) -> bool:
    return sum(map(data_bytes, protos.all_tensors(model))) > LARGE_BYTES


def needs_pieces(model: onnx.ModelProto) -> bool:
    """Only tensors of numbers can pass between two."""
    graph, others = model.graph, ("Sequence", "Optional", "String")
    types = (value.type.tensor_type.elem_type for value in (*graph.input, *graph.output))
    return (
        sum(map(data_bytes, graph.initializer)) > LARGE_BYTES
        and onnx.TensorProto.STRING not in types
        and all(v.type.WhichOneof("value") in (None, "tensor_type") for v in graph.output)
        and not any(word in node.op_type for node in graph.node for word in others)
    )


def release_freed_memory() -> None:
    """glibc keeps what other threads have freed, which is several layers' weights."""
    ctypes.CDLL(None).malloc_trim(0)


class Pieces:
    """It stands in for a session. The whole model must still open as one."""

    def __init__(self, path: Path, open_session: Callable[[Path], ort.InferenceSession]) -> None:
        open_session(path)
        self._path, self._open = path, open_session
        self._model = onnx.load(path, load_external_data=False)
        protos.set_nodes(self._model.graph, list(self._model.graph.node))
        self._shared, self._pieces = _cut(self._model.graph)

    def run(self, _: None, feeds: Mapping[str, Any], options: Any = None) -> list[Any]:
        values = {name: ort.OrtValue.ortvalue_from_numpy(a.copy()) for name, a in feeds.items()}
        results = [value.name for value in self._model.graph.output]
        for number, nodes in enumerate(self._pieces):
            later = (node for piece in self._pieces[number + 1 :] for node in piece)
            needed = {*results, *(name for node in later for name in protos.names_read(node))}
            made = [name for node in nodes for name in node.output if name in needed]
            if nodes is self._pieces[-1]:  # It also gives the results that are constant.
                made = [name for name in dict.fromkeys(results) if name not in values]
            read = {name for node in nodes for name in protos.names_read(node)}
            given = {name: value for name, value in values.items() if name in read}
            release_freed_memory()
            session = self._open(self._write(nodes, given, made))
            values.update(zip(made, session.run_with_ort_values(made, given, options), strict=True))
            del session, given
            values = {name: value for name, value in values.items() if name in needed}
        return [values[name].numpy().copy() for name in results]

    def _write(
        self, nodes: Sequence[onnx.NodeProto], given: Mapping[str, Any], made: Sequence[str]
    ) -> Path:
        graph = (piece := protos.copy(self._model)).graph
        declared = {value.name: value for value in (*graph.value_info, *graph.output)}
        # ORT holds an input to its declared shape, but only warns of another value's.
        inputs = [
            helper.make_tensor_value_info(n, v.element_type(), None) for n, v in given.items()
        ]
        outputs = [declared.get(name) or helper.make_empty_tensor_value_info(name) for name in made]
        protos.assign(graph.value_info, (v for v in graph.value_info if v.name not in given))
        protos.assign(graph.input, inputs)
        protos.assign(graph.output, outputs)
        protos.set_nodes(graph, [*self._shared, *nodes])
        (path := self._path.with_suffix(".piece")).write_bytes(piece.SerializeToString())
        return path


def _cut(graph: onnx.GraphProto) -> tuple[list[onnx.NodeProto], list[list[onnx.NodeProto]]]:
    """The nodes that read only weights, which any piece may repeat, and each piece's own."""
    sizes = {tensor.name: data_bytes(tensor) for tensor in graph.initializer}
    inputs = {value.name for value in graph.input}
    behind = {name: {name} for name in sizes if name not in inputs}  # A constant's weights.

    def weights_of(node: onnx.NodeProto) -> Iterator[str]:
        return (weight for name in protos.names_read(node) for weight in behind.get(name, ()))

    shared, pieces, held = list[onnx.NodeProto](), [list[onnx.NodeProto]()], set[str]()
    for node in graph.node:
        own = set(weights_of(node))
        if node.op_type not in RANDOM_OPERATORS and behind.keys() >= {*protos.names_read(node)}:
            behind.update(dict.fromkeys(node.output, own))
            shared.append(node)
            continue
        if held and own - held and sum(sizes[name] for name in held | own) > LARGE_BYTES // 4:
            pieces.append([])
            held = set()
        held |= own
        pieces[-1].append(node)
    return shared, pieces
