"""Optimises public models with no option, and checks each result on inputs that the job never saw.

python -m benchmarks.public [SET ...] [--only PATTERN] [--jobs N]
The exit status is 1 unless 99% of those that ORT runs are optimised, with none wrong or crashed.
"""

from __future__ import annotations

import argparse
import multiprocessing
import os
import re
import sys
import tempfile
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper, numpy_helper

import onnxweave
from models.public import SETS, PublicModel, public_models

OPTIMISED, REFUSED, WRONG, CRASHED = OUTCOMES = "optimised", "refused", "wrong", "crashed"
NOT_RUN = "not run by ORT"

_ALSO = "with a fused group", "right only within its own noise"
_GOAL = 0.99
_MOST_SECONDS = 1800
_RERUNS = 8
_TOLERANCES = {2: 1e-2, 4: 1e-3, 8: 1e-3}  # Relative L2, by the bytes of a float.
_RANDOM = re.compile("Bernoulli|Multinomial|Random.*")
_READERS: dict[str, tuple[Any, Any]] = {
    "tensor_type": (onnx.TensorProto, numpy_helper.to_array),
    "sequence_type": (onnx.SequenceProto, numpy_helper.to_list),
    "optional_type": (onnx.OptionalProto, numpy_helper.to_optional),
}


class Outcome(NamedTuple):
    kind: str
    detail: str = ""
    groups: int = 0
    is_noisy: bool = False


def judge(model: PublicModel, folder: Path, tell: Connection | None = None) -> Outcome:
    """`tell` learns when ORT has run the original. From then on, a crash is ours."""
    ort.set_default_logger_severity(4)
    proto, fused = onnx.load(model.path), folder / "fused.onnx"
    try:
        feeds = _feeds(model, proto)
        expected, again = (_plain_session(model.path).run(None, feeds) for _ in range(2))
    except Exception as error:
        return Outcome(NOT_RUN, str(error))
    if tell:
        tell.send(Outcome(CRASHED, "the process died, or took too long"))
    try:
        report = onnxweave.optimize(model.path, fused)
    except onnxweave.Error as error:
        return Outcome(REFUSED, str(error))
    except Exception as error:
        return Outcome(CRASHED, repr(error))
    is_random = any(_RANDOM.fullmatch(node.op_type) for node in proto.graph.node)
    is_random |= any(differences(again, expected))
    try:
        session = onnxweave.session(fused, "emulator")  # With ORT's optimiser, as users have it.
        actual = session.run(None, feeds)
    except Exception as error:
        return Outcome(WRONG, f"it does not run: {error}")
    problem = next(differences(actual, expected, is_random), "")
    if problem and (noise := _within_noise(actual, expected, _nudged_runs(model.path, feeds))):
        return Outcome(OPTIMISED, f"{problem}, but {noise}", len(report["groups"]), is_noisy=True)
    return Outcome(WRONG if problem else OPTIMISED, problem, len(report["groups"]))


def _nudged_runs(path: Path, feeds: dict[str, Any]) -> list[list[Any]]:
    """The original's results when its fp32 inputs move by two units in the last place."""
    session, rng = _plain_session(path), np.random.default_rng(0)

    def nudged(item: Any) -> Any:
        if getattr(item, "dtype", None) != np.float32:
            return item
        return np.asarray(item * (1 + rng.choice([-1, 1], item.shape) * 2.0**-22), np.float32)

    return [session.run(None, {n: nudged(a) for n, a in feeds.items()}) for _ in range(_RERUNS)]


def _within_noise(actual: list[Any], expected: list[Any], reruns: list[list[Any]]) -> str:
    """A quantised model amplifies rounding. No output may be further off than a rerun's is."""
    noise = 0.0
    for ours, theirs, *others in zip(actual, expected, *reruns, strict=True):
        if not any(differences(ours, theirs)):
            continue
        kinds = {(np.shape(each), getattr(each, "dtype", None)) for each in (ours, theirs, *others)}
        if len(kinds) > 1 or getattr(theirs, "dtype", None) != np.float32:
            return ""
        noise = max(float(np.linalg.norm(other - theirs)) for other in others)
        if not np.linalg.norm(ours - theirs) <= noise:
            return ""
    return f"the original moves by {noise:.2g} when its inputs are rounded otherwise"


def differences(actual: Any, expected: Any, only_shapes: bool = False) -> Iterator[str]:
    if isinstance(expected, dict):
        actual, expected = ([[*each], [*each.values()]] for each in (actual, expected))
    if isinstance(expected, list):
        if len(actual) != len(expected):
            yield f"{len(actual)} items, not {len(expected)}"
        for pair in zip(actual, expected, strict=False):
            yield from differences(*pair, only_shapes=only_shapes)
        return
    ours, theirs = np.asarray(actual), np.asarray(expected)
    if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
        yield f"{ours.dtype}{ours.shape}, not {theirs.dtype}{theirs.shape}"
    elif only_shapes:
        return
    elif theirs.dtype.kind != "f":
        yield from () if np.array_equal(ours, theirs) else ["other integers or strings"]
    elif not np.array_equal(ours[~(finite := np.isfinite(theirs))], theirs[~finite], True):
        yield "other NaNs or infinities"
    else:
        wide = theirs[finite].astype(np.float64)
        error, scale = np.linalg.norm(ours[finite] - wide), np.linalg.norm(wide)
        # ORT's Sigmoid and Tanh are right to about 1e-7, however small their result.
        if not error <= _TOLERANCES[theirs.itemsize] * scale + 2e-7 * np.sqrt(wide.size):
            yield f"an error of {error:.2g} in a result of length {scale:.2g}"


def _plain_session(path: Path) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"])


def _feeds(model: PublicModel, proto: onnx.ModelProto) -> dict[str, Any]:
    weights = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weights]
    if not model.input_files:
        return {value.name: _as_used(value, model.use.get(value.name)) for value in inputs}
    readers = (_READERS[str(value.type.WhichOneof("value"))] for value in inputs)
    return {
        value.name: read(message.FromString(file.read_bytes()))
        for value, (message, read), file in zip(inputs, readers, model.input_files, strict=False)
    }


def _as_used(value: onnx.ValueInfoProto, use: Any) -> Any:
    kind, rng = value.type.tensor_type, np.random.default_rng(7)
    dtype = helper.tensor_dtype_to_np_dtype(kind.elem_type)
    if use is not None and not isinstance(use, tuple):
        return np.array(use, dtype)
    shape = use or [dim.dim_value if dim.dim_value > 0 else 2 for dim in kind.shape.dim]
    return (rng.random(shape) * (1 if dtype.kind == "f" else 8)).astype(dtype)


def _child(model: PublicModel, folder: Path, tell: Connection) -> None:
    tell.send(judge(model, folder, tell))


def _apart(model: PublicModel) -> Outcome:
    """In a process of its own, which may crash."""
    context, outcome = multiprocessing.get_context("forkserver"), Outcome(NOT_RUN, "it crashed")
    (hear, tell), start = context.Pipe(False), time.monotonic()
    with tempfile.TemporaryDirectory() as folder:
        (process := context.Process(target=_child, args=(model, Path(folder), tell))).start()
        tell.close()
        try:
            while hear.poll(_MOST_SECONDS):
                outcome = hear.recv()
        except EOFError:
            pass
        process.kill()
        process.join()
    if outcome.kind != NOT_RUN and (outcome.detail or model.set == "packages"):
        figures = f"{outcome.groups} groups, {time.monotonic() - start:.0f} s"
        print(f"{model.name}: {outcome.kind} ({figures}) {outcome.detail}", flush=True)
    return outcome


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sets", nargs="*", metavar="SET", help=f"Of: {', '.join(SETS)}.")
    parser.add_argument("--only", default="", help="A regular expression for the models' names.")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    given = parser.parse_args()
    if unknown := set(given.sets) - set(SETS):
        parser.error(f"there is no set named {min(unknown)!r}")
    multiprocessing.set_forkserver_preload(["onnxweave.pipeline", "models.public"])
    found = (model for name in given.sets or SETS for model in public_models(name))
    models = [model for model in found if re.search(given.only, model.name)]
    rows: dict[str, Counter[str]] = defaultdict(Counter)
    with ThreadPoolExecutor(given.jobs) as pool:
        for model, outcome in zip(models, pool.map(_apart, models), strict=True):
            also = zip(_ALSO, (outcome.groups > 0, outcome.is_noisy), strict=True)
            rows[model.set].update([outcome.kind, *(column for column, holds in also if holds)])
    total = rows["All"] = sum(rows.values(), Counter[str]())
    columns = NOT_RUN, *OUTCOMES, *_ALSO
    print(f"\n| Set | {' | '.join(columns)} |\n|---|{'--:|' * len(columns)}")
    for name, row in rows.items():
        print(f"| {name} | {' | '.join(str(row[column]) for column in columns)} |")
    share = total[OPTIMISED] / max(sum(total[kind] for kind in OUTCOMES), 1)
    print(f"\n{share:.1%} of those that ORT runs were optimised. The goal is {_GOAL:.0%}.")
    return int(share < _GOAL or total[WRONG] + total[CRASHED] > 0)


if __name__ == "__main__":
    sys.exit(main())
