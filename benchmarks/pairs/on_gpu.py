"""Checks each form of each pair on a device, and times those that are right."""

from __future__ import annotations

import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache, partial

import numpy as np

from benchmarks.gpu_checks.device import Array, Call
from benchmarks.gpu_checks.outcome import Finding, Outcome, Parts, Timing
from benchmarks.gpu_checks.target import Target
from benchmarks.pairs import forms, kinds
from benchmarks.pairs.bench import Bench, Work
from benchmarks.pairs.forms import Form, Pair
from benchmarks.pairs.savings import AUTO_GRAPH, SERIAL, STREAMS, STREAMS_GRAPH
from onnxweave import Kernel, Unsupported
from onnxweave.measure.timing import samples_in_turn


@dataclass(frozen=True)
class Effort:
    repeats: int  # Runs between the two events.
    rounds: int
    warm_up_rounds: int = 1


EFFORTS = {"small": Effort(20, 15, 2), "large": Effort(2, 7)}
Built = dict[str, Form | Unsupported]


@dataclass(frozen=True)
class _Member:
    kernel: Kernel
    inputs: tuple[kinds.Arguments, kinds.Arguments]  # As the first member, and as the second.
    expected: Array
    findings: list[Finding]


def small_parts(target: Target) -> Parts:
    return Tournament(target, "small").parts()


def large_parts(target: Target) -> Parts:
    return Tournament(target, "large").parts()


class Tournament:
    def __init__(self, target: Target, size: str, pairs: Sequence[Pair] = kinds.PAIRS) -> None:
        self._bench, self._arch = Bench(target), target.gpu.arch
        self._size, self._pairs = size, pairs
        self._member = cache(partial(_prepare, self._bench, size, self._arch))
        self._built: dict[Pair, Future[Built]] = {}
        longest = max(kinds.KINDS[name].outputs[size] for pair in pairs for name in pair)
        self._outputs = np.empty(longest, np.float32), np.empty(longest, np.float32)

    def parts(self) -> Parts:
        return {forms.subject(pair, self._size): partial(self._run, pair) for pair in self._pairs}

    def _run(self, pair: Pair) -> Outcome:
        if pair not in self._built:
            self._build_from(pair)
        return self.time_forms(pair, self._built[pair].result())

    def _build_from(self, first: Pair) -> None:
        """Fusing and assembling take longer than timing. One core is left free for launches."""
        workers = min(max(len(os.sched_getaffinity(0)) - 1, 1), 16)
        pool = ProcessPoolExecutor(workers, multiprocessing.get_context("spawn"))
        for pair in self._pairs[self._pairs.index(first) :]:
            self._built[pair] = pool.submit(forms.fused, pair, self._size, self._arch)
        pool.shutdown(wait=False)

    def time_forms(self, pair: Pair, built: Built) -> Outcome:
        bench, outputs, effort = self._bench, self._outputs, EFFORTS[self._size]
        subject, (a, b) = forms.subject(pair, self._size), map(self._member, pair)
        if (outcome := Outcome([*a.findings, *b.findings])).failed:
            return outcome
        first = Call(a.kernel, (outputs[0], *a.inputs[0]))
        second = Call(b.kernel, (outputs[1], *b.inputs[1]))
        streams = bench.on_two_streams(first, second, effort.repeats)
        works = {
            SERIAL: bench.in_turn([first, second], effort.repeats),
            STREAMS: streams,
            STREAMS_GRAPH: bench.graph([streams]),
        }
        for strategy, form in built.items():
            if not isinstance(form, Form):
                outcome.skipped.append(f"{subject}: {form}")
                continue
            call = Call(bench.kernel_of(form), first.arguments + second.arguments)
            bench.execute(call, outputs)
            wrong = sum(map(bench.differences, outputs, (a.expected, b.expected)))
            detail = f"{wrong} values differ" if wrong else "the same bits"
            outcome.findings.append(Finding(f"{subject}, {strategy}", not wrong, detail))
            if not wrong:
                works[strategy] = bench.in_turn([call], effort.repeats)
        if "auto" in works:
            works[AUTO_GRAPH] = bench.graph([works["auto"]])
        outcome.timings += _timings(bench, subject, works, effort)
        return outcome


def _prepare(bench: Bench, size: str, arch: str, name: str) -> _Member:
    """Runs the kernel alone. NumPy is too slow to check any but the small size."""
    kernel, inputs = bench.kernel_of(forms.alone(name, size, arch)), kinds.inputs(name, size)
    # A view gets a buffer of its own, so that in a pair of like kernels neither warms the cache.
    copies = tuple(a.view() if isinstance(a, np.ndarray) else a for a in inputs)
    expected = np.empty(kinds.KINDS[name].outputs[size], np.float32)
    bench.send(inputs + copies)
    bench.execute(Call(kernel, (expected, *inputs)), [expected])
    findings = [kinds.against_numpy(name, inputs, bench.fetch(expected))] if size == "small" else []
    return _Member(kernel, (inputs, copies), expected, findings)


def _timings(bench: Bench, subject: str, works: dict[str, Work], effort: Effort) -> list[Timing]:
    timers = [bench.held_timer(work) for work in works.values()]
    samples = samples_in_turn(timers, effort.warm_up_rounds, effort.rounds)
    return [
        Timing.of(subject, name, 2 if name in (SERIAL, STREAMS, STREAMS_GRAPH) else 1, times)
        for name, times in zip(works, np.divide(samples, effort.repeats), strict=True)
    ]
