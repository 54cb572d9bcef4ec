"""Estimates encoders and vision models at batch 1 in fp16, beside ORT's best set-up for each.

python -m benchmarks.encoders [MODEL ...] [--matmul auto|own] [--targeted] [--launches GPU]
Nothing is compiled, and nothing is measured. The exit status is 1 if a goal is missed.
"""

from __future__ import annotations

import argparse
import statistics
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import onnxweave
from benchmarks.peers import half_peer_models
from benchmarks.setups import GPUS, SetUp, SetUps, best_peer, estimates_of, with_best_options
from models.fetch import fetch, options
from onnxweave.forecast.step import FUSED, Step
from onnxweave.pipeline import planned

IN_THE_MEAN = ("minilm", "distilbert", "vit", "whisper-encoder", "resnet50", "unet", "detector")
MODELS = (*IN_THE_MEAN, "bert")
MODES = ("auto", "own")
PEER = "peer"

MEAN_GOAL, WORST_GOAL = 1.5, 1.0
BERT_GOAL_US = 620  # TensorRT's, on an A100.
FEW_BLOCKS, MOST_WITH_FEW_BLOCKS = 100, 5

Row = Mapping[str, SetUps]  # By `PEER`, or by mode.


@dataclass(frozen=True)
class Goal:
    what: str
    value: float
    limit: float
    is_most: bool = False

    @property
    def is_met(self) -> bool:
        return self.value <= self.limit if self.is_most else self.value >= self.limit


def ours(name: str, matmul: str, is_static: bool, target: str | None = None) -> SetUps:
    """From the fp32 model, with one plan for `target` or for the default targets."""
    given = {**options(name), "precision": "fp16", "matmul": matmul, "static": is_static}
    with planned(fetch(name), onnxweave.Options(**given, target=target)) as result:
        calls = {call.name: " ".join(node.op_type for node in call.nodes) for call in result.calls}
        setups = with_best_options((matmul,), result.after, result.policy.cases[0])
    return {gpu: replace(setup, calls=calls) for gpu, setup in setups.items()}


def ours_for_each_gpu(name: str, matmul: str, is_static: bool) -> SetUps:
    return {gpu: ours(name, matmul, is_static, gpu)[gpu] for gpu in GPUS}


def goals(rows: Mapping[str, Row], mode: str) -> Iterator[Goal]:
    """Those that these models settle."""
    for gpu in GPUS if rows.keys() >= set(IN_THE_MEAN) else ():
        gains = [_gain(rows[name], mode, gpu) for name in IN_THE_MEAN]
        yield Goal(f"geometric mean, {gpu}", statistics.geometric_mean(gains), MEAN_GOAL)
        yield Goal(f"the worst, {gpu}", min(gains), WORST_GOAL)
    if "bert" in rows:
        time = rows["bert"][mode]["A100"].microseconds
        yield Goal("BERT-base's microseconds, A100", time, BERT_GOAL_US, is_most=True)
    if "resnet50" in rows and mode == "own":
        count = sum(map(_has_few_blocks, rows["resnet50"][mode]["H100"].steps))
        what = f"ResNet-50's launches under {FEW_BLOCKS} blocks"
        yield Goal(what, count, MOST_WITH_FEW_BLOCKS, is_most=True)


def _has_few_blocks(step: Step) -> bool:
    return step.operator == FUSED and step.blocks < FEW_BLOCKS


def _gain(row: Row, mode: str, gpu: str) -> float:
    return row[PEER][gpu].microseconds / row[mode][gpu].microseconds


def _print_launches(title: str, setup: SetUp) -> None:
    print(f"\n{title}: {setup}\n{'us':>8}{'blocks':>8}  {'bound':11}what")
    by_kind = defaultdict(list)
    for step in setup.steps:
        inside = setup.calls.get(step.nodes[-1])
        what = f"{step.operator}: {inside}" if inside else step.operator + " (CPU)" * step.on_cpu
        by_kind[what].append(time := step.time.microseconds)
        print(f"{time:8.2f}{step.blocks or '':>8}  {step.time.bound:11}{what}  [{step.nodes[-1]}]")
    print(f"{'us':>8}{'count':>8}  in all")
    for what, times in sorted(by_kind.items(), key=lambda item: -sum(item[1])):
        print(f"{sum(times):8.1f}{len(times):8}  {what}")


def _print_row(name: str, row: Row, modes: Sequence[str]) -> None:
    for gpu in GPUS:
        cells = [f"{s[gpu].microseconds:8.0f} ({len(s[gpu].steps):3})" for s in row.values()]
        cells += (f"{_gain(row, mode, gpu):7.2f}" for mode in modes)
        print(f"{name:16}{gpu}{''.join(cells)}  {row[PEER][gpu]}", flush=True)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("models", nargs="*", metavar="MODEL", help=", ".join(MODELS))
    add("--matmul", choices=MODES, help="only this mode")
    add("--launches", choices=GPUS, help="list every launch on this GPU")
    add("--peers", action="store_true", help="list the time of every peer graph")
    add("--dynamic", action="store_true", help="leave our model's sizes open")
    add("--targeted", action="store_true", help="make a plan for each GPU, as --target does")
    add("--quick", action="store_true", help="estimate only the peer graphs that won last time")
    given = parser.parse_args()
    if unknown := [name for name in given.models if name not in MODELS]:
        parser.error(f"there is no model {unknown[0]!r}")
    return given


def main() -> int:
    given, rows = _arguments(), dict[str, Row]()
    modes = [given.matmul] if given.matmul else MODES
    print("Estimated microseconds (launches) in a CUDA graph, then the peer's time over ours")
    titles = [*(f"{title:>14}" for title in (PEER, *modes)), *(f"{mode:>7}" for mode in modes)]
    print(f"{'':20}{''.join(titles)}  the best peer")
    plan = ours_for_each_gpu if given.targeted else ours
    for name in given.models or MODELS:
        peer_row = {PEER: best_peer(name, given.quick)}
        rows[name] = peer_row | {mode: plan(name, mode, not given.dynamic) for mode in modes}
        for title, setups in rows[name].items() if given.launches else ():
            _print_launches(f"{name}, {title}", setups[given.launches])
        _print_row(name, rows[name], modes)
        for peer in estimates_of(half_peer_models(name)) if given.peers else ():
            print("".join(f"{peer[gpu].microseconds:12.0f}" for gpu in GPUS), peer[GPUS[0]])
    passed = True
    for mode in modes:
        for goal in goals(rows, mode):
            verdict = f"goal {goal.limit}{' MISSED' * (not goal.is_met)}"
            print(f"{mode:6}{goal.what:40}{goal.value:8.2f}  {verdict}")
            passed &= goal.is_met
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
