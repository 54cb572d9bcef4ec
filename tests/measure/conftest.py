import pytest

from benchmarks.launch_count.standins import environment
from onnxweave.measure import timing_setup
from onnxweave.runtime.ort import ort
from onnxweave.runtime.sessions import CUDA_PROVIDER
from tests.measure.doubles import MadeUpSetup


@pytest.fixture(autouse=True)
def database(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXWEAVE_TUNING_DB", str(path := tmp_path / "tuning.sqlite"))
    return path


@pytest.fixture
def machine(monkeypatch):
    """Gives jobs a made-up GPU with these settings. `machine(None)` takes it away."""

    def install(*absent, **settings):
        monkeypatch.setattr(
            timing_setup, "local_setup", lambda: None if absent else MadeUpSetup(**settings)
        )

    return install


@pytest.fixture
def cuda_provider(monkeypatch):
    """The process starts on stand-in CUDA libraries, where ORT's real CUDA provider loads."""
    if CUDA_PROVIDER not in ort.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    for name, value in environment().items():
        monkeypatch.setenv(name, value)
