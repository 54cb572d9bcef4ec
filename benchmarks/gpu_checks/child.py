"""The process that a check's parts run in.

A kernel that faults spoils its process's CUDA context for good, and one that hangs can be stopped
only by ending the process. So the part after one that failed gets a new process.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection
from typing import Any, Self

from benchmarks.gpu_checks.outcome import Check, Finding, Outcome
from benchmarks.gpu_checks.target import Target
from onnxweave.cuda.stream import Stream


class Broken(Exception):
    """The process raised an error or died."""


class Child:
    """Its methods raise Broken, or TimeoutError after `seconds`."""

    def __init__(self, check: Check, target: Target) -> None:
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(check, target, theirs))
        self._process.start()
        theirs.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        assert self._process.pid
        self._process.kill()
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.join(5)
        self._connection.close()

    def part_names(self, seconds: float) -> list[str]:
        return list(self._answer(seconds))

    def run(self, part: str, seconds: float) -> Outcome:
        with contextlib.suppress(ConnectionError):  # The answer will say that it died.
            self._connection.send(part)
        outcome: Outcome = self._answer(seconds)
        return outcome

    def _answer(self, seconds: float) -> Any:
        if not self._connection.poll(max(seconds, 0)):
            raise TimeoutError
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            self._process.join(5)
            raise Broken(f"its process ended with status {self._process.exitcode}") from None
        if isinstance(answer, Broken):
            raise answer
        return answer


def _serve(check: Check, target: Target, connection: Connection) -> None:
    os.setsid()  # So that whatever it starts can be stopped with it.
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    try:
        stream, parts = Stream(target.open_driver()), check.parts(target)
        connection.send(list(parts))
        while True:
            outcome = parts[name := connection.recv()]()
            try:
                stream.synchronize()
            except Exception as error:  # Otherwise the next part would get the blame.
                outcome.findings.append(Finding(name, False, f"it left a fault behind: {error}"))
            connection.send(outcome)
    except Exception as error:
        with contextlib.suppress(ConnectionError):
            connection.send(Broken(f"{type(error).__name__}: {error}"))
    signal.pause()  # Until it is killed, with all that it started.


def _end_with_the_parent() -> None:
    parent = multiprocessing.parent_process()
    assert parent
    parent.join()
    os.killpg(0, signal.SIGKILL)
