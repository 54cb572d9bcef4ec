"""Makes sparse initializers and constants dense, as ORT does when it loads a model."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.weights import read_tensor
from onnxweave.errors import Unsupported
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace

_PART_ELEMENTS = 1 << 20


def dense_header(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
    """Its dense form, without the data."""
    values = sparse.values
    return onnx.TensorProto(name=values.name, data_type=values.data_type, dims=sparse.dims)


def check_sparse(model: onnx.ModelProto, path: Path) -> None:
    """Raises for a sparse tensor that a dense one cannot stand for. It reads no tensor's data."""
    names = {sparse.values.name for sparse in model.graph.sparse_initializer}
    names.update(name for n in model.graph.node if _sparse_value(n) for name in n.output)
    for output in model.graph.output:
        if output.name in names:  # ORT hands it out in its sparse form.
            raise Unsupported(
                f"output {output.name!r} of {path} is a sparse constant: save it as a dense one"
            )
    for node in protos.all_nodes(model):
        for attribute in node.attribute:
            is_sparse = attribute.type in (attribute.SPARSE_TENSOR, attribute.SPARSE_TENSORS)
            if is_sparse and not _sparse_value(node):
                raise Unsupported(
                    f"{path} has a {node.op_type} whose attribute {attribute.name!r} is a sparse"
                    " tensor: save it as a dense one"
                )


def make_dense(model: onnx.ModelProto, workspace: Workspace, hollow: bool) -> None:
    """Its tensors must be in `workspace` already. With `hollow`, large weights become zeros."""

    def dense(sparse: onnx.SparseTensorProto) -> onnx.TensorProto:
        if workspace.can_be_hollow(tensor := dense_header(sparse)) and hollow:
            workspace.hollow(tensor)
        else:
            workspace.fill(tensor, _parts(sparse, workspace.folder))
        return tensor

    for node in protos.all_nodes(model):
        if attribute := _sparse_value(node):
            attribute.CopyFrom(onnx.helper.make_attribute("value", dense(attribute.sparse_tensor)))
    for graph in protos.all_graphs(model):
        names = {sparse.values.name for sparse in graph.sparse_initializer}
        graph.initializer.extend(map(dense, graph.sparse_initializer))
        graph.ClearField("sparse_initializer")
        if names:
            protos.assign(graph.value_info, (v for v in graph.value_info if v.name not in names))


def _sparse_value(node: onnx.NodeProto) -> onnx.AttributeProto | None:
    attributes = node.attribute if node.op_type == "Constant" else ()
    return next(
        (attribute for attribute in attributes if attribute.HasField("sparse_tensor")), None
    )


def _parts(sparse: onnx.SparseTensorProto, folder: Path) -> Iterator[bytes]:
    """Of two values for one place, the later counts."""
    dtype, name = ir.DataType(sparse.values.data_type), sparse.values.name
    if dtype == ir.DataType.STRING or dtype.bitwidth < 8:
        raise ValueError(f"the sparse tensor {name!r} cannot hold {dtype.name.lower()}")
    values, places = _read(sparse.values, folder).reshape(-1), _read(sparse.indices, folder)
    count = math.prod(sparse.dims)
    bounds = np.array(sparse.dims if places.ndim == 2 else [count], np.int64)
    if places.dtype.kind != "i" or places.shape not in ((len(values),), (len(values), len(bounds))):
        raise ValueError(f"the sparse tensor {name!r} does not have one index for each value")
    if ((places < 0) | (places >= bounds)).any():
        raise ValueError(f"the sparse tensor {name!r} has an index outside its shape")
    strides = [math.prod(bounds[axis + 1 :]) for axis in range(len(bounds))]
    places = places.reshape(len(values), len(bounds)) @ np.array(strides, np.int64)
    places, lasts = np.unique(places[::-1], return_index=True)
    values = values[::-1][lasts]
    for start in range(0, count, _PART_ELEMENTS):
        part = np.zeros(min(_PART_ELEMENTS, count - start), values.dtype)
        first, end = np.searchsorted(places, (start, start + len(part)))
        part[places[first:end] - start] = values[first:end]
        yield part.tobytes()


def _read(tensor: onnx.TensorProto, folder: Path) -> NDArray[Any]:
    return read_tensor(ir.serde.deserialize_tensor(tensor, folder))
