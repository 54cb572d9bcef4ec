"""The settings that a kernel can have, and the analytical features of each."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence

from onnxweave.build.sharing import REGISTERS, STRATEGY
from onnxweave.cuda.driver import Gpu
from onnxweave.kernels.choices import Choice
from onnxweave.kernels.region import Region
from onnxweave.kernels.settings import choices
from onnxweave.options import STRATEGIES
from onnxweave.planner.regions import Setting
from onnxweave.weaver.machines import WARP, machine_for

_MOST_SETTINGS = 2000
_REGISTER_CAPS = (0, 32, 64, 80, 128)  # None, and 8, 4, 3 or 2 blocks of 256 threads on an SM.
_BASE_REGISTERS = 24  # A guess at those that hold no results.

Place = tuple[int, ...]


class Candidates:
    """`settings` begin with the default, then differ from it in one thing, best estimate first."""

    def __init__(self, region: Region, strategy: str, gpu: Gpu) -> None:
        self._gpu, self._machine = gpu, machine_for(gpu.arch)
        self._parts = {number: found for number, found in enumerate(choices(region)) if found}
        has_partners = strategy == "auto" and len(region.parts) > 1
        counts = [*map(len, self._parts.values()), len(STRATEGIES) if has_partners else 1]
        places = dict.fromkeys(_places([*counts, len(_REGISTER_CAPS)]))
        self.settings = list(map(self._setting, places))
        self._places = {_key(s): place for s, place in zip(self.settings, places, strict=True)}

    def features(self, setting: Setting) -> list[float]:
        """The eight of Li et al., ICS 2024."""
        if not (chosen := list(self._chosen(self._places[_key(setting)]).values())):
            return []
        blocks, threads = sum(c.blocks for c in chosen), max(c.threads for c in chosen)
        tile, flops = max(c.register_tile for c in chosen), sum(c.flops for c in chosen)
        read, staged = sum(c.global_bytes for c in chosen), sum(c.shared_traffic for c in chosen)
        registers = min(_BASE_REGISTERS + tile, setting[REGISTERS] or 255)
        resident = self._machine.resident(threads, registers, max(c.shared_bytes for c in chosen))
        waves = max(blocks, 1) / (resident * self._gpu.multiprocessors)
        warps = min(resident, blocks / self._gpu.multiprocessors) * threads / WARP
        return [
            waves / math.ceil(waves),  # Wave efficiency.
            resident * threads / self._machine.threads,  # Occupancy.
            tile,  # Instruction-level parallelism.
            warps,  # Warp-level parallelism.
            tile * warps,
            staged / max(read, 1),  # Data reuse.
            flops / max(read, 1),  # Operational intensity at global memory,
            flops / max(staged, 1),  # and at shared memory.
        ]

    def _chosen(self, place: Place) -> dict[int, Choice]:
        return {n: found[p] for (n, found), p in zip(self._parts.items(), place, strict=False)}

    def _setting(self, place: Place) -> dict[str, int]:
        own = {
            f"{number}.{name}": value
            for number, choice in self._chosen(place).items()
            for name, value in choice.setting.items()
        }
        return {**own, STRATEGY: place[-2], REGISTERS: _REGISTER_CAPS[place[-1]]}


def _places(counts: Sequence[int]) -> Iterator[Place]:
    """Of too many combinations, a sample."""
    for step in range(max(counts)):
        for axis in (axis for axis, count in enumerate(counts) if step < count):
            yield tuple(step * (other == axis) for other in range(len(counts)))
    if math.prod(counts) <= _MOST_SETTINGS:
        yield from itertools.product(*map(range, counts))
    else:
        rng = random.Random(0)
        yield from (tuple(map(rng.randrange, counts)) for _ in range(_MOST_SETTINGS))


def _key(setting: Setting) -> tuple[tuple[str, int], ...]:
    return tuple(setting.items())
