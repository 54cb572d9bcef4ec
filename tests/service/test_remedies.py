"""What the health document tells an operator to do mends the fault, and gives away no secret."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.service.helpers import (
    STANDIN,
    failing_checks,
    problem_detail,
    running_service,
    running_worker,
    script,
    submit,
    wait_for_job,
)

TOKEN = {"Authorization": "Bearer token"}


def follow(remedy, servers_variables, cwd, client, job_id, **machine):
    """Runs its command in a new shell, with only those of the server's variables that it names."""
    [command] = re.findall("`(.*)`", remedy)
    named = tuple(re.findall(r"ONNXWEAVE_\w+|AWS_", remedy))
    variables = {name: value for name, value in servers_variables.items() if name.startswith(named)}
    variables |= {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", **STANDIN}
    shell = ["/bin/sh", "-c", f"exec {command}"]
    with subprocess.Popen(shell, cwd=cwd, env=variables | machine) as worker:
        try:
            assert wait_for_job(client, job_id, timeout=60)["status"] == "succeeded"
        finally:
            worker.terminate()


@pytest.mark.parametrize(
    "given", ["", "database", "storage", "both", pytest.param("cluster", marks=pytest.mark.cluster)]
)
def test_the_remedy_for_a_missing_worker_starts_one_that_joins(
    given, tmp_path, request, monkeypatch
):
    database = {"ONNXWEAVE_DATABASE_URL": f"sqlite:///{tmp_path}/secret.sqlite"}
    storage = {"ONNXWEAVE_STORAGE_URL": (tmp_path / "secret").as_uri()}
    variables = {"": {}, "database": database, "storage": storage, "both": database | storage}.get(
        given
    )
    if variables is None:
        variables = request.getfixturevalue("cluster").namespace()
    monkeypatch.chdir(tmp_path)
    (elsewhere := tmp_path / "elsewhere").mkdir()
    own = {"ONNXWEAVE_WORKER": "false", "ONNXWEAVE_TOKENS": "token"}
    with running_service("Ann's $private; dätä", standin=True, **own, **variables) as client:
        public = client.get("/health").text + problem_detail(client.get("/ready"), 503)
        assert "no worker is running" in public and "private" not in public
        client.headers.update(TOKEN)
        job_id, remedy = submit(client, script()), failing_checks(client)["worker"]["remedy"]
        assert not any(value in public + remedy for value in variables.values() if "://" in value)
        follow(remedy, variables, elsewhere, client, job_id)


def test_so_does_the_remedy_for_jobs_that_wait_for_a_gpu(tmp_path):
    with running_service(tmp_path / "data", standin=True) as client:
        job_id = submit(client, script(), gpu="true")
        remedy = failing_checks(client)["gpu"]["remedy"]
        follow(remedy, {}, tmp_path, client, job_id, STANDIN_GPU="T4:sm_75")


def test_a_worker_whose_onnxruntime_gpu_is_damaged_says_so(tmp_path):
    (record := tmp_path / "site/onnxruntime_gpu-1.26.0.dist-info").mkdir(parents=True)
    (record / "METADATA").write_text("Name: onnxruntime-gpu\nVersion: 1.26.0")
    (record / "RECORD").write_text("onnxruntime/capi/build_and_package_info.py,,10\n")
    paths = os.pathsep.join([STANDIN["PYTHONPATH"], str(record.parent)])
    with running_service(tmp_path / "data", standin=True) as client:
        assert not failing_checks(client)
        with running_worker(tmp_path / "data", PYTHONPATH=paths):
            assert "onnxweave doctor" in failing_checks(client)["onnxruntime"]["remedy"]
            assert client.get("/health").json()["status"] == "degraded"
