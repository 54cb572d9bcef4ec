"""What ORT's optimiser makes of a diffusion model. Only its CUDA provider has these operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.indexing import replaced
from onnxweave.kernels.loops import Index, Shape, TensorType, Value, compute
from onnxweave.kernels.operators.base import Operator, Read
from onnxweave.kernels.operators.norms import GroupNorm, vector_requirements
from onnxweave.sizes import Size, equal, maximum, product

_SKIP, _BIAS = 3, 4


class SkipGroupNorm(GroupNorm):
    """Of input + skip + bias, which is output 1, and then perhaps SiLU. Also ORT's GroupNorm."""

    channel_axis = -1

    def infer(self) -> Sequence[TensorType]:
        if len(self.x.shape) != 4 or not self.attributes.get("channels_last", 1):
            raise Unsupported("ORT takes only images with their channels last")
        if self.has(_SKIP) and len(self.operand(_SKIP).shape) not in (2, 4):
            raise Unsupported("its skip has neither two axes nor four")
        return [*super().infer()] * len(self.used)

    def aligned(self, position: int) -> bool:
        return position == 0 or (position == _SKIP and len(self.operand(_SKIP).shape) == 4)

    def cost(self) -> Size:
        return super().cost() + 20 * int(self.attributes.get("activation", 0))

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        if self.has(_SKIP) and self.aligned(_SKIP):
            yield self.operand(_SKIP).shape, self.shape

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield from super().requirements()
        batch, *_, channels = self.shape
        yield from vector_requirements(self, [_BIAS] * self.has(_BIAS), channels)
        if self.has(_SKIP):
            skip = self.operand(_SKIP).shape
            pixels = product(skip[1:-1])
            is_whole = maximum(equal(pixels, 1), equal(pixels, product(self.shape[1:-1])))
            fits = equal(skip[0], batch) * equal(skip[-1], channels) * is_whole
            yield fits, "its skip does not fit its input"

    def _summed(self, read: Read, at: Index) -> Value:
        total = read(0, at)
        if self.has(_BIAS):
            total = compute("{0} + {1}", total, read(_BIAS, at[-1:]))
        if not self.has(_SKIP):
            return total
        if self.aligned(_SKIP):
            return compute("{0} + {1}", total, self.read_broadcast(read, _SKIP, at))
        return compute("{0} + {1}", total, read(_SKIP, (at[0], at[-1])))

    def element(self, read: Read, index: Index, output: int) -> Value:
        if output:
            return self._summed(read, index)
        normed = super().element(
            lambda p, at: read(p, at) if p else self._summed(read, at), index, 0
        )
        return (
            compute("{0} * sigmoid({0})", normed) if self.attributes.get("activation") else normed
        )


class BiasSplitGelu(Operator):
    """GEGLU: after the bias, the first half of the last axis times the GELU of the second."""

    types = FLOATS

    def infer(self) -> Sequence[TensorType]:
        if len(self.x.shape) != 3:
            raise Unsupported("ORT takes only inputs with three axes")
        return self.like_input((*self.x.shape[:-1], self.x.shape[-1] // 2))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        yield equal(self.x.shape[-1] % 2, 0), "its last axis is odd"
        yield from vector_requirements(self, [1], self.x.shape[-1])

    def cost(self) -> Size:
        return 33

    def reads(self) -> Size:
        return 2

    def element(self, read: Read, index: Index, output: int) -> Value:
        halves = index, replaced(index, len(index) - 1, index[-1] + self.shape[-1])
        biased = (compute("{0} + {1}", read(0, at), read(1, at[-1:])) for at in halves)
        return compute("{0} * gelu({1})", *biased)
