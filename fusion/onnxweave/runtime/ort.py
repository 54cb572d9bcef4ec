"""The one place that imports ONNX Runtime, whose telemetry must be switched off beforehand."""

import os

from onnxweave.cuda import ort_build
from onnxweave.errors import Error

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

try:
    import onnxruntime as ort
    from onnxruntime import InferenceSession as _  # noqa: F401  What an uninstall leaves imports.
except ImportError as error:
    cause = ort_build.ort_damage() or f"{error}. `onnxweave doctor` has the remedy"
    raise Error(f"ONNX Runtime does not load: {cause}") from error

__all__ = ["ort"]
