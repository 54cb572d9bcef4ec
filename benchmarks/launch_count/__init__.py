"""Counts the launches of an inference on ORT's real CUDA provider, with no GPU. See README.md."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from benchmarks.launch_count.errors import CountError
from benchmarks.launch_count.standins import DEFAULT_GENERATION, GENERATIONS, environment

__all__ = ["GENERATIONS", "CountError", "count_launches"]


def count_launches(
    model: Path,
    *,
    arch: str = DEFAULT_GENERATION,
    dims: Mapping[str, int] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    inputs: Path | None = None,
    library: Path | None = None,
    shares: Mapping[str, str] | None = None,
    provider_options: Mapping[str, str] | None = None,
    cuda_graph: bool = False,
    trace: bool = False,
    emulate: Path | None = None,
) -> dict[str, Any]:
    """The counter's report. It runs in a child process, which must start on the stand-ins."""
    files = {"inputs": inputs, "library": library, "emulate": emulate}
    flags = {"cuda-graph": cuda_graph, "trace": trace, "json": True}
    command = [
        *(sys.executable, "-m", __name__, str(Path(model).absolute()), f"--arch={arch}"),
        *(f"--dim={name}={size}" for name, size in (dims or {}).items()),
        *(f"--shape={name}={'x'.join(map(str, shape))}" for name, shape in (shapes or {}).items()),
        *(f"--share={given}={made}" for given, made in (shares or {}).items()),
        *(f"--provider-option={key}={value}" for key, value in (provider_options or {}).items()),
        *(f"--{option}={Path(path).absolute()}" for option, path in files.items() if path),
        *(f"--{flag}" for flag, wanted in flags.items() if wanted),
    ]
    checkout = Path(__file__).resolve().parents[2]
    variables = os.environ | environment(arch)  # Or the child would have to start twice.
    done = subprocess.run(command, cwd=checkout, env=variables, capture_output=True, text=True)
    if done.returncode:
        raise CountError(done.stderr.strip() or f"the counter ended with status {done.returncode}")
    report: dict[str, Any] = json.loads(done.stdout)
    return report
