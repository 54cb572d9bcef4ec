"""Opens and runs the default output of each benchmark model on each GPU generation, with no GPU.

python -m benchmarks.generations [MODEL ...]
It prints the launches on ORT's CUDA provider. The exit status is 1 if anything fails.
"""

from __future__ import annotations

import argparse
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

import onnxweave
from benchmarks.launch_count import GENERATIONS, CountError, count_launches
from models.catalogue import MODELS
from models.fetch import ExportFailed, fetch, options
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.targets import DEFAULT_ARCHITECTURES, capability
from onnxweave.model import protos
from onnxweave.runtime.format import DOMAIN, unpack_code


def optimise(name: str, fused: Path) -> None:
    """With the defaults of a machine that has no GPU and has measured nothing."""
    untuned: dict[str, Any] = {"tune_seconds": 0, "tuning_db": fused.with_name("tuning.sqlite")}
    onnxweave.optimize(fetch(name), fused, arch=DEFAULT_ARCHITECTURES, **untuned, **options(name))


def compile_as_the_driver_would(fused: Path, arch: str) -> None:
    """The stand-in driver reads no more of PTX than its target. A call of cuDNN has none."""
    model = onnx.load(fused)
    names = {node.input[0] for node in protos.all_nodes(model) if node.domain == DOMAIN}
    for code in (unpack_code(t.raw_data) for t in protos.all_tensors(model) if t.name in names):
        has_cubin = any(
            capability(target) // 10 == capability(arch) // 10 for target in code.cubins
        )
        if code.ptx and not has_cubin:
            assemble(code.ptx, arch)


def with_given_shapes(fused: Path, inputs: Path) -> Path:
    """Makes inputs of the values that decide shapes, which the stand-ins would never compute.

    Those are what NonZero finds and where Range ends. Returns all inputs, from a run on the CPU.
    """
    model = onnx.load(fused)
    graph, feeds = model.graph, dict(np.load(inputs))
    nodes = [node for node in graph.node if node.op_type != "NonZero"]
    found = [node.output[0] for node in graph.node if node.op_type == "NonZero"]
    ends = {node.input[1]: f"{node.input[1]}/given" for node in nodes if node.op_type == "Range"}
    probe = protos.copy(model)
    probe.graph.output.extend(map(helper.make_empty_tensor_value_info, [*found, *ends]))
    values = onnxweave.session(probe.SerializeToString(), "cpu").run([*found, *ends], feeds)
    for name, value in zip([*found, *ends.values()], values, strict=True):
        feeds[name], kind = value, helper.np_dtype_to_tensor_dtype(value.dtype)
        graph.input.append(helper.make_tensor_value_info(name, kind, value.shape))
    for node in (node for node in nodes if node.op_type == "Range"):
        node.input[1] = ends[node.input[1]]
    protos.assign(graph.node, nodes)
    onnx.save(model, fused)
    np.savez(path := fused.with_name("inputs.npz"), **feeds)
    return path


def launches(fused: Path, arch: str, given: Mapping[str, Any]) -> int:
    compile_as_the_driver_would(fused, arch)
    report = count_launches(fused, arch=arch, library=onnxweave.runtime_library(), **given)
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
                if "inputs" in (given := options(name)):
                    given = {"inputs": with_given_shapes(fused, given["inputs"])}
                for arch in GENERATIONS:
                    counts.append(launches(fused, arch, given))
            except (onnxweave.Error, CountError, ExportFailed) as error:
                print(f"{name}: {error}", file=sys.stderr)
        failed |= (is_short := len(counts) < len(GENERATIONS))
        cells = "".join(f"{cell:>8}" for cell in [*counts, *["FAILED"] * is_short])
        print(f"{name:24}{cells}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
