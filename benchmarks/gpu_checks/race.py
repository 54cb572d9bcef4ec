"""Whole models as CUDA graphs on one stream, ours and PyTorch's: checked, then timed in turn."""

from __future__ import annotations

import functools
import importlib.util
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.gpu_checks.compare import as_original, identical
from benchmarks.gpu_checks.device import Array, Device
from benchmarks.gpu_checks.outcome import IN_DRAM, IN_L2, Outcome, Timing
from benchmarks.gpu_checks.target import Target
from onnxweave import Unsupported
from onnxweave.cuda.stream import Stream
from onnxweave.measure.programs import KernelStep, Program, bound
from onnxweave.measure.replay import load_code
from onnxweave.measure.timing import samples_in_turn

ROUNDS, WARM_UP_ROUNDS = 200, 20
OURS, TORCH_GRAPH, TORCH_COMPILE = "onnxweave", "torch graph", "torch.compile"

# It gives a function of tensors on the GPU, and its arguments.
TorchModel = Callable[[], tuple[Callable[..., Any], Sequence[Array]]]


@dataclass(frozen=True)
class Entrant:
    replay: Callable[[], None]
    result: Callable[[], Array]  # Of the last replay.
    launches: int = 0  # PyTorch's are not counted.
    predicted_us: float | None = None
    runs: int = 1  # In one replay. The other figures are of one run.


@dataclass(frozen=True)
class Race:
    target: Target
    device: Device
    rounds: int
    tf32: bool = False  # Whether fp32 products may round to it.

    def run(
        self,
        subject: str,
        entrants: Mapping[str, Entrant],
        expected: Array,
        places: Sequence[str] = (IN_L2, IN_DRAM),
    ) -> Outcome:
        outcome, right = Outcome(), {}
        for name, entrant in entrants.items():
            self.device.synchronize()
            entrant.replay()
            result = self._result(entrant)
            finding = as_original(f"{subject}, {name}", [result], [expected], self.tf32)
            outcome.findings.append(finding)
            if finding.passed:
                right[name] = result
        for place in places:
            timers = [self.device.timer_with_weights(place, entrants[n].replay) for n in right]
            samples = samples_in_turn(timers, WARM_UP_ROUNDS, self.rounds)
            for name, times in zip(right, samples, strict=True):
                launches, predicted = entrants[name].launches, entrants[name].predicted_us
                more = {"weights_in": place, "predicted_us": predicted}
                each = [time / entrants[name].runs for time in times]
                outcome.timings.append(Timing.of(subject, name, launches, each, **more))
        # A counter that is left set, or a rare race, shows only now.
        for name in (name for name in right if entrants[name].launches):
            again = [self._result(entrants[name])]
            outcome.findings.append(identical(f"{subject}, {name}, replayed", again, [right[name]]))
        return outcome

    def against_torch(
        self,
        subject: str,
        ours: Entrant,
        rivals: Mapping[str, TorchModel],
        expected: Array,
        places: Sequence[str] = (IN_L2, IN_DRAM),
    ) -> Outcome:
        """Each rival makes as many runs as ours."""
        entrants, skipped = {OURS: ours}, []
        for rival, model in rivals.items():
            try:
                if not (self.target.is_hardware and importlib.util.find_spec("torch")):
                    raise Unsupported("it needs PyTorch, and a GPU")
                entrant = _torch(*model(), self.device, compiled=rival == TORCH_COMPILE)
                entrants[rival] = replace(entrant, runs=ours.runs)
            except Exception as error:  # PyTorch's errors share no narrower base.
                skipped.append(f"{subject}, {rival}: {error}")
        outcome = self.run(subject, entrants, expected, places)
        outcome.skipped += skipped
        return outcome

    def ours(
        self,
        program: Program,
        inputs: Mapping[str, Array],
        shared: Mapping[str, str],
        runs: int = 1,
        weights: Collection[str] = (),
    ) -> Entrant:
        """`shared` has the program's buffers that are an input's. The result is its first.

        Each of the `runs` has a copy of the `weights` to itself.
        """
        stream, output = self.device, program.outputs[0]
        addresses = {name: stream.copy_of(array) for name, array in inputs.items()}
        for buffer in program.buffers:
            addresses[buffer.name] = (
                addresses[shared[buffer.name]]
                if buffer.name in shared
                else stream.allocate(buffer.size, buffer.is_zeroed)
            )
        load = functools.cache(lambda code: load_code(stream, code, self.target.gpu.arch))
        launches = []
        for _ in range(runs):
            addresses |= {name: stream.copy_of(inputs[name]) for name in weights}
            for step in program.steps:
                assert isinstance(step, KernelStep)
                kernel, values = (load(step.code), step.entry), bound(step.arguments, addresses)
                launches.append(stream.launcher(*kernel, step.shape, values, step.starts_early))
        stream.synchronize()
        fetch = functools.partial(
            stream.download, addresses[output.name], output.shape, output.dtype
        )
        return Entrant(stream.graph(launches), fetch, len(program.steps), runs=runs)

    def _result(self, entrant: Entrant) -> Array:
        self.device.synchronize()
        return entrant.result()


def _torch(
    forward: Callable[..., Any], arrays: Sequence[Array], stream: Stream, compiled: bool
) -> Entrant:
    """In one CUDA graph, which is replayed on our stream so that it is timed as ours is."""
    import torch

    arguments = [torch.from_numpy(array).cuda() for array in arrays]
    forward = torch.compile(forward, dynamic=False) if compiled else forward
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.no_grad():
        with torch.cuda.stream(side):
            for _ in range(3):
                forward(*arguments)
        torch.cuda.synchronize()
        with torch.cuda.graph(graph):
            result = forward(*arguments)
    ours = torch.cuda.ExternalStream(stream.handle.value)

    def replay(held: object = (forward, arguments)) -> None:  # The graph has their addresses.
        with torch.cuda.stream(ours):
            graph.replay()

    return Entrant(replay, lambda: result.cpu().numpy())
