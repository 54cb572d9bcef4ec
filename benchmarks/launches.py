"""Counts launches on ORT's CUDA provider: raw, after the best other optimiser, and after ours.

python -m benchmarks.launches [ROW ...] [--matmul library|own] [--no-peers]
The exit status is 1 if a row misses its goal.
"""

from __future__ import annotations

import argparse
import statistics
import sys
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxweave
from benchmarks.launch_count import CountError, count_launches
from benchmarks.peers import peer_models
from models.fetch import ExportFailed, fetch, options

MODES = ("library", "own")
GOALS_OF_OTHERS = {"library": 0.9, "own": 0.55}  # Of the peers' launches, in the geometric mean.


@dataclass(frozen=True)
class Row:
    model: str
    goal: int | None = None
    goal_with_own: int | None = None
    static: bool = True
    countable: bool = True  # The counter computes nothing, so shapes must not depend on values.


ROWS = {
    "minilm": Row("minilm", 75, 45),
    "minilm-fp16": Row("minilm-fp16", 63, 45),
    "distilbert": Row("distilbert", 76, 46),
    "distilbert-torchscript": Row("distilbert-torchscript", 90, 46),
    "distilgpt2": Row("distilgpt2", 72, 46),
    "smollm2": Row("smollm2", 440, 220),
    "resnet50": Row("resnet50", 106, 58),
    "inception": Row("inception", 75, 48),
    "densenet": Row("densenet", 250, 130),
    "minilm-dynamic": Row("minilm", goal=80, static=False),
    "minilm-int8": Row("minilm-int8"),
    "piper": Row("piper", static=False, countable=False),
    "vit": Row("vit"),
    "whisper-encoder": Row("whisper-encoder"),
    "t5-encoder": Row("t5-encoder"),
}


@dataclass(frozen=True)
class Peers:
    launches: int | None = None
    best: str = ""  # The chain of optimisers that left the fewest.


def best_peers(row: Row) -> Peers:
    counts = {}
    for chain, path in peer_models(row.model).items() if row.static else ():
        with suppress(CountError):
            counts[chain] = count_launches(path)["launches"]
    best = min(counts, key=counts.__getitem__, default=None)
    return Peers() if best is None else Peers(counts[best], ", ".join(best))


def measure(row: Row, matmul: str) -> tuple[int, int]:
    """The launches of the file as it is, and once it is optimised and verified."""
    path, given = fetch(row.model), options(row.model)
    with tempfile.TemporaryDirectory() as scratch:
        fused = Path(scratch, "fused.onnx")
        # A count must not depend on the machine's GPU, or on what was measured before.
        untuned: dict[str, Any] = {"tune_seconds": 0, "tuning_db": Path(scratch, "tuning.json")}
        report = onnxweave.optimize(
            path, fused, static=row.static, arch=["sm_90"], matmul=matmul, **untuned, **given
        )
        for note in report["verification"]["notes"] if report["verification"] else ():
            print(f"{row.model}: {note}", file=sys.stderr)
        if not row.countable:
            return report["launches"]["before"], report["launches"]["after"]
        dims = None if row.static else given["dims"]
        ours = count_launches(fused, dims=dims, library=onnxweave.runtime_library())["launches"]
    return count_launches(path, dims=given["dims"])["launches"], ours


def _line(name: str, *cells: object) -> str:
    *numbers, note = ("" if cell is None else str(cell) for cell in cells)
    return f"{name:24}{''.join(f'{number:>8}' for number in numbers)}  {note}".rstrip()


def _column(rows: Mapping[str, Row], matmul: str, with_peers: bool) -> bool:
    """Prints it, and returns whether every goal is met."""
    print(_line("model", "raw", "peers", matmul, "goal", "best peer"))
    passed, ratios = True, []
    for name, row in rows.items():
        try:
            raw, ours = measure(row, matmul)
            peers = best_peers(row) if with_peers else Peers()
        except (onnxweave.Error, CountError, ExportFailed) as error:
            print(f"{name}: {error}", file=sys.stderr)
            passed = False
            continue
        goal = row.goal_with_own if matmul == "own" else row.goal
        missed = ours > min(raw, goal or raw)
        notes = [peers.best, "" if row.countable else "(estimated)", "MISSED" if missed else ""]
        print(
            _line(name, raw, peers.launches, ours, goal, " ".join(filter(None, notes))), flush=True
        )
        passed &= not missed
        if goal is None and peers.launches:
            ratios.append(ours / peers.launches)
    if ratios:
        mean, most = statistics.geometric_mean(ratios), GOALS_OF_OTHERS[matmul]
        print(f"Rows without a goal: {mean:.2f} of the peers' launches (goal: {most})")
        passed &= mean <= most
    return passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=", ".join(ROWS))
    parser.add_argument("--matmul", choices=MODES, help="only this column")
    parser.add_argument("--no-peers", action="store_true", help="skip the other optimisers")
    given = parser.parse_args()
    if unknown := [name for name in given.rows if name not in ROWS]:
        parser.error(f"there is no row {unknown[0]!r}")
    rows = {name: ROWS[name] for name in given.rows or ROWS}
    modes = [given.matmul] if given.matmul else MODES
    passed = [_column(rows, mode, not given.no_peers) for mode in modes]
    return int(not all(passed))


if __name__ == "__main__":
    sys.exit(main())
