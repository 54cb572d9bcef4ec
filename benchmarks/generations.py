"""Opens and runs the default output of each benchmark model on each GPU generation, with no GPU.

python -m benchmarks.generations [MODEL ...]
It prints the launches on ORT's CUDA provider. The exit status is 1 if anything fails.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from pathlib import Path
from typing import Any

import onnx

import onnxweave
from benchmarks.launch_count import GENERATIONS, CountError, count_launches
from models.catalogue import MODELS
from models.fetch import ExportFailed, fetch, options
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.targets import DEFAULT_ARCHITECTURES, capability
from onnxweave.graph import protos
from onnxweave.runtime.format import DOMAIN, unpack_code


def optimise(name: str, fused: Path) -> None:
    """With the defaults of a machine that has no GPU and has measured nothing."""
    untuned: dict[str, Any] = {"tune_seconds": 0, "tuning_db": fused.with_name("tuning.sqlite")}
    onnxweave.optimize(fetch(name), fused, arch=DEFAULT_ARCHITECTURES, **untuned, **options(name))


def compile_as_the_driver_would(fused: Path, arch: str) -> None:
    """The stand-in driver reads no more of PTX than its target."""
    model = onnx.load(fused)
    names = {node.input[0] for node in protos.all_nodes(model) if node.domain == DOMAIN}
    for code in (unpack_code(t.raw_data) for t in protos.all_tensors(model) if t.name in names):
        if all(capability(target) // 10 != capability(arch) // 10 for target in code.cubins):
            assemble(code.ptx, arch)


def launches(name: str, fused: Path, arch: str) -> int:
    compile_as_the_driver_would(fused, arch)
    report = count_launches(fused, arch=arch, library=onnxweave.runtime_library(), **options(name))
    if not report["driver_launches"]:
        raise CountError("no fused kernel was launched")
    return int(report["launches"])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    names = parser.parse_args().models or MODELS
    if unknown := [name for name in names if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    print(f"{'model':24}" + "".join(f"{arch:>8}" for arch in GENERATIONS))
    failed = False
    for name in names:
        with tempfile.TemporaryDirectory() as scratch:
            fused, counts = Path(scratch, "fused.onnx"), []
            try:
                optimise(name, fused)
                for arch in GENERATIONS:
                    counts.append(launches(name, fused, arch))
            except (onnxweave.Error, CountError, ExportFailed) as error:
                print(f"{name}: {error}", file=sys.stderr)
        failed |= (is_short := len(counts) < len(GENERATIONS))
        cells = "".join(f"{cell:>8}" for cell in [*counts, *["FAILED"] * is_short])
        print(f"{name:24}{cells}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
