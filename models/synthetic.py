"""Stacks of gated feed-forward layers, as deep or as heavy as a benchmark needs."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxweave.model.workspace import append_external

_NODES_A_LAYER = 12
_WIDE = 4096


def many_nodes(count: int, path: Path) -> None:
    _save(count // _NODES_A_LAYER, 16, path, lambda tensor: None)


def large_weights(size: int, path: Path) -> int:
    """Returns the bytes of its external data, which are at least `size`."""
    data = path.with_suffix(".data")
    layers = -(-size // (3 * _WIDE * _WIDE * 4))
    _save(layers, _WIDE, path, lambda tensor: append_external(tensor, [tensor.raw_data], data))
    return data.stat().st_size


def _save(layers: int, width: int, path: Path, store: Callable[[onnx.TensorProto], None]) -> None:
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    weights = [numpy_helper.from_array(np.array(1e-5, np.float32), "epsilon")]

    def add(op_type: str, *inputs: str, **attributes: list[int]) -> str:
        name = f"v{len(nodes)}"
        nodes.append(
            helper.make_node(op_type, inputs, [name], name, None, None, None, **attributes)
        )
        return name

    def project(x: str) -> str:
        matrix = (rng.random((width, width), np.float32) - 0.5) * (2 / width**0.5)
        store(tensor := numpy_helper.from_array(matrix, f"w{len(weights)}"))
        weights.append(onnx.TensorProto.FromString(tensor.SerializeToString()))
        return add("MatMul", x, tensor.name)

    x = "x"
    for _ in range(layers):
        mean = add("ReduceMean", add("Mul", x, x), axes=[-1])
        normal = add("Div", x, add("Sqrt", add("Add", mean, "epsilon")))
        gate = project(normal)
        hidden = add("Mul", add("Mul", gate, add("Sigmoid", gate)), project(normal))
        x = add("Add", x, project(hidden))
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["rows", width])
        for name in ("x", x)
    )
    graph = helper.make_graph(nodes, "layers", [first], [last], weights)
    opsets = [helper.make_opsetid("", 17)]
    onnx.save(helper.make_model(graph, ir_version=8, opset_imports=opsets), path)
