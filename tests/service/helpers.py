"""Drives the real server process."""

import contextlib
import io
import json
import os
import time
import uuid
import zipfile
from pathlib import Path

import httpx
import numpy as np
import onnx
import onnx.parser
from prometheus_client.parser import text_string_to_metric_families

from onnxweave_service.local import local_service, local_worker

# Two independent chains, to be fused. The bias is large enough to be stored as external data.
_PAIR = """
<ir_version: 8, opset_import: ["" : 17]>
pair (float[rows, 2048] x, float[rows, 2048] y) => (float[rows, 2048] p, float[rows, 2048] q) {
    p = Add(x, bias)
    q = Tanh(y)
}
"""
BIAS = np.linspace(-1, 1, 2048, dtype=np.float32)


STANDIN = {"PYTHONPATH": str(Path(__file__).parent / "standin")}


@contextlib.contextmanager
def running_service(data_dir, standin=False, log=None, **environment):
    """Yields an httpx client for a new service. `client.server` is the server's process."""
    environment = {"ONNXWEAVE_SHUTDOWN_SECONDS": "0", **(STANDIN if standin else {}), **environment}
    with (
        local_service(Path(data_dir), environment, log) as service,
        httpx.Client(base_url=service.address, trust_env=False, timeout=60) as client,
    ):
        client.server = service.process
        yield client


@contextlib.contextmanager
def running_worker(data_dir, **environment):
    """Yields the process of a worker with the stand-in optimizer."""
    environment = {"ONNXWEAVE_SHUTDOWN_SECONDS": "0", **STANDIN, **environment}
    with local_worker(Path(data_dir), environment) as worker:
        yield worker.process


def script(**steps):
    """A valid model, unlike any other, that tells the stand-in optimizer what to do."""
    model = pair_model()
    model.doc_string = f"SCRIPT{json.dumps(steps | {'id': uuid.uuid4().hex}, default=str)}END"
    return model.SerializeToString()


def starts(log, count=1):
    """What the stand-in has written to `log` about each of its runs, once there are `count`."""

    def entries():
        lines = log.read_text().split("\n")[:-1] if log.exists() else []
        return len(lines) >= count and [json.loads(line) for line in lines]

    return wait_until(entries, what=f"{count} runs to start")


def with_external_data(folder, location):
    """The model's bytes, and its data's."""
    (folder / "source" / location).parent.mkdir(parents=True)
    path = folder / "source" / "m.onnx"
    onnx.save(pair_model(), path, save_as_external_data=True, location=location)
    return path.read_bytes(), (path.parent / location).read_bytes()


def metric(client, name, **labels):
    families = text_string_to_metric_families(client.get("/metrics").raise_for_status().text)
    samples = (sample for family in families for sample in family.samples)
    return next((s.value for s in samples if (s.name, s.labels) == (name, labels)), None)


def failing_checks(client):
    checks = client.get("/health").json()["checks"]
    return {name: check for name, check in checks.items() if not check["ok"]}


def wait_until(condition, timeout=60, what="the condition"):
    """The first true value that `condition` returns."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {timeout} s for {what}"
        time.sleep(0.02)
    return value


def wait_for_job(client, job_id, timeout=180):
    """The job, once it has finished in whatever way."""

    def finished():
        job = client.get(f"/jobs/{job_id}").raise_for_status().json()
        return None if job["status"] in ("queued", "running") else job

    return wait_until(finished, timeout, f"job {job_id} to finish")


def submit(client, content, name="pair.onnx", **options):
    """The id of the accepted job."""
    response = client.post("/optimize", files={"model": (name, content)}, data=options)
    assert response.status_code == 202, response.text
    return response.json()["id"]


def problem_detail(response, status):
    assert response.status_code == status, response.text
    assert response.headers["content-type"] == "application/problem+json"
    document = response.json()
    assert document["status"] == status
    assert document["title"] and document["type"]
    return document["detail"]


def pair_model():
    model = onnx.parser.parse_model(_PAIR)
    model.graph.initializer.append(onnx.numpy_helper.from_array(BIAS, "bias"))
    return model


def pair_bytes():
    return pair_model().SerializeToString()


def zipped(entries):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in entries.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def job_files(data_dir):
    """The uploads, results and scratch files under `data_dir`."""
    folders = [Path(data_dir, name) for name in ("storage/uploads", "storage/results", "work")]
    walks = (entry for folder in folders for entry in os.walk(folder))  # It skips what vanishes.
    lasting = ("lock", "tuning.sqlite")
    return {
        Path(folder, name) for folder, _, names in walks for name in names if name not in lasting
    }


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def npz(**arrays):
    np.savez_compressed(buffer := io.BytesIO(), **arrays)
    return buffer.getvalue()
