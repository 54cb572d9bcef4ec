"""What every command does alike: its console, its errors and its exit status."""

import os
import signal
import sys
from collections.abc import Callable

from rich.console import Console

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.report.terminal import printable


def console(stderr: bool = False) -> Console:
    made = Console(stderr=stderr, markup=False, highlight=False, emoji=False)
    if not made.is_terminal:
        made.width = 120
    return made


def run(program: str, command: Callable[[], object]) -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(128 + signal.SIGTERM))  # So that we clean up.
    try:
        command()
        sys.stdout.flush()
    except KeyboardInterrupt:
        sys.exit(128 + signal.SIGINT)
    except BrokenPipeError:  # The reader, such as `head`, has seen enough.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(128 + signal.SIGPIPE)
    except Exception as error:
        if os.environ.get("ONNXWEAVE_TRACEBACK"):
            raise
        message = str(error)
        if not isinstance(error, Error):
            message = f"{type(error).__name__}: {error} (set ONNXWEAVE_TRACEBACK=1 for details)"
        print(f"{program}: error: {printable(message)}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InvalidInput | Unsupported) else 1)
