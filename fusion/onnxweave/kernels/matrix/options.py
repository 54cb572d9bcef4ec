"""What matrix kernels are made for."""

from __future__ import annotations

from dataclasses import dataclass

from onnxweave.cost.gpus import DEFAULT_TARGETS, Target
from onnxweave.cuda.targets import TENSOR_ARCHITECTURE, capability


@dataclass(frozen=True)
class MatrixOptions:
    gpu: Target = DEFAULT_TARGETS[0]
    tf32: bool = False  # Whether fp32 operands may be rounded to 10 bits of mantissa.

    def __post_init__(self) -> None:
        object.__setattr__(self, "tf32", self.tf32 and self.has_mma)

    @property
    def has_mma(self) -> bool:
        """And cp.async. Without them, half types are multiplied as floats."""
        return capability(self.gpu.arch) >= capability(TENSOR_ARCHITECTURE)
