"""Fuses the GPU kernels of ONNX models. The names exported here are the whole public API."""

from importlib import import_module
from typing import TYPE_CHECKING

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxweave import tuning
    from onnxweave.comparison import bench, verify
    from onnxweave.cuda.driver import gpu_obstacle, local_gpu
    from onnxweave.cuda.ort_build import ort_damage
    from onnxweave.emulator import emulate
    from onnxweave.forecast.estimate import estimate
    from onnxweave.hub import fetch
    from onnxweave.kernel import Kernel
    from onnxweave.model.check import check_model
    from onnxweave.model.folder import ModelFolder, check_outputs
    from onnxweave.options import Options
    from onnxweave.pipeline import analyze, optimize
    from onnxweave.progress import Progress
    from onnxweave.runtime.graphs import graph_session
    from onnxweave.runtime.library import runtime_library
    from onnxweave.runtime.sessions import session, session_options
    from onnxweave.weaver import preemptible, weave

__all__ = [
    "Error",
    "InvalidInput",
    "Kernel",
    "ModelFolder",
    "Options",
    "Progress",
    "Unsupported",
    "analyze",
    "bench",
    "check_model",
    "check_outputs",
    "emulate",
    "estimate",
    "fetch",
    "gpu_obstacle",
    "graph_session",
    "local_gpu",
    "optimize",
    "ort_damage",
    "preemptible",
    "runtime_library",
    "session",
    "session_options",
    "tuning",
    "verify",
    "weave",
]

# Imported on first use: ONNX Runtime, LLVM and NVRTC together take seconds to load.
_HOMES = {
    "Kernel": "kernel",
    "ModelFolder": "model.folder",
    "Options": "options",
    "Progress": "progress",
    "analyze": "pipeline",
    "bench": "comparison",
    "check_model": "model.check",
    "check_outputs": "model.folder",
    "emulate": "emulator",
    "estimate": "forecast.estimate",
    "fetch": "hub",
    "gpu_obstacle": "cuda.driver",
    "graph_session": "runtime.graphs",
    "local_gpu": "cuda.driver",
    "optimize": "pipeline",
    "ort_damage": "cuda.ort_build",
    "preemptible": "weaver",
    "runtime_library": "runtime.library",
    "session": "runtime.sessions",
    "session_options": "runtime.sessions",
    "verify": "comparison",
    "weave": "weaver",
}


def __getattr__(name: str) -> object:
    if name == "tuning":
        return import_module(f"{__name__}.tuning")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
