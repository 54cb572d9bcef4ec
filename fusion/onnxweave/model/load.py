"""Reading a model file, and naming what is wrong with one that is not."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path, PureWindowsPath

import onnx
from google.protobuf.message import DecodeError
from onnx.external_data_helper import ExternalDataInfo

from onnxweave.errors import InvalidInput
from onnxweave.layout import model_file
from onnxweave.model import limits, protos
from onnxweave.model.normalise import normalise
from onnxweave.model.sparse import check_sparse, make_dense
from onnxweave.model.value_limits import check_constants
from onnxweave.model.workspace import Workspace, data_bytes, external_path

PROTOBUF_LIMIT = 2**31 - 1

# What people give by mistake: where its signature is, the signature, and what to say.
_OTHER_FORMATS = (
    (0, b"version https://git-lfs", "a Git LFS pointer: fetch the model with `git lfs pull`"),
    (0, b"<!doctype html", "a web page: download the raw file, not the page about it"),
    (0, b"<html", "a web page: download the raw file, not the page about it"),
    (0, b"pk\x03\x04", "a zip archive or a PyTorch checkpoint: unpack it, or export it to ONNX"),
    (0, b"\x1f\x8b", "compressed with gzip: unpack it"),
    (0, b"\x80\x02", "a PyTorch checkpoint or another pickle: export it to ONNX"),
    (0, b"gguf", "a GGUF file: export the model to ONNX"),
    (0, b"\x89hdf", "an HDF5 or Keras file: export the model to ONNX"),
    (4, b"ortm", "in ONNX Runtime's .ort format: give the .onnx file that it was made from"),
    (4, b"tfl3", "a TensorFlow Lite file: export the model to ONNX"),
    (7, b'\x00{"', "a safetensors file, which has only weights: export the model to ONNX"),
)


@dataclass(frozen=True)
class Loaded:
    """A model, and the files that its external data came from."""

    proto: onnx.ModelProto
    data_files: frozenset[Path]


def read_outline(path: Path, max_nodes: int | None) -> onnx.ModelProto:
    """The model as it is stored, which may lack the data of its tensors."""
    return _read(path, max_nodes, is_outline=True).proto


def load(path: Path, workspace: Workspace, hollow: bool = False) -> Loaded:
    """With `hollow`, large weights are not copied, and become zeros."""
    loaded = _read(path := model_file(path))
    with _naming_damage(path):
        if hollow:
            workspace.hollow_weights(loaded.proto)
        for tensor in protos.stored_tensors(loaded.proto):
            if not (hollow and workspace.is_hollow(tensor)):
                workspace.adopt(tensor, path.parent)
        make_dense(loaded.proto, workspace, hollow)
    # A message keeps the memory of cleared fields for as long as it lives.
    loaded = replace(loaded, proto=onnx.load_model_from_string(loaded.proto.SerializeToString()))
    check_constants(normalise(loaded.proto, workspace).graph)
    return loaded


def _read(path: Path, max_nodes: int | None = None, is_outline: bool = False) -> Loaded:
    proto = parse_model(path)
    limits.check_tensors(proto, path, PROTOBUF_LIMIT if is_outline else path.stat().st_size)
    check_sparse(proto, path)
    external = (
        t for t in protos.stored_tensors(proto) if t.data_location == onnx.TensorProto.EXTERNAL
    )
    with _naming_damage(path):
        limits.check_nodes(proto, path, max_nodes)
        return Loaded(proto, frozenset(_data_file(tensor, path) for tensor in external))


@contextmanager
def _naming_damage(path: Path) -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, onnx.checker.ValidationError) as error:
        raise InvalidInput(f"{path} has a damaged tensor: {error}") from None


def parse_model(path: Path) -> onnx.ModelProto:
    try:
        with path.open("rb") as file:
            head = file.read(256)
        fits = path.stat().st_size <= PROTOBUF_LIMIT
        proto = onnx.ModelProto.FromString(path.read_bytes()) if fits else None
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except DecodeError as error:
        if "depth" in str(error).lower():
            raise InvalidInput(f"{path} nests subgraphs deeper than protobuf can read") from None
        proto = None
    if proto is not None and proto.ir_version and proto.graph.output and proto.opset_import:
        return proto
    raise InvalidInput(f"{path} {_diagnosis(head, proto, fits)}")


def _diagnosis(head: bytes, proto: onnx.ModelProto | None, fits: bool) -> str:
    if not head:
        return "is empty"
    text = head.removeprefix(b"\xef\xbb\xbf").lstrip().lower()
    for offset, signature, what in _OTHER_FORMATS:
        if (head.lower() if offset else text).startswith(signature, offset):
            return f"is not an ONNX model. It is {what}"
    if head[:1] != b"\x08":  # Every writer begins with field 1, the IR version.
        return "is not an ONNX model"
    if not fits:
        return "is over 2 GB, the limit of an ONNX file: save the model with external data"
    if proto is not None and proto.opset_import and proto.HasField("graph"):
        return "has no outputs"
    return "is truncated or damaged: it begins like an ONNX model but cannot be read to its end"


def _data_file(tensor: onnx.TensorProto, model: Path) -> Path:
    info = ExternalDataInfo(tensor)
    location = PureWindowsPath(info.location)  # This understands both kinds of slash.
    if location.anchor or ".." in location.parts or not location.parts:
        raise InvalidInput(f"{model} names external data outside its folder: {info.location!r}")
    path = external_path(tensor, model.parent)
    if not path.is_file():
        raise InvalidInput(
            f"{model} needs its external data file {info.location!r}, which is missing"
        )
    if not 0 <= (info.offset or 0) <= path.stat().st_size - data_bytes(tensor):
        raise InvalidInput(f"the external data file {info.location!r} of {model} is truncated")
    return path
