"""Which products get a kernel of ours."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from onnxweave.errors import Unsupported
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.operators.base import Operator
from onnxweave.kernels.operators.convolution import Conv, DepthwiseConv
from onnxweave.kernels.operators.products import Product
from onnxweave.sizes import Size

_MOST_TAPS = 1024  # Of a depthwise window, which one thread sums.
_WITH_LIBRARY = "it stays with cuBLAS or cuDNN, which offer no PTX to fuse"


@dataclass(frozen=True)
class Policy:
    """`mode` is the option `matmul`. Measuring is for `auto` on a GPU: plan with `own`, and exclude
    the products that lose."""

    mode: str = "library"
    target: MatrixOptions = field(default_factory=MatrixOptions)

    def takes_rows(self, rows: int) -> bool:
        """Whether a product with that many is ours."""
        return self.mode == "own" or (self.mode == "auto" and rows <= THIN)

    def admit(self, operator: Operator, at_typical: Callable[[Size], int]) -> Operator:
        if self.mode == "library" and isinstance(operator, Product):
            raise Unsupported(_WITH_LIBRARY)
        if isinstance(operator, Conv) and _is_direct(operator, at_typical):
            return DepthwiseConv.of(operator)
        if self.mode != "own" and not is_bandwidth_bound(operator, at_typical):
            raise Unsupported(
                "it stays with cuBLAS or cuDNN: it is not bandwidth-bound, and no GPU has measured"
                " our kernel to be faster. --matmul own takes it"
            )
        return operator


LIBRARY = Policy()


def is_bandwidth_bound(operator: Operator, at_typical: Callable[[Size], int]) -> bool:
    """What `auto` takes without a measurement: anything but a product with many rows."""
    if isinstance(operator, Conv):  # Few filters do not make it so, because its windows overlap.
        return _is_direct(operator, at_typical) or at_typical(operator.problem.columns) <= THIN
    return not isinstance(operator, Product) or at_typical(operator.problem.rows) <= THIN


def _is_direct(conv: Conv, at_typical: Callable[[Size], int]) -> bool:
    return conv.is_depthwise and at_typical(conv.problem.depth) <= _MOST_TAPS
