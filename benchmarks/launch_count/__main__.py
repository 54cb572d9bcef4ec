"""Counts the GPU launches of one ONNX Runtime inference, without a GPU."""

from __future__ import annotations

import argparse
import json
import os
import sys
from pathlib import Path
from typing import Any

from benchmarks.launch_count.calls import LAUNCH_KINDS
from benchmarks.launch_count.measure import Request, measure
from benchmarks.launch_count.standins import (
    ACTIVE_VARIABLE,
    DEFAULT_GENERATION,
    GENERATIONS,
    environment,
)


def setting(text: str) -> tuple[str, str]:
    name, value = text.rsplit("=", 1)
    return name, value


def dimension(text: str) -> tuple[str, int]:
    name, value = setting(text)
    return name, int(value)


def shape(text: str) -> tuple[str, list[int]]:
    name, value = setting(text)
    return name, [int(dim) for dim in value.split("x")] if value else []


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.launch_count", description=__doc__)
    add = parser.add_argument
    many: dict[str, Any] = {"action": "extend", "nargs": "+", "default": []}
    add("model", type=Path)
    add("--arch", choices=GENERATIONS, default=DEFAULT_GENERATION, help="the GPU to pose as")
    add("--shape", type=shape, metavar="INPUT=1x128", help="input shape", **many)
    add("--dim", type=dimension, metavar="NAME=1", help="symbolic dimension", **many)
    add("--inputs", type=Path, metavar="FEEDS.npz", help="input values (default: ones)")
    add("--library", type=Path, metavar="OPS.so", help="custom-op library", **many)
    add("--share", type=setting, metavar="INPUT=OUTPUT", help="one buffer for both", **many)
    add("--cuda-graph", action="store_true", help="count and check a graph capture")
    add("--trace", action="store_true", help="also list every counted call")
    add("--json", action="store_true", help="print JSON")
    add("--provider-option", type=setting, metavar="KEY=VALUE", help="CUDA EP", **many)
    add("--save-graph", type=Path, metavar="OUT.onnx", help="save the graph ORT ran")
    add("--emulate", type=Path, metavar="OUT.npz", help="run the kernels; save the outputs")
    return parser.parse_args()


def request_of(args: argparse.Namespace) -> Request:
    return Request(
        model=args.model,
        shapes=dict(args.shape),
        dims=dict(args.dim),
        inputs=args.inputs,
        libraries=args.library,
        provider_options=dict(args.provider_option),
        shares=dict(args.share),
        cuda_graph=args.cuda_graph,
        trace=args.trace,
        save_graph=args.save_graph,
        emulate=args.emulate,
    )


def print_report(report: dict[str, Any]) -> None:
    for call in report.pop("trace", []):
        print("{kind:16} {op_type}({node}) {function} {detail}".format(**call))
    by_op = report.pop("launches_by_op")
    for key, value in report.items():
        print(f"{'  ' * (key in LAUNCH_KINDS) + key:20}{value}")
    print(f"{'launches_by_op':20}" + ", ".join(f"{k} {n}" for k, n in by_op.items()))


def main() -> int:
    args = parse_arguments()
    try:
        if ACTIVE_VARIABLE not in os.environ:
            variables = os.environ | environment(args.arch)
            os.execve(sys.executable, [sys.executable, *sys.orig_argv[1:]], variables)
        report = measure(request_of(args))
    except Exception as error:  # ORT's errors share no narrower base.
        print(f"launch-count: error: {error}", file=sys.stderr)
        return 1
    if report["readbacks"]:
        print(
            "launch-count: warning: nodes read device values that were never computed;"
            " the count is wrong if shapes or branches depend on them",
            file=sys.stderr,
        )
    if args.json:
        print(json.dumps(report, indent=1))
    else:
        print_report(report)
    return 0


if __name__ == "__main__":
    sys.exit(main())
