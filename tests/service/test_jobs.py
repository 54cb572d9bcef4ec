"""Models go in, in every way that the service takes them, and come back fused."""

import io
import json
import zipfile
from pathlib import Path

import numpy as np
import onnx

import onnxweave
from tests.service.helpers import (
    BIAS,
    job_files,
    pair_bytes,
    pair_model,
    problem_detail,
    submit,
    wait_for_job,
    wait_until,
    with_external_data,
    zipped,
)


def assert_computes_the_pair(client, job, folder, device="cpu"):
    assert job["status"] == "succeeded", job["error"]
    download = client.get(job["links"]["model"]).raise_for_status()
    assert len(download.content) == job["result"]["size"]
    path = folder / job["result"]["filename"]
    if download.headers["content-type"] == "application/zip":
        zipfile.ZipFile(io.BytesIO(download.content)).extractall(folder)
    else:
        path.write_bytes(download.content)
    path = path.with_suffix(".onnx")
    assert {function.domain for function in onnx.load(path).functions} == {"onnxweave"}
    x, y = np.random.default_rng(0).normal(size=(2, 5, 2048)).astype(np.float32)
    p, q = onnxweave.session(path, device=device).run(None, {"x": x, "y": y})
    np.testing.assert_array_equal(p, x + BIAS)
    np.testing.assert_allclose(q, np.tanh(y), rtol=1e-5, atol=1e-6)


def test_a_form_is_accepted_polled_and_downloaded(client, data_dir, tmp_path):
    response = client.post(
        "/optimize",
        files={"model": ("mödel <1>; x.onnx", pair_bytes())},
        data={"dim": "rows=3", "arch": ["sm_80", "8.9"], "strategy": "partition", "shape": ""},
    )
    assert response.status_code == 202
    accepted = response.json()
    assert response.headers["location"] == accepted["links"]["self"] == f"/jobs/{accepted['id']}"
    assert accepted["status"] == "queued"
    assert "no result" in problem_detail(client.get(accepted["links"]["model"]), 409)

    job = wait_for_job(client, accepted["id"])
    assert_computes_the_pair(client, job, tmp_path, "emulator")
    assert job.keys() == accepted.keys()
    assert (job["name"], job["progress"], job["error"]) == ("mödel <1>; x.onnx", 1, None)
    assert job["created_at"] <= job["started_at"] <= job["finished_at"]
    assert client.get(job["links"]["model"]).headers["content-disposition"] == (
        'attachment; filename="m_del__1___x.fused.onnx";'
        " filename*=UTF-8''m%C3%B6del%20%3C1%3E%3B%20x.fused.onnx"
    )

    report = client.get(job["links"]["report"]).json()
    assert report["model"] == "mödel <1>; x.onnx"
    assert report["shapes"]["x"] == [3, 2048]
    assert report["arch"] == ["sm_80", "sm_89"]
    assert job["options"]["strategy"] == "partition"
    assert report["groups"]
    assert report["verification"]["passed"]
    assert job["result"]["launches"] == report["launches"]
    wait_until(lambda: all("storage" in path.parts for path in job_files(data_dir)))
    assert {"fetch", "weave", "store"} < {stage["name"] for stage in job["stages"]}

    mapped = Path(f"/proc/{client.server.pid}/maps").read_text()
    assert "obstore" in mapped and "onnxruntime" not in mapped


def test_a_raw_zip_of_a_macos_folder_takes_its_options_from_the_query(client, tmp_path):
    model, data = with_external_data(tmp_path, "poids é.bin")
    archive = zipped(
        {
            "my model/": "",
            "my model/Net.ONNX": model,
            "my model/Poids e\N{COMBINING ACUTE ACCENT}.BIN": data,
            "__MACOSX/my model/._Net.ONNX": "resource fork",
        }
    )
    response = client.post("/optimize", params={"shape": ["x=2,2048", "y=2x2048"]}, content=archive)
    job = wait_for_job(client, response.json()["id"])
    assert_computes_the_pair(client, job, tmp_path)
    assert job["result"]["filename"] == "Net.fused.zip"
    assert client.get(job["links"]["report"]).json()["shapes"]["x"] == [2, 2048]


def test_data_files_and_sample_inputs_reach_the_optimizer_as_data_only(client, tmp_path):
    model, data = with_external_data(tmp_path, "weights/bias.bin")
    samples = io.BytesIO()
    np.savez(samples, x=np.ones((7, 2048), np.float32), y=np.zeros((7, 2048), np.float32))
    files = [
        ("data", ("weights/bias.bin", data)),
        ("data", ("numpy.py", b"raise SystemExit('an upload was imported')")),
        ("model", ("m.onnx", model)),
        ("inputs", ("samples.npz", samples.getvalue())),
    ]
    job = wait_for_job(client, client.post("/optimize", files=files).json()["id"])
    assert_computes_the_pair(client, job, tmp_path)
    assert client.get(job["links"]["report"]).json()["shapes"]["x"] == [7, 2048]


def test_a_size_that_the_model_does_not_run_at_fails_its_job_with_the_cause(client, data_dir):
    files_before, model = job_files(data_dir), pair_model()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "columns"
    job = wait_for_job(client, submit(client, model.SerializeToString(), dim="columns=3"))
    assert (job["status"], job["result"], job["error"]["code"]) == ("failed", None, "invalid_input")
    detail = job["error"]["detail"]
    assert "`dim=columns=3`" in detail and "--" not in detail
    assert "/pair.onnx" not in detail and data_dir.parent.name not in json.dumps(job)
    assert detail in problem_detail(client.get(job["links"]["model"]), 409)
    assert detail in problem_detail(client.get(job["links"]["report"]), 409)
    client.delete(job["links"]["self"]).raise_for_status()
    wait_until(lambda: job_files(data_dir) <= files_before)


def test_the_example_is_the_one_in_the_repository(client):
    example = Path(__file__).parents[2] / "models" / "example.onnx"
    assert client.get("/example.onnx").content == example.read_bytes()


def test_the_runtime_library_is_served(client):
    response = client.get("/runtime")
    assert response.content == onnxweave.runtime_library().read_bytes()
    assert onnxweave.runtime_library().name in response.headers["content-disposition"]
