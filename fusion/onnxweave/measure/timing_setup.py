"""The GPU that times are taken on, with its clocks and the rivals that it can run."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from onnxweave.cuda.blas import open_blas
from onnxweave.cuda.driver import Gpu, usable_gpu
from onnxweave.cuda.stream import system_driver


@dataclass(frozen=True)
class TimingSetup:
    """It is sent to a child process. Tests put the emulator and a made-up clock in a subclass."""

    gpu: Gpu
    warm_up: int = 3
    rounds: int = 15
    most_repeats: int = 32  # Of a kernel or a group, in one graph.
    model_rounds: int = 1000
    patience_seconds: float = 20  # For one candidate, after which it is taken to hang.

    @property
    def is_hardware(self) -> bool:
        return type(self) is TimingSetup

    def driver(self) -> Any:
        return system_driver()

    def blas(self) -> Any:
        return open_blas()

    def stopwatch(self, run: Callable[[], None]) -> Callable[[], float]:
        """For ORT's runs, which wait for the GPU: microseconds on the host's clock."""

        def timed() -> float:
            start = time.perf_counter_ns()
            run()
            return (time.perf_counter_ns() - start) / 1000

        return timed


def local_setup() -> TimingSetup | None:
    return TimingSetup(gpu) if (gpu := usable_gpu()) else None
