"""Runs a model on ORT's CPU provider, with fused calls going to their bodies or to a device."""

from __future__ import annotations

import mmap
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.analysis.dependences import RANDOM_OPERATORS
from onnxweave.cuda.driver import raise_if_gpu_failed
from onnxweave.errors import Error, InvalidInput
from onnxweave.forecast.lacking import with_foreign_marked
from onnxweave.model import protos
from onnxweave.model.barriers import with_barriers
from onnxweave.model.input_arrays import feeder
from onnxweave.model.precision import widened, widened_around_calls, widened_with_rounding
from onnxweave.model.workspace import Workspace, weight_bytes
from onnxweave.runtime.format import MAX_FUNCTIONS, function_count
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import device_session, with_tf32
from onnxweave.verification.expansions import expand
from onnxweave.verification.half_casts import keep_casts_to_half
from onnxweave.verification.pieces import Pieces, is_large, needs_pieces, release_freed_memory
from onnxweave.verification.presents import presents_of
from onnxweave.verification.samples import Feeds
from onnxweave.verification.session_options import lean_options
from onnxweave.verification.substitutes import substitute

Device = Literal["emulator", "gpu"]

_BFLOAT16 = onnx.TensorProto.BFLOAT16
_CHILD_SECONDS = 3600
_LOOP_SECONDS = 30
_WEIGHT_BYTES_A_SECOND = 1 << 22
_MOST_LOOP_BYTES = 4 << 30
_STOP_SECONDS = 0.25


class RunFailed(Error):
    """ORT would not load or run a model."""


class TooLong(RunFailed):
    """A run was stopped at its time limit."""


class Runner:
    """Runs without ORT's rewrites unless `optimised`, and repeatably even if the model is random.

    The CPU provider has next to no bf16 kernels, so those operators run in fp32. Foreign nodes get
    substitutes. The rows of a cache that ORT leaves undefined come back as zeros.
    """

    def __init__(
        self,
        model: onnx.ModelProto,
        workspace: Workspace,
        device: Device | None = None,
        optimised: bool = False,
        flag: int | None = None,
        tf32: bool = False,
        config: Mapping[str, str] | None = None,
    ) -> None:
        self._config = config  # Entries for the session's.
        self._flag, self._tf32 = flag, tf32  # See `device_session` and `with_tf32`.
        self._workspace, self._device, self._optimised = workspace, device, optimised
        self.bfloat16_inputs = {
            v.name for v in model.graph.input if v.type.tensor_type.elem_type == _BFLOAT16
        }
        self._feeder = feeder(model.graph)
        self._is_random = _seed(model := protos.copy(model))
        substitute(model)
        expand(model)
        keep_casts_to_half(model, optimised)
        model = with_barriers(model) if optimised else model
        self._presents, self._count = presents_of(model), len(model.graph.output)
        self._places = _exposed(model, (p.last_positions for p in self._presents.values()))
        if device:
            model = widened_around_calls(model, workspace, _BFLOAT16)
        else:
            model = widened_with_rounding(model, workspace, _BFLOAT16)
        self._path = workspace.write(model)
        self._in_pieces, self._functions = needs_pieces(model), _functions_called(model)
        self._is_large, self._opening = is_large(model), threading.Lock()
        self._session: ort.InferenceSession | Pieces | None = None
        # What the first run of an original may take. Later ones must not fail on a near miss.
        self.first_limit = _loop_seconds(model)
        self._limit = self.first_limit and self.first_limit * (20 if device else 4)

    def run(self, feeds: Feeds, seconds: float | None = None) -> list[Any]:
        with ort_failures(self._workspace, self._device):
            results = _stoppable_run(self._opened(), self._as_fed(feeds), seconds or self._limit)
        return self._defined(results)

    @property
    def runs_in_parallel(self) -> bool:
        """Not if memory is short, nor with a Loop, whose limits watch the whole process."""
        return self._device == "emulator" and not (self._is_large or self._limit)

    def close(self) -> None:
        """Until the next run. Each open session maps all of the weights."""
        self._session = None

    def run_in_child(self, samples: Sequence[Feeds]) -> list[list[Any]]:
        """On stock ORT, in a process that has never loaded our library and may crash alone."""
        job = self._workspace.new_path(".pickle")
        with job.open("wb") as file:
            fed = [self._as_fed(feeds) for feeds in samples]
            pickle.dump((self._path, self._in_pieces, self._is_random, fed), file, protocol=5)
        release_freed_memory()
        command = [sys.executable, "-P", "-m", "onnxweave.verification.stock", str(job)]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=_CHILD_SECONDS)
        except subprocess.TimeoutExpired:
            raise RunFailed(f"stock ONNX Runtime took over {_CHILD_SECONDS} s") from None
        if done.returncode < 0:
            raise RunFailed(f"stock ONNX Runtime crashed with signal {-done.returncode}")
        if done.returncode:
            raise RunFailed(self._workspace.tidy(Error(done.stderr)))
        with job.open("rb") as file:
            return [self._defined(results) for results in pickle.load(file)]

    def _opened(self) -> ort.InferenceSession | Pieces:
        with self._opening:
            if self._session is None or self._is_random:  # A session's generators move on.
                self._session = (
                    Pieces(self._path, self._open) if self._in_pieces else self._open(self._path)
                )
            return self._session

    def _open(self, path: Path) -> ort.InferenceSession:
        settings = self._optimised, self._flag, self._functions, self._tf32, self._config
        return open_session(path, self._device, *settings)

    def _defined(self, results: list[Any]) -> list[Any]:
        for number, present in self._presents.items():
            present.clear_unused(results[number], results[self._places[present.last_positions]])
        return results[: self._count]

    def _as_fed(self, feeds: Feeds) -> dict[str, Any]:
        narrow = ir.DataType.BFLOAT16.numpy()
        return {
            k: v.astype(narrow).astype(np.float32) if k in self.bfloat16_inputs else v
            for k, v in self._feeder(feeds).items()
        }


def with_unrunnable_marked(model: onnx.ModelProto, workspace: Workspace) -> onnx.ModelProto:
    """The foreign nodes are those that a `Runner` has no spelling for either."""

    def as_run(model: onnx.ModelProto) -> onnx.ModelProto:
        expand(model)
        return widened(model, workspace, [_BFLOAT16])

    return with_foreign_marked(model, workspace, as_run)


def open_session(
    path: Path,
    device: Device | None,
    optimised: bool = False,
    flag: int | None = None,
    functions: int = MAX_FUNCTIONS,
    tf32: bool = False,
    config: Mapping[str, str] | None = None,
) -> ort.InferenceSession:
    options = lean_options(optimised, config)
    if device:
        return device_session(path, device, with_tf32(options, tf32), flag, functions)
    return ort.InferenceSession(str(path), options, ["CPUExecutionProvider"], enable_fallback=False)


@contextmanager
def ort_failures(workspace: Workspace, device: Device | None) -> Iterator[None]:
    try:
        yield
    except TooLong:
        raise
    except Exception as error:  # ORT's errors share no narrower base.
        if device == "gpu":
            raise_if_gpu_failed(error)
        raise RunFailed(workspace.tidy(error)) from None


def _functions_called(model: onnx.ModelProto) -> int:
    return function_count(node.op_type for node in protos.all_nodes(model))


def _exposed(model: onnx.ModelProto, names: Iterable[str]) -> dict[str, int]:
    """Makes them outputs. Returns the place of each output."""
    outputs = model.graph.output
    known = {value.name: value for value in (*model.graph.value_info, *model.graph.input)}
    for name in sorted({*names} - {value.name for value in outputs}):
        outputs.append(known.get(name) or helper.make_empty_tensor_value_info(name))
    return {value.name: place for place, value in enumerate(outputs)}


def _loop_seconds(model: onnx.ModelProto) -> float | None:
    """None without a Loop: every other operator ends."""
    if all(node.op_type != "Loop" for node in protos.all_nodes(model)):
        return None
    weights = weight_bytes(model)
    text = os.environ.get("ONNXWEAVE_LOOP_SECONDS") or str(_LOOP_SECONDS)
    if not (text.isdecimal() and 0 < int(text) < 10**7):
        raise InvalidInput(f"ONNXWEAVE_LOOP_SECONDS must be a number of seconds, not {text!r}")
    return int(text) + weights // _WEIGHT_BYTES_A_SECOND


def _stoppable_run(
    session: ort.InferenceSession | Pieces, feeds: Feeds, seconds: float | None
) -> list[Any]:
    """On a thread of its own, so that this one can take a signal. ORT stops between two nodes."""
    options, outcome = ort.RunOptions(), Future[list[Any]]()
    options.log_severity_level = 4

    def run() -> None:
        try:
            outcome.set_result(list(session.run(None, feeds, options)))
        except Exception as error:
            outcome.set_exception(error)

    start, before = time.monotonic(), _own_bytes() if seconds else 0
    try:
        threading.Thread(target=run, daemon=True).start()
        while not wait([outcome], seconds and _STOP_SECONDS).done:
            if seconds and time.monotonic() - start > seconds:
                raise TooLong(f"it was stopped after {seconds:.0f} s")
            if _own_bytes() - before > _MOST_LOOP_BYTES:  # It keeps a result of every pass.
                raise TooLong(f"it was stopped when it had taken {_MOST_LOOP_BYTES >> 30} GB")
        return outcome.result()
    finally:
        options.terminate = True
        wait([outcome], _STOP_SECONDS)


def _own_bytes() -> int:
    """In memory, without the pages of files such as the weights."""
    _, resident, shared, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (resident - shared) * mmap.PAGESIZE


def _seed(model: onnx.ModelProto) -> bool:
    """Gives each random operator without a seed the same one. Returns whether there are any."""
    found = [n for n in protos.all_nodes(model) if n.op_type in RANDOM_OPERATORS and not n.domain]
    found = [node for node in found if node.op_type != "Dropout" or len(node.input) > 2]
    for node in found:
        if all(attribute.name != "seed" for attribute in node.attribute):
            node.attribute.append(
                helper.make_attribute("seed", 1 if node.op_type == "Dropout" else 1.0)
            )
    return bool(found)
