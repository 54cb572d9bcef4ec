"""The check of preemptible kernels: their overhead, and an urgent run's latency beside them.

It queues what the runtime does through the driver API, so it needs no CUDA provider in ORT.
"""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Iterable, Sequence
from ctypes import c_size_t, c_void_p
from dataclasses import replace
from functools import partial

import numpy as np
import onnx

from benchmarks.gpu_checks.compare import identical
from benchmarks.gpu_checks.device import Array, Call, Device
from benchmarks.gpu_checks.outcome import Outcome, Parts, Timing
from benchmarks.gpu_checks.samples import sample_models
from benchmarks.gpu_checks.target import Target
from benchmarks.gpu_checks.workloads import MEMBERS, Workload, workload
from onnxweave import sizes
from onnxweave.measure.timing import samples_in_turn
from onnxweave.runtime.flags import LEAVE, RUN, Card
from onnxweave.weaver import Member
from onnxweave.weaver.persistent import make_preemptible

FAMILIES = ("elementwise", "norm")
ROWS, URGENT_ROWS = 98304, 128  # Tensors of 400 MB, and of 0.5 MB.
URGENT_LAUNCHES, BACKGROUND_LAUNCHES = 20, 4
TRIALS, ROUNDS, WARM_UP = 500, 20, 3
_MOST_URGENT = 5

Step = Callable[[], None]


class Lane(Device):
    """A stream with a priority, and the calls that the runtime makes besides launches."""

    def __init__(self, target: Target, urgency: int) -> None:
        super().__init__(target)
        self.card = Card(self._driver)
        self.handle = c_void_p(self.card.new_stream(urgency))

    def clear(self, address: int) -> None:
        self._call("cuMemsetD32Async", c_void_p(address), 0, c_size_t(1), self.handle)

    def await_turn(self, flag: int) -> None:
        self._call("cuStreamWaitValue32_v2", self.handle, c_void_p(flag), 0, 0)

    def drain(self) -> None:
        self._call("cuStreamSynchronize", self.handle)


class Background:
    """One kernel: plain, persistent, and as a session with a priority queues it."""

    def __init__(self, lane: Lane, work: Workload, arch: str) -> None:
        self.lane, self.name, self.flag = lane, work.name, lane.card.new_flag()
        (call,) = work.forms[MEMBERS]()
        self._outputs, self._expected = work.outputs, lane.run([call], work.outputs)
        kernel, state = call.kernel, lane.allocate(4)
        member = Member(kernel.ptx, kernel.entry, kernel.grid, kernel.block, kernel.shared_bytes)
        made = make_preemptible(member, None, None, "preemptible", arch)

        def launch(blocks: int, flag: int) -> Step:
            form = replace(kernel, ptx=made.fused.ptx, entry=made.fused.entry, grid=(blocks, 1, 1))
            return lane.prepared(Call(form, (*call.arguments, np.uint64(state), np.uint64(flag))))

        clear, wait = partial(lane.clear, state), partial(lane.await_turn, self.flag.address)
        first = launch(sizes.evaluate(made.fused.grid[0], {}), self.flag.address)
        last = launch(
            sizes.evaluate(sizes.ceil_div(math.prod(kernel.grid), made.check_every), {}), 0
        )
        self.forms: dict[str, list[Step]] = {
            "plain": [lane.prepared(call)],
            "persistent": [clear, first],
            "session": [clear, wait, first, wait, last],
        }

    def erase(self) -> None:
        for output in self._outputs:
            self.lane.upload(self.lane.address(output), output)
        self.lane.synchronize()

    def results(self) -> tuple[list[Array], list[Array]]:
        """As found, and as the plain kernel gave them."""
        self.lane.synchronize()
        return list(map(self.lane.fetch, self._outputs)), self._expected


def parts(target: Target) -> Parts:
    models = {model.graph.name: model for model in sample_models("families")}
    return {name: partial(compare_forms, target, models[name], ROWS) for name in FAMILIES}


def compare_forms(
    target: Target, model: onnx.ModelProto, rows: int, trials: int = TRIALS, rounds: int = ROUNDS
) -> Outcome:
    outcome, lane, fast = Outcome(), Lane(target, 0), Lane(target, _MOST_URGENT)
    small = workload(model, min(URGENT_ROWS, rows))
    fast.run(calls := small.forms[MEMBERS](), small.outputs)
    urgent = partial(_run, fast, list(map(fast.prepared, calls)) * URGENT_LAUNCHES)
    background = Background(lane, workload(model, rows), target.gpu.arch)
    for name in ("persistent", "session"):
        background.erase()
        _run(lane, background.forms[name])
        outcome.findings.append(identical(f"{background.name}, {name}", *background.results()))
    background.erase()
    _trial(background, background.forms["session"], urgent, LEAVE, delay=50e-6)
    outcome.findings.append(identical(f"{background.name}, preempted", *background.results()))
    if outcome.passed:
        outcome.timings += (overheads := _overheads(background, rounds))
        outcome.timings += _latencies(background, urgent, overheads[0].median_us / 1e6, trials)
    lane.free_buffers()
    return outcome


def _overheads(background: Background, rounds: int) -> list[Timing]:
    timers = [background.lane.timed_graph(steps) for steps in background.forms.values()]
    times = samples_in_turn(timers, WARM_UP, rounds)
    ratios = (np.median(times, axis=1) / np.median(times[0])).round(4).tolist()
    return [
        Timing.of(background.name, name, launches, own, ratio=ratio)
        for name, launches, own, ratio in zip(
            background.forms, (1, 1, 2), times, ratios, strict=True
        )
    ]


def _latencies(background: Background, urgent: Step, seconds: float, trials: int) -> list[Timing]:
    """The urgent run arrives at a random moment of a background kernel that takes `seconds`."""

    def timer(steps: Sequence[Step], flag: int) -> Callable[[], float]:
        moments = np.random.default_rng(0)  # The same for each rival.
        return lambda: _trial(background, steps, urgent, flag, moments.uniform(0, seconds))

    rivals = {
        "alone": timer([], RUN),
        "streams": timer(background.forms["plain"] * BACKGROUND_LAUNCHES, RUN),
        "preempting": timer(background.forms["session"] * BACKGROUND_LAUNCHES, LEAVE),
    }
    times = samples_in_turn(list(rivals.values()), WARM_UP, trials)
    subject, tails = f"urgent, beside {background.name}", np.percentile(times, 99, axis=1).tolist()
    return [
        Timing.of(
            subject,
            name,
            URGENT_LAUNCHES,
            own,
            p99_us=round(p99, 3),
            ratio=round(p99 / tails[0], 4),
        )
        for name, own, p99 in zip(rivals, times, tails, strict=True)
    ]


def _trial(
    background: Background, steps: Sequence[Step], urgent: Step, flag: int, delay: float
) -> float:
    """Microseconds on the host's clock, as the urgent run's caller would count them."""
    for step in steps:
        step()
    arrival = time.perf_counter() + delay
    while (start := time.perf_counter()) < arrival:
        pass
    try:
        background.flag.set(flag)
        urgent()
    finally:
        background.flag.set(RUN)
    latency = time.perf_counter() - start
    background.lane.drain()
    return latency * 1e6


def _run(lane: Lane, steps: Iterable[Step]) -> None:
    for step in steps:
        step()
    lane.drain()
