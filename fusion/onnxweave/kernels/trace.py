"""An element of a region's tensor as a value, traced back through the operators to the inputs."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping

from onnxweave.kernels.halves import rounded_reads
from onnxweave.kernels.indexing import offset_of
from onnxweave.kernels.loops import Index, Literal, Load, SizeValue, Value
from onnxweave.kernels.operators.base import Operand, Read
from onnxweave.kernels.operators.elementwise import cast
from onnxweave.kernels.region import Region, Step
from onnxweave.sizes import Expr


class Tracer:
    """Tracing stops at the tensors in `given`, which says what their elements are."""

    def __init__(
        self, region: Region, given: Mapping[int, Callable[[Index], Value]] | None = None
    ) -> None:
        self._tensors, self._given = region.tensors, given or {}
        self._producers = {tensor: step for step in region.steps for tensor in step.outputs}
        self._rounded_reads = rounded_reads(region)
        self._values: dict[tuple[int, Index], Value] = {}
        self._rounded = functools.cache(lambda value: cast(value, value.dtype))

    def element(self, tensor: int, index: Index) -> Value:
        """Each operator of a chain deepens Python's stack, so this adds just one frame to it."""
        if (tensor, index) in self._values:
            return self._values[tensor, index]
        kind = self._tensors[tensor]
        value: Value
        if kind.count == 0:
            value = Literal(kind.dtype, 0)  # Never reached: it has no element to ask for.
        elif tensor in self._given:
            value = self._given[tensor](index)
        elif (step := self._producers.get(tensor)) is None:
            value = Load(kind.dtype, tensor, offset_of(index, kind.shape), kind.count)
        else:
            value = step.operator.element(self.reader(step), index, step.outputs.index(tensor))
        self._values[tensor, index] = value
        return value

    def reader(self, step: Step) -> Read:
        def read(position: int, at: Index) -> Value:
            source = step.inputs[position]
            if source is None:
                return known_scalar(step.operator.operand(position))
            value = self.element(source, at)
            is_rounded = (step.outputs[0], source) in self._rounded_reads
            return self._rounded(value) if is_rounded else value

        return read


def known_scalar(operand: Operand) -> Value:
    assert operand.contents is not None
    (number,) = operand.contents
    if isinstance(number, Expr):
        return SizeValue(operand.dtype, number)
    return Literal(operand.dtype, number)
