"""No output takes the place of an input, or of a file that is not an earlier result."""

import json
import shutil
import sys

import numpy as np
import onnx
import pytest

import onnxweave
from onnxweave import cli
from tests.helpers import normal, parse, stock

CHAIN = "g (float[N, 2048] x) => (float[N, 2048] y) { a = Add(x, w)  y = Tanh(a) }"


def write_model(path, data=None, text=CHAIN, seed=0):
    model = parse(text, w=normal(2048, seed=seed))
    onnx.save(model, path, save_as_external_data=bool(data), location=data)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    def run(line):
        monkeypatch.setattr(sys, "argv", ["onnxweave", *line.split()])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, capsys.readouterr().err

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)
    write_model("m.onnx", "weights.bin")
    return run


@pytest.mark.parametrize(
    ("options", "victim"),
    [
        ("-o theirs.onnx", "theirs.onnx"),
        ("-o taken.onnx.data", "taken.onnx.data"),
        ("-o taken.onnx", "taken.onnx.data"),
        ("-o weights.bin", "weights.bin"),
        ("-o link.onnx", "link.onnx"),
        ("-o samples.npz --inputs samples.npz", "samples.npz"),
        ("-o tuned.db --tuning-db tuned.db", "tuned.db"),
        ("-o out.onnx --report weights.bin", "weights.bin"),
        ("-o out.onnx --report m.onnx", "m.onnx"),
        ("-o out.onnx --report ./out.onnx", "out.onnx"),
        ("-o out.onnx --report out.onnx.data", "out.onnx.data"),
        ("-o out.onnx --report config.json", "config.json"),
        ("-o out.onnx --report taken.onnx.data", "taken.onnx.data"),
        ("-o out.onnx --report samples.npz --inputs samples.npz", "samples.npz"),
    ],
)
def test_a_file_in_the_way_is_named_and_kept(run, tmp_path, options, victim):
    write_model("theirs.onnx", "taken.onnx.data", seed=1)
    np.savez("samples.npz", x=normal(2, 2048))
    (tmp_path / "config.json").write_text('{"hidden_size": 2048}')
    (tmp_path / "link.onnx").symlink_to("m.onnx")
    before = contents(tmp_path)
    status, error = run(f"optimize m.onnx {options}")
    assert status == 2 and f"cannot write {victim}: that would overwrite" in error
    assert contents(tmp_path) == before


def test_running_again_replaces_only_the_earlier_result(run, tmp_path):
    line = "optimize m.onnx -o out.onnx --report r.json --arch sm_90"
    (tmp_path / "out.onnx").touch()
    assert run(line)[0] == 0
    (tmp_path / "weights.bin").unlink()
    write_model("m.onnx", "weights.bin", seed=1)
    assert run(line)[0] == 0 and json.loads((tmp_path / "r.json").read_text())["groups"]
    feeds = {"x": normal(2, 2048)}
    np.testing.assert_array_equal(*(stock(p).run(None, feeds) for p in ("m.onnx", "out.onnx")))

    shutil.copy("out.onnx", "copy.model")  # It reads out.onnx.data too.
    assert "of no other model" in run(line)[1]
    (tmp_path / "copy.model").unlink()
    write_model("m.onnx")
    assert run(line)[0] == 0 and not (tmp_path / "out.onnx.data").exists()


def test_a_result_with_nothing_fused_is_ours_too_and_needs_no_data_file(tmp_path):
    write_model(
        tmp_path / "m.onnx", text=CHAIN.replace("a = Add(x, w)  y = Tanh(a)", "y = Add(x, w)")
    )
    (tmp_path / "out.onnx.data").write_text("unrelated")
    for _ in range(2):
        assert not onnxweave.optimize(tmp_path / "m.onnx", tmp_path / "out.onnx")["groups"]
    assert (tmp_path / "out.onnx.data").read_text() == "unrelated"


def test_a_file_that_appears_during_the_job_is_kept(tmp_path):
    write_model(tmp_path / "m.onnx")

    def progress(now):
        if now.stage == "verify":
            (tmp_path / "out.onnx").write_text("new")

    with pytest.raises(onnxweave.InvalidInput, match="would overwrite"):
        onnxweave.optimize(tmp_path / "m.onnx", tmp_path / "out.onnx", progress=progress)
    assert (tmp_path / "out.onnx").read_text() == "new"


@pytest.mark.parametrize("line", ["tuning export weights.bin", "ptx link a.ptx -o weights.bin"])
def test_the_other_commands_keep_a_models_files_too(run, tmp_path, line):
    (tmp_path / "a.ptx").write_text(".version 8.0\n.target sm_75\n.address_size 64\n")
    before = contents(tmp_path)
    assert "would overwrite" in run(line)[1] and contents(tmp_path) == before
