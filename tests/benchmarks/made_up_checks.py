"""Checks for testing the runner. What a part does goes by its name."""

import os
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

from benchmarks.gpu_checks.outcome import Finding, Outcome, Timing

SPOILED = []  # As a CUDA context is after a fault.


def scripted(names, target):
    return {name: partial(_part, name) for name in names.split()}


def cannot_start(target):
    raise ValueError("no such library")


def _part(name):
    if name.startswith("raises"):
        SPOILED.append(name)
        raise ValueError("no such kernel")
    if name == "dies":
        os._exit(9)
    if name == "hangs":
        helper = subprocess.Popen([sys.executable, "-S", "-c", "import time; time.sleep(600)"])
        Path(os.environ["HANGING"]).write_text(f"{os.getpid()} {helper.pid}\n")
        time.sleep(600)
    if name == "poisons":
        SPOILED.append(name)
        return Outcome([Finding(name, True, "right")])
    finding = Finding(name, not SPOILED and name != "wrong", "right")
    return Outcome([finding], [Timing(name, "weave", 1, 123.25, 120, 130)])


class Driver:
    """Every call succeeds until the context is spoiled."""

    def __getattr__(self, name):
        return lambda *_: 700 * bool(SPOILED)
