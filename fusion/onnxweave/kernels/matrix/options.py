"""What matrix kernels are made for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from onnx_ir import DataType

from onnxweave.cost.gpus import DEFAULT_TARGETS, Target
from onnxweave.cost.work import Unit
from onnxweave.cuda.targets import TENSOR_ARCHITECTURE, capability
from onnxweave.kernels.dtypes import HALVES


@dataclass(frozen=True)
class MatrixOptions:
    gpu: Target = DEFAULT_TARGETS[0]
    tf32: bool = False  # Whether fp32 operands may be rounded to 10 bits of mantissa.
    # The thin kernel's blocks must suit these too. A measurement holds whatever they are.
    others: tuple[Target, ...] = field(default=(), repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "tf32", self.tf32 and self.has_mma)

    @classmethod
    def for_targets(cls, targets: Sequence[Target], tf32: bool) -> MatrixOptions:
        """Made for the first that has tensor cores. `cuda/turing.py` lowers them for sm_75."""
        found = (cls(gpu, tf32, tuple(t for t in targets if t != gpu)) for gpu in targets)
        return max(found, key=lambda options: options.has_mma)

    @property
    def has_mma(self) -> bool:
        """And cp.async. Without them, half types are multiplied as floats."""
        return capability(self.gpu.arch) >= capability(TENSOR_ARCHITECTURE)

    def unit(self, dtype: DataType) -> Unit:
        """What a tiled product of that type multiplies with."""
        if dtype in HALVES and self.has_mma:
            return Unit.HALF
        return Unit.TF32 if self.tf32 else Unit.FP32
