"""A folder without room is named, whoever meets it, and nothing is left behind."""

import errno
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest

import onnxweave
from onnxweave.cache import cached
from onnxweave.model.workspace import Workspace
from onnxweave.verification.runner import RunFailed, ort_failures
from tests.helpers import normal, parse, save

CHAIN = "g (float[{}] x) => (y) {{ {} a = Add(x, w)  y = Tanh(a) }}"
SUMS = "g (float[1] x) => (y) { e = Expand(x, shape)  y = Tanh(e) }"


def numbers(**values):
    return {name: np.float32(value) for name, value in values.items()}


def refusing(code):
    def write(*_, **__):
        raise OSError(code, os.strerror(code))

    return write


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (parse(CHAIN.format(1, ""), w=normal(100000)), "File too large"),
        (
            parse(
                CHAIN.format(1, "w = Range(zero, end, step)"), **numbers(zero=0, end=1e5, step=1)
            ),
            "ONNX Runtime could not write a file",
        ),
        (parse(SUMS, shape=np.int64([100000])), "File too large"),
    ],
    ids=["our copy of the weights", "ORT's optimised model", "the results of a child process"],
)
def test_a_full_temporary_folder(model, cause, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    done = subprocess.run(
        [sys.executable, "-m", "onnxweave", "optimize", save(model, tmp_path), "-o", "out.onnx"],
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(scratch)},
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (300000, 300000)),
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 1
    assert done.stderr.startswith(f"onnxweave: error: the temporary folder {scratch} is full: ")
    assert cause in done.stderr and "TMPDIR" in done.stderr and done.stderr.count("\n") == 1
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["model.onnx", "scratch"]


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_each_way_to_have_no_room(code, tmp_path, monkeypatch):
    path = save(parse(CHAIN.format(4, ""), w=normal(4)), tmp_path)
    monkeypatch.setattr(Path, "write_bytes", refusing(code))
    with pytest.raises(onnxweave.Error, match=f"temporary folder .* is full: {os.strerror(code)}"):
        onnxweave.estimate(path)
    monkeypatch.setattr(tempfile, "mkdtemp", refusing(code))
    with pytest.raises(onnxweave.Error, match=f"make a temporary folder: {os.strerror(code)}"):
        onnxweave.analyze(path)


def test_a_write_during_a_run_is_not_blamed_on_the_model(tmp_path):
    with pytest.raises(onnxweave.Error, match="is full") as caught:  # noqa: SIM117
        with ort_failures(Workspace(tmp_path), None):
            refusing(errno.ENOSPC)()
    assert not isinstance(caught.value, RunFailed)


def test_a_full_output_folder(tmp_path, monkeypatch):
    path, write = save(parse(CHAIN.format(4, ""), w=normal(4)), tmp_path), Path.write_bytes

    def write_bytes(file, data):
        return (refusing(errno.ENOSPC) if file.name == "out.onnx" else write)(file, data)

    monkeypatch.setattr(Path, "write_bytes", write_bytes)
    with pytest.raises(onnxweave.Error, match=r"cannot write .*out\.onnx: No space left"):
        onnxweave.optimize(path, tmp_path / "out.onnx", arch="sm_90")
    assert list(tmp_path.iterdir()) == [path]


def test_a_full_cache_costs_nothing_and_keeps_no_part(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXWEAVE_CACHE_DIR", str(tmp_path))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, before[1]))
    try:
        data = cached("kind", ["key"], lambda: bytes(1000))
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert data == bytes(1000)
    assert list((tmp_path / "kind").iterdir()) == []


def test_an_allocation_that_fails_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(Workspace, "write", lambda *_: np.zeros(2**60, np.uint8))
    with pytest.raises(onnxweave.Error, match=r"ran out of memory \(Unable to allocate") as caught:
        onnxweave.analyze(save(parse(CHAIN.format(4, ""), w=normal(4)), tmp_path))
    assert isinstance(caught.value, MemoryError)
