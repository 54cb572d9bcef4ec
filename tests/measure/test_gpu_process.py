"""The measuring child ends with the job that started it."""

import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

JOB = """
import signal, sys
from onnxweave.measure.gpu_process import GpuProcess
signal.signal(signal.SIGINT, signal.default_int_handler)
HANG = "import os, time; print(os.getpid(), file=open(%r, 'w'), flush=True); time.sleep(600)"
with GpuProcess(HANG % sys.argv[1]) as process:  # In place of a TimingSetup.
    process.run(600, exec)
"""


def is_running(pid):
    try:
        return "State:\tZ" not in Path(f"/proc/{pid}/status").read_text()
    except OSError:
        return False


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_hanging_experiment_ends_with_its_job(tmp_path, stop):
    (announced := tmp_path / "pid").touch()
    with subprocess.Popen([sys.executable, "-c", JOB, announced], stderr=subprocess.DEVNULL) as job:
        while not announced.read_text().endswith("\n"):
            assert job.poll() is None
            time.sleep(0.02)
        job.send_signal(stop)
        job.wait(60)
    deadline = time.monotonic() + 60
    while is_running(int(announced.read_text())):
        assert time.monotonic() < deadline
        time.sleep(0.02)
