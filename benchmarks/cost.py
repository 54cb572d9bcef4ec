"""What optimising costs in time, memory and file size, on two cores with a cold cache.

python -m benchmarks.cost [minilm] [densenet] [piper] [nodes] [smollm2] [memory]. The exit status
is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import onnx

from models import synthetic
from models.fetch import fetch, options
from onnxweave.cuda.targets import DEFAULT_ARCHITECTURES
from onnxweave.runtime.format import DOMAIN

_NODE_COUNTS = (6_250, 12_500, 25_000, 50_000)


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    goal: float | None = None  # The most that it should be.


@dataclass(frozen=True)
class Run:
    seconds: float
    cpu_seconds: float
    peak_bytes: int


def _run(command: str, model: Path, folder: Path, *more: str) -> Run:
    arguments = [sys.executable, "-m", "onnxweave", command, str(model), *more]
    arguments += [f"--arch={arch}" for arch in DEFAULT_ARCHITECTURES]
    arguments += [f"--output={folder / 'fused.onnx'}"] if command == "optimize" else []
    environment = {**os.environ, "ONNXWEAVE_CACHE_DIR": str(folder / "cache")}
    start, used, peak = time.perf_counter(), _cpu_seconds(), 0
    with subprocess.Popen(arguments, env=environment, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, _resident_bytes(process.pid))
            time.sleep(0.02)
    if process.returncode:
        raise SystemExit(f"onnxweave {command} failed on {model.name}")
    return Run(time.perf_counter() - start, _cpu_seconds() - used, peak)


def _cpu_seconds() -> float:
    """Of the child processes that have ended."""
    return os.times().children_user + os.times().children_system


def _resident_bytes(pid: int) -> int:
    """Of a process and its children, with the pages of mapped files."""
    total = 0
    with suppress(OSError):
        total += int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        total += sum(_resident_bytes(int(child)) for child in children)
    return total


def _flags(name: str) -> list[str]:
    given = options(name)
    dims = [f"--dim={dim}={size}" for dim, size in given.get("dims", {}).items()]
    return [f"--inputs={given['inputs']}"] if "inputs" in given else dims


def _code_size(name: str, folder: Path) -> Figure:
    graph = onnx.load(folder / "fused.onnx", load_external_data=False).graph
    codes = {node.input[0] for node in graph.node if node.domain == DOMAIN}
    size = sum(tensor.dims[0] for tensor in graph.initializer if tensor.name in codes)
    return Figure(
        f"{name}: MB of kernels for each target", size / len(DEFAULT_ARCHITECTURES) / 1e6, 10
    )


def _optimised(name: str, goal: float | None, folder: Path, *more: str) -> Iterator[Figure]:
    run = _run("optimize", fetch(name), folder, *_flags(name), *more)
    yield Figure(f"{name}: seconds to optimise and verify", run.seconds, goal)
    yield Figure(f"{name}: CPU seconds", run.cpu_seconds)
    yield _code_size(name, folder)


def _piper(folder: Path) -> Iterator[Figure]:
    run = _run("analyze", fetch("piper"), folder, *_flags("piper"))
    yield Figure("piper: seconds to analyze", run.seconds, 10)
    yield from _optimised("piper", None, folder)


def _nodes(folder: Path) -> Iterator[Figure]:
    seconds = []
    for count in _NODE_COUNTS:
        synthetic.many_nodes(count, path := folder / "deep.onnx")
        seconds.append(_run("analyze", path, folder).seconds)
        yield Figure(f"{count} nodes: seconds to analyze", seconds[-1])
    yield Figure("time for twice the nodes, at the largest", seconds[-1] / seconds[-2], 2.5)


def _memory(folder: Path) -> Iterator[Figure]:
    size = synthetic.large_weights(4 << 30, path := folder / "large.onnx")
    run = _run("optimize", path, folder, "--dim=rows=32")
    yield Figure("4 GB model: seconds to optimise and verify", run.seconds)
    yield Figure("4 GB model: peak memory over its size", run.peak_bytes / size, 1.5)


BENCHMARKS: Mapping[str, Callable[[Path], Iterator[Figure]]] = {
    "minilm": lambda folder: _optimised("minilm", 30, folder),
    "densenet": lambda folder: _optimised("densenet", 60, folder, "--matmul=own"),
    "piper": _piper,
    "nodes": _nodes,
    "smollm2": lambda folder: _optimised("smollm2", 120, folder),
    "memory": _memory,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME")
    names = parser.parse_args().names or list(BENCHMARKS)
    if unknown := [name for name in names if name not in BENCHMARKS]:
        parser.error(f"there is no benchmark {unknown[0]!r}")
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    failed = False
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            for figure in BENCHMARKS[name](Path(folder)):
                missed = figure.goal is not None and figure.value > figure.goal
                goal = f"  goal {figure.goal}{' MISSED' * missed}" if figure.goal else ""
                print(f"{figure.what:46}{figure.value:8.2f}{goal}", flush=True)
                failed |= missed
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
