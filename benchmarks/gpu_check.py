"""Checks onnxweave on this machine's NVIDIA GPU, and writes the results.

See docs/guides/gpu-check.md.
"""

# Only the standard library is imported here, because onnxweave may have to be built first.
from __future__ import annotations

import argparse
import importlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
BUDGET_SECONDS = 450  # For the whole run, with the build.


class SetupError(Exception):
    pass


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "-o", "--output", type=Path, help="results file (default: benchmarks/results/gpu-NAME.json)"
    )
    add("--wheels", type=Path, metavar="FOLDER", help="wheels of packages that are missing here")
    add("--only", action="append", default=[], metavar="CHECK", help="run this check; repeatable")
    add("--seconds", type=float, default=BUDGET_SECONDS, help="time limit (default: %(default)s)")
    return parser.parse_args()


def install(what: Path, folder: Path) -> None:
    """Installs into `folder` with no network, leaving the machine's own packages as they are."""
    print(f"installing {what}", file=sys.stderr)
    options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--no-compile"]
    command = [sys.executable, "-m", "pip", "install", *options, f"--target={folder}", str(what)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise SetupError(f"cannot install {what}:\n{done.stderr.strip()}")
    importlib.invalidate_caches()


def is_installed() -> bool:
    probe = [sys.executable, "-c", "import onnxweave; onnxweave.runtime_library()"]
    return subprocess.run(probe, capture_output=True, check=False).returncode == 0


def prepare(wheels: Path | None, folder: Path) -> None:
    """Makes onnxweave and the benchmarks importable, here and in child processes."""
    first = [str(CHECKOUT), str(folder)]
    sys.path[:1] = first
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [*first, os.getenv("PYTHONPATH")]))
    if wheels:
        if not (files := sorted(wheels.resolve().glob("*.whl"))):
            raise SetupError(f"there are no wheels in {wheels}")
        for wheel in files:
            install(wheel, folder)
    if not is_installed():
        install(CHECKOUT, folder)


def run(arguments: argparse.Namespace, deadline: float) -> int:
    import onnxweave
    from benchmarks.gpu_checks.target import local_target

    if (target := local_target()) is None:
        cause = onnxweave.gpu_obstacle() or "no NVIDIA GPU with a driver was found"
        raise SetupError(f"{cause}, so nothing was checked or timed")

    from benchmarks.gpu_checks.checks import CHECKS
    from benchmarks.gpu_checks.results import Results
    from benchmarks.gpu_checks.runner import Runner

    names = [check.name for check in CHECKS]
    if unknown := set(arguments.only) - set(names):
        raise SetupError(f"unknown check {min(unknown)!r}: choose from {', '.join(names)}")
    chosen = [check for check in CHECKS if check.name in (arguments.only or names)]
    print(f"{target.gpu.name} ({target.gpu.arch}, CUDA {target.gpu.cuda_version})", flush=True)
    try:
        results = Results(CHECKS, target, arguments.output)
    except onnxweave.Error as error:
        raise SetupError(error) from None
    passed = Runner(target, results, deadline).run(chosen)
    print(f"{'Passed' if passed else 'NOT PASSED'}. The results are in {results.path}")
    return 0 if passed else 1


def main() -> int:
    arguments = parse_arguments()
    deadline = time.monotonic() + arguments.seconds
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with tempfile.TemporaryDirectory(prefix="onnxweave-gpu-check-") as folder:
            prepare(arguments.wheels, Path(folder))
            return run(arguments, deadline)
    except KeyboardInterrupt:
        print("gpu_check: stopped. Another run goes on from the saved results", file=sys.stderr)
        return 1
    except ModuleNotFoundError as error:
        print(f"gpu_check: {error}: install it, or bring its wheel with --wheels", file=sys.stderr)
    except (SetupError, OSError) as error:
        print(f"gpu_check: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
