"""Each input of a model as one array, whatever its type, and that array as ORT takes it.

A sequence is its tensors stacked, an optional is what it holds, and a map is its values.
"""

from __future__ import annotations

import copy
import functools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import helper

from onnxweave.analysis.ranks import implied_rank, likely_rank
from onnxweave.model.map_types import declared_type

_ITEMS = 3  # Of a sequence, and of a map whose keys the model does not list.
_USUAL_RANK = 2
# What exporters write for an axis that has no name. Two of them need not be equal.
_PLACEHOLDER = re.compile(r"\W*|None|null|unk|unknown|-1", re.IGNORECASE)
_BATCH = re.compile(r"(\b|_)(batch|bsz|bs\b)", re.IGNORECASE)


@dataclass(frozen=True)
class Input:
    value: ir.Value
    dtype: ir.DataType
    dims: tuple[int | str, ...]  # A fixed size, or else a name, which may be empty.
    lists: int = 0  # How many of the first axes stand for sequences.
    has_rank: bool = True  # Whether the model declares it.

    @classmethod
    def of(cls, value: ir.Value, rank: int | None = None) -> Input | None:
        """`rank` is for one that declares none. None if no array can stand for the input."""
        kind, lists = declared_type(value), 0
        while (field := kind.WhichOneof("value")) in ("optional_type", "sequence_type"):
            kind, lists = getattr(kind, field).elem_type, lists + (field == "sequence_type")
        if field == "map_type" and (dtype := kind.map_type.value_type.tensor_type.elem_type):
            readers = [ir.serde.serialize_node(node) for node, _ in value.uses()]
            count = len(_keys(kind.map_type.key_type, readers))
            return cls(value, ir.DataType(dtype), (*[""] * lists, count), lists)
        if not (dtype := kind.tensor_type.elem_type):
            return None
        if kind.tensor_type.HasField("shape"):
            dims = map(_dimension, kind.tensor_type.shape.dim)
            return cls(value, ir.DataType(dtype), (*[""] * lists, *dims), lists)
        guesses = implied_rank(value), likely_rank(value), _USUAL_RANK
        rank = lists + next(r for r in guesses if r is not None) if rank is None else rank
        return cls(value, ir.DataType(dtype), ("",) * rank, lists, has_rank=False)

    @property
    def name(self) -> str:
        return str(self.value.name)

    @property
    def type_name(self) -> str:
        """NumPy's."""
        return "str" if self.dtype == ir.DataType.STRING else self.dtype.numpy().name

    @property
    def is_tensor(self) -> bool:
        return isinstance(self.value.type, ir.TensorType)

    @property
    def dynamic_axes(self) -> list[int]:
        return [axis for axis, dim in enumerate(self.dims) if isinstance(dim, str)]

    @property
    def labels(self) -> list[str]:
        return [dim if isinstance(dim, str) else "" for dim in self.dims]

    def shared_label(self, axis: int) -> str:
        """Empty unless other axes of that name are meant to have the same size."""
        return "" if _PLACEHOLDER.fullmatch(label := self.labels[axis]) else label

    def is_batch(self, axis: int) -> bool:
        is_usual = axis == self._batch_axis and len(self.dims) > axis + 1
        return is_usual or bool(_BATCH.search(self.labels[axis]))

    @functools.cached_property
    def _batch_axis(self) -> int:
        """A recurrent operator takes the steps first, and the directions in its states."""
        is_second = any(
            node.op_type in ("GRU", "LSTM", "RNN") and not node.attributes.get_int("layout")
            for node, position in self.value.uses()
            if position in (0, 5, 6)
        )
        return self.lists + is_second

    def default(self, axis: int, length: int) -> int:
        return _ITEMS if axis < self.lists else 1 if self.is_batch(axis) else length


def python_obstacle(graph: ir.Graph, fed: Sequence[Input]) -> str:
    """Why the model cannot be run from Python, if that is so. It takes NumPy's own real types."""

    def is_plain(dtype: ir.DataType) -> bool:  # A run widens bf16.
        own = dtype.numpy()
        return dtype == ir.DataType.BFLOAT16 or (own.isbuiltin == 1 and own.kind != "c")

    plain = {each.value for each in fed if is_plain(each.dtype)}
    for value in graph.inputs:
        if not (value in plain or value.is_initializer()):
            return f"ONNX Runtime takes no array for the type of input {value.name!r}"
    for value in graph.outputs:
        if value.dtype and not (is_plain(value.dtype) or value.dtype == ir.DataType.FLOAT8E4M3FN):
            return f"ONNX Runtime gives no array for the type of output {value.name!r}"
    return ""


def is_ragged(array: NDArray[Any]) -> bool:
    """A sequence of unequal tensors is a vector of them."""
    return array.shape[:1] > (0,) and isinstance(array[0], np.ndarray) and array.ndim == 1


def feeder(graph: onnx.GraphProto) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
    """Turns arrays into the lists and dicts that `graph` takes. Other things stay as they are."""

    def taken(item: Any, kind: onnx.TypeProto, name: str) -> Any:
        match kind.WhichOneof("value") if isinstance(item, np.ndarray) else None:
            case "optional_type":
                return taken(item, kind.optional_type.elem_type, name)
            case "sequence_type":
                inner = kind.sequence_type.elem_type
                items = (item[n] if is_ragged(item) else item[n, ...] for n in range(len(item)))
                return [taken(each, inner, name) for each in items]
            case "map_type":
                keys = _keys(kind.map_type.key_type, readers[name])
                return dict(zip(keys, item.tolist(), strict=False))
        return item

    kinds = {v.name: copy.copy(v.type) for v in graph.input if not v.type.HasField("tensor_type")}
    readers = {name: [copy.copy(n) for n in graph.node if name in n.input] for name in kinds}
    return lambda feeds: {
        name: taken(item, kinds[name], name) if name in kinds else item
        for name, item in feeds.items()
    }


def _dimension(dim: onnx.TensorShapeProto.Dimension) -> int | str:
    return dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param


def _keys(key_type: int, readers: Sequence[onnx.NodeProto]) -> list[int] | list[str]:
    lists = (a for node in readers for a in node.attribute if a.name.endswith("_vocabulary"))
    keys = next(map(helper.get_attribute_value, lists), None) or [*range(_ITEMS)]
    if key_type != onnx.TensorProto.STRING:
        return keys
    return [key.decode() if isinstance(key, bytes) else str(key) for key in keys]
