"""Whether a fault changes a result. It shares no samples and no comparison with verification."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx

import onnxweave
from onnxweave.runtime.ort import ort

_TRIALS = 150
_SIZES = (1, 1, 2, 3, 4, 5, 8, 12, 16, 31, 64, 77, 130, 300, 2500)
_SCALES = (0.01, 1, 1, 1, 4, 30, 1000)
_MOST_ELEMENTS = 20_000


class Oracle:
    """Holds many inputs of many sizes and scales, with what the sound model gives for them."""

    def __init__(self, sound: Path) -> None:
        session, model = _session(sound), onnx.load(sound)
        self._known = []
        for feeds in _inputs(model):
            with suppress(Exception):  # ORT's errors share no narrower base.
                self._known.append((feeds, session.run(None, feeds)))
        assert self._known, "the model runs on none of the inputs"

    def is_changed(self, faulty: Path) -> bool:
        try:
            session = _session(faulty)
            return any(
                _differs(ours, theirs)
                for feeds, results in self._known
                for ours, theirs in zip(session.run(None, feeds), results, strict=True)
            )
        except Exception:
            return True


def _session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxweave.session(path, "emulator", sess_options=options)


def _differs(ours: Any, theirs: Any) -> bool:
    """By more than an element's tolerance, beside its own size and the median one."""
    if ours.shape != theirs.shape or theirs.dtype.kind != "f":
        return not np.array_equal(ours, theirs)
    limit = 5e-2 if theirs.dtype == np.float16 else 1e-3
    sizes = np.abs(theirs[np.isfinite(theirs)], dtype=np.float64)
    floor = limit * max(float(np.median(sizes)) if sizes.size else 0, 1e-2)
    return not np.allclose(ours.astype(float), theirs.astype(float), limit, floor, equal_nan=True)


def _inputs(model: onnx.ModelProto) -> Iterator[dict[str, Any]]:
    rng = np.random.default_rng(2718)
    weights = {tensor.name for tensor in model.graph.initializer}
    for trial in range(_TRIALS):
        sizes: dict[str, int] = {}
        feeds = {}
        for value in (v for v in model.graph.input if v.name not in weights or trial % 2):
            kind, shape = value.type.tensor_type, []
            for axis, dim in enumerate(kind.shape.dim):
                size = sizes.setdefault(dim.dim_param or str(axis), int(rng.choice(_SIZES)))
                is_fixed = dim.HasField("dim_value") and dim.dim_value >= 0
                shape.append(dim.dim_value if is_fixed else 1 if rng.random() < 0.1 else size)
            if np.prod(shape) > _MOST_ELEMENTS or (np.prod(shape) > 2600 and max(shape[:-1]) > 130):
                break
            feeds[value.name] = _values(kind.elem_type, shape, rng)
        else:
            yield feeds


def _values(elem_type: int, shape: list[int], rng: np.random.Generator) -> Any:
    dtype = onnx.helper.tensor_dtype_to_np_dtype(elem_type)
    if dtype.kind == "b":
        return np.asarray(rng.random(shape) < rng.choice([0, 0.2, 0.8, 1]))
    values = rng.standard_normal(shape) * rng.choice(_SCALES)
    values = np.abs(values) if rng.random() < 0.2 or dtype.kind == "u" else values
    return np.asarray(np.round(values) if rng.random() < 0.2 else values).astype(dtype)
