"""The normalisations."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property

from onnx_ir import DataType

from onnxweave.errors import Unsupported
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.loops import Index, Literal, Rows, Shape, TensorType, Value, compute
from onnxweave.kernels.operators import merges
from onnxweave.kernels.operators.base import Operator, Read
from onnxweave.kernels.operators.reductions import RowOperator
from onnxweave.sizes import Size, equal, exact_quotient, product


class Normalisation(RowOperator):
    default_epsilon = 1e-5
    centres = True

    def cost(self) -> Size:
        return 8

    def statistics(self, row: Value) -> tuple[Value, Value]:
        """The mean and the inverse deviation. Two passes, which stay exact far from zero."""
        mean = self.mean(row) if self.centres else Literal(row.dtype, 0)
        centred = merges.difference(row, mean)
        epsilon = Literal(row.dtype, self.attributes.get("epsilon", self.default_epsilon))
        return mean, compute(
            "1 / sqrt({0} + {1})", self.mean(compute("multiply({0}, {0})", centred)), epsilon
        )

    def normalised(self, x: Value, row: Value, scale: Value, bias: Value | None) -> Value:
        mean, inverse = self.statistics(row)
        unit = compute("{0} * {1}", merges.difference(x, mean), inverse)
        if bias is None:
            return compute("{0} * {1}", unit, scale, dtype=self.dtype)
        return compute("fma({T}({0}), {T}({1}), {T}({2}))", unit, scale, bias, dtype=self.dtype)


class LayerNorm(Normalisation):
    """Also RMSNormalization, and ORT's SimplifiedLayerNormalization."""

    @property
    def centres(self) -> bool:  # type: ignore[override]
        return self.name == "LayerNormalization"

    def reduced_axes(self) -> Sequence[int]:
        return range(self.axis(default=-1), len(self.x.shape))

    def infer(self) -> Sequence[TensorType]:
        if self.attributes.get("stash_type", 1) != DataType.FLOAT:
            raise Unsupported("it asks for statistics in another type than float")
        if any(len(shape) > len(self.x.shape) for shape in self._weight_shapes()):
            raise Unsupported("its weights have more axes than its input")
        axes = self.reduced_axes()
        per_row = tuple(1 if axis in axes else extent for axis, extent in enumerate(self.x.shape))
        statistics = [TensorType(DataType.FLOAT, per_row)] * (len(self.used) - 1)
        return [TensorType(self.operand(1).dtype, self.x.shape), *statistics]

    def _weight_shapes(self) -> list[Shape]:
        return [self.operand(position).shape for position in (1, 2) if self.has(position)]

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        return ((shape, self.shape) for shape in self._weight_shapes())

    def element(self, read: Read, index: Index, output: int) -> Value:
        row = read(0, self.across(index, output))
        if output:
            statistic = self.statistics(row)[output - 1 if self.centres else 1]
            return compute("{0}", statistic, dtype=DataType.FLOAT)
        bias = self.read_broadcast(read, 2, index) if self.has(2) else None
        return self.normalised(read(0, index), row, self.read_broadcast(read, 1, index), bias)


class SkipLayerNorm(Normalisation):
    """com.microsoft's norms of input + skip + bias. Output 3 is that sum."""

    default_epsilon = 1e-12

    @property
    def centres(self) -> bool:  # type: ignore[override]
        return "Simplified" not in self.name

    def reduced_axes(self) -> Sequence[int]:
        return [len(self.x.shape) - 1]

    def aligned(self, position: int) -> bool:
        return position <= 1

    def infer(self) -> Sequence[TensorType]:
        if any(self.used[1:3]) or len(self.x.shape) < max(len(self.operand(1).shape), 2):
            raise Unsupported("its statistics are used, or its inputs have unusual ranks")
        statistic = TensorType(DataType.FLOAT, (*self.x.shape[:-1], 1))
        (result,) = self.like_input(self.x.shape)
        return [result, statistic, statistic, result][: len(self.used)]

    def broadcasts(self) -> Iterator[tuple[Shape, Shape]]:
        return ((self.operand(position).shape, self.shape) for position in self.data_positions())

    def element(self, read: Read, index: Index, output: int) -> Value:
        def summed(at: Index) -> Value:
            total = compute("{0} + {1}", read(0, at), self.read_broadcast(read, 1, at))
            if self.has(bias := 4 if self.centres else 3):
                return compute("{0} + {1}", total, self.read_broadcast(read, bias, at))
            return total

        if output == 3:
            return summed(index)
        shift = self.read_broadcast(read, 3, index) if self.centres and self.has(3) else None
        scale = self.read_broadcast(read, 2, index)
        return self.normalised(summed(index), summed(self.across(index)), scale, shift)


class GroupNorm(Normalisation):
    """Also InstanceNormalization, which has a group for each channel."""

    channel_axis = 1

    def _groups(self) -> tuple[Size, Size]:
        """How many there are, and the channels in each."""
        if len(self.x.shape) < 2:
            raise Unsupported("its input has no channel axis")
        channels = self.x.shape[self.channel_axis]
        groups = self.attributes.get("num_groups", self.attributes.get("groups", channels))
        if not groups or (width := exact_quotient(channels, groups)) is None:
            raise Unsupported("its channels are not known to divide into its groups")
        return groups, width

    @property
    def _weights_per_group(self) -> bool:
        return "num_groups" in self.attributes and self.opset < 21

    @cached_property
    def rows(self) -> Rows:
        (batch, *rest), (groups, width) = self.x.shape, self._groups()
        if self.channel_axis == 1:
            return Rows(batch * groups, width * product(rest[1:]), 1)
        return Rows.of((batch, product(rest[:-1]), groups, width), (1, 3))

    def infer(self) -> Sequence[TensorType]:
        self._groups()
        return self.like_input(self.x.shape)

    def requirements(self) -> Iterator[tuple[Size, str]]:
        wanted = self._groups()[0] if self._weights_per_group else self.x.shape[self.channel_axis]
        return vector_requirements(self, (1, 2), wanted)

    def element(self, read: Read, index: Index, output: int) -> Value:
        channel = index[self.channel_axis]
        at = (channel // self._groups()[1] if self._weights_per_group else channel,)
        return self.normalised(
            read(0, index), read(0, self.across(index)), read(1, at), read(2, at)
        )


class BatchNorm(Operator):
    types = FLOATS

    def infer(self) -> Sequence[TensorType]:
        if len(self.used) > 1 or self.attributes.get("training_mode") or len(self.x.shape) < 2:
            raise Unsupported("it is in training mode, or its input has no channel axis")
        if any(len(self.operand(position).shape) != 1 for position in range(1, 5)):
            raise Unsupported("its statistics are not one for each channel")
        return self.like_input(self.x.shape)

    def aligned(self, position: int) -> bool:
        return position == 0

    def cost(self) -> Size:
        return 6

    def requirements(self) -> Iterator[tuple[Size, str]]:
        return vector_requirements(self, range(1, 5), self.x.shape[1])

    def element(self, read: Read, index: Index, output: int) -> Value:
        scale, bias, mean, variance = (
            compute("{0}", read(p, (index[1],)), dtype=self.dtype) for p in range(1, 5)
        )
        epsilon = Literal(self.dtype, self.attributes.get("epsilon", 1e-5))
        factor = compute("{0} * rsqrt({1} + {2})", scale, variance, epsilon)
        return compute("fma({0} - {1}, {2}, {3})", read(0, index), mean, factor, bias)


def vector_requirements(
    operator: Operator, positions: Sequence[int], length: Size
) -> Iterator[tuple[Size, str]]:
    for position in positions:
        shape = operator.operand(position).shape
        yield equal(shape[0], length) if len(shape) == 1 else 0, "its weights do not fit its input"
