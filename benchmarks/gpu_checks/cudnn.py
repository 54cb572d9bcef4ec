"""cuDNN's 2-D convolution in NCHW, with the algorithm that it finds fastest."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_float, c_int, c_size_t, c_void_p
from typing import Any

from benchmarks.gpu_checks.device import Array, Device
from onnxweave.errors import Error

_ELEMENT_TYPES = {"float32": 0, "float16": 2}
_NCHW, _CROSS_CORRELATION = 0, 1
_TENSOR_MATH, _FMA_MATH = 1, 3  # On fp32, the first is TF32.
_MOST_ALGORITHMS = 16


class Performance(ctypes.Structure):
    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("milliseconds", c_float),
        ("memory", c_size_t),
        ("determinism", c_int),
        ("math", c_int),
        ("reserved", c_int * 3),
    )


def open_cudnn() -> ctypes.CDLL | None:
    from cuda import pathfinder

    with suppress(pathfinder.DynamicLibNotFoundError, OSError):
        return ctypes.CDLL(pathfinder.load_nvidia_dynamic_lib("cudnn").abs_path)
    return None


class Cudnn:
    """Nothing is freed: a check has a process to itself."""

    def __init__(self, library: Any, device: Device) -> None:
        self._library, self._device = library, device
        self._handle = self._create("")
        self._call("cudnnSetStream", self._handle, device.handle)

    def convolution(
        self, arrays: Sequence[Array], attributes: Mapping[str, Any], tf32: bool
    ) -> Callable[[int, int, int], None]:
        """`arrays` are the input, the filters and the result. The padding must be symmetric.

        What it returns takes the addresses of three such arrays.
        """
        kind = _ELEMENT_TYPES[arrays[0].dtype.name]
        x, w, y, convolution = (
            self._create(f"{name}Descriptor")
            for name in ("Tensor", "Filter", "Tensor", "Convolution")
        )
        self._call("cudnnSetTensor4dDescriptor", x, _NCHW, kind, *arrays[0].shape)
        self._call("cudnnSetFilter4dDescriptor", w, kind, _NCHW, *arrays[1].shape)
        self._call("cudnnSetTensor4dDescriptor", y, _NCHW, kind, *arrays[2].shape)
        geometry = *attributes["pads"][:2], *attributes["strides"], 1, 1, _CROSS_CORRELATION
        self._call("cudnnSetConvolution2dDescriptor", convolution, *geometry, 0)  # Sums in fp32.
        self._call("cudnnSetConvolutionGroupCount", convolution, attributes["group"])
        is_exact = arrays[0].dtype.name == "float32" and not tf32
        math = _FMA_MATH if is_exact else _TENSOR_MATH
        self._call("cudnnSetConvolutionMathType", convolution, math)

        found, count = (Performance * _MOST_ALGORITHMS)(), c_int()
        search = x, w, convolution, y, _MOST_ALGORITHMS, byref(count), found
        self._call("cudnnFindConvolutionForwardAlgorithm", self._handle, *search)
        if (best := next((p for p in found[: count.value] if not p.status), None)) is None:
            raise Error("cuDNN has no algorithm for it")
        self._call("cudnnSetConvolutionMathType", convolution, math if is_exact else best.math)
        workspace = c_void_p(self._device.allocate(best.memory)), c_size_t(best.memory)
        return lambda source, filters, result: self._call(
            "cudnnConvolutionForward",
            *(self._handle, byref(c_float(1)), x, c_void_p(source), w, c_void_p(filters)),
            *(convolution, best.algorithm, *workspace, byref(c_float(0)), y, c_void_p(result)),
        )

    def _create(self, name: str) -> c_void_p:
        handle = c_void_p()
        self._call(f"cudnnCreate{name}", byref(handle))
        return handle

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._library, name)(*arguments):
            raise Error(f"{name} failed with status {status}")
