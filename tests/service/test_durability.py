"""Whatever happens to the optimizer, the server or the disk, a job gets an answer."""

import contextlib
import errno
import os
import shutil
import signal
import sqlite3
import subprocess
from pathlib import Path

import pytest

from tests.service.helpers import (
    failing_checks,
    is_alive,
    job_files,
    metric,
    problem_detail,
    running_service,
    script,
    starts,
    submit,
    wait_for_job,
    wait_until,
)


@pytest.mark.parametrize(
    ("steps", "code", "reason"),
    [
        ({"signal": signal.SIGSEGV}, "crashed", "Segmentation fault) during verify"),
        ({"signal": signal.SIGKILL}, "crashed", "memory"),
        ({"allocate": 400 * 10**6}, "out_of_memory", "memory limit of 300"),
        ({"errno": errno.ENOSPC}, "out_of_space", "more disk"),
    ],
)
def test_a_job_that_goes_wrong_fails_alone_with_the_reason(standin, steps, code, reason):
    wrong, following = submit(standin, script(**steps)), submit(standin, script())
    error = wait_for_job(standin, wrong)["error"]
    assert error["code"] == code
    assert reason in error["detail"]
    assert wait_for_job(standin, following)["status"] == "succeeded"
    assert standin.get("/ready").status_code == 200


@pytest.mark.parametrize("how", ["cancel", "delete"])
def test_ending_a_job_stops_all_its_processes_even_if_they_hang(standin, tmp_path, how):
    job_id = submit(standin, script(hold=tmp_path / "never", log=tmp_path / "log", spawn=True))
    [run] = starts(tmp_path / "log")
    os.kill(run["pids"][0], signal.SIGSTOP)
    if how == "cancel":
        for _ in range(2):
            assert standin.post(f"/jobs/{job_id}/cancel").json()["status"] == "cancelled"
    else:
        assert standin.delete(f"/jobs/{job_id}").status_code == 204
    wait_until(lambda: not any(map(is_alive, run["pids"])))
    kept = [job_id] if how == "cancel" else []  # Its upload, so that it can run again.
    wait_until(lambda: [path.stem for path in job_files(standin.data_dir)] == kept)
    after = standin.get(f"/jobs/{job_id}").json()["status"]
    assert after == ("cancelled" if how == "cancel" else 404)


def test_a_job_that_hangs_is_ended_at_the_time_limit(tmp_path):
    with running_service(tmp_path, standin=True, ONNXWEAVE_JOB_TIMEOUT_SECONDS="2") as client:
        job = wait_for_job(client, submit(client, script(hold=tmp_path / "never")))
        assert job["error"]["code"] == "timed_out"
        assert "time limit of 2 s" in job["error"]["detail"]
        assert job["expires_at"] > job["finished_at"]
        # On a slow machine the limit may come before the stand-in has said anything.
        commands = commands_of_children(client.server.pid)
        assert "intake.inspection" in commands and "worker.child" not in commands


def commands_of_children(parent):
    commands = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if f"\nPPid:\t{parent}\n" in (process / "status").read_text(errors="replace"):
                commands.append((process / "cmdline").read_text())
    return "".join(commands)


def test_a_finished_job_expires_with_its_files_and_a_waiting_one_does_not(tmp_path):
    with running_service(tmp_path, standin=True, ONNXWEAVE_JOB_TTL_SECONDS="1") as client:
        queued = submit(client, script(), gpu="true")
        submit(client, script())
        wait_until(lambda: [job["id"] for job in client.get("/jobs").json()["jobs"]] == [queued])
        assert metric(client, "onnxweave_jobs_finished_total", status="succeeded") == 1
        wait_until(lambda: [path.stem for path in job_files(tmp_path)] == [queued])


def test_accepted_jobs_outlive_a_stop_and_a_kill(tmp_path):
    log, go = tmp_path / "log", tmp_path / "go"
    with running_service(tmp_path, standin=True) as client:
        running = submit(client, script(hold=go, log=log, spawn=True))
        [run] = starts(log)
    assert client.server.returncode == 0
    wait_until(lambda: not any(map(is_alive, run["pids"])), what="the optimizer to stop too")

    with running_service(tmp_path, standin=True) as client:
        run = starts(log, 2)[1]
        queued, deadly = (submit(client, script()) for _ in range(2))
        client.server.kill()
        client.server.wait()
        wait_until(lambda: not any(map(is_alive, run["pids"])), what="the optimizer to die too")

    # What a kill leaves at other moments: mid-upload, mid-result, and for the last time.
    (tmp_path / f"storage/uploads/{32 * 'f'}.0#1").write_bytes(b"half an upload")
    (tmp_path / f"storage/results/{32 * 'f'}").mkdir(parents=True)
    (tmp_path / f"storage/results/{32 * 'f'}/{32 * 'e'}.model").write_bytes(b"no job's result")
    connection = sqlite3.connect(tmp_path / "jobs.sqlite", isolation_level=None)
    connection.execute("UPDATE onnxweave_jobs SET attempts = 10 WHERE id = ?", [deadly])
    connection.close()
    users_own = {tmp_path / "work/notes.txt", tmp_path / "storage/uploads/photo.jpg"}
    for path in (*users_own, go):
        path.touch()

    # The dead server's lock gives it away: its heartbeat would not for an hour.
    with running_service(tmp_path, standin=True, ONNXWEAVE_WORKER_TIMEOUT_SECONDS="3600") as client:
        job = wait_for_job(client, running)
        assert (job["status"], job["attempts"]) == ("succeeded", 2)  # The stop did not count.
        assert len(client.get(job["links"]["model"]).content) == job["result"]["size"]
        assert wait_for_job(client, queued)["status"] == "succeeded"
        assert wait_for_job(client, deadly)["error"]["code"] == "interrupted"
        assert client.get("/health").json()["status"] == "ok"
    assert users_own < job_files(tmp_path)
    left = sorted(path.parent.name for path in job_files(tmp_path) - users_own)
    assert left == sorted([running, queued] * 2 + ["uploads"] * 3)


def test_a_stop_lets_the_running_job_finish_and_starts_no_other(tmp_path):
    log, go = tmp_path / "log", tmp_path / "go"
    with running_service(tmp_path, standin=True, ONNXWEAVE_SHUTDOWN_SECONDS="100") as client:
        running, waiting = submit(client, script(hold=go, log=log)), submit(client, script())
        starts(log)
        with client.stream("GET", f"/jobs/{running}/events") as events:
            client.server.terminate()
            events.read()  # An open stream does not hold the server up.
        go.touch()
        assert client.server.wait(60) == 0
    connection = sqlite3.connect(tmp_path / "jobs.sqlite")
    found = dict(connection.execute("SELECT id, status FROM onnxweave_jobs"))
    connection.close()
    assert found == {running: "succeeded", waiting: "queued"}


def test_broken_storage_gives_503_and_the_running_job_waits_for_it(standin, tmp_path):
    storage, aside = standin.data_dir / "storage", standin.data_dir / "aside"
    job_id = submit(standin, script(hold=tmp_path / "go", log=tmp_path / "log"))
    starts(tmp_path / "log")
    storage.rename(aside)
    storage.touch()
    try:
        assert list(failing_checks(standin)) == ["storage"]
        assert "storage" in problem_detail(standin.get("/ready"), 503)
        detail = problem_detail(standin.post("/optimize", content=script()), 503)
        assert "storage" in detail and "/" not in detail
        (tmp_path / "go").touch()
        wait_until(lambda: standin.get(f"/jobs/{job_id}").json()["status"] == "queued")
        assert standin.get("/health").json()["workers"][0]["state"] == "faulty"
    finally:
        storage.unlink()
        aside.rename(storage)
    job = wait_for_job(standin, job_id)
    assert (job["status"], job["attempts"]) == ("succeeded", 1)
    wait_until(lambda: standin.get("/health").json()["status"] == "ok")


@pytest.fixture
def small_disk(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", disk]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield disk
    subprocess.run(["umount", "--lazy", disk], check=True)


def test_a_full_disk_gives_503_and_heals_with_no_job_lost(small_disk, tmp_path):
    with running_service(small_disk, standin=True, ONNXWEAVE_MIN_FREE_SPACE="1MB") as client:
        too_much = client.post("/optimize", content=iter([bytes(10**6)] * 30))
        assert "storage is full" in problem_detail(too_much, 503)
        wait_until(lambda: not job_files(small_disk))

        job_id = submit(client, script(hold=tmp_path / "go", log=tmp_path / "log", repeat=100))
        starts(tmp_path / "log")
        with pytest.raises(OSError, match="No space"):
            (small_disk / "filler").write_bytes(bytes(shutil.disk_usage(small_disk).total))
        assert "full" in problem_detail(client.post("/optimize", content=script()), 503)
        assert "storage is full" in problem_detail(client.get("/ready"), 503)
        (tmp_path / "go").touch()
        wait_until(lambda: not is_alive(starts(tmp_path / "log")[0]["pids"][0]))
        wait_until(lambda: not list(small_disk.glob("work/*/attempt-*")))
        assert client.get(f"/jobs/{job_id}").json()["status"] in ("queued", "running")

        (small_disk / "filler").unlink()
        assert wait_for_job(client, job_id)["status"] == "succeeded"
        wait_until(lambda: client.get("/ready").status_code == 200)
