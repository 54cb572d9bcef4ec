"""What a priority needs from the driver: a flag that kernels can read, and a stream.

A flag lies in pinned host memory, so that setting it is a plain store. A write through a stream
could queue behind the very stream that waits for it. Nothing here is ever freed, because queued
launches and captured graphs may outlive a session.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_bool, c_int, c_size_t, c_uint32, c_void_p
from typing import Any

from onnxweave.cuda.driver import call
from onnxweave.errors import Error
from onnxweave.runtime.library import library_path

RUN = 0
LEAVE = 0xFFFFFFFF  # All blocks leave, and the stream waits.
LEAVE_WITHOUT_WAITING = 0x7FFFFFFF  # All blocks leave, and the finishing launch does the work.

_PORTABLE_AND_MAPPED = 3
_NON_BLOCKING = 1
_MULTIPROCESSOR_COUNT = 16
_Words = c_uint32 * 2  # The value, and its age for fusion/runtime/lease.c.


class Flag:
    """With unified addressing, `address` is the same on the host and on every GPU."""

    def __init__(self, address: int) -> None:
        self.address, self._words = address, _Words.from_address(address)
        self.set(RUN)

    @property
    def value(self) -> int:
        return int(self._words[0])

    def set(self, value: int) -> None:
        self._words[1] = 0
        self._words[0] = value

    def lease(self) -> Flag:
        """From now on it falls by itself a second after it was last set."""
        lease = ctypes.CDLL(str(library_path())).onnxweave_lease_flag
        lease.restype = c_bool
        if not lease(c_void_p(self.address)):
            raise Error("cannot start the thread that watches preemption flags")
        return self


class Card:
    """One device of `driver`, which has the driver API's functions."""

    def __init__(self, driver: Any, ordinal: int = 0) -> None:
        self._driver, self._context = driver, c_void_p()
        device, count = c_int(), c_int()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", byref(device), ordinal)
        self._call("cuDeviceGetAttribute", byref(count), _MULTIPROCESSOR_COUNT, device)
        self._call("cuDevicePrimaryCtxRetain", byref(self._context), device)
        self.multiprocessors = count.value

    def new_flag(self) -> Flag:
        memory, size = c_void_p(), c_size_t(ctypes.sizeof(_Words))
        with self._current():
            self._call("cuMemHostAlloc", byref(memory), size, _PORTABLE_AND_MAPPED)
        return Flag(memory.value or 0)

    def new_stream(self, urgency: int) -> int:
        """0 is an ordinary stream's urgency. The driver clamps one that is beyond the GPU's."""
        stream = c_void_p()
        with self._current():
            self._call("cuStreamCreateWithPriority", byref(stream), _NON_BLOCKING, -urgency)
        return stream.value or 0

    @contextmanager
    def _current(self) -> Iterator[None]:
        self._call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            self._call("cuCtxPopCurrent_v2", byref(c_void_p()))

    def _call(self, name: str, *arguments: object) -> None:
        call(self._driver, name, *arguments)
