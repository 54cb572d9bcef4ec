"""PostgreSQL and S3, through the real optimizer and through outages."""

import asyncio
import os

import pytest

from onnxweave_service import housekeeping
from onnxweave_service.service import open_service
from onnxweave_service.settings import load_settings
from tests.service.helpers import (
    failing_checks,
    job_files,
    metric,
    npz,
    problem_detail,
    running_service,
    script,
    starts,
    submit,
    wait_for_job,
    wait_until,
    with_external_data,
    zipped,
)
from tests.service.test_jobs import assert_computes_the_pair

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def variables(cluster):
    return cluster.namespace()


@pytest.fixture(scope="module")
def service(variables, tmp_path_factory):
    with running_service(tmp_path_factory.mktemp("cluster"), standin=True, **variables) as client:
        yield client


def keys(cluster, variables):
    objects = cluster.objects(variables["ONNXWEAVE_STORAGE_URL"].rpartition("/")[2])
    return {each["path"] for each in objects.list().collect() if "stores/" not in each["path"]}


def test_a_model_sent_to_one_server_is_fused_by_another_and_fetched_from_the_first(
    cluster, tmp_path
):
    variables = cluster.namespace()
    model, data = with_external_data(tmp_path, "w.bin")
    # Large enough to be stored in several parts.
    archive = zipped({"top/m.onnx": model, "top/w.bin": data, "top/noise": os.urandom(20 << 20)})
    with (
        running_service(tmp_path / "front", ONNXWEAVE_WORKER="false", **variables) as front,
        running_service(tmp_path / "back", **variables) as back,
    ):
        missing = front.post("/optimize", content=zipped({"m.onnx": model}))
        assert "'w.bin', which is missing" in problem_detail(missing, 422)
        job = wait_for_job(back, submit(front, archive, "m.zip", arch="sm_90"))
        assert_computes_the_pair(front, job, tmp_path)
        whole = front.get(job["links"]["model"]).content
        assert back.get(job["links"]["model"], headers={"Range": "bytes=9-"}).content == whole[9:]

        again = wait_for_job(front, submit(back, archive, "m.zip", arch="sm_90"))
        assert again["reused_from"] == job["id"]
        wait_until(lambda: len(keys(cluster, variables)) == 3)
        for each in (job, again):
            front.delete(each["links"]["self"]).raise_for_status()
        assert not keys(cluster, variables)
        assert not job_files(tmp_path / "front") | job_files(tmp_path / "back")


def test_a_database_outage_gives_503_and_the_running_job_is_not_run_again(
    cluster, service, tmp_path
):
    running = submit(service, script(hold=tmp_path / "go", log=tmp_path / "log"))
    queued = submit(service, script(fail="a \0 is text too"))
    starts(tmp_path / "log")
    with cluster.postgres.down():
        assert "job store" in problem_detail(service.get(f"/jobs/{running}"), 503)
        problem_detail(service.post("/optimize", content=script()), 503)
        problem_detail(service.get("/ready"), 503)
        assert list(failing_checks(service)) == ["database"]
        assert metric(service, "onnxweave_check_ok", check="database") == 0
        (tmp_path / "go").touch()
    job = wait_for_job(service, running)
    assert (job["status"], len(starts(tmp_path / "log"))) == ("succeeded", 1)
    assert wait_for_job(service, queued)["error"]["detail"] == "a \0 is text too"
    wait_until(lambda: service.get("/ready").status_code == 200)


def test_a_storage_outage_gives_503_and_the_job_waits_for_its_end(cluster, service, tmp_path):
    job_id = submit(service, script(hold=tmp_path / "go", log=tmp_path / "log"))
    starts(tmp_path / "log")
    with cluster.seaweed.down():
        (tmp_path / "go").touch()
        assert "storage" in problem_detail(service.post("/optimize", content=script()), 503)
        assert "storage" in problem_detail(service.get("/ready"), 503)
        wait_until(lambda: service.get(f"/jobs/{job_id}").json()["status"] == "queued")
    assert wait_for_job(service, job_id)["status"] == "succeeded"
    wait_until(lambda: service.get("/ready").status_code == 200)


def test_the_sweep_takes_only_old_files_of_ours_that_no_job_needs(
    cluster, variables, service, tmp_path, monkeypatch
):
    done = wait_for_job(service, submit(service, script()))["id"]
    waiting = submit(service, script(), gpu="true")
    objects = cluster.objects(variables["ONNXWEAVE_STORAGE_URL"].rpartition("/")[2])
    orphans = {f"uploads/{32 * 'f'}.0", f"results/{done}/{32 * 'f'}.model"}
    for key in (*orphans, "uploads/notes.txt"):
        objects.put(key, b"content")
    before = keys(cluster, variables)
    assert f"uploads/{waiting}.0" in before
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with open_service(load_settings(data_dir=tmp_path), serving=True) as opened:
        asyncio.run(housekeeping.sweep(opened))
        objects.put("stores/another", b"onnxweave")
        asyncio.run(housekeeping.sweep(opened, min_age=-60))
        assert keys(cluster, variables) == before
        objects.delete("stores/another")
        asyncio.run(housekeeping.sweep(opened, min_age=-60))
    assert before - keys(cluster, variables) == orphans


def test_the_door_reads_samples_from_s3_and_sees_that_an_upload_is_lost(cluster, tmp_path):
    variables = cluster.namespace()
    with running_service(tmp_path, ONNXWEAVE_WORKER="false", **variables) as client:
        job_id = submit(client, script())
        path, upload = f"/jobs/{job_id}/rerun", f"uploads/{job_id}.0"
        refusal = client.post(path, files={"inputs": ("s.npz", npz(z=[1]))})
        assert "no input named 'z'" in problem_detail(refusal, 422)
        assert keys(cluster, variables) == {upload}
        cluster.objects(variables["ONNXWEAVE_STORAGE_URL"].rpartition("/")[2]).delete(upload)
        assert "upload the model again" in problem_detail(client.post(path), 409)
