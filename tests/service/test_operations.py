"""Metrics, logs, resumable downloads and the OpenAPI document."""

import hashlib
import json
import logging
import os
import subprocess
import sys
from pathlib import Path

import pytest

from onnxweave_service import logs
from tests.service.helpers import (
    metric,
    problem_detail,
    running_service,
    script,
    submit,
    wait_for_job,
    wait_until,
)


def test_metrics_and_history_count_jobs_and_do_not_forget_deleted_ones(standin):
    def counted():
        buckets = standin.get("/history").json()["buckets"]
        return [
            metric(standin, "onnxweave_jobs_submitted_total"),
            metric(standin, "onnxweave_jobs_finished_total", status="succeeded"),
            metric(standin, "onnxweave_jobs_finished_total", status="failed"),
            metric(standin, "onnxweave_jobs_reused_total"),
            metric(standin, "onnxweave_job_duration_seconds_bucket", le="+Inf"),
            *(sum(bucket[kind] for bucket in buckets) for kind in ("submitted", "succeeded")),
        ]

    before, model = counted(), script()
    jobs = [wait_for_job(standin, submit(standin, m)) for m in (model, model, script(fail="no"))]
    report_size = len(standin.get(jobs[0]["links"]["report"]).content)
    assert metric(standin, "onnxweave_storage_used_bytes") == (
        2 * len(model) + report_size + jobs[2]["files"][0]["size"]  # The twins share their files.
    )
    assert metric(standin, "onnxweave_jobs", status="succeeded") == 2
    for job in jobs:
        standin.delete(job["links"]["self"]).raise_for_status()
    assert [now - then for now, then in zip(counted(), before, strict=True)] == [
        3,
        2,
        1,
        1,
        1,
        3,
        2,
    ]
    assert metric(standin, "onnxweave_workers", state="idle") == 1
    assert metric(standin, "onnxweave_ready") == 1


@pytest.mark.parametrize("path", ["/", "/health", "/ready", "/runtime", "/example.onnx"])
def test_a_monitor_can_ask_with_head(standin, path):
    response = standin.head(path)
    assert (response.status_code, response.content) == (200, b"")


def test_each_log_line_is_json_and_a_jobs_lines_have_its_id(standin):
    forged = 'wrong\n{"message": "forged"}\x1b[2J'
    job_id = submit(standin, script(fail=forged), 'a\N{LINE SEPARATOR}b".onnx')

    def ended():
        records = [json.loads(line) for line in standin.log.read_text().splitlines()]
        own = [record for record in records if record.get("job_id") == job_id]
        return len(own) == 3 and {record["message"]: record for record in own}

    records = wait_until(ended)
    assert set(records) == {"job accepted", "job started", "job failed"}
    assert records["job failed"]["detail"] == forged


def test_a_line_for_a_terminal_holds_no_control_characters():
    record = logging.makeLogRecord({"msg": "a\nb", "levelname": "INFO", **logs.fields(m="\x1b[2J")})
    assert logs._Text().format(record).endswith(r"info a\nb m='\x1b[2J'")


@pytest.mark.parametrize(
    ("header", "span"),
    [
        ("bytes=0-0", slice(0, 1)),
        ("bytes=4194000-", slice(4194000, None)),
        ("bytes=-10", slice(-10, None)),
        ("bytes=100-99999999999", slice(100, None)),
    ],
)
def test_a_download_resumes(standin, header, span):
    model = script(repeat=1100)
    job, whole = wait_for_job(standin, submit(standin, model)), model * 1100
    head = standin.head(job["links"]["model"])
    assert (head.headers["accept-ranges"], int(head.headers["content-length"])) == (
        "bytes",
        len(whole),
    )
    assert job["result"]["sha256"] == hashlib.sha256(whole).hexdigest()
    part = standin.get(
        job["links"]["model"], headers={"Range": header, "If-Range": head.headers["etag"]}
    )
    wanted = range(len(whole))[span]
    assert (part.status_code, part.content == whole[span]) == (206, True)
    assert part.headers["content-range"] == f"bytes {wanted[0]}-{wanted[-1]}/{len(whole)}"


def test_a_range_that_cannot_be_honoured_gives_the_whole_file_or_416(standin):
    model = script()
    path = wait_for_job(standin, submit(standin, model))["links"]["model"]
    stale = {"Range": "bytes=5-", "If-Range": '"another"'}
    for headers in (stale, {"Range": "bytes=0-1,5-6"}, {"Range": "bytes=9-2"}):
        response = standin.get(path, headers=headers)
        assert (response.status_code, response.content) == (200, model)
    beyond = standin.get(path, headers={"Range": f"bytes={len(model)}-"})
    problem_detail(beyond, 416)
    assert beyond.headers["content-range"] == f"bytes */{len(model)}"


def test_the_service_does_what_its_openapi_document_says(tmp_path):
    with running_service(tmp_path / "data", standin=True, ONNXWEAVE_TOKENS="token") as client:
        client.headers["Authorization"] = "Bearer token"
        kept, deleted = (wait_for_job(client, submit(client, script()))["id"] for _ in range(2))
        cancelled = submit(client, script(), gpu="true")
        # Random bytes are never a model, so the job routes are given real jobs.
        (tmp_path / "schemathesis.toml").write_text(
            "".join(
                f"[[operations]]\ninclude-operation-id = {json.dumps(names)}\n"
                f'parameters = {{ "path.job_id" = "{job_id}" }}\n'
                for names, job_id in [
                    (["get_job", "get_model", "get_report", "follow_job"], kept),
                    (["cancel_job"], cancelled),
                    (["rerun_job"], kept),
                    (["delete_job"], deleted),
                ]
            )
        )
        command = [Path(sys.executable).with_name("schemathesis"), "run"]
        command += [f"{client.base_url}/openapi.json", "--header", "Authorization: Bearer token"]
        command += ["--phases", "examples,coverage,fuzzing", "--max-examples", "10", "--seed", "1"]
        command += ["--checks", "all", "--exclude-checks", "positive_data_acceptance"]
        command += ["--request-timeout", "60", "--suppress-health-check", "all", "--no-color"]
        variables = os.environ | {"NO_PROXY": "127.0.0.1", "no_proxy": "127.0.0.1"}
        run = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert run.returncode == 0, run.stdout[-8000:] + run.stderr
        assert client.get(f"/jobs/{deleted}").status_code == 404
        assert client.get(f"/jobs/{cancelled}").json()["status"] == "cancelled"
