"""A scratch folder that holds a model's weights once, for every version of it that a job runs."""

from __future__ import annotations

import copy
import errno
import itertools
import math
import os
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import numpy_helper
from onnx.external_data_helper import ExternalDataInfo

from onnxweave.analysis.weights import map_tensor
from onnxweave.errors import Error, OutOfMemory
from onnxweave.model import map_types, protos
from onnxweave.supervisor import temporary_folder
from onnxweave.wording import option

# ORT's shape inference reads small tensors, and cannot when they are external.
INLINE_BYTES = 4096
_CHUNK_BYTES = 1 << 24
_PART_BYTES = 1 << 19
_WEIGHTS = "weights"
_ZEROS = "onnxweave-zeros"  # A sparse file.
_MATRIX_BYTES = 1 << 18
# Large tensors of these may be masks or positions, whose values decide what ORT makes of a graph.
_MEANINGFUL = (onnx.TensorProto.BOOL, onnx.TensorProto.INT32, onnx.TensorProto.INT64)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_ADVICE = "Free some space, or set TMPDIR to a folder with room for the model's weights"
_APPENDING = threading.Lock()


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()
        self._transposes: dict[object, onnx.TensorProto] = {}

    def adopt(self, tensor: onnx.TensorProto, source_folder: Path | None = None) -> None:
        """Moves a large tensor's data here, from the tensor itself or from `source_folder`."""
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            if source_folder is not None:
                self.fill(tensor, read_external(tensor, source_folder))
        elif data_bytes(tensor) > INLINE_BYTES:
            data = (
                tensor.raw_data or numpy_helper.from_array(numpy_helper.to_array(tensor)).raw_data
            )
            if len(data) != data_bytes(tensor):
                raise ValueError(f"{tensor.name!r} does not have the data for its shape")
            self.fill(tensor, [data])

    def fill(self, tensor: onnx.TensorProto, chunks: Iterable[bytes]) -> None:
        """Gives `tensor` this data."""
        if data_bytes(tensor) > INLINE_BYTES:
            append_external(tensor, chunks, self.folder / _WEIGHTS)
        else:
            make_inline(tensor, chunks)

    def store(self, array: NDArray[Any]) -> ir.TensorProtocol:
        """`array` may be any view of a larger one: only a part of it is copied at a time."""
        dtype = ir.DataType.from_numpy(array.dtype)
        if array.nbytes <= INLINE_BYTES or dtype == ir.DataType.STRING or dtype.bitwidth < 8:
            return ir.tensor(np.array(array))
        stored = onnx.TensorProto(dims=array.shape, data_type=dtype)
        rows = max(_PART_BYTES * len(array) // array.nbytes, 1)
        # The first copy keeps the order in memory, so that a transpose then stays in the cache.
        parts = (array[row : row + rows].copy("K").tobytes() for row in range(0, len(array), rows))
        append_external(stored, parts, self.folder / _WEIGHTS)
        return ir.serde.deserialize_tensor(stored, self.folder)

    def transposed(self, tensor: ir.TensorProtocol, order: tuple[int, ...]) -> ir.TensorProtocol:
        """A stored tensor is transposed once, however often a job plans again."""
        if not isinstance(tensor, ir.ExternalTensor):
            return self.store(tensor.numpy().transpose(order))
        key = tensor.location, tensor.offset, tensor.shape.numpy(), order
        if key not in self._transposes:
            stored = self.store(map_tensor(tensor).transpose(order))
            self._transposes[key] = ir.serde.serialize_tensor(stored)
        return ir.serde.deserialize_tensor(copy.copy(self._transposes[key]), self.folder)

    def hollow_weights(self, proto: onnx.ModelProto) -> None:
        """For a model that will not run: its large weights become zeros, which take no room."""
        for tensor in filter(self.can_be_hollow, protos.all_tensors(proto)):
            self.hollow(tensor)

    @staticmethod
    def can_be_hollow(tensor: onnx.TensorProto) -> bool:
        return data_bytes(tensor) > _MATRIX_BYTES and tensor.data_type not in _MEANINGFUL

    def hollow(self, tensor: onnx.TensorProto) -> None:
        with (self.folder / _ZEROS).open("ab") as file:
            file.truncate(max(file.tell(), data_bytes(tensor)))
        _point_to(tensor, _ZEROS, 0, data_bytes(tensor))

    def is_hollow(self, tensor: onnx.TensorProto) -> bool:
        return external_path(tensor, self.folder) == self.folder / _ZEROS

    def deserialize(self, proto: onnx.ModelProto) -> ir.Model:
        model = ir.serde.deserialize_model(map_types.disguised(proto))
        for graph in (model.graph, *(function.graph for function in model.functions.values())):
            ir.external_data.set_base_dir(graph, self.folder)
        return model

    def serialize(self, model: ir.Model) -> onnx.ModelProto:
        """Also moves the model's new weights here."""
        for value in model.graph.initializers.values():
            tensor = value.const_value
            if tensor is not None and not isinstance(tensor, ir.ExternalTensor):
                self.adopt(stored := ir.serde.serialize_tensor(tensor))
                value.const_value = ir.serde.deserialize_tensor(stored, self.folder)
        map_types.reveal(proto := ir.serde.serialize_model(model))
        return proto

    def write(self, proto: onnx.ModelProto) -> Path:
        for tensor in protos.all_tensors(proto):
            self.adopt(tensor)
        path = self.new_path()
        path.write_bytes(proto.SerializeToString())
        return path

    def new_path(self, suffix: str = ".onnx") -> Path:
        return self.folder / f"{next(self._numbers)}{suffix}"

    def tidy(self, error: Exception) -> str:
        """ORT's message, without its status code, its source lines and our scratch files.

        It raises if this folder is full, which must not be taken for a fault of the model.
        """
        if cause := _lack_of_room(str(error)):
            raise _no_room(self.folder.parent, cause) from None
        text = re.sub(r"^\[ONNXRuntimeError\] : \d+ : \w+ : ", "", str(error))
        text = re.sub(rf"Load model from {re.escape(str(self.folder))}\S* failed:", "", text)
        text = re.sub(r"/onnxruntime_src/\S+ .*?\)(?: const)? (?:\[with .*?\] )?", "", text)
        return " ".join(text.replace(f"{self.folder}/", "").split())


@contextmanager
def temporary_workspace() -> Iterator[Workspace]:
    """It names the cause if the job in it runs out of room or of memory."""
    workspace = None
    try:
        with temporary_folder("onnxweave-") as folder:
            yield (workspace := Workspace(folder))
    except MemoryError as error:
        raise OutOfMemory(
            f"the job ran out of memory ({str(error) or 'no size is known'}): give smaller sizes"
            f" with {option('dim')} or {option('shape')}, or more memory"
        ) from None
    except OSError as error:
        if workspace is None:
            raise Error(f"cannot make a temporary folder: {error.strerror}. {_ADVICE}") from None
        if error.errno in _NO_ROOM:
            raise _no_room(workspace.folder.parent, str(error.strerror)) from None
        raise


def _lack_of_room(message: str) -> str | None:
    if "Protobuf serialization failed" in message:  # All that ORT says of a write that failed.
        return "ONNX Runtime could not write a file"
    return next((os.strerror(code) for code in _NO_ROOM if f"[Errno {code}]" in message), None)


def _no_room(folder: Path, cause: str) -> Error:
    return Error(f"the temporary folder {folder} is full: {cause}. {_ADVICE}")


def data_bytes(tensor: onnx.TensorProto) -> int:
    if tensor.data_type == onnx.TensorProto.STRING:
        return 0  # They stay in the graph: external data has no form for them.
    return (math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth + 7) // 8


def weight_bytes(model: onnx.ModelProto) -> int:
    return sum(map(data_bytes, protos.all_tensors(model)))


def external_path(tensor: onnx.TensorProto, folder: Path) -> Path:
    location = {entry.key: entry.value for entry in tensor.external_data}.get("location", "")
    return folder / location.replace("\\", "/")


def read_external(tensor: onnx.TensorProto, folder: Path) -> Iterator[bytes]:
    path, left = external_path(tensor, folder), data_bytes(tensor)
    with path.open("rb") as file:
        file.seek(ExternalDataInfo(tensor).offset or 0)
        while left and (chunk := file.read(min(left, _CHUNK_BYTES))):
            left -= len(chunk)
            yield chunk


def append_external(tensor: onnx.TensorProto, chunks: Iterable[bytes], path: Path) -> None:
    with _APPENDING, path.open("ab") as file:
        file.write(bytes(-file.tell() % 4096))  # ORT maps a tensor only from the start of a page.
        offset = file.tell()
        file.writelines(chunks)
        _point_to(tensor, path.name, offset, file.tell() - offset)


def _point_to(tensor: onnx.TensorProto, location: str, offset: int, length: int) -> None:
    _clear_data(tensor)
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": offset, "length": length}.items():
        tensor.external_data.add(key=key, value=str(value))


def make_inline(tensor: onnx.TensorProto, chunks: Iterable[bytes]) -> None:
    data = b"".join(chunks)
    _clear_data(tensor)
    tensor.raw_data = data


def _clear_data(tensor: onnx.TensorProto) -> None:
    for field, _ in tensor.ListFields():
        if field.name.endswith("_data") or field.name == "data_location":
            tensor.ClearField(field.name)
