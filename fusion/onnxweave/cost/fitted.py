"""The libraries' constants, as `python -m benchmarks.fit_time` prints them.

They are fitted to bf16 timings that NVIDIA's aiconfigurator project measured
(github.com/ai-dynamo/aiconfigurator, commit 095f58a, Apache-2.0).
docs/concepts/time.md has the errors.
"""

from __future__ import annotations

from typing import NamedTuple

from onnxweave.cost.gpus import Target
from onnxweave.cost.tiling import Fit, VectorFit


class Fits(NamedTuple):
    product: Fit
    vector: VectorFit
    attention: Fit


FITS = {
    "A100": Fits(
        Fit(3.13, 0.658, 2.23, 137.0, 218.0, 0.99, 51.3, 15.6, 0.937, 0.749, 0.348, 0.509),
        VectorFit(2.64, 0.0159, 40.1, 0.571, 0.69, 0.27),
        Fit(10.9, 0.27, 6.76, 201.0, 30.2, 1.58, 12.2, 44.9, 0.652, 0.516, 1.0, 1.0),
    ),
    "B200": Fits(
        Fit(1.95, 0.36, 2.85, 164.0, 13.7, 1.78, 111.0, 63.9, 0.829, 0.849, 0.543, 0.622),
        VectorFit(4.17, 0.0108, 6.48, 0.44, 0.913, 0.482),
        Fit(7.95, 0.01, 0.1, 2660.0, 436.0, 2.92, 128.0, 2.98, 1.0, 1.0, 1.0, 1.0),
    ),
    "H100": Fits(
        Fit(2.43, 0.536, 2.55, 141.0, 102.0, 2.7, 109.0, 64.0, 0.973, 0.88, 0.757, 0.01),
        VectorFit(3.07, 0.0161, 131.0, 0.854, 0.957, 0.367),
        Fit(10.2, 1.41, 0.624, 105.0, 450.0, 3.34, 109.0, 3.08, 0.984, 0.906, 0.556, 0.775),
    ),
    "L40S": Fits(
        Fit(2.0, 0.01, 1.65, 90.0, 133.0, 0.107, 17.0, 8.72, 0.694, 0.773, 0.535, 0.114),
        VectorFit(1.73, 0.308, 31.8, 0.234, 0.842, 0.346),
        Fit(7.28, 0.01, 3.13, 808.0, 1160.0, 2.23, 99.4, 64.0, 0.623, 0.882, 0.266, 0.482),
    ),
    "RTX-PRO-6000": Fits(
        Fit(1.83, 0.0154, 1.75, 73.0, 240.0, 1.14, 30.2, 13.9, 0.944, 0.936, 0.583, 0.469),
        VectorFit(2.07, 0.01, 28.0, 0.357, 0.94, 0.482),
        Fit(7.58, 0.173, 5.14, 466.0, 898.0, 2.37, 51.1, 13.2, 0.757, 0.996, 0.228, 0.54),
    ),
}
# A GPU takes the constants of the nearest that was measured. They apply to its own data sheet.
_NEAREST = {
    **dict.fromkeys(["sm_75", "sm_80", "sm_86", "sm_87", "sm_88"], "A100"),
    "sm_89": "L40S",
    "sm_90": "H100",
    **dict.fromkeys(["sm_100", "sm_103", "sm_110"], "B200"),
    **dict.fromkeys(["sm_120", "sm_121"], "RTX-PRO-6000"),
}


def fits_for(gpu: Target) -> Fits:
    return FITS[_NEAREST[gpu.arch]]
