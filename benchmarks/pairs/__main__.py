"""Fuses every pair of seven kernels by every strategy. With a GPU, also times them."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.gpu_checks import results
from benchmarks.gpu_checks.outcome import Finding, Outcome
from benchmarks.gpu_checks.target import Target, local_target
from benchmarks.pairs import kinds, savings, without_gpu
from benchmarks.pairs.forms import Pair
from benchmarks.pairs.on_gpu import Tournament
from onnxweave import Error
from onnxweave.cuda.targets import check_arch


def inspect(pairs: Sequence[Pair], size: str, arch: str) -> list[Finding]:
    findings, rows = [], []
    if size == without_gpu.EMULATED_SIZE:
        findings = [without_gpu.check_alone(name) for name in dict.fromkeys(sum(pairs, ()))]
        print(*(f"{finding.subject} {finding.detail}" for finding in findings), sep="\n")
    for pair in pairs:
        for row in without_gpu.rows(pair, size, arch):
            print(without_gpu.describe(row), flush=True)
            rows.append(row)
    print(f"\nThe {size} size, for {arch}. Nothing was timed.", *without_gpu.table(rows), sep="\n")
    return findings + [row.result for row in rows if row.result]


def measure(pairs: Sequence[Pair], size: str, target: Target) -> list[Finding]:
    outcome = Outcome.joined(part() for part in Tournament(target, size, pairs).parts().values())
    for timing in outcome.timings:
        print(f"{timing.subject:34}{timing.candidate:14}{timing.median_us:10.2f} us")
    print(*outcome.skipped, f"\nThe {size} size, measured on {target.gpu.name}.", sep="\n")
    print(*savings.table(outcome.timings, len(kinds.PAIRS)), sep="\n")
    return outcome.findings


def summarise(path: Path, sizes: Sequence[str]) -> None:
    heading, checks = results.read(path)
    for size in sizes:
        print(f"\nThe {size} size. Times: {heading.get('times')}.")
        timings = checks.get(f"pairs-{size}", results.Progress()).outcome.timings
        print(*savings.table(timings, len(kinds.PAIRS)), sep="\n")


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.pairs", description=__doc__)
    add = parser.add_argument
    add("--size", action="append", choices=kinds.SIZES, help="default: both")
    add("--only", action="append", choices=kinds.KINDS, help="pair just these kernels; repeatable")
    add("--arch", help="read the machine code for this GPU, and time nothing (default: sm_90)")
    add("--results", type=Path, metavar="FILE", help="summarise a results file of the GPU check")
    given = parser.parse_args()
    sizes, findings = given.size or kinds.SIZES, list[Finding]()
    pairs = [pair for pair in kinds.PAIRS if set(pair) <= set(given.only or kinds.KINDS)]
    try:
        if given.results:
            summarise(given.results, sizes)
            return 0
        target, arch = None if given.arch else local_target(), check_arch(given.arch or "sm_90")
        for size in sizes:
            findings += measure(pairs, size, target) if target else inspect(pairs, size, arch)
    except (Error, OSError) as error:
        print(f"pairs: {error}", file=sys.stderr)
        return 2
    for finding in findings:
        if not finding.passed:
            print(f"FAILED {finding.subject}: {finding.detail}")
    return int(not all(finding.passed for finding in findings))


if __name__ == "__main__":
    sys.exit(main())
