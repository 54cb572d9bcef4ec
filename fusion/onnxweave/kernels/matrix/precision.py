"""Which kernels round fp32 operands to TF32. Their results are judged as those of fp16 are."""

from __future__ import annotations

from onnxweave.cost.work import Unit
from onnxweave.kernels.lower import lower_region
from onnxweave.kernels.matrix.gemm import thin_form
from onnxweave.kernels.matrix.nests import ProductNest
from onnxweave.kernels.region import Region


def uses_tf32(region: Region) -> bool:
    """For any input. Attention and the thin kernel never do."""
    return region.target.tf32 and any(
        isinstance(nest, ProductNest)
        and nest.target.unit(nest.left.dtype) is Unit.TF32
        and thin_form(nest, region.at_typical, may_be_thin=False) is None
        for launch in lower_region(region)
        for nest in launch
    )
