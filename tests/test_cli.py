import json
import os
import pty
import subprocess
import sys
from contextlib import suppress

import onnx
import pytest

from tests.helpers import EXAMPLE, save

COMMAND = [sys.executable, "-m", "onnxweave"]


def run(*arguments):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, text=True)


@pytest.fixture(scope="module")
def optimized(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cli")
    done = run(
        "optimize",
        EXAMPLE,
        "-o",
        folder / "out.onnx",
        "--dim",
        "sequence=16",
        "--report",
        folder / "r.json",
    )
    assert done.returncode == 0, done.stderr
    return folder, done


def test_optimize_writes_the_model_the_report_and_a_summary(optimized):
    folder, done = optimized
    report = json.loads((folder / "r.json").read_text())
    assert sorted(path.name for path in folder.iterdir()) == ["out.onnx", "r.json"]
    assert report["launches"]["after"] < report["launches"]["before"]
    assert report["arch"] and all(
        set(group["resources"]) == set(report["arch"]) for group in report["groups"]
    )
    assert report["summary"] in done.stdout and "Verified" in done.stdout


def test_analyze_gives_the_plan_that_optimize_carries_out(optimized):
    report = json.loads((optimized[0] / "r.json").read_text())
    plan = json.loads(run("analyze", EXAMPLE, "--dim", "sequence=16", "--json").stdout)
    assert [group["nodes"] for group in plan["groups"]] == [
        group["nodes"] for group in report["groups"]
    ]
    assert plan["launches"] == report["launches"]
    assert plan["verification"] is None


def test_verify_passes_the_result_and_fails_a_changed_one(optimized, tmp_path):
    fused = optimized[0] / "out.onnx"
    assert run("verify", EXAMPLE, fused, "--shape", "x=2x9x64").returncode == 0
    model = onnx.load(fused)
    bias = next(tensor for tensor in model.graph.initializer if tensor.name == "bd")
    bias.raw_data = (onnx.numpy_helper.to_array(bias) + 0.01).tobytes()
    done = run("verify", EXAMPLE, save(model, tmp_path))
    assert done.returncode == 1
    assert "FAILED" in done.stdout and "relative error" in done.stdout


@pytest.mark.parametrize(
    ("content", "options", "cause"),
    [
        (b"", [], "is empty"),
        (EXAMPLE.read_bytes()[:5000], [], "truncated"),
        (b"name,value\n", [], "not an ONNX model"),
        (EXAMPLE.read_bytes(), ["--dim", "bacth=1"], "no dimension named 'bacth': it has 'batch'"),
    ],
    ids=["empty", "truncated", "text", "dimension"],
)
def test_bad_input_gets_one_line_and_leaves_nothing(tmp_path, content, options, cause):
    (tmp_path / "m.onnx").write_bytes(content)
    done = run("optimize", tmp_path / "m.onnx", "-o", tmp_path / "out.onnx", *options)
    assert done.returncode == 2
    assert cause in done.stderr and done.stderr.count("\n") == 1
    assert [path.name for path in tmp_path.iterdir()] == ["m.onnx"]


def test_names_in_a_summary_stay_text(tmp_path):
    model = save(
        'g (float[4] "[bold]\x1b[2J") => (float[4] y) { y = Relu("[bold]\x1b[2J") }', tmp_path
    )
    assert "[bold]\\x1b[2J" in run("analyze", model).stdout


def test_a_terminal_gets_a_progress_bar():
    reader, writer = pty.openpty()
    environment = {**os.environ, "TERM": "xterm"}
    command = [*COMMAND, "analyze", EXAMPLE]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=writer, env=environment):
        os.close(writer)
        shown = b""
        with os.fdopen(reader, "rb", 0) as terminal, suppress(OSError):  # EIO is its end.
            while chunk := terminal.read(1 << 16):
                shown += chunk
    assert b"100%" in shown
