"""Stops a command promptly, and removes its temporary folders however it ends.

Python handles a signal only between two bytecodes, and ORT, NVRTC and LLVM can keep it from the
next for minutes. So a command runs in a child process, which its parent can kill.
"""

from __future__ import annotations

import ctypes
import os
import select
import shutil
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

_GRACE_SECONDS = 0.5
_SET_PARENT_DEATH_SIGNAL = 1
_SHOW_CURSOR = "\x1b[?25h\n"

_to_supervisor: int | None = None  # A pipe, for the names of folders.


@contextmanager
def temporary_folder(prefix: str, parent: Path | None = None) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=prefix, dir=parent) as name:
        if _to_supervisor is not None:
            os.write(_to_supervisor, os.fsencode(name) + b"\0")
        yield Path(name)


def supervise(program: str) -> None:
    """Returns only in the child, which is asked to stop by SIGTERM."""
    global _to_supervisor
    stops = {signal.SIGINT, signal.SIGTERM}
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        stops.add(signal.SIGHUP)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, {*stops, signal.SIGCHLD})
    folders, _to_supervisor = os.pipe()
    if child := os.fork():
        _watch(program, child, stops, folders)
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    for number in stops - {signal.SIGTERM}:  # A terminal sends these to both processes.
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _watch(program: str, child: int, stops: set[signal.Signals], folders: int) -> NoReturn:
    stop, ended, status = 0, 0, 0
    while not (stop or ended):
        if (number := signal.sigwait({*stops, signal.SIGCHLD})) in stops:
            stop = number
            os.kill(child, signal.SIGTERM)
            if not signal.sigtimedwait({signal.SIGCHLD}, _GRACE_SECONDS):
                os.kill(child, signal.SIGKILL)
        ended, status = os.waitpid(child, 0 if stop else os.WNOHANG)
    names = os.read(folders, 1 << 16) if select.select([folders], [], [], 0)[0] else b""
    for name in names.split(b"\0")[:-1]:
        shutil.rmtree(os.fsdecode(name), ignore_errors=True)
    if (code := os.waitstatus_to_exitcode(status)) < 0:
        with suppress(OSError):  # The terminal may be gone.
            sys.stderr.write(_SHOW_CURSOR * sys.stderr.isatty())  # A progress bar hides it.
            if not stop and -code != signal.SIGTERM:
                hint = ", as happens when memory runs out" * (-code == signal.SIGKILL)
                name_of = signal.strsignal(-code)
                print(
                    f"{program}: error: ended by signal {-code} ({name_of}){hint}", file=sys.stderr
                )
        code = 128 - code
    sys.exit(128 + stop if stop else code)
