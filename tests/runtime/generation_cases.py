"""What a process that is on the stand-ins finds out about the GPU that they pose as."""

import ctypes

from benchmarks.launch_count.calls import take_calls
from benchmarks.launch_count.measure import measure
from onnxweave.cuda.assemble import assemble

PTX = ".version 9.0\n.target {}\n.address_size 64\n.visible .entry k() {{ ret; }}\n"
MAX_DYNAMIC_SHARED_BYTES = 8


def counted(request):
    """ORT's errors cannot be pickled."""
    try:
        return measure(request)
    except Exception as error:
        raise RuntimeError(str(error)) from None
    finally:
        take_calls()


def loads(kind, target):
    image = assemble(PTX.format("sm_75"), target).image if kind == "cubin" else None
    return not _driver().cuModuleLoadData(_result(), image or PTX.format(target).encode())


def launches(grid, block, shared_bytes=0, asked_for=None):
    driver, function = _driver(), ctypes.c_void_p()
    driver.cuModuleGetFunction(ctypes.byref(function), None, b"k")
    if asked_for:
        driver.cuFuncSetAttribute(function, MAX_DYNAMIC_SHARED_BYTES, asked_for)
    error = driver.cuLaunchKernel(function, *grid, *block, shared_bytes, None, None, None)
    assert [call.kind for call in take_calls()][-1] == ("refusals" if error else "driver_launches")
    return not error


def _driver():
    return ctypes.CDLL("libcuda.so.1")


def _result():
    return ctypes.byref(ctypes.c_void_p())
