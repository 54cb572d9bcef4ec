"""A child process for all that touches the GPU.

A kernel that faults spoils its process's context for good, and only the end of the process stops
one that hangs. Either costs one experiment, and the next starts a new child.
"""

from __future__ import annotations

import ctypes
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Concatenate, ParamSpec, Self, TypeVar

from onnxweave.errors import Error
from onnxweave.measure.timing_setup import TimingSetup

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_START_SECONDS = 120
_STOP_SECONDS = 1  # An interrupted job must end within two.
_SET_PARENT_DEATH_SIGNAL = 1


class Failed(Error):
    """An experiment raised an error, crashed or hung."""


class GpuProcess:
    def __init__(self, setup: TimingSetup) -> None:
        self.setup = setup
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def run(
        self,
        seconds: float,
        experiment: Callable[Concatenate[TimingSetup, _Arguments], _Result],
        *arguments: _Arguments.args,
        **keywords: _Arguments.kwargs,
    ) -> _Result:
        """`experiment` is a module-level function."""
        try:
            connection = self._child[1] if self._child else self._start()
            connection.send((experiment, (self.setup, *arguments), keywords))
            _receive(connection, _START_SECONDS)  # It has imported what it needs.
            result: _Result = _receive(connection, seconds)
        except (EOFError, OSError):
            self.stop()
            raise Failed("it crashed the process that ran it") from None
        except BaseException:
            self.stop()
            raise
        return result

    def stop(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            with suppress(subprocess.TimeoutExpired):  # A driver may hold on to it.
                process.wait(_STOP_SECONDS)

    def _start(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
            )
        self._child = process, Connection(ours.detach())
        return self._child[1]


def _receive(connection: Connection, seconds: float) -> _Result:  # type: ignore[type-var]
    if not connection.poll(seconds):
        raise Failed(f"it was stopped after {seconds:.0f} s")
    problem, result = connection.recv()
    if problem:
        raise Failed(problem)
    return result  # type: ignore[no-any-return]


def _serve(connection: Connection) -> None:
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    with suppress(EOFError):
        while True:
            experiment, arguments, keywords = connection.recv()
            connection.send(("", None))
            try:
                connection.send(("", experiment(*arguments, **keywords)))
            except Exception as error:  # ORT's errors share no narrower base.
                connection.send((str(error) or repr(error), None))


if __name__ == "__main__":
    _serve(Connection(int(sys.argv[1])))
