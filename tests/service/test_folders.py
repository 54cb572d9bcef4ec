"""A model's folder, through the service."""

import io
import json
import shutil
import subprocess
import sys
import zipfile

import numpy as np
import onnx
import pytest

import onnxweave
from tests.helpers import files_in, write_folder, write_hub_folder
from tests.hub_server import serving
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


def write_pairs(folder):
    names = ("onnx/encoder.onnx", "onnx/decoder.onnx", "onnx/decoder_fp16.onnx")
    return write_hub_folder(folder, {name: pair_model() for name in names})


@pytest.mark.parametrize("names", [[], ["decoder_fp16.onnx"]])
def test_submit_gives_the_folder_that_optimize_does(client, run, tmp_path, names):
    source = write_pairs(tmp_path / "in")
    (source / ".env").write_text("private")
    onnxweave.optimize(source, tmp_path / "local", arch="sm_90", tune_seconds=0, file_name=names)
    flags = ["--arch=sm_90", "--report=r.json", *(f"--file-name={name}" for name in names)]
    for output in ("out", "out", "out.zip", "out.zip"):
        code, printed = run(client.base_url, "in", "-o", output, *flags)
        assert code == 0, printed.err
    zipfile.ZipFile(tmp_path / "out.zip").extractall(tmp_path / "unzipped")
    expected = files_in(tmp_path / "local")
    assert files_in(tmp_path / "out") == expected == files_in(tmp_path / "unzipped")
    left = ["onnx/decoder.onnx", "onnx/encoder.onnx"] if names else ["onnx/decoder_fp16.onnx"]
    assert f"Copied unchanged: {', '.join(left)}." in printed.out
    assert json.loads((tmp_path / "r.json").read_text())["folder"]["left"] == left
    stored = client.get(client.get("/jobs").json()["jobs"][0]["links"]["model"]).content
    assert not {".env", *left} & {*zipfile.ZipFile(io.BytesIO(stored)).namelist()}


def test_weights_that_a_copied_graph_reads_are_not_overwritten(client, run, tmp_path):
    (source := tmp_path / "in").mkdir()
    onnx.save(pair_model(), source / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    shutil.copy(source / "m.onnx", source / "m_opt.onnx")
    (source / ".env").write_text("private")
    assert run(client.base_url, "in", "-o", "out", "--arch=sm_90")[0] == 0
    onnxweave.optimize(source, tmp_path / "local", arch="sm_90", tune_seconds=0)
    assert files_in(tmp_path / "out") == files_in(tmp_path / "local")
    stored = client.get(client.get("/jobs").json()["jobs"][0]["links"]["model"]).content
    assert ".env" not in zipfile.ZipFile(io.BytesIO(stored)).namelist()
    assert (tmp_path / "out/m.onnx.data").read_bytes() == (source / "m.onnx.data").read_bytes()
    assert onnxweave.verify(source, tmp_path / "out")["passed"]


def test_a_zip_gives_the_model_that_its_folder_does(client, run, tmp_path):
    source = write_hub_folder(tmp_path / "in", {'a "b".onnx': pair_model()})
    deep = {f"models/deep/{name}": content for name, content in files_in(source).items()}
    (tmp_path / "one.zip").write_bytes(zipped(deep))
    assert run(client.base_url, "one.zip", "-o", "one", "--folder", "--arch=sm_90")[0] == 0
    assert {LIBRARY, "config.json", 'a "b".onnx'} < set(files_in(tmp_path / "one"))

    write_folder(source / "genai", pair_model())
    (tmp_path / "mix.zip").write_bytes(as_macos_zips(source))
    assert run(client.base_url, "mix.zip", "-o", "mix", "--arch=sm_90")[0] == 0
    assert files_in(tmp_path / "mix/genai") == files_in(source / "genai")
    assert files_in(tmp_path / "one").items() < files_in(tmp_path / "mix").items()

    (source / "caf\udce9.txt").touch()
    code, printed = run(client.base_url, "in", "-o", "out.zip")
    assert code == 2 and "whose name is not UTF-8" in printed.err


def test_a_form_names_its_model_and_its_samples_stay_out_of_a_folder(client):
    np.savez(samples := io.BytesIO(), x=np.ones((2, 2048), np.float32))
    model = pair_model().SerializeToString()
    files = [
        ("model", ("m_fp16.onnx", model)),
        ("data", ("m.onnx", model)),
        ("data", ("config.json", b"{}")),
        ("inputs", ("private.npz", samples.getvalue())),
    ]
    alone, whole = (
        wait_for_job(
            client, client.post(f"/optimize?arch=sm_90&folder={it}", files=files).json()["id"]
        )
        for it in ("false", "true")
    )
    assert alone["result"]["filename"] == "m_fp16.fused.onnx"
    names = zipfile.ZipFile(io.BytesIO(client.get(whole["links"]["model"]).content)).namelist()
    assert set(names) == {LIBRARY, "m.onnx", "m_fp16.onnx", "config.json"}


def test_submit_fetches_a_name_and_the_service_does_not(client, tmp_path):
    write_pairs(tmp_path / "hub/acme/net")
    command = [sys.executable, "-m", "onnxweave_service", "submit", "acme/net", "-o", "out"]
    with serving(tmp_path / "hub") as hub:
        flags = [f"--url={client.base_url}", "--arch=sm_90"]
        subprocess.run([*command, *flags], cwd=tmp_path, env=hub.variables, check=True)
    assert client.get("/jobs").json()["jobs"][0]["result"]["filename"] == "net.fused.zip"
    assert {LIBRARY, "config.json", "onnx/encoder.onnx.data"} < set(files_in(tmp_path / "out"))
    assert "must be a file" in problem_detail(
        client.post("/optimize", files={"model": (None, "a/b")}), 422
    )


def test_a_zip_is_a_folder_if_it_has_several_graphs_or_that_is_asked(client, tmp_path):
    several = write_pairs(tmp_path / "several")
    one = write_hub_folder(tmp_path / "one", {"model.onnx": pair_model()})

    def result(source, **options):
        job = submit(client, as_macos_zips(source), "m.zip", arch="sm_90", **options)
        job = wait_for_job(client, job)
        content = client.get(job["links"]["model"]).content
        return job["result"]["summary"], {*zipfile.ZipFile(io.BytesIO(content)).namelist()}

    summary, names = result(several)
    assert "onnx/encoder.onnx: " in summary and "unchanged: onnx/decoder_fp16.onnx." in summary
    assert {LIBRARY, "config.json", "onnx/decoder.onnx.data", "onnx/decoder_fp16.onnx_data"} < names
    assert result(one)[1] == {"model.fused.onnx", "model.fused.onnx.data"}
    assert {LIBRARY, "config.json", "model.onnx"} < result(one, folder="true")[1]


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("gone", "query", "cause"),
    [
        ("a/model.onnx_data", "", "'model.onnx_data', which is missing"),
        ("", "file_name=c.onnx", "the upload has no graph named 'c.onnx'"),
        ("config.json", "", "send one at a time, or with `folder=true`"),
    ],
)
def test_a_wrong_folder_of_several_graphs_is_refused(standin, tmp_path, gone, query, cause):
    graphs = {name: pair_model() for name in ("a/model.onnx", "a/fp16/model.onnx")}
    files = files_in(write_hub_folder(tmp_path / "in", graphs))
    content = zipped({name: content for name, content in files.items() if name != gone})
    assert cause in problem_detail(standin.post(f"/optimize?{query}", content=content), 422)
