import os
import socket
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

import onnxweave
from onnxweave_service import demo
from tests.service.helpers import pair_model

EXAMPLE = Path(__file__).parents[2] / "models" / "example.onnx"


def run_demo(model, temporary):
    with socket.socket() as dead_proxy:  # Bound and not listening, so it refuses connections.
        dead_proxy.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{dead_proxy.getsockname()[1]}"
        variables = {"http_proxy": proxy, "no_proxy": "", "NO_PROXY": "", "TMPDIR": str(temporary)}
        return subprocess.run(
            [sys.executable, "-m", "onnxweave_service.demo", model],
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=300,
        )


def test_the_demo_fuses_the_example_and_checks_it_at_other_sizes(tmp_path):
    run = run_demo(EXAMPLE, tmp_path)
    assert run.returncode == 0, run.stderr
    for expected in ("batch=1, sequence=16", "Launches saved", "batch=3, sequence=21"):
        assert expected in run.stdout
    assert "on stock ONNX Runtime" in run.stdout and "with our kernels" in run.stdout
    assert not list(tmp_path.glob("onnxweave-demo-*"))


def test_the_demo_fails_with_the_services_message(tmp_path):
    (tmp_path / "empty.onnx").touch()
    run = run_demo(tmp_path / "empty.onnx", tmp_path)
    assert run.returncode == 2
    assert run.stderr.splitlines(True)[-1] == "error: empty.onnx is empty\n"


def test_the_demos_check_fails_on_a_different_model(tmp_path):
    model = pair_model()
    onnx.save(model, tmp_path / "original.onnx")
    model.graph.node[1].op_type = "Sigmoid"
    onnx.save(model, tmp_path / "other.onnx")
    with pytest.raises(onnxweave.Error, match="does not match"):
        demo._check(tmp_path / "original.onnx", tmp_path / "other.onnx", {"rows": 3})


def test_the_demo_claims_no_match_for_what_is_unchecked(monkeypatch, capsys):
    verification = {"passed": True, "checks": [], "unchecked": ["the else branch"]}
    monkeypatch.setattr(onnxweave, "verify", lambda *_, **__: verification)
    demo._check(EXAMPLE, EXAMPLE, {})
    printed = capsys.readouterr().out
    assert "Unchecked: the else branch" in printed and "matches the original." not in printed
    verification["passed"] = False
    with pytest.raises(onnxweave.Error, match="not verified"):
        demo._check(EXAMPLE, EXAMPLE, {})
