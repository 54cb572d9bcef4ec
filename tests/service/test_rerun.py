"""A job runs again with other options, on the files that are already stored."""

import io
import zipfile

import numpy as np
import pytest

from tests.service.helpers import (
    job_files,
    metric,
    npz,
    pair_bytes,
    problem_detail,
    running_service,
    script,
    submit,
    wait_for_job,
    wait_until,
    with_external_data,
)


def rerun(client, job_id, **request):
    response = client.post(f"/jobs/{job_id}/rerun", **request)
    assert response.status_code == 202, response.text
    assert response.headers["location"] == response.json()["links"]["self"]
    return response.json()


def stored(client):
    return {path.name for path in job_files(client.data_dir) if path.parent.name == "uploads"}


def rows(count):
    return ("s.npz", npz(x=np.ones((count, 2048), np.float32)))


def test_the_real_optimizer_runs_again_with_other_sizes(client, tmp_path):
    model, data = with_external_data(tmp_path, "w.bin")
    files = {"model": ("m.onnx", model), "data": ("w.bin", data), "inputs": rows(7)}
    first = client.post("/optimize", files=files, data={"arch": "sm_90"}).json()
    client.post(first["links"]["cancel"]).raise_for_status()
    again = rerun(client, first["id"], data={"arch": "sm_80", "dim": "rows=5", "keep_inputs": "no"})
    client.delete(first["links"]["self"]).raise_for_status()
    report = client.get(wait_for_job(client, again["id"])["links"]["report"]).json()
    assert (report["shapes"]["x"], report["arch"]) == ([5, 2048], ["sm_80"])


@pytest.mark.parametrize("state", ["queued", "running", "succeeded", "failed", "cancelled"])
def test_a_job_in_any_state_runs_again_and_its_options_are_replaced(standin, tmp_path, state):
    steps = {"running": {"hold": tmp_path / "never"}, "failed": {"fail": "no"}}.get(state, {})
    waits = state in ("queued", "cancelled")
    old = submit(standin, script(**steps), dim="rows=2", static="true", priority=3, gpu=waits)
    if state == "cancelled":
        standin.post(f"/jobs/{old}/cancel")
    wait_until(lambda: standin.get(f"/jobs/{old}").json()["status"] == state)
    before, job = standin.get(f"/jobs/{old}").json(), rerun(standin, old, params={"target": "h100"})
    assert before["can_rerun"] and before["links"]["rerun"] == f"/jobs/{old}/rerun"
    assert [job["options"][name] for name in ("dims", "static", "target")] == [{}, False, "H100"]
    assert (job["priority"], job["gpu"], job["files"]) == (0, False, before["files"])
    assert job["model_inputs"] == before["model_inputs"]
    assert stored(standin) == {f"{old}.0"}


@pytest.mark.parametrize("order", [1, -1], ids=["old first", "new first"])
def test_shared_files_count_once_and_go_with_their_last_job(backend, tmp_path, order):
    def used():
        return metric(client, "onnxweave_storage_used_bytes")

    with running_service(tmp_path, standin=True, **backend) as client:
        old = submit(client, model := script(), gpu="true")
        first, second = [old, rerun(client, old, data={"gpu": "true"})["id"]][::order]
        assert used() == len(model)
        client.delete(f"/jobs/{first}").raise_for_status()
        assert used() == len(model)
        last = wait_for_job(client, rerun(client, second)["id"])
        assert client.get(last["links"]["model"]).content == model
        for job_id in (second, last["id"]):
            client.delete(f"/jobs/{job_id}").raise_for_status()
        assert used() == 0
        wait_until(lambda: not job_files(tmp_path))


def test_samples_are_kept_replaced_or_dropped(standin):
    files = {"model": ("m.onnx", pair_bytes()), "inputs": rows(3)}
    waiting = {"gpu": "true"}
    old = standin.post("/optimize", files=files, params=waiting).json()
    assert rerun(standin, old["id"], params=waiting)["files"] == old["files"]
    new = rerun(standin, old["id"], params=waiting, files={"inputs": ("t.npz", rows(4)[1])})
    assert [file["name"] for file in new["files"]] == ["m.onnx", "t.npz"]
    bare = rerun(standin, old["id"], params=waiting, files={"keep_inputs": (None, "false")})
    assert bare["files"] == old["files"][:1]
    clash = standin.post(old["links"]["rerun"], data={"dim": "rows=4"})
    assert "is 4, but 3" in problem_detail(clash, 422)
    assert stored(standin) == {f"{old['id']}.0", f"{old['id']}.1", f"{new['id']}.0"}
    standin.delete(new["links"]["self"]).raise_for_status()
    assert len(stored(standin)) == 2


@pytest.mark.parametrize(
    ("request_", "field", "cause"),
    [
        ({"data": {"dim": "row=1"}}, "dim", "no dimension named 'row'"),
        ({"files": {"inputs": ("s.npz", npz(z=np.ones(1)))}}, "inputs", "no input named 'z'"),
        ({"files": {"model": ("m.onnx", b"model")}}, "model", "its own model"),
        ({"data": {"dims": "rows=1"}}, None, "unknown option 'dims'"),
        ({"json": {"dim": "rows=1"}}, None, "as a form"),
    ],
)
def test_a_refusal_leaves_the_old_job_and_its_files(standin, request_, field, cause):
    old = submit(standin, script(), gpu="true")
    response = standin.post(f"/jobs/{old}/rerun", **request_)
    assert cause in problem_detail(response, 422) and response.json().get("field") == field
    assert (len(standin.get("/jobs").json()["jobs"]), stored(standin)) == (1, {f"{old}.0"})


def test_a_browsers_empty_form_means_the_defaults(standin):
    old = submit(standin, script(), gpu="true")
    headers = {"content-type": "multipart/form-data; boundary=b"}
    assert not rerun(standin, old, content=b"--b--\r\n", headers=headers)["gpu"]


def test_an_identical_job_shares_the_result_and_the_upload_and_outlives_its_twin(standin):
    old = wait_for_job(standin, submit(standin, model := script()))["id"]
    assert rerun(standin, old)["reused_from"] == old
    twin = submit(standin, model, "other name.onnx")
    assert stored(standin) == {f"{old}.0"}
    for job in standin.get("/jobs").json()["jobs"][1:]:
        standin.delete(job["links"]["self"]).raise_for_status()
    job = wait_for_job(standin, rerun(standin, twin, data={"reuse": "false"})["id"])
    assert (job["status"], job["reused_from"], job["name"]) == (
        "succeeded",
        None,
        "other name.onnx",
    )


def test_a_key_makes_it_once_and_the_queues_limit_holds(standin):
    old = submit(standin, script(), gpu="true")
    request = {"data": {"gpu": "true"}, "headers": {"Idempotency-Key": "k"}}
    first = rerun(standin, old, files={"inputs": rows(3)}, **request)
    for _ in range(3):
        rerun(standin, old, data={"gpu": "true"})
    problem_detail(standin.post(f"/jobs/{old}/rerun"), 429)
    assert rerun(standin, old, files={"inputs": rows(3)}, **request) == first
    assert "use a new key" in problem_detail(standin.post(f"/jobs/{old}/rerun", **request), 422)
    assert len(stored(standin)) == 2


def test_files_that_storage_has_lost_give_409(standin):
    old = submit(standin, script(), gpu="true")
    (standin.data_dir / f"storage/uploads/{old}.0").unlink()
    assert "upload the model again" in problem_detail(standin.post(f"/jobs/{old}/rerun"), 409)


def test_it_is_the_owners_alone_and_survives_expiry_and_a_restart(tmp_path):
    variables = {"ONNXWEAVE_TOKENS": "mine,theirs", "standin": True}
    with running_service(tmp_path, **variables) as client:
        client.headers["Authorization"] = "Bearer mine"
        old = wait_for_job(client, submit(client, script()))["id"]
        path = f"/jobs/{old}/rerun"
        problem_detail(client.post(path, headers={"Authorization": "Bearer theirs"}), 404)
        problem_detail(client.post(path, headers={"Authorization": "Bearer none"}), 401)
        problem_detail(client.post(path, headers={"Origin": "https://other.example"}), 403)
        new = rerun(client, old, data={"gpu": "true"})["id"]
    with running_service(tmp_path, ONNXWEAVE_JOB_TTL_SECONDS="0.1", **variables) as client:
        client.headers["Authorization"] = "Bearer mine"
        wait_until(lambda: client.get(f"/jobs/{old}").status_code == 404)
    with running_service(tmp_path, **variables) as client:  # It sweeps as it starts.
        client.headers["Authorization"] = "Bearer mine"
        assert wait_for_job(client, rerun(client, new)["id"])["status"] == "succeeded"


def test_a_folder_has_its_files_as_they_were_sent_after_a_job_on_its_graph_alone(client):
    names = ["m/onnx/model.onnx", "m/config.json"]
    files = [("model", (names[0], pair_bytes())), ("data", (names[1], b"{}"))]
    alone = client.post("/optimize", files=files, data={"gpu": "true"}).json()
    assert [file["name"] for file in alone["files"]] == names
    whole = rerun(client, alone["id"], data={"folder": "true", "arch": "sm_90"})
    client.delete(alone["links"]["self"]).raise_for_status()
    download = client.get(wait_for_job(client, whole["id"])["links"]["model"]).content
    assert {"onnx/model.onnx", "config.json"} <= {*zipfile.ZipFile(io.BytesIO(download)).namelist()}


def test_samples_may_have_the_name_of_a_file_of_the_model(client):
    files = {"model": ("m.onnx", pair_bytes()), "data": rows(3)}
    old = client.post("/optimize", files=files, data={"gpu": "true"}).json()
    new = rerun(client, old["id"], files={"inputs": rows(4)}, data={"arch": "sm_90"})
    client.delete(old["links"]["self"]).raise_for_status()
    report = client.get(wait_for_job(client, new["id"])["links"]["report"]).json()
    assert report["shapes"]["x"] == [4, 2048]
