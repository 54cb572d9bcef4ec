"""Applies the policy to the flags of the sessions that share one GPU."""

from __future__ import annotations

import atexit
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from weakref import WeakKeyDictionary

from onnxweave.runtime.flags import LEAVE, LEAVE_WITHOUT_WAITING, RUN, Flag
from onnxweave.runtime.policy import SLICE, Client, Policy, Run


class Scheduler:
    """With a `clock` of the caller's, the caller also calls `tick`."""

    def __init__(self, clock: Callable[[], float] | None = None) -> None:
        self._clock, self._policy = clock or time.monotonic, Policy()
        self._flags: WeakKeyDictionary[Client, Flag] = WeakKeyDictionary()
        lock = threading.Lock()
        self._changed, self._contended = threading.Condition(lock), threading.Condition(lock)
        self._is_closed, self._process = False, os.getpid()
        self._loaders = 0
        atexit.register(self.close)
        if clock is None:
            threading.Thread(target=self._keep_time, name="onnxweave", daemon=True).start()

    def enrol(self, client: Client, flag: Flag) -> None:
        with self._changed:
            self._flags[client] = flag

    @contextmanager
    def running(self, client: Client) -> Iterator[None]:
        """Waits for the session's turn first, which holds back its short kernels and ORT's too."""
        run, succeeded = Run(client), False
        try:
            self.begin(run)
            with self._changed:
                self._changed.wait_for(lambda: client.flag != LEAVE or self._is_closed)
            yield
            succeeded = True
        finally:
            self.end(run, succeeded)

    @contextmanager
    def loading(self) -> Iterator[None]:
        """No stream waits meanwhile, since opening a session may wait for all of them."""
        try:
            self._count_loaders(1)
            yield
        finally:
            self._count_loaders(-1)

    def begin(self, run: Run) -> None:
        with self._changed:
            self._policy.begin(run, self._clock())
            self._publish(run.client)
            if self._is_contended():
                self._contended.notify()

    def end(self, run: Run, succeeded: bool) -> None:
        """Does nothing for a run that is not under way."""
        with self._changed:
            if run in self._policy.runs:
                self._policy.end(run, self._clock(), succeeded)
                self._publish(run.client)

    def tick(self) -> None:
        with self._changed:
            self._policy.advance(self._clock())
            self._publish()

    def close(self) -> None:
        """Lowers every flag for good, so that no stream waits for a process that is ending."""
        if os.getpid() == self._process:  # A forked child has no pinned memory.
            with self._changed:
                self._is_closed = True
                self._publish()

    def _count_loaders(self, change: int) -> None:
        with self._changed:
            self._loaders += change
            self._publish()

    def _is_contended(self) -> bool:
        return len(self._policy.clients) > 1

    def _publish(self, *also: Client) -> None:
        highest = LEAVE_WITHOUT_WAITING if self._loaders or self._policy.may_be_loading else LEAVE
        for client in (*self._policy.clients, *also):
            self._flags[client].set(RUN if self._is_closed else min(client.flag, highest))
        self._changed.notify_all()

    def _keep_time(self) -> None:
        while not self._is_closed:
            with self._contended:
                self._contended.wait_for(self._is_contended)
            time.sleep(SLICE)
            self.tick()
