"""A job ends when it is told to, and when its model does not."""

import os
import signal
import subprocess
import sys
import threading
import time

import pytest

import onnxweave
from tests.helpers import save

ENDLESS = """g (float[4] x) => (float[4] y) <int64 n = {1000000000000}> {
    y = Loop(n, , x) <body = b (int64 i, bool go, float[4] v) => (bool on, float[4] w) {
        on = Identity(go)  t = Tanh(v)  w = Neg(t)
    }>
}"""
# Native code that keeps the GIL, as ORT does while it opens a session.
STUCK = """
import ctypes, pathlib, sys
from onnxweave.supervisor import supervise, temporary_folder
from onnxweave.cli.terminal import run

def command():
    with temporary_folder("a"), temporary_folder("b", pathlib.Path(sys.argv[1])):
        print("stuck", flush=True)
        libc, mutex = ctypes.PyDLL(None), ctypes.create_string_buffer(64)
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex) if sys.argv[2] == "hang" else libc.abort()

supervise("program")
run("program", command)
"""


def start(folder, *arguments):
    (folder / "tmp").mkdir()
    environment = {**os.environ, "TMPDIR": str(folder / "tmp")}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, *arguments], env=environment, cwd=folder, **pipes)


def left_in(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_a_long_loop(tmp_path, number):
    save(ENDLESS, tmp_path)
    process = start(tmp_path, "-m", "onnxweave", "optimize", "model.onnx", "-o", "out.onnx")
    earlier = None
    while (now := left_in(tmp_path)) != earlier or len(
        now
    ) < 4:  # Until it has settled in the loop.
        earlier = now
        time.sleep(0.5)
        assert process.poll() is None
    process.send_signal(number)
    assert process.communicate(timeout=20) == ("", "")
    assert process.returncode == 128 + number
    assert left_in(tmp_path) == ["model.onnx", "tmp"]


def test_a_signal_stops_native_code_that_never_returns(tmp_path):
    process = start(tmp_path, "-c", STUCK, tmp_path, "hang")
    assert process.stdout.readline() == "stuck\n"
    time.sleep(0.2)
    process.terminate()
    assert process.communicate(timeout=20) == ("", "")
    assert process.returncode == 128 + signal.SIGTERM and left_in(tmp_path) == ["tmp"]


def test_a_crash_is_named_and_leaves_nothing(tmp_path):
    process = start(tmp_path, "-c", STUCK, tmp_path, "crash")
    assert process.communicate()[1] == "program: error: ended by signal 6 (Aborted)\n"
    assert not [name for name in left_in(tmp_path) if name != "tmp" and "core" not in name]


def test_a_loop_that_does_not_end_is_stopped_with_advice(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXWEAVE_LOOP_SECONDS", "1")
    threads = set(threading.enumerate())
    with pytest.raises(onnxweave.InvalidInput, match=r"Loop did not end .* with --inputs"):
        onnxweave.optimize(save(ENDLESS, tmp_path), tmp_path / "out.onnx")
    for thread in set(threading.enumerate()) - threads:
        thread.join(10)
        assert not thread.is_alive()


def test_a_loop_that_fills_the_memory_is_stopped_too(tmp_path, monkeypatch):
    monkeypatch.setattr("onnxweave.verification.runner._MOST_LOOP_BYTES", 1 << 25)
    text = """g (float[4096] x) => (float[N, 4096] y) <int64 n = {1000000000000}> {
        y = Loop(n, "") <body = b (int64 i, bool go) => (bool on, float[4096] w) {
            on = Identity(go)  f = Cast<to = 1>(i)  w = Add(x, f)
        }>
    }"""
    with pytest.raises(onnxweave.InvalidInput, match="when it had taken"):
        onnxweave.optimize(save(text, tmp_path), tmp_path / "out.onnx")
