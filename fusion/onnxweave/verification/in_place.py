"""Runs a call with each present in its past's buffer, as onnxruntime-genai binds them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxweave.model.workspace import Workspace
from onnxweave.runtime.ort import ort
from onnxweave.verification.presents import presents_of
from onnxweave.verification.runner import Device, open_session, ort_failures
from onnxweave.verification.samples import Feeds


class InPlace:
    """For an isolated call. Buffers are bound by address, so bf16 needs no casts around it."""

    def __init__(self, model: onnx.ModelProto, workspace: Workspace, device: Device) -> None:
        self._model, self._workspace, self._device = model, workspace, device
        self._presents = presents_of(model)
        self._session: ort.InferenceSession | None = None

    def takes(self, feeds: Feeds, expected: Sequence[Any]) -> bool:
        shares = (feeds[p.past].shape == expected[n].shape for n, p in self._presents.items())
        return bool(self._presents) and all(shares)

    def run(self, feeds: Feeds, expected: Sequence[Any]) -> list[Any]:
        """Of `expected`, only the shapes and the types count."""
        graph, types = self._model.graph, _types(self._model)
        buffers = {name: np.array(array, types[name].numpy()) for name, array in feeds.items()}
        for number, value in enumerate(graph.output):
            present = self._presents.get(number)
            fresh = np.empty(expected[number].shape, types[value.name].numpy())
            buffers[value.name] = buffers[present.past] if present else fresh
        with ort_failures(self._workspace, self._device):
            if self._session is None:
                self._session = open_session(self._workspace.write(self._model), self._device)
            binding = self._session.io_binding()
            for name, array in buffers.items():
                bind = binding.bind_input if name in feeds else binding.bind_output
                bind(name, "cpu", 0, int(types[name]), array.shape, array.ctypes.data)
            self._session.run_with_iobinding(binding)
        results = [
            buffers[v.name].astype(e.dtype) for v, e in zip(graph.output, expected, strict=True)
        ]
        for number, present in self._presents.items():
            present.clear_unused(results[number], feeds[present.last_positions])
        return results


def _types(model: onnx.ModelProto) -> dict[str, ir.DataType]:
    values = (*model.graph.input, *model.graph.output)
    return {value.name: ir.DataType(value.type.tensor_type.elem_type) for value in values}
