"""Experiments that run programs and time them in CUDA graphs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from ctypes import c_void_p
from pathlib import Path

from onnxweave.cuda.blas import Blas
from onnxweave.cuda.stream import Array, Stream
from onnxweave.cuda.targets import capability
from onnxweave.errors import Error, Unsupported
from onnxweave.measure.inputs import rotation
from onnxweave.measure.programs import BlasStep, Program, bound
from onnxweave.measure.timing import Timing, in_turn
from onnxweave.measure.timing_setup import TimingSetup
from onnxweave.runtime.format import newest_ptx, unpack_code
from onnxweave.weaver.early import FIRST_TARGET

_GRAPH_MICROSECONDS = 500  # Long enough for the events' resolution not to matter.

Addresses = Mapping[str, int]


def has_blas(setup: TimingSetup) -> bool:
    return setup.blas() is not None


def results_of(setup: TimingSetup, inputs: Path, program: Program) -> list[Array]:
    """On the stored inputs themselves."""
    table = _table(setup)
    first = table.inputs(inputs)[0]
    with table.stream.scope():
        own, (launches,) = table.bind(program, [first])
        table.stream.synchronize()
        for launch in launches:
            launch()
        table.stream.synchronize()
        addresses = {**first, **own}
        return [table.stream.download(addresses[b.name], b.shape, b.dtype) for b in program.outputs]


def times_of(setup: TimingSetup, inputs: Path, programs: Sequence[Program]) -> list[Timing]:
    """For one run of each. A graph repeats it, going through the sets of inputs."""
    table = _table(setup)
    stream, sets = table.stream, table.inputs(inputs)

    def timer(program: Program) -> Callable[[], float]:
        runs = table.bind(program, sets)[1]
        stream.synchronize()
        for launch in runs[0]:  # A library may load its kernels only now, which a capture forbids.
            launch()
        once = stream.timed_graph(runs[0])()
        repeats = int(min(max(_GRAPH_MICROSECONDS / max(once, 1), len(runs)), setup.most_repeats))
        replay = stream.timed_graph(
            [launch for n in range(repeats) for launch in runs[n % len(runs)]]
        )
        return lambda: replay() / repeats

    with stream.scope():
        return in_turn(list(map(timer, programs)), setup.warm_up, setup.rounds)


def load_code(stream: Stream, code: bytes, arch: str) -> c_void_p:
    """As the runtime does: the cubin if it loads, and otherwise the PTX."""
    with suppress(KeyError, Error):
        return stream.load(unpack_code(code).cubins[arch])
    return stream.load(newest_ptx(code, arch))


class _Table:
    """What stays on the GPU from one experiment to the next."""

    def __init__(self, setup: TimingSetup) -> None:
        self._setup, self.stream = setup, Stream(setup.driver())
        self._blas = Blas(library, self.stream) if (library := setup.blas()) else None
        self._held = ExitStack()
        self._inputs: dict[Path, list[Addresses]] = {}

    def inputs(self, path: Path) -> list[Addresses]:
        if path not in self._inputs:
            self._held.close()
            self._held.enter_context(self.stream.scope())
            sets = rotation(path, self._setup.most_repeats)
            self._inputs = {
                path: [{n: self.stream.copy_of(a) for n, a in one.items()} for one in sets]
            }
        return self._inputs[path]

    def bind(
        self, program: Program, sets: Sequence[Addresses]
    ) -> tuple[Addresses, list[list[Callable[[], None]]]]:
        """The program's own buffers, and its launches for each set of inputs."""
        own = {b.name: self.stream.allocate(b.size, b.is_zeroed) for b in program.buffers}
        may_overlap = capability(self._setup.gpu.arch) >= FIRST_TARGET
        load = functools.cache(lambda code: load_code(self.stream, code, self._setup.gpu.arch))

        def launches(addresses: Addresses) -> Iterator[Callable[[], None]]:
            for step in program.steps:
                values = bound(step.arguments, addresses)
                if not isinstance(step, BlasStep):
                    kernel = load(step.code), step.entry, step.shape
                    yield self.stream.launcher(*kernel, values, step.starts_early and may_overlap)
                elif self._blas:
                    yield functools.partial(self._blas.gemm, step.gemm, *values)
                else:
                    raise Unsupported("cuBLAS is not installed")

        return own, [list(launches({**one, **own})) for one in sets]


_table = functools.cache(_Table)
