"""The order of jobs, repeats of them, and following them."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import onnxweave
from tests.service.helpers import (
    failing_checks,
    job_files,
    npz,
    problem_detail,
    script,
    starts,
    submit,
    wait_for_job,
    wait_until,
)


def hold_the_worker(client, folder):
    """Until the file `go` is made in `folder`."""
    job_id = submit(client, script(hold=folder / "go", log=folder / "held"))
    starts(folder / "held")
    return job_id


def test_higher_priorities_run_first_and_equal_ones_in_order(standin, tmp_path):
    hold_the_worker(standin, tmp_path)
    for name, priority in [("d", "-5"), ("b", ""), ("a", "+9"), ("c", "0")]:
        submit(standin, script(log=tmp_path / "log"), name, priority=priority)
    (tmp_path / "go").touch()
    assert [run["name"] for run in starts(tmp_path / "log", 4)] == list("abcd")


def test_a_full_queue_gives_429_but_still_answers_a_repeated_key(standin, tmp_path):
    hold_the_worker(standin, tmp_path)
    keyed = {"content": script(), "headers": {"Idempotency-Key": "k"}}
    first = standin.post("/optimize", **keyed).json()
    others = [submit(standin, script()) for _ in range(4)]
    refused = standin.post("/optimize", content=script())
    assert "limit of 5 jobs" in problem_detail(refused, 429)
    assert refused.headers["retry-after"]
    assert list(failing_checks(standin)) == ["queue"]
    assert standin.post("/optimize", **keyed).json()["id"] == first["id"]
    standin.post(f"/jobs/{others[0]}/cancel").raise_for_status()
    submit(standin, script())


def test_requests_with_one_key_make_one_job(standin, tmp_path):
    model, headers = script(hold=tmp_path / "never"), {"Idempotency-Key": "build 7"}
    hold_the_worker(standin, tmp_path)
    with ThreadPoolExecutor(4) as pool:
        send = lambda _: standin.post("/optimize", content=model, headers=headers)  # noqa: E731
        responses = list(pool.map(send, range(4)))
    [job_id] = {response.raise_for_status().json()["id"] for response in responses}
    assert sum("idempotent-replayed" in response.headers for response in responses) == 3
    assert len(list(standin.data_dir.glob("storage/uploads/*"))) == 2

    options = ("static=true", "priority=1", "reuse=false")
    for other in ({"content": script()}, *({"content": model, "params": o} for o in options)):
        assert job_id in problem_detail(standin.post("/optimize", headers=headers, **other), 422)


def test_a_repeat_reuses_the_result_which_outlives_the_first_job(standin, tmp_path):
    model, options = script(log=tmp_path / "log"), {"shape": ["x=1x2048", "y=1x2048"]}
    hold_the_worker(standin, tmp_path)
    first, queued_twin = (submit(standin, model, **options) for _ in range(2))
    (tmp_path / "go").touch()
    assert wait_for_job(standin, queued_twin)["reused_from"] == first

    again = standin.post(
        "/optimize?shape=y=1x2048&shape=x=1x2048", files={"model": ("new.onnx", model)}
    ).json()
    assert (again["status"], again["result"]["filename"]) == ("succeeded", "new.fused.onnx")
    assert len(starts(tmp_path / "log")) == 1
    for job_id in (first, queued_twin):
        standin.delete(f"/jobs/{job_id}").raise_for_status()
    assert standin.get(again["links"]["model"]).content == model

    for different in ({"shape": "x=1x2048"}, options | {"reuse": "no"}):
        assert wait_for_job(standin, submit(standin, model, **different))["reused_from"] is None
    assert len(starts(tmp_path / "log")) == 3


def test_other_data_is_no_repeat_and_a_failure_is_not_reused(standin):
    model = script()
    for data in (npz(x=np.full((1, 2048), value)) for value in (1, 2)):
        job = standin.post("/optimize", files={"model": ("m.onnx", model), "inputs": ("x", data)})
        assert wait_for_job(standin, job.json()["id"])["reused_from"] is None
    model = script(fail="wrong")
    assert [wait_for_job(standin, submit(standin, model))["attempts"] for _ in "ab"] == [1, 1]


def test_options_reach_the_optimizer_and_the_services_own_do_not(standin):
    job_id = submit(
        standin, script(), shape=["x=1,2048", "y=1x2048"], strategy=" Weave", priority=3
    )
    options = standin.get(wait_for_job(standin, job_id)["links"]["report"]).json()["options"]
    assert (options["shapes"], options["strategy"]) == ({"x": [1, 2048], "y": [1, 2048]}, "weave")
    assert not {"priority", "gpu", "reuse"} & set(options)


def test_every_option_of_the_optimizer_but_its_paths_can_be_set(standin):
    options = standin.get(f"/jobs/{submit(standin, script(), gpu='true')}").json()["options"]
    names = {field.name for field in dataclasses.fields(onnxweave.Options)}
    # `early_launch` overrules a GPU's measurement, for the GPU check.
    assert set(options) == names - {"inputs", "tuning_db", "dump", "early_launch"}
    refused = standin.post("/optimize?tuning_db=x", content=script())
    assert "unknown option" in problem_detail(refused, 422)


def test_a_finished_job_cannot_be_cancelled(standin):
    job = wait_for_job(standin, submit(standin, script()))
    assert "already succeeded" in problem_detail(standin.post(job["links"]["cancel"]), 409)
    assert standin.get(job["links"]["self"]).json() == job
    wait_until(lambda: len(job_files(standin.data_dir)) == 3)  # With its upload.


def test_events_follow_a_job_to_its_end(standin, tmp_path):
    job_id, seen = submit(standin, script(hold=tmp_path / "go")), []
    with standin.stream("GET", f"/jobs/{job_id}/events") as events:
        assert events.headers["content-type"].startswith("text/event-stream")
        for line in events.iter_lines():
            if line.startswith("data: "):
                seen.append(json.loads(line.removeprefix("data: ")))
                if seen[-1]["stage"] == "verify":
                    (tmp_path / "go").touch()
    assert seen[-1] == standin.get(f"/jobs/{job_id}").json()
    progress = [job["progress"] for job in seen]
    assert progress == sorted(progress) and {0.5, 1} <= set(progress)
    names = [stage["name"] for stage in seen[-1]["stages"]]
    assert names == ["fetch", "load", "plan", "verify", "store"]


def test_pages_go_on_after_the_job_that_ended_one_is_deleted(standin):
    ids = [submit(standin, script(), gpu="true") for _ in range(5)]
    standin.post(f"/jobs/{ids[2]}/cancel").raise_for_status()
    first = standin.get("/jobs", params={"limit": 2, "status": "queued"}).json()
    standin.delete(f"/jobs/{ids[3]}").raise_for_status()
    second = standin.get(first["next"]).json()
    assert [job["id"] for job in first["jobs"] + second["jobs"]] == [ids[n] for n in (4, 3, 1, 0)]
    assert second["next"] is None
    both = standin.get("/jobs?status=queued&status=cancelled&limit=3").json()["jobs"]
    assert [job["id"] for job in both] == [ids[n] for n in (4, 2, 1)]
