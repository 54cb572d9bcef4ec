"""The time and the memory that optimising a 1B decoder takes: python -m benchmarks.large_decoder

The model has Llama 3.2's sizes and random weights. Memory is the resident set of the job and its
child processes together, mapped weights included. The compiler's cache starts empty.
"""

from __future__ import annotations

import argparse
import json
import mmap
import os
import resource
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from models.decoders import LLAMA_1B, write_decoder

MOST_SECONDS, MOST_MEMORY = 600, 1.5  # The goals, on two cores. Memory is in sizes of the model.
CORES = 2
_PAUSE = 0.02


def resident_bytes(process: str) -> int:
    """With its children. Nothing for one that has just ended."""
    with suppress(OSError):
        folder = Path("/proc", process)
        own = int((folder / "statm").read_text().split()[1]) * mmap.PAGESIZE
        lists = (path.read_text() for path in folder.glob("task/*/children"))
        return own + sum(resident_bytes(child) for text in lists for child in text.split())
    return 0


def measure(model: Path, folder: Path) -> bool:
    """Whether both goals hold."""
    report, size = folder / "report.json", sum(path.stat().st_size for path in model.iterdir())
    command = [sys.executable, "-m", "onnxweave", "optimize", model, "-o", folder / "fused"]
    settings = {**os.environ, "ONNXWEAVE_CACHE_DIR": str(folder / "cache")}
    start, peak, before = time.monotonic(), 0, resource.getrusage(resource.RUSAGE_CHILDREN)
    with subprocess.Popen([*map(str, command), "--report", str(report)], env=settings) as job:
        while job.poll() is None:
            peak = max(peak, resident_bytes(str(job.pid)))
            time.sleep(_PAUSE)
    seconds, after = time.monotonic() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if job.returncode:
        sys.exit(job.returncode)
    peak = max(peak, after.ru_maxrss * 1024)  # A short peak may fall between two looks.
    busy = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    written = sum(path.stat().st_size for path in (folder / "fused").iterdir())
    stages = json.loads(report.read_text())["seconds"]
    print(f"\nModel   {size / 1e9:.2f} GB, and {written / 1e9:.2f} GB when fused")
    print(f"Time    {seconds:.0f} s, with {busy:.0f} s of CPU time (goal: {MOST_SECONDS} s)")
    print("        " + ", ".join(f"{stage} {taken:.0f}" for stage, taken in stages.items()))
    print(f"Memory  {peak / 1e9:.2f} GB, {peak / size:.2f} times the model (goal: {MOST_MEMORY})")
    return seconds <= MOST_SECONDS and peak <= MOST_MEMORY * size


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", type=Path, help="a folder to take in place of the 1B decoder")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=0, help="quantise its weights")
    arguments = parser.parse_args()
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:CORES])
    with tempfile.TemporaryDirectory() as name:
        model = arguments.model or Path(name, "model")
        if not arguments.model:
            write_decoder(replace(LLAMA_1B, bits=arguments.bits), model)
        sys.exit(not measure(model, Path(name)))


if __name__ == "__main__":
    main()
