"""The table of GPUs.

The figures are from NVIDIA's data sheets, with dense rates. L2's bandwidth is on no data sheet: the
H100's is RRZE-HPC's measurement, and the others are rounded from microbenchmarks or a relative.
"""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from onnxweave.cost.chips import CHIPS, Chip
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.targets import TENSOR_ARCHITECTURE, capability, check_arch
from onnxweave.errors import InvalidInput
from onnxweave.sizes import Size, maximum

_MIB = 1 << 20
_WEIGHT_ROOM = 6  # In the libraries' timings, weights stay only in about a sixth of L2.


@dataclass(frozen=True)
class Reach:
    """What an ordinary kernel gets of the data sheet. The GPU check refits these."""

    launch: float = 1.35  # Microseconds, for a dependent kernel in a CUDA graph on an H100.
    memory: float = 0.82  # Of the bandwidth.
    arithmetic: float = 0.8  # Of the rate at which a multiprocessor could issue the work.
    round_trip: float = 1.4  # Times the idle latency, for queues and the instructions in between.


@dataclass(frozen=True, repr=False)
class Target:
    name: str
    arch: str
    multiprocessors: int
    gigahertz: float
    bandwidth: float  # GB/s, as is L2's.
    l2_mib: int
    l2_bandwidth: float
    teraflops: tuple[float, float, float, float]  # For each `Unit`.
    reach: Reach = Reach()
    resident: float = 0  # The share of the model's weights that stays in L2 from run to run.
    use_tf32: bool = True  # The session's option.

    def __repr__(self) -> str:
        return f"Target({self.name}, {self.arch}, {self.multiprocessors})"

    @property
    def chip(self) -> Chip:
        return CHIPS[self.arch]

    @property
    def weight_room(self) -> int:
        """The most bytes of weights that can be counted on to stay in L2."""
        return self.l2_mib * _MIB // _WEIGHT_ROOM

    @property
    def runs_tf32(self) -> bool:
        """Whether a call takes its TF32 kernels."""
        return self.use_tf32 and capability(self.arch) >= capability(TENSOR_ARCHITECTURE)

    def allowed(self, unit: Unit) -> Unit:
        """What a library multiplies with in its place."""
        return Unit.FP32 if unit is Unit.TF32 and not self.use_tf32 else unit

    def rate(self, unit: Unit) -> float:
        """Operations in a microsecond, at most."""
        return self.teraflops[unit] * 1e6

    def own_rate(self, unit: Unit) -> float:
        """With the instructions that our kernels use."""
        return self.rate(unit) * (self.chip.mma_share if unit in (Unit.TF32, Unit.HALF) else 1)

    def issued(self, work: Work) -> Size:
        """In operations. An ordinary instruction counts as those that could take its place."""
        slot = max(round(2 * self.own_rate(work.unit) / self.rate(Unit.FP32)), 2)
        return maximum(work.issued, work.operations) + slot * work.ordinary

    def with_resident_weights(self, weight_bytes: int) -> Target:
        """As it runs a model whose weights have that many bytes in all. Call it for every model.

        Weights come from DRAM unless the whole model is small enough to stay in L2 from one run to
        the next. The libraries and our kernels both gain by that.
        """
        return replace(self, resident=self._kept(_WEIGHT_ROOM * weight_bytes))

    def dram_bytes(self, moved: float, weights: float) -> float:
        """Of a launch's bytes. Earlier launches have left the activations in L2, if they fit."""
        activations = moved - weights
        return weights * self.cold_share(weights) + activations * self.miss_share(activations)

    def cold_share(self, weights: float) -> float:
        return 1 - min(self.resident, self._kept(_WEIGHT_ROOM * weights)) if weights else 0

    def miss_share(self, activations: float) -> float:
        return 1 - self._kept(activations)

    def _kept(self, size: float) -> float:
        return min(max((1.05 - size / (self.l2_mib * _MIB)) / 0.5, 0), 1)


# Where cuBLAS is measured to start later or to sustain less than on an H100, so do other kernels.
_AMPERE = Reach(launch=1.75, memory=0.74, round_trip=1.7)
_ADA = Reach(memory=0.77, arithmetic=0.62)

# The first of an architecture stands for it. Without TF32, that rate is fp32's.
GPUS = (
    Target("T4", "sm_75", 40, 1.59, 320, 4, 1200, (8.1, 8.1, 65, 0.25), _AMPERE),
    Target(
        "A100", "sm_80", 108, 1.41, 2039, 40, 4500, (19.5, 156, 312, 9.7), _AMPERE
    ),  # SXM, 80 GB.
    Target("A10", "sm_86", 72, 1.7, 600, 6, 1800, (31.2, 62.5, 125, 0.49), _AMPERE),
    Target("Orin", "sm_87", 16, 1.3, 205, 4, 500, (5.3, 21, 43, 0.08), _AMPERE),
    Target("T239", "sm_88", 12, 1.0, 102, 1, 250, (3.1, 6.2, 12, 0.05), _AMPERE),
    Target("L40S", "sm_89", 142, 2.52, 864, 96, 4500, (91.6, 183, 362, 1.4), _ADA),
    Target("L4", "sm_89", 58, 2.04, 300, 48, 1600, (30.3, 60, 121, 0.47), _ADA),
    Target("H100", "sm_90", 132, 1.98, 3350, 50, 5500, (67, 495, 989, 34)),  # SXM.
    Target("H200", "sm_90", 132, 1.98, 4800, 50, 5500, (67, 495, 989, 34)),
    Target("B200", "sm_100", 148, 1.97, 7700, 126, 12000, (75, 1100, 2250, 37)),
    Target("B300", "sm_103", 148, 1.97, 7700, 126, 12000, (75, 1100, 2250, 1.2)),
    Target("Thor", "sm_110", 20, 1.57, 273, 32, 1000, (8.1, 129, 258, 0.13)),
    Target("RTX-PRO-6000", "sm_120", 188, 2.43, 1597, 128, 7000, (120, 234, 468, 1.9)),
    Target("GB10", "sm_121", 48, 2.4, 273, 24, 1500, (30, 60, 120, 0.46)),
)


def target_named(text: str) -> Target:
    for gpu in GPUS:
        if _words(gpu.name) == _words(str(text)):
            return gpu
    raise InvalidInput(f"unknown target {text!r}: choose from {', '.join(g.name for g in GPUS)}")


def target_of(arch: str, name: str = "", multiprocessors: int = 0) -> Target:
    """For an architecture, or for a GPU as its driver names it.

    One that is not in the table gets the figures of a relative, scaled to its multiprocessors.
    """
    relatives = [gpu for gpu in GPUS if gpu.arch == check_arch(arch)]
    known = next((gpu for gpu in relatives if _words(gpu.name) in _words(name)), None)
    gpu = known or replace(relatives[0], name=name or relatives[0].name)
    if multiprocessors in (0, gpu.multiprocessors):
        return gpu
    share = multiprocessors / gpu.multiprocessors
    fp32, tf32, half, fp64 = (rate * share for rate in gpu.teraflops)
    return replace(
        gpu,
        name=name or gpu.name,
        multiprocessors=multiprocessors,
        bandwidth=gpu.bandwidth * share,
        l2_bandwidth=gpu.l2_bandwidth * share,
        teraflops=(fp32, tf32, half, fp64),
    )


def _words(name: str) -> str:
    return f" {' '.join(re.findall('[a-z0-9]+', name.lower()))} "


DEFAULT_TARGETS = tuple(map(target_named, ("H100", "A100", "L40S")))
