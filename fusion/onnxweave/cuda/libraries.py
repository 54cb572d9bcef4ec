"""NVIDIA's libraries for ORT's CUDA provider, whose wheels are not on the loader's path.

ORT asks for each by its bare name, which finds one that is already loaded. The provider loads
without cuDNN and cuFFT, and opens them in the first run that needs them, once and for all. So they
must be loaded beforehand, even if the provider seems to work. cuDNN finds its own parts.
"""

from __future__ import annotations

import ctypes
import os
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path

from onnxweave.cuda.driver import SYSTEM_DRIVER

CUDNN = "libcudnn.so.9"
LINKED = ("libcudart.so.13", "libcublasLt.so.13", "libcublas.so.13", "libcurand.so.10")
_OPENED_LATER = (CUDNN, "libcufft.so.12", "libnvrtc.so.13")


@cache
def load_libraries() -> None:
    """Prefers one that is loaded, then LD_LIBRARY_PATH, then a wheel. It does not start CUDA."""
    if not opens(SYSTEM_DRIVER):
        return
    chosen_folders = [*filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep))]
    for name in (*LINKED, *_OPENED_LATER):
        if opens(name, os.RTLD_NOLOAD) or any(Path(f, name).exists() for f in chosen_folders):
            continue
        in_wheels = (path for root in sys.path for path in Path(root).glob(f"nvidia/*/lib/{name}"))
        if wheel := next(in_wheels, None):
            opens(str(wheel))


def opens(library: str, mode: int = os.RTLD_LOCAL) -> bool:
    with suppress(OSError):
        return bool(ctypes.CDLL(library, mode))
    return False
