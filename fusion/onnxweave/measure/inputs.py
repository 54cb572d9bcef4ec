"""Inputs for timing. They reach the GPU process as a file, read once for many experiments."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from onnxweave.cuda.stream import Array
from onnxweave.model.workspace import Workspace

_MOST_SETS = 8
_MOST_BYTES = 256 << 20  # Of all sets. That is more than any GPU's L2 cache.
_LEAST_SHUFFLED = 64  # Fewer numbers may be settings, such as the speed of a voice.


def store(inputs: Mapping[str, Array], workspace: Workspace) -> Path:
    path = workspace.new_path(".pickle")
    path.write_bytes(pickle.dumps(dict(inputs)))
    return path


def rotation(path: Path, most: int) -> list[dict[str, Array]]:
    """The stored inputs, then random ones like them, so that no run finds its data cached.

    Floats are shuffled, which keeps them within what the operators accept. Indices stay.
    """
    first: dict[str, Array] = pickle.loads(path.read_bytes())
    rng = np.random.default_rng(0)
    count = min(most, _MOST_SETS, 1 + _MOST_BYTES // (sum(a.nbytes for a in first.values()) or 1))
    return [first, *({n: _shuffled(a, rng) for n, a in first.items()} for _ in range(count - 1))]


def _shuffled(array: Array, rng: np.random.Generator) -> Array:
    if "float" not in array.dtype.name or array.size < _LEAST_SHUFFLED:
        return array
    return np.asarray(rng.permutation(array.ravel())).reshape(array.shape)
