"""Lets a command clean up when it is told to stop."""

from __future__ import annotations

import contextlib
import signal
import sys
from collections.abc import Iterator


@contextlib.contextmanager
def exiting_on_signals() -> Iterator[None]:
    """Within the block each raises `SystemExit`, with the status that a shell would report."""
    numbers = [signal.SIGINT, signal.SIGTERM]
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # As it is under nohup.
        numbers.append(signal.SIGHUP)
    with contextlib.ExitStack() as stack:
        for number in numbers:
            earlier = signal.signal(number, lambda caught, _: sys.exit(128 + caught))
            stack.callback(signal.signal, number, earlier)
        yield
