"""The rows of GroupQueryAttention's presents that are filled. ORT leaves the rest undefined."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from onnxweave.runtime.format import DOMAIN

_PASTS, _LAST_POSITIONS = (3, 4), 5  # Among its inputs.


@dataclass(frozen=True)
class Present:
    """Its fields are the names of values, and the window of a cache that slides, or 0."""

    past: str
    last_positions: str
    window: int

    def clear_unused(self, cache: NDArray[Any], last_positions: NDArray[Any]) -> None:
        rows = filled_rows(last_positions.ravel().astype(np.int64) + 1, cache.shape[2], self.window)
        for sequence, count in zip(cache, rows, strict=False):
            sequence[:, max(count, 0) :] = 0


def filled_rows(tokens: Any, capacity: int, window: int) -> Any:
    """A cache that slides drops its rows beyond the window, and one more, whenever it is full."""
    if not window:
        return tokens
    dropped = max(capacity - window + 1, 1)
    return tokens - dropped * -(-np.maximum(tokens - capacity, 0) // dropped)


def presents_of(model: onnx.ModelProto) -> dict[int, Present]:
    """By their places among the outputs, also where a fused call has the operator."""
    functions = {(f.domain, f.name): f for f in model.functions if f.domain == DOMAIN}
    found: dict[str, Present] = {}
    for node in model.graph.node:
        if function := functions.get((node.domain, node.op_type)):
            pairs = zip(
                (*function.input, *function.output), (*node.input, *node.output), strict=False
            )
            outer = dict(pairs)
            found.update(item for inner in function.node for item in _presents(inner, outer))
        elif node.op_type in ("Cast", "Identity") and node.input[0] in found:
            found[node.output[0]] = found[node.input[0]]
        else:
            found.update(_presents(node, {name: name for name in (*node.input, *node.output)}))
    return {n: found[v.name] for n, v in enumerate(model.graph.output) if v.name in found}


def _presents(node: onnx.NodeProto, names: Mapping[str, str]) -> Iterator[tuple[str, Present]]:
    if node.op_type != "GroupQueryAttention" or len(node.input) <= _LAST_POSITIONS:
        return
    settings = {attribute.name: attribute.i for attribute in node.attribute}
    window = settings.get("local_window_size", 0) * settings.get("sliding_window_cache", 0)
    if last := names.get(node.input[_LAST_POSITIONS]):
        for place, result in zip(_PASTS, node.output[1:], strict=False):
            if name := names.get(result):
                yield name, Present(names.get(node.input[place], ""), last, window)
