"""A folder for onnxruntime-genai, through the service."""

import io
import json
import zipfile

import numpy as np
import pytest

import onnxweave
from tests.helpers import files_in, write_folder
from tests.service.helpers import BIAS, pair_model, problem_detail, submit, wait_for_job, zipped

CONFIG, LIBRARY = "genai_config.json", "libonnxweave_runtime.so"
RESULT = {CONFIG, LIBRARY, "onnx/m.onnx", "onnx/m.onnx.data", "tokenizer.json", "empty"}


@pytest.fixture
def source(tmp_path):
    folder = write_folder(tmp_path / "Qwen2.5 é", pair_model(), "onnx/m.onnx")
    (folder / "empty").touch()
    return folder


def as_macos_zips(folder):
    litter = ["top/", "top/.DS_Store", f"__MACOSX/top/._{CONFIG}", "__MACOSX/top/onnx/._m.onnx"]
    files = {f"top/{name}": content for name, content in files_in(folder).items()}
    return zipped(files | dict.fromkeys(litter, ""))


def check_result(folder):
    assert set(files_in(folder)) == RESULT
    options = json.loads((folder / CONFIG).read_text())["model"]["decoder"]["session_options"]
    assert options["custom_ops_library"] == LIBRARY
    x = np.ones((2, 2048), np.float32)
    p, _ = onnxweave.session(folder, "emulator").run(None, {"x": x, "y": x})
    np.testing.assert_array_equal(p, x + BIAS)


def test_a_zip_of_the_folder_gives_a_zip_of_the_fused_folder(client, source, tmp_path):
    job = wait_for_job(client, submit(client, as_macos_zips(source), "chat.zip", arch="sm_90"))
    assert job["result"], job["error"]
    assert (job["result"]["filename"], job["result"]["is_folder"]) == ("chat.fused.zip", True)
    content = client.get(job["links"]["model"]).content
    zipfile.ZipFile(io.BytesIO(content)).extractall(tmp_path / "o")
    check_result(tmp_path / "o")


def test_submit_takes_the_folder_or_its_zip_and_gives_either(client, source, run, tmp_path):
    def status(model, output):
        code, printed = run(client.base_url, model, "-o", output, "--arch=sm_90", "--report=r.json")
        return printed.err.splitlines()[-1] if code else 0

    assert [status(source.name, name) for name in ("out", "out", "out.zip", "out.zip")] == [0] * 4
    check_result(tmp_path / "out")
    assert client.get("/jobs").json()["jobs"][0]["result"]["filename"] == "Qwen2.5 é.fused.zip"
    assert set(zipfile.ZipFile(tmp_path / "out.zip").namelist()) == RESULT
    (tmp_path / f"{source.name}.zip").write_bytes(as_macos_zips(source))
    assert status(f"{source.name}.zip", "from zip") == 0
    assert files_in(tmp_path / "from zip") == files_in(tmp_path / "out")
    assert status(f"{source.name}.zip", "alone.onnx") == 0
    assert onnxweave.session(tmp_path / "alone.onnx", "cpu").get_inputs()

    (tmp_path / "out" / "notes.txt").write_text("mine")
    with zipfile.ZipFile(tmp_path / "out.zip", "a") as archive:
        archive.writestr("notes.txt", "mine")
    before = files_in(tmp_path)
    assert all(f"lose {name}/notes.txt" in status(source.name, name) for name in ("out", "out.zip"))
    assert "would overwrite" in status(source.name, source.name)
    assert "would overwrite" in status(source.name, f"{source.name}.zip")
    assert "would overwrite" in status("out.zip", "out.zip")
    assert files_in(tmp_path) == before


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({f"a/{CONFIG}": " " * 1000 + "{,}"}, f"{CONFIG} is not valid JSON"),
        ({f"a/{CONFIG}": '{"model": {"decoder": {"filename": "/m.onnx"}}}'}, "outside its folder"),
        ({"a/onnx/m.onnx": None}, "cannot read onnx/m.onnx"),
        ({"a/onnx/weights.bin": None}, "'weights.bin', which is missing"),
        ({f"b/{CONFIG}": "{}"}, f"2 folders have a {CONFIG} ('a', 'b')"),
    ],
)
def test_a_wrong_folder_is_refused_before_it_becomes_a_job(standin, source, changes, cause):
    files = {f"a/{name}": content for name, content in files_in(source).items()} | changes
    content = zipped({name: content for name, content in files.items() if content is not None})
    detail = problem_detail(standin.post("/optimize", content=content), 422)
    assert cause in detail and str(standin.data_dir) not in detail
