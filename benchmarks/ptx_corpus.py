"""Parses, checks, links, prints and assembles other people's PTX. See docs/reference/ptx.md."""

from __future__ import annotations

import argparse
import gc
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from onnxweave import Error
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.ptx import Module, parse, print_module, source, verify
from onnxweave.ptx.suffixes import link_with_suffixes

GOAL_LINES_PER_SECOND = 12_000
# The last release whose CUDA provider holds PTX.
ORT = "onnxruntime-gpu==1.24.4"
SAMPLES = Path(__file__).with_name("ptx_samples")
FLAGS = ((), ("-lineinfo",), ("-G",))
ATTEMPTS = 6  # For sm_100, ptxas makes different code of one text from run to run.


@dataclass
class Tally:
    """Lines and CPU seconds by stage."""

    lines: Counter[str] = field(default_factory=Counter)
    seconds: dict[str, float] = field(default_factory=dict)
    modules: Counter[str] = field(default_factory=Counter)
    failures: list[str] = field(default_factory=list)

    @contextmanager
    def timing(self, stage: str, lines: int) -> Iterator[None]:
        start = time.process_time()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.process_time() - start
        self.lines[stage] += lines


def run(*command: str | Path, folder: Path | None = None) -> None:
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if done.returncode:
        raise Error(f"{Path(command[0]).name} failed: {(done.stderr or done.stdout)[-600:]}")


def fetch_ort(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        options = ["--no-deps", "--only-binary=:all:", "--dest", scratch]
        run(sys.executable, "-m", "pip", "download", *options, ORT, "nvidia-cuda-cuobjdump")
        found = {}
        for wheel in Path(scratch).glob("*.whl"):
            with zipfile.ZipFile(wheel) as archive:
                for name in archive.namelist():
                    if name.endswith(("/bin/cuobjdump", "providers_cuda.so")):
                        found[name.endswith(".so")] = Path(archive.extract(name, scratch))
        found[False].chmod(0o755)
        run(found[False], "-xptx", "all", found[True], folder=folder)


def compile_with_nvcc(folder: Path) -> None:
    for sample in sorted(SAMPLES.glob("*.cu")):
        for arch in ("sm_80", "sm_90a", "sm_120") if sample.stem != "cub" else ("sm_90",):
            for flags in FLAGS:
                output = folder / f"{sample.stem}.{arch}{''.join(flags)}.ptx"
                run("nvcc", "-ptx", f"-arch={arch}", *flags, sample, "-o", output)


def compile_with_nvrtc(folder: Path) -> None:
    kernels = SAMPLES.with_name("pairs").joinpath("kernels.cu").read_text()
    for arch in ("sm_75", "sm_120"):
        for flags in FLAGS:
            output = folder / f"pairs.{arch}{''.join(flags)}.ptx"
            output.write_text(compile_ptx(kernels, arch, flags))


def compile_with_triton(folder: Path, python: Path) -> None:
    # Triton writes the newest PTX that its assembler takes, so it is given the one used here.
    ptxas = [f"TRITON_{name}_PATH={shutil.which('ptxas')}" for name in ("PTXAS", "PTXAS_BLACKWELL")]
    run("env", *ptxas, python, SAMPLES / "triton_kernels.py", folder)


def check_pair(paths: Sequence[Path], scratch: Path, assemble: int, tally: Tally) -> None:
    modules, total = [], 0
    for path in paths:
        with path.open("rb") as stream:
            text = source.read(stream)
        lines = text.count("\n")
        total += lines
        before = tally.seconds.get("parse", 0)
        with tally.timing("parse", lines):
            modules.append(parse(text))
        rate = lines / max(tally.seconds["parse"] - before, 1e-6)
        print(f"{path.name}: {lines:,} lines, parsed at {rate:,.0f} a second", flush=True)
        with tally.timing("verify", lines):
            verify(modules[-1])
        if lines <= assemble:
            _check_printing(text, modules[-1], scratch)
            tally.modules["printed to the same machine code"] += 1
    with tally.timing("link", total):
        linked = link_with_suffixes(modules, ["_a", "_b"][: len(modules)])
    if len(linked.entries) != sum(len(module.entries) for module in modules):
        raise Error("linking lost an entry")
    output = scratch / f"{paths[0].stem}.linked.ptx"
    with tally.timing("print", total):
        output.write_text(print_module(linked))
    # For a virtual architecture, ptxas checks syntax, names and types, and generates no code.
    run("ptxas", f"-arch={linked.target[0].replace('sm_', 'compute_')}", output)
    tally.modules["linked, and accepted by ptxas"] += len(paths)
    if total <= 2 * assemble:
        _machine_code(output, linked, scratch)
        tally.modules["linked and assembled"] += len(paths)


def _check_printing(text: str, module: Module, scratch: Path) -> None:
    if "debug" in module.target:  # Unoptimised, ptxas really adds the zero, which we do not print.
        text = text.replace("+0]", "]")
    seen: dict[str, list[dict[bytes, bytes]]] = {"given": [], "printed": []}
    for _ in range(ATTEMPTS):
        for name, version in (("given", text), ("printed", print_module(module))):
            (scratch / "module.ptx").write_text(version)
            seen[name].append(_machine_code(scratch / "module.ptx", module, scratch))
        if any(code in seen["given"] for code in seen["printed"]):
            return
    raise Error("a module gives other machine code once printed")


def _machine_code(path: Path, module: Module, scratch: Path) -> dict[bytes, bytes]:
    """The code sections of the cubin. Others hold the PTX text, when there is debug information."""
    cubin = scratch / "module.cubin"
    run("ptxas", f"-arch={module.target[0]}", path, "-o", cubin)
    image = cubin.read_bytes()

    def number(offset: int, size: int) -> int:
        return int.from_bytes(image[offset : offset + size], "little")

    headers = [number(0x28, 8) + 64 * index for index in range(number(0x3C, 2))]
    strings = number(headers[number(0x3E, 2)] + 24, 8)
    sections = {}
    for header in headers:
        start, offset = strings + number(header, 4), number(header + 24, 8)
        name = image[start : image.index(0, start)]
        sections[name] = image[offset : offset + number(header + 32, 8)]
    return {name: code for name, code in sections.items() if name.startswith(b".text.")}


def check_folder(folder: Path, scratch: Path, assemble: int) -> Tally:
    """Links the modules two by two: those for one target, and of like size."""
    tally, by_target = Tally(), dict[str, list[Path]]()
    for path in sorted(folder.glob("*.ptx"), key=lambda path: (path.stat().st_size, path.name)):
        with path.open(errors="replace") as stream:
            target = next((line for line in stream if line.startswith(".target")), "")
        by_target.setdefault(target.split(",")[0].strip(), []).append(path)
    for paths in by_target.values():
        for pair in (paths[index : index + 2] for index in range(0, len(paths), 2)):
            tally.modules["in all"] += len(pair)
            try:
                check_pair(pair, scratch, assemble, tally)
            except Error as error:
                tally.failures.append(f"{' and '.join(path.name for path in pair)}: {error}")
                print(f"FAILED {tally.failures[-1]}", flush=True)
            gc.collect()
    return tally


def report(name: str, tally: Tally) -> bool:
    print(f"\n{name}: {tally.lines['parse']:,} lines")
    for what, count in tally.modules.items():
        print(f"  {count} modules {what}")
    for stage, seconds in tally.seconds.items():
        print(f"  {stage}: {tally.lines[stage] / seconds:,.0f} lines a CPU second")
    fast = tally.lines["parse"] >= GOAL_LINES_PER_SECOND * tally.seconds.get("parse", 1)
    print(
        f"  {len(tally.failures)} failures; the goal for parsing is {'met' if fast else 'MISSED'}"
    )
    return fast and not tally.failures


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("corpus", help="ort, nvcc, nvrtc, triton, or a folder of .ptx files")
    add("--python", type=Path, default=Path(sys.executable), help="a Python that has Triton")
    add("--assemble", type=int, default=sys.maxsize, metavar="LINES", help="no longer modules")
    add("--keep", type=Path, metavar="FOLDER", help="keep the modules and what was linked here")
    arguments = parser.parse_args()
    makers: dict[str, Callable[[Path], None]] = {
        "ort": fetch_ort,
        "nvcc": compile_with_nvcc,
        "nvrtc": compile_with_nvrtc,
        "triton": lambda folder: compile_with_triton(folder, arguments.python),
    }
    try:
        if not shutil.which("ptxas"):
            raise Error("ptxas was not found: install the CUDA toolkit")
        with tempfile.TemporaryDirectory() as temporary:
            scratch = (arguments.keep or Path(temporary)).resolve()
            scratch.mkdir(parents=True, exist_ok=True)
            folder = Path(arguments.corpus)
            if make := makers.get(arguments.corpus):
                (folder := scratch / arguments.corpus).mkdir(exist_ok=True)
                make(folder)
            if not any(folder.glob("*.ptx")):
                raise Error(f"there are no .ptx files in {folder}")
            return int(
                not report(arguments.corpus, check_folder(folder, scratch, arguments.assemble))
            )
    except (Error, OSError) as error:
        print(f"ptx_corpus: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
