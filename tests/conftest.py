import os
import tempfile

import pytest

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
pytest.register_assert_rewrite("tests.helpers")


def pytest_configure(config):
    """Compiled kernels are kept with pytest's cache, and the user's measurements stay out."""
    folder = tempfile.TemporaryDirectory()
    config.add_cleanup(folder.cleanup)
    os.environ["ONNXWEAVE_TUNING_DB"] = f"{folder.name}/tuning.sqlite"
    if cache := getattr(config, "cache", None):
        os.environ.setdefault("ONNXWEAVE_CACHE_DIR", str(cache.mkdir("onnxweave")))


def pytest_collection_modifyitems(items):
    from onnxweave.cuda.driver import gpu_obstacle, usable_gpu

    if usable_gpu() is None:
        reason = gpu_obstacle() or "needs an NVIDIA GPU and its driver"
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason=reason))
