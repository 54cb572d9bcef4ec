"""The limits on a model's size, which are checked before any memory or time is spent on it.

A small file can ask for a great deal, so most are multiples of what the model brings with it.
docs/reference/models.md states them.
"""

from __future__ import annotations

import math
import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import onnx

from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.model import protos
from onnxweave.model.functions import inlined_extent, stored_extent

MOST_NODES = 1_000_000
MOST_INPUT_ELEMENTS = 2**31

_MOST_COPIED_BYTES = 1 << 30
_FREE_DENSE, _DENSE_FOR_EACH_STORED = 2**26, 1024
_MOST_IN_A_BYTE = 4  # Elements.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_nodes(model: onnx.ModelProto, path: Path, most: int | None = None) -> None:
    """`most` is a caller's own limit."""
    if model.functions:
        stored, inlined = stored_extent(model), inlined_extent(model)
        count, copied = max(stored.nodes, inlined.nodes), inlined.bytes - stored.bytes
    else:
        count, copied = sum(len(graph.node) for graph in protos.all_graphs(model)), 0
    when = " once its functions are written out" * bool(model.functions)
    if most is not None and count > most:
        raise InvalidInput(f"{path} has {count} nodes{when}, over the limit of {most}")
    if count > MOST_NODES:
        raise Unsupported(f"{path} has {count:,} nodes{when}, over the limit of {MOST_NODES:,}")
    if copied > _MOST_COPIED_BYTES:
        raise Unsupported(
            f"{path} grows by {gigabytes(copied)}{when}, over the limit of"
            f" {gigabytes(_MOST_COPIED_BYTES)}: pass their large constants as inputs"
        )


def check_tensors(model: onnx.ModelProto, path: Path, file_bytes: int) -> None:
    """It reads no tensor's data. `file_bytes` bounds what the model's own file can hold."""
    room = file_bytes * _MOST_IN_A_BYTE
    for tensor in protos.stored_tensors(model):
        room -= 0 if tensor.data_location == tensor.EXTERNAL else math.prod(tensor.dims)
        if room < 0 or min(tensor.dims, default=0) < 0:
            raise InvalidInput(
                f"{path} has a damaged tensor: {tensor.name!r} has the shape {list(tensor.dims)},"
                " and not the data for it"
            )
    sparse = list(protos.sparse_tensors(model))
    values = sum(math.prod(tensor.values.dims) for tensor in sparse)
    limit = max(_FREE_DENSE, _DENSE_FOR_EACH_STORED * values)
    if (count := sum(span(tensor.dims) for tensor in sparse)) > limit:
        largest = max(sparse, key=lambda tensor: span(tensor.dims))
        raise Unsupported(
            f"the sparse tensors of {path} have {count:,} elements when dense, over the limit of"
            f" {limit:,}. The largest is {largest.values.name!r}, of shape {list(largest.dims)}"
        )


def check_declared_inputs(model: onnx.ModelProto) -> None:
    weights = {tensor.name for tensor in model.graph.initializer}
    for value in model.graph.input:
        shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        if value.name not in weights and span(shape) > MOST_INPUT_ELEMENTS:
            raise Unsupported(
                f"input {value.name!r} is declared with {span(shape):,} elements, over the limit"
                f" of {MOST_INPUT_ELEMENTS:,}: export the model with smaller or dynamic sizes"
            )


def span(shape: Iterable[int]) -> int:
    """The elements of a tensor, if each empty axis had one. Its other axes must fit even so."""
    return math.prod(max(size, 1) for size in shape)


def memory_bytes() -> int:
    """The most that this process can get, by the machine, its container and its own limits."""
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    sizes += (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    for path in _CGROUP_LIMITS:
        with suppress(OSError, ValueError):  # No limit is spelled "max".
            sizes.append(int(Path(path).read_text()))
    return min(size for size in sizes if size > 0)


def gigabytes(count: int) -> str:
    return f"{min(count, 10**30) / 1e9:,.1f} GB"
