"""Launches at fixed sizes over named buffers: what launch plans come to, without ORT."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from onnxweave import sizes
from onnxweave.cuda.blas import Gemm
from onnxweave.cuda.stream import Array, Extents
from onnxweave.errors import Error
from onnxweave.runtime.plan import Invoke, Launch, LaunchPlan, Pointer
from onnxweave.sizes import Expr, Size


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_zeroed: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Place(NamedTuple):
    buffer: str
    offset: int = 0


def bound(arguments: Sequence[Place | int], addresses: Mapping[str, int]) -> list[int]:
    return [a if isinstance(a, int) else addresses[a.buffer] + a.offset for a in arguments]


@dataclass(frozen=True)
class KernelStep:
    code: bytes = field(repr=False)
    entry: str
    shape: tuple[Extents, Extents, int]
    arguments: tuple[Place | int, ...]
    starts_early: bool = False


@dataclass(frozen=True)
class BlasStep:
    gemm: Gemm
    arguments: tuple[Place, Place, Place]


@dataclass(frozen=True)
class Program:
    steps: tuple[KernelStep | BlasStep, ...]
    buffers: tuple[Buffer, ...]  # All but the inputs.
    outputs: tuple[Buffer, ...]


class ProgramWriter:
    """Tensors go by name. Several names may stand for one buffer."""

    def __init__(self, inputs: Mapping[str, Array]) -> None:
        self.tensors = {name: Buffer(name, a.shape, a.dtype) for name, a in inputs.items()}
        self._steps: list[KernelStep | BlasStep] = []
        self._buffers: list[Buffer] = []

    def call(
        self, plan: LaunchPlan, code: bytes, inputs: Sequence[str], outputs: Sequence[str]
    ) -> None:
        """What the runtime does for one fused call. Buffers of our own are aligned, and apart."""
        given = [self.tensors[name] for name in inputs]
        symbols = {
            size: extent
            for tensor, buffer in zip(plan.inputs, given, strict=True)
            for size, extent in zip(tensor.shape, buffer.shape, strict=True)
            if isinstance(size, Expr)
        }

        def value(size: Size) -> int:
            return sizes.evaluate(size, symbols)

        def place(pointer: Pointer) -> Place:
            if pointer.kind == "counter":
                return Place(counters.name, pointer.index * counters.dtype.itemsize)
            return Place(buffers[pointer.kind][pointer.index].name)

        def step(launch: Launch) -> KernelStep:
            gx, gy, gz, bx, by, bz = map(value, (*launch.grid, *launch.block))
            arguments = (
                place(a) if isinstance(a, Pointer) else value(a.value) % 2**a.bits
                for a in launch.arguments
            )
            shape = (gx, gy, gz), (bx, by, bz), value(launch.shared_bytes)
            return KernelStep(code, launch.entry, shape, tuple(arguments), launch.starts_early)

        if failed := [check for check in plan.checks if not value(check.condition)]:
            raise Error(failed[0].message)
        for name, tensor in zip(outputs, plan.outputs, strict=True):
            dtype = ir.DataType(tensor.element_type).numpy()
            self.tensors[name] = self._buffer(tuple(map(value, tensor.shape)), dtype)
        if not (branch := next((b for b in plan.branches if value(b.condition)), None)):
            raise Error("no variant of the kernel fits these shapes")
        buffers = {
            "input": given,
            "output": [self.tensors[name] for name in outputs],
            "scratch": [
                self._buffer((value(n),), np.dtype(np.uint8)) for n in branch.scratch_bytes
            ],
        }
        counters = self._buffer((plan.counters,), np.dtype(np.uint32), is_zeroed=True)
        for variants in branch.steps:
            if isinstance(variants, Invoke):
                raise Error(f"ONNX Runtime's {variants.op_type} cannot be replayed alone")
            fitting = (v for v in variants if value(v.condition))
            if not (launch := next(fitting, None)):
                raise Error("no variant of the kernel fits these shapes")
            if all(map(value, launch.grid)):
                self._steps.append(step(launch))

    def multiply(self, gemm: Gemm, a: str, b: str, result: str, shape: tuple[int, ...]) -> None:
        left, right = self.tensors[a], self.tensors[b]
        self.tensors[result] = made = self._buffer(shape, left.dtype)
        self._steps.append(BlasStep(gemm, (Place(left.name), Place(right.name), Place(made.name))))

    def view(self, source: str, result: str, shape: tuple[int, ...]) -> None:
        buffer = self.tensors[source]
        if math.prod(shape) != math.prod(buffer.shape):
            raise Error(f"{source} is not of the size that was planned for")
        self.tensors[result] = Buffer(buffer.name, shape, buffer.dtype)

    def finish(self, outputs: Sequence[str]) -> Program:
        results = tuple(self.tensors[name] for name in outputs)
        return Program(tuple(self._steps), tuple(self._buffers), results)

    def _buffer(
        self, shape: tuple[int, ...], dtype: np.dtype[Any], is_zeroed: bool = False
    ) -> Buffer:
        name = f"\0{len(self._buffers)}"  # No tensor's.
        self._buffers.append(Buffer(name, shape, dtype, is_zeroed))
        return self._buffers[-1]
