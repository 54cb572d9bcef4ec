"""What matrix kernels are made for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxweave.cuda.targets import MULTIPROCESSORS, TENSOR_ARCHITECTURE, capability


@dataclass(frozen=True)
class Target:
    """The default is a GPU like the H100."""

    multiprocessors: int = MULTIPROCESSORS["sm_90"]
    has_mma: bool = True  # And cp.async. Without them, half types are multiplied as floats.
    tf32: bool = False  # Whether fp32 operands may be rounded to 10 bits of mantissa.

    @classmethod
    def of(
        cls, architectures: Sequence[str], tf32: bool = False, multiprocessors: int = 0
    ) -> Target:
        """Kernels are made for the newest. `cuda/turing.py` lowers them for sm_75."""
        newest = max(architectures, key=capability)
        has_mma = capability(newest) >= capability(TENSOR_ARCHITECTURE)
        return cls(multiprocessors or MULTIPROCESSORS[newest], has_mma, tf32 and has_mma)
