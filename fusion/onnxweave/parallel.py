"""Threads for the work that lets go of the GIL: NVRTC, ptxas, LLVM, ORT and the emulator."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_MOST_THREADS = 8  # More would only wait for the GIL.


def in_parallel(
    work: Callable[[_Item], _Result], items: Iterable[_Item], is_allowed: bool = True
) -> Iterator[_Result]:
    """As `map`. Once it has raised or is closed, no thread is at work."""
    cores, items = len(os.sched_getaffinity(0)), list(items)
    if not is_allowed or cores == 1 or len(items) < 2:
        yield from map(work, items)
        return
    # With one more, the cores stay busy while a thread waits for a lock.
    with ThreadPoolExecutor(min(cores + 1, _MOST_THREADS)) as pool:
        yield from pool.map(work, items)
