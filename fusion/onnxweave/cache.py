"""A disk cache of compiler output, keyed by content. Losing it, or any entry, costs only time."""

from __future__ import annotations

import contextlib
import hashlib
import os
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from weakref import WeakValueDictionary

_CHECKSUM_BYTES = hashlib.sha256().digest_size

_turns = WeakValueDictionary[Path, threading.Lock]()


def cached(kind: str, key: Iterable[str], build: Callable[[], bytes]) -> bytes:
    """The result of `build`. `key` must hold all that it depends on, tool versions included."""
    path = _folder() / kind / hashlib.sha256(repr(tuple(key)).encode()).hexdigest()
    with _turns.setdefault(path, threading.Lock()):  # Two threads do not build the same thing.
        return _read_or_built(path, build)


def _read_or_built(path: Path, build: Callable[[], bytes]) -> bytes:
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        checksum, data = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if hashlib.sha256(data).digest() == checksum:
            return data
    data = build()
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:  # A full disk keeps no part.
            (staged := Path(folder, path.name)).write_bytes(hashlib.sha256(data).digest() + data)
            staged.replace(path)
    return data


def _folder() -> Path:
    if chosen := os.environ.get("ONNXWEAVE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "onnxweave"
