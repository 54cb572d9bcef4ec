"""python -m benchmarks.faults [GRAPH ...] [--each N] [--seed N]

The exit status is 1 if verification catches less than 99% of the faults that change a result.
"""

from __future__ import annotations

import argparse
import os
import random
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any
from unittest import mock

import onnx
import onnx.parser

import onnxweave
from benchmarks.faults.kinds import KINDS, Fault, kernel_faults, rewrite_faults
from benchmarks.faults.oracle import Oracle
from onnxweave import pipeline
from onnxweave.build import kernels as build
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from onnxweave.passes.simplify import simplify
from onnxweave.verification.whole import Original

GOAL = 0.99

_CHECKOUT = Path(__file__).parents[2]
_EXAMPLE = _CHECKOUT / "models" / "example.onnx"
_EXAMPLE_SHARE = 4  # It has several kernels, where a case has one.


def subjects() -> dict[str, tuple[Path, Mapping[str, Any]]]:
    cases = sorted((_CHECKOUT / "tests").rglob("cases/*.onnxtxt"))
    return {
        "example": (_EXAMPLE, {"matmul": "library"}),
        "example-own": (_EXAMPLE, {"matmul": "own", "dims": {"sequence": 32}}),
        **{path.stem: (path, {}) for path in cases},
    }


def outcomes(
    source: Path, options: Mapping[str, Any], each: int, rng: random.Random, folder: Path
) -> Iterator[tuple[Fault, str]]:
    """Each is `caught`, `missed`, `harmless`, or `unbuilt` if no model comes of it."""
    model, output = folder / "model.onnx", folder / "fused.onnx"
    is_text = source.suffix == ".onnxtxt"
    onnx.save(onnx.parser.parse_model(source.read_text()) if is_text else onnx.load(source), model)

    def is_delivered() -> bool:
        try:
            report = onnxweave.optimize(model, output, arch="sm_90", tune_seconds=0, **options)
        except onnxweave.Error:
            return False
        return not any("failed a check" in item["reason"] for item in report["skipped"])

    with mock.patch.object(build, "compile_ptx", wraps=compile_ptx) as compiler:
        assert is_delivered(), f"{source.name} fails with no fault planted"
    oracle = Oracle(output)
    kernels = dict.fromkeys(call.args[0] for call in compiler.call_args_list)
    faults = [fault for text in kernels for fault in kernel_faults(text)]
    workspace = Workspace(folder)
    simplify(simple := normalise(load(model, workspace).proto, workspace), {})
    for fault in _chosen([*faults, *rewrite_faults(simple.graph)], each, rng):
        with fault.plant():
            with fault.expose(), _unverified():
                is_built = is_delivered()
            if not is_built:
                yield fault, "unbuilt"
            elif not oracle.is_changed(output):
                yield fault, "harmless"
            else:
                yield fault, "missed" if is_delivered() else "caught"


def _chosen(faults: Sequence[Fault], each: int, rng: random.Random) -> Iterator[Fault]:
    for where in ("kernel", "rewrite"):
        for kind in KINDS:
            alike = [fault for fault in faults if (fault.where, fault.kind) == (where, kind)]
            yield from rng.sample(alike, min(each, len(alike)))


@contextmanager
def _unverified() -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(mock.patch.object(pipeline, "check_groups", return_value=[]))
        for check in ("check_kernels", "check_fallback"):
            stack.enter_context(mock.patch.object(Original, check, return_value=[]))
        yield


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.faults")
    parser.add_argument("graphs", nargs="*", metavar="GRAPH", help="default: all")
    parser.add_argument("--each", type=int, default=3, help="faults of each kind in each graph")
    parser.add_argument("--seed", type=int, default=0)
    given, known = parser.parse_args(), subjects()
    if unknown := [name for name in given.graphs if name not in known]:
        parser.error(f"there is no graph {unknown[0]}: choose from {', '.join(known)}")
    counts = Counter[tuple[str, str, str]]()
    for name in given.graphs or known:
        (source, options), rng = known[name], random.Random(f"{given.seed} {name}")
        each = given.each * (_EXAMPLE_SHARE if source == _EXAMPLE else 1)
        with tempfile.TemporaryDirectory() as folder:
            os.environ["ONNXWEAVE_CACHE_DIR"] = f"{folder}/cache"  # Faulty kernels are of no use.
            for fault, outcome in outcomes(source, options, each, rng, Path(folder)):
                counts[fault.where, fault.kind, outcome] += 1
                if outcome == "missed":
                    print(f"missed in {name}: {fault.description}", flush=True)
        print(f"{name}: {counts.total()} faults so far", file=sys.stderr)
    columns = ("caught", "missed", "harmless", "unbuilt")
    print(f"{'':16}" + "".join(f"{column:>10}" for column in columns))
    for where, kind in ((where, kind) for where in ("kernel", "rewrite") for kind in KINDS):
        print(f"{where:8}{kind:8}" + "".join(f"{counts[where, kind, c]:10}" for c in columns))
    caught, missed = (sum(n for key, n in counts.items() if key[2] == c) for c in columns[:2])
    share = caught / max(caught + missed, 1)
    print(f"Caught {caught} of {caught + missed}: {share:.1%}. The goal is {GOAL:.0%}.")
    raise SystemExit(share < GOAL)


if __name__ == "__main__":
    main()
