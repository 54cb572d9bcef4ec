"""Which ONNX Runtime is installed, going by its files: a broken one cannot be imported."""

from __future__ import annotations

import csv
import importlib.util
import re
import shlex
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path

CPU_PACKAGE, GPU_PACKAGE = "onnxruntime", "onnxruntime-gpu"

_BUILD_INFO = "capi/build_and_package_info.py"
_SHARED_FILES = re.compile(rf"onnxruntime/({_BUILD_INFO}|capi/onnxruntime_pybind11_state.*\.so)")


def cuda_major() -> int | None:
    """The CUDA that it was built for. None if it is for the CPU, or missing."""
    if damage():  # Then it is the one that will be back once that is mended.
        return 12 if "-cu12" in str(metadata.requires(GPU_PACKAGE)) else 13
    spec = importlib.util.find_spec("onnxruntime")
    for folder in (spec and spec.submodule_search_locations) or ():
        with suppress(OSError):
            found = re.search(r"cuda_version = .(\d+)", Path(folder, _BUILD_INFO).read_text())
            return int(found[1]) if found else None
    return None


def installed(package: str) -> str:
    """The version that pip has on record, or nothing."""
    with suppress(metadata.PackageNotFoundError):
        return metadata.version(package)
    return ""


def damage() -> str:
    """What has happened to the files of onnxruntime-gpu, or nothing. Reinstalling it mends them.

    Both packages own the folder `onnxruntime`. The last to be installed overwrites the other, and
    uninstalling either deletes files of both.
    """
    if not (gpu := installed(GPU_PACKAGE)):
        return ""
    package = metadata.distribution(GPU_PACKAGE)
    record = csv.reader((package.read_text("RECORD") or "").splitlines())
    shared = [row for row in record if row and _SHARED_FILES.fullmatch(row[0])]
    sizes = {Path(str(package.locate_file(name))): size for name, _, size in shared}
    if not all(path.exists() for path in sizes):
        return f"{GPU_PACKAGE} {gpu} has lost files, as it does when {CPU_PACKAGE} is uninstalled"
    cpu = installed(CPU_PACKAGE)
    if cpu and any(str(path.stat().st_size) != size for path, size in sizes.items()):
        return f"{CPU_PACKAGE} {cpu}, which is for the CPU, has overwritten {GPU_PACKAGE} {gpu}"
    return ""


def ort_damage() -> str:
    """What has happened to onnxruntime-gpu, with the command that mends it. Empty if nothing."""
    happened = damage()
    return happened and f"{happened}. To mend it, run: {mending_command()}"


def stray_library() -> Path | None:
    """The CPU package's C library. Its name has its version, so another release leaves it there.

    Python's ORT does not use it, but onnxruntime-genai loads the first that it finds.
    """
    cpu, gpu = installed(CPU_PACKAGE), installed(GPU_PACKAGE)
    if not (cpu and gpu) or cpu == gpu:
        return None
    name = f"onnxruntime/capi/libonnxruntime.so.{cpu}"
    path = Path(str(metadata.distribution(GPU_PACKAGE).locate_file(name)))
    return path if path.exists() else None


def mending_command() -> str:
    removal = f" && rm {shlex.quote(str(stray))}" if (stray := stray_library()) else ""
    return reinstall_command(GPU_PACKAGE) + removal


def reinstall_command(package: str) -> str:
    """Its rival stays on record, or the next install would bring it back for those that need it."""
    return install_command("--force-reinstall", "--no-deps", f"{package}=={installed(package)}")


def install_command(*arguments: str) -> str:
    """For this very Python. One that uv has set up has no pip."""
    if importlib.util.find_spec("pip"):
        return shlex.join([sys.executable, "-m", "pip", "install", *arguments])
    return shlex.join(["uv", "pip", "install", "--python", sys.executable, *arguments])
