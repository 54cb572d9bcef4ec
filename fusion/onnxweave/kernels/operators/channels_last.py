"""Operators on tensors whose channels are the last axis.

A node of `DOMAIN` is ONNX's operator of its name, between Transposes that no kernel performs.
model/channels_last.py spells those out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import ClassVar, TypeVar

from onnxweave.kernels.loops import Index, TensorType, Value
from onnxweave.kernels.operators import (
    convolution,
    layout,
    norms,
    quantise,
    reductions,
    resize,
    windows,
)
from onnxweave.kernels.operators.base import Operator, Read
from onnxweave.sizes import Size

DOMAIN = "onnxweave.channels_last"
# The operators here that ONNX lacks.
DEPTHWISE = "DepthwiseConv"  # Its weights are [1, taps..., filters].
DEQUANTIZE = "DequantizeWeights"  # ORT would not move a Transpose up to the codes by itself.
GROUPED_NORM = "GroupedInstanceNormalization"  # Of `groups` of channels, with a weight for each.
PLAIN_NAMES = {
    DEPTHWISE: "Conv",
    DEQUANTIZE: "DequantizeLinear",
    GROUPED_NORM: "InstanceNormalization",
}

_Item = TypeVar("_Item")


def to_last(rank: int) -> tuple[int, ...]:
    """The order of the Transpose that moves the channels from the second axis to the last."""
    return (0, *range(2, rank), 1)


def to_first(rank: int) -> tuple[int, ...]:
    return (0, rank - 1, *range(1, rank - 1))


def filters_to_last(rank: int) -> tuple[int, ...]:
    return (*range(1, rank), 0)


def permuted(items: Sequence[_Item], order: Sequence[int]) -> tuple[_Item, ...]:
    return tuple(items[axis] for axis in order)


def inverse(order: Sequence[int]) -> tuple[int, ...]:
    return tuple(map(order.index, range(len(order))))


class _Turned(Operator):
    """An operator whose threads each compute their own elements, seen through the Transposes."""

    plain: ClassVar[type[Operator]]

    def _orders(self) -> Mapping[int, Sequence[int]]:
        """By input, how its axes are stored."""
        return {0: to_last(len(self.x.shape))}

    @cached_property
    def _inner(self) -> Operator:
        inputs = list(self.inputs)
        for position, order in self._orders().items():
            operand = self.operand(position)
            inputs[position] = replace(operand, shape=permuted(operand.shape, inverse(order)))
        name = PLAIN_NAMES.get(name := self.name.rpartition(".")[2], name)
        inner = self.plain(name, self.opset, self.attributes, tuple(inputs), self.used)
        known = _turned(self.outputs, to_first(len(self.x.shape)))
        return replace(inner, outputs=known or tuple(inner.infer()))

    def infer(self) -> Sequence[TensorType]:
        return _turned(self._inner.outputs, to_last(len(self.x.shape)))

    def requirements(self) -> Iterator[tuple[Size, str]]:
        return self._inner.requirements()

    def cost(self) -> Size:
        return self._inner.cost()

    def reads(self) -> Size:
        return self._inner.reads()

    def aligned(self, position: int) -> bool:
        return self._inner.aligned(position)

    def element(self, read: Read, index: Index, output: int) -> Value:
        orders = self._orders()

        def stored(position: int, at: Index) -> Value:
            return read(position, permuted(at, orders[position]) if position in orders else at)

        return self._inner.element(stored, permuted(index, to_first(len(index))), output)


def _turned(kinds: Sequence[TensorType], order: Sequence[int]) -> tuple[TensorType, ...]:
    return tuple(TensorType(kind.dtype, permuted(kind.shape, order)) for kind in kinds)


class BatchNorm(_Turned):
    plain = norms.BatchNorm


class LRN(_Turned):
    plain = windows.LRN


class Pool(_Turned):
    plain = windows.Pool


class Pad(_Turned):
    plain, settings = layout.Pad, layout.Pad.settings


class Resize(_Turned):
    plain, settings = resize.Resize, resize.Resize.settings


class Dequantize(_Turned):
    plain = quantise.Dequantize


class Depthwise(_Turned):
    """Neighbouring filters' weights lie side by side, as their channels do."""

    plain = convolution.DepthwiseConv

    def _orders(self) -> Mapping[int, Sequence[int]]:
        return {**super()._orders(), 1: filters_to_last(len(self.x.shape))}


class Reduction(reductions.RowOperator):
    """Any of `REDUCTIONS`. Without `keepdims`, it reduces all the pixels."""

    settings = (1,)

    @cached_property
    def _plain(self) -> reductions.Reduction:
        name = self.name.rpartition(".")[2]
        return reductions.Reduction(name, self.opset, self.attributes, self.inputs)

    def reduced_axes(self) -> Sequence[int]:
        return sorted(permuted(to_first(len(self.x.shape)), self._plain.reduced_axes()))

    def infer(self) -> Sequence[TensorType]:
        axes, keeps = self.reduced_axes(), self.attributes.get("keepdims", 1)
        extents = enumerate(self.x.shape)
        return self.like_input(
            [1 if a in axes else e for a, e in extents if keeps or a not in axes]
        )

    def element(self, read: Read, index: Index, output: int) -> Value:
        return reductions.REDUCTIONS[self._plain.name].apply(self, read(0, self.across(index)))


class GroupNorm(norms.GroupNorm):
    channel_axis = -1


class GroupedNorm(GroupNorm):
    @property
    def _weights_per_group(self) -> bool:
        return True


OPERATORS: Mapping[str, type[Operator]] = {
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], Pool),
    **dict.fromkeys(reductions.REDUCTIONS, Reduction),
    **dict.fromkeys(["GroupNormalization", "InstanceNormalization"], GroupNorm),
    "BatchNormalization": BatchNorm,
    "LRN": LRN,
    "Pad": Pad,
    "Resize": Resize,
    DEPTHWISE: Depthwise,
    DEQUANTIZE: Dequantize,
    GROUPED_NORM: GroupedNorm,
}
PRODUCTS: Mapping[str, type[Operator]] = {
    "Conv": convolution.Conv,
    "ConvTranspose": convolution.ConvTranspose,
}
