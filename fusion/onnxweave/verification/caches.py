"""A decoder's caches, as the model itself fills them.

Random keys leave a trained model without the first token that its heads rest on. SmolLM2's logits
then move by 4% between fp16 and fp32, and by under 0.1% with keys of its own.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def own_caches(pasts: Mapping[str, Array], results: Mapping[str, Any]) -> dict[str, Array]:
    """For each past of a prompt, the filled rows of the result that has the likest name."""
    found = {}
    for name, past in pasts.items():
        alike = [n for n, result in results.items() if getattr(result, "ndim", 0) == past.ndim]
        best = max(alike, key=functools.partial(_shared_ending, name), default="")
        if _shared_ending(name, best) and np.isfinite(present := results[best]).all():
            is_filled = present.any((*range(past.ndim - 2), -1))
            if is_filled.any():
                found[name] = present[..., is_filled, :].astype(past.dtype)
    return found


def _shared_ending(first: str, second: str) -> int:
    pairs = zip(reversed(first), reversed(second), strict=False)
    return sum(1 for _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))


def stretched(cache: Array, shape: Sequence[int]) -> Array:
    """Cut or repeated along each axis. The first position is never repeated."""
    for axis, (old, new) in enumerate(zip(cache.shape, shape, strict=True)):
        first = int(axis == len(shape) - 2 and old > 1)
        if old != new:
            places = np.maximum(np.arange(new) - first, 0) % (old - first) + first
            places[:first] = 0
            cache = cache.take(places, axis)
    return cache
