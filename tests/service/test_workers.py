"""Worker processes apart from the server, on one machine's stores and on a cluster's."""

import contextlib
import signal
from pathlib import Path

from onnxweave.cuda.driver import Gpu
from onnxweave.tuning.records import Record
from onnxweave_service.store.database import Database, database_url
from tests.service.helpers import (
    failing_checks,
    is_alive,
    metric,
    problem_detail,
    running_service,
    running_worker,
    script,
    starts,
    submit,
    wait_for_job,
    wait_until,
)


def test_jobs_are_routed_and_outlive_a_killed_and_a_frozen_worker(backend, tmp_path):
    shared = backend or {
        "ONNXWEAVE_DATABASE_URL": f"sqlite:///{tmp_path}/jobs.sqlite",
        "ONNXWEAVE_STORAGE_URL": (tmp_path / "storage").as_uri(),
    }
    shared |= {"ONNXWEAVE_WORKER_TIMEOUT_SECONDS": "8"}
    log, go = tmp_path / "log", tmp_path / "go"
    with contextlib.ExitStack() as stack:
        # Each has a data folder of its own, as on separate machines: only heartbeats can tell.
        server = running_service(
            tmp_path / "server", standin=True, ONNXWEAVE_WORKER="false", **shared
        )
        client = stack.enter_context(server)
        assert "no worker is running" in problem_detail(client.get("/ready"), 503)

        special = submit(client, script(log=tmp_path / "gpu.log"), gpu="true", priority=100)
        held = submit(client, script(hold=go, log=log))
        killed = stack.enter_context(running_worker(tmp_path / "a", **shared))
        assert starts(log)[0]["worker"] == killed.pid
        assert list(failing_checks(client)) == ["gpu"]
        assert client.get("/ready").status_code == 200

        frozen = stack.enter_context(
            running_worker(tmp_path / "b", STANDIN_GPU="T4:sm_75", **shared)
        )
        stack.callback(frozen.send_signal, signal.SIGCONT)
        assert wait_for_job(client, special)["status"] == "succeeded"
        assert starts(tmp_path / "gpu.log")[0]["worker"] == frozen.pid

        killed.kill()
        second = starts(log, 2)[1]
        assert second["worker"] == frozen.pid
        assert "heartbeats" in failing_checks(client)["fleet"]["detail"]

        last = stack.enter_context(running_worker(tmp_path / "c", **shared))
        freeze_between_writes(frozen, shared)
        assert starts(log, 3)[2]["worker"] == last.pid
        go.touch()
        job = wait_for_job(client, held)
        assert (job["status"], job["attempts"]) == ("succeeded", 3)

        # The frozen worker wakes to find its own optimizer done, and must not finish the job again.
        frozen.send_signal(signal.SIGCONT)
        wait_until(lambda: not list((tmp_path / "b").glob("work/*/attempt-*")))
        wait_until(lambda: metric(client, "onnxweave_workers", state="idle") == 2)
        assert not is_alive(second["pids"][0])
        assert client.get(f"/jobs/{held}").json() == job
        assert len(client.get(job["links"]["model"]).content) == job["result"]["size"]
        assert metric(client, "onnxweave_jobs_finished_total", status="succeeded") == 2
        assert metric(client, "onnxweave_jobs_recovered_total") == 2

        last.terminate()
        assert last.wait(60) == 0
        assert metric(client, "onnxweave_workers", state="idle") == 1


def test_a_busy_gpu_worker_leaves_the_next_job_to_another_and_they_share_measurements(tmp_path):
    log, go = tmp_path / "log", tmp_path / "go"
    newer, older, other = record("a", 2.0), record("a", 1.0), record("b", 3.0)
    with running_service(tmp_path / "data", standin=True, STANDIN_GPU="T4:sm_75") as client:
        held = submit(client, script(hold=go, log=log, records=[older, other]), gpu="true")
        starts(log)
        plain = submit(client, script(log=log, records=[newer]))
        with running_worker(tmp_path / "data") as second:
            assert wait_for_job(client, plain)["attempts"] == 1
            assert starts(log, 2)[1]["worker"] == second.pid
        go.touch()
        wait_for_job(client, held)
        job = wait_for_job(client, submit(client, script(records=[])))
        assert client.get(job["links"]["report"]).json()["known"] == [newer, other]


def test_a_worker_whose_gpu_cannot_be_used_goes_on_without(tmp_path):
    with running_service(tmp_path, standin=True, STANDIN_GPU="V100:sm_70") as client:
        submit(client, script(), gpu="true", priority=100)
        assert wait_for_job(client, submit(client, script()))["status"] == "succeeded"
        assert list(failing_checks(client)) == ["gpu"]


def record(key, written):
    gpu = Gpu(name="T4", arch="sm_75", multiprocessors=40, cuda_version="13.0")
    timing = {"median_us": 1.0, "gain": 2.0, "rival": "ORT", "rival_us": None, "wins": None}
    search = {"subject": "Add", "has_products": False, "setting": {}, "tried": 1, "tune_seconds": 1}
    return Record(key, written, gpu, True, {}, **search, **timing).to_json()


def freeze_between_writes(worker, variables):
    """A process that froze while it wrote to SQLite would block the file for all."""
    url = database_url(variables["ONNXWEAVE_DATABASE_URL"], None)
    with contextlib.closing(Database(url)) as database, database.transaction():
        worker.send_signal(signal.SIGSTOP)
        wait_until(lambda: "\nState:\tT" in Path(f"/proc/{worker.pid}/status").read_text())


def test_a_worker_that_does_not_share_the_servers_storage_takes_no_job(standin, tmp_path):
    database = f"sqlite:///{standin.data_dir}/jobs.sqlite"
    job_id = submit(standin, script(), gpu="true")
    with running_worker(tmp_path, ONNXWEAVE_DATABASE_URL=database, STANDIN_GPU="T4:sm_75"):
        assert "no server uses both" in failing_checks(standin)["fleet"]["detail"]
        assert standin.get(f"/jobs/{job_id}").json()["attempts"] == 0
    with running_worker(standin.data_dir, STANDIN_GPU="T4:sm_75"):
        assert wait_for_job(standin, job_id)["status"] == "succeeded"
