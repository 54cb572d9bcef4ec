"""The GPU in this machine, if there is one, and whether our kernels can run on it."""

from __future__ import annotations

import ctypes
import functools
import re
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ParamSpec, TypeVar

from onnxweave.cuda.targets import PTX_ARCHITECTURE, capability
from onnxweave.errors import Error, Unsupported

SYSTEM_DRIVER = "libcuda.so.1"

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")

_MULTIPROCESSOR_COUNT, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 16, 75, 76
_NO_DEVICE = 100
RELEASES = {12: 525, 13: 580}  # The first driver for each CUDA that we support.

# The driver's errors that say nothing against the kernel that met them. PTX that a driver refuses
# is among them: ours has been assembled for its targets, so this GPU is none of those.
_NOT_THE_KERNELS_FAULT = re.compile(
    r"[^:\n]* failed with CUDA_ERROR_(OUT_OF_MEMORY|DEVICE_UNAVAILABLE|DEVICE_NOT_LICENSED"
    r"|INVALID_DEVICE|NO_DEVICE|NOT_INITIALIZED|ECC_UNCORRECTABLE|NVLINK_UNCORRECTABLE"
    r"|OPERATING_SYSTEM|SYSTEM_\w+|MPS_\w+|JIT_\w+|NO_BINARY_FOR_GPU|INVALID_PTX"
    r"|UNSUPPORTED_PTX_VERSION)\b.*"
    r"|(cuInit|cuDevicePrimaryCtxRetain) failed with .*"
)

_set_aside: ContextVar[str] = ContextVar("why the GPU is set aside", default="")


@dataclass(frozen=True)
class Gpu:
    name: str
    arch: str
    multiprocessors: int
    cuda_version: str  # The newest CUDA that the driver supports, such as "13.0".


class GpuFailed(Unsupported):
    """The GPU is busy, full, broken or of another kind. It must not count as a failed check."""


def local_gpu() -> Gpu | None:
    """The first visible GPU, with its `name` and `arch`, or None. It takes none of its memory."""
    return examine(SYSTEM_DRIVER)[0]


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the system's driver supports, or (0, 0). This does not start it."""
    version = ctypes.c_int()
    with suppress(OSError):
        ctypes.CDLL(SYSTEM_DRIVER).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def usable_gpu() -> Gpu | None:
    return None if gpu_obstacle() else local_gpu()


def gpu_obstacle(ordinal: int = 0) -> str:
    """Why a GPU or driver that is present cannot be used. Empty if it can, or there is none.

    Jobs go on as if such a GPU were absent.
    """
    return _set_aside.get() or examine(SYSTEM_DRIVER, ordinal)[1]


def again_without_a_failing_gpu(
    job: Callable[_Arguments, _Result],
) -> Callable[_Arguments, _Result]:
    """If `job` raises GpuFailed it starts again, with the cause as its `gpu_obstacle`.

    So whatever runs kernels for a job calls `raise_if_gpu_failed` before it blames them.
    """

    @functools.wraps(job)
    def guarded(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        try:
            return job(*arguments, **keywords)
        except GpuFailed as error:
            token = _set_aside.set(str(error))
        try:
            return job(*arguments, **keywords)
        finally:
            _set_aside.reset(token)

    return guarded


def raise_if_gpu_failed(problem: object) -> None:
    """`problem` is an error's text from `call` or from the runtime library, wrapped in anything."""
    if found := _NOT_THE_KERNELS_FAULT.search(str(problem)):
        raise GpuFailed(f"the GPU could not be used: {found[0].strip()}") from None


def call(driver: Any, name: str, *arguments: object) -> None:
    """Calls a function of the driver API."""
    if result := getattr(driver, name)(*arguments):
        raise Error(_failure(driver, name, result))


@functools.cache
def examine(driver_library: str, ordinal: int = 0) -> tuple[Gpu | None, str]:
    """A device of that driver, and what keeps it from being used."""
    try:
        driver = ctypes.CDLL(driver_library)
    except OSError:
        return None, ""
    if result := driver.cuInit(0):
        problem = f"the NVIDIA driver did not start: {_failure(driver, 'cuInit', result)}"
        return None, "" if result == _NO_DEVICE else problem
    try:
        gpu = _described(driver, ordinal)
    except Error as error:
        return None, f"the NVIDIA driver does not describe GPU {ordinal}: {error}"
    if capability(gpu.arch) < capability(PTX_ARCHITECTURE):
        return gpu, f"the {gpu.name} is {gpu.arch}, and {PTX_ARCHITECTURE} or later is needed"
    if float(gpu.cuda_version) < (oldest := min(RELEASES)):
        return gpu, (
            f"the driver of the {gpu.name} is for CUDA {gpu.cuda_version}, and one for"
            f" CUDA {oldest} (release {RELEASES[oldest]}) or later is needed"
        )
    return gpu, ""


def _described(driver: Any, ordinal: int) -> Gpu:
    def integer(function: str, *arguments: object) -> int:
        call(driver, function, ctypes.byref(value := ctypes.c_int()), *arguments)
        return value.value

    version, device = integer("cuDriverGetVersion"), integer("cuDeviceGet", ordinal)
    name = ctypes.create_string_buffer(256)
    call(driver, "cuDeviceGetName", name, len(name), device)
    major, minor, multiprocessors = (
        integer("cuDeviceGetAttribute", attribute, device)
        for attribute in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR, _MULTIPROCESSOR_COUNT)
    )
    return Gpu(
        name=name.value.decode(errors="replace"),
        arch=f"sm_{major}{minor}",
        multiprocessors=multiprocessors,
        cuda_version=f"{version // 1000}.{version % 1000 // 10}",
    )


def _failure(driver: Any, function: str, result: int) -> str:
    """Worded as in fusion/runtime/driver.c."""
    name, detail = ctypes.c_char_p(), ctypes.c_char_p()
    driver.cuGetErrorString(result, ctypes.byref(detail))
    driver.cuGetErrorName(result, ctypes.byref(name))
    code = name.value.decode() if name.value else f"error {result}"
    return f"{function} failed with {code}: {(detail.value or b'no detail').decode()}"
