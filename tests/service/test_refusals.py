"""A request that is wrong gets a problem document that names the cause, and leaves nothing."""

import contextlib
import os
import signal
import socket
from pathlib import Path

import pytest

from tests.service.helpers import problem_detail, script, wait_for_job, wait_until

MODEL = ("model", ("m.onnx", b"model"))
FORM = {"content-type": "multipart/form-data; boundary=b"}
PART = b'--b\r\nContent-Disposition: form-data; name="model"; filename="m.onnx"\r\n\r\n'


@pytest.fixture
def client(standin):
    return standin


@pytest.fixture
def data_dir(standin):
    return standin.data_dir


def field(name, value):
    return (name, (None, value))


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("parts", "cause"),
    [
        ([("model", ("m.onnx", b""))], "m.onnx is empty"),
        ([("data", ("weights", b"1"))], "no file named model"),
        ([field("model", "m.onnx")], "-F model=@FILE"),
        ([MODEL, MODEL], "model is given twice"),
        ([("file", ("m.onnx", b"model"))], "unknown option 'file'"),
        ([MODEL, field("dims", "rows=1")], "unknown option 'dims'"),
        ([MODEL, field("dim", "rows")], "NAME=N"),
        ([MODEL, field("dim", "rows=1"), field("dim", "rows=2")], "given twice"),
        ([MODEL, field("dim", "x" * 5000)], "dim is longer than"),
        ([MODEL, field("static", "maybe")], "true or false"),
        ([MODEL, field("priority", "high")], "a whole number"),
        ([MODEL, field("priority", "101")], "from -100 to 100"),
        ([MODEL, field("arch", "sm_12")], "unknown arch"),
        ([MODEL, field("strategy", "fastest")], "unknown strategy"),
        ([MODEL, field("strategy", "auto"), field("strategy", "weave")], "given twice"),
        ([("model", ("../m.onnx", b"model"))], "outside the model's folder"),
        ([MODEL, ("data", ("/weights", b"1"))], "outside the model's folder"),
        ([MODEL, ("data", ("a\\..\\..\\weights", b"1"))], "outside the model's folder"),
        ([MODEL, ("data", ("w" * 300, b"1"))], "too long"),
        ([MODEL, ("data", (".", b"1"))], "cannot be a file name"),
        ([MODEL, ("data", ("./m.onnx", b"1"))], "two files are named 'm.onnx'"),
        ([MODEL, ("data", ("m.onnx/weights", b"1"))], "both a file and a folder"),
    ],
)
def test_a_wrong_form_is_refused(client, parts, cause):
    assert cause in problem_detail(client.post("/optimize", files=parts), 422)


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    ("request_", "status", "cause"),
    [
        ({}, 422, "empty"),
        ({"content": b"model", "params": {"stratgy": "weave"}}, 422, "unknown option 'stratgy'"),
        ({"content": b"model", "params": {"inputs": "x.npz"}}, 422, "unknown option 'inputs'"),
        ({"content": b"model", "headers": {"content-type": "multipart/form-data"}}, 400, "bound"),
        ({"content": PART + b"cut short", "headers": FORM}, 400, "ends before"),
        ({"content": b"--b\r\nno header\r\n\r\n", "headers": FORM}, 400, "malformed"),
    ],
)
def test_a_wrong_body_is_refused(client, request_, status, cause):
    assert cause in problem_detail(client.post("/optimize", **request_), status)


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize("headers", [{}, FORM], ids=["raw", "form"])
def test_an_upload_of_unannounced_size_stops_at_the_limit(client, headers):
    chunks = iter([PART, *[bytes(1_000_000)] * 21])
    response = client.post("/optimize", content=chunks, headers=headers)
    assert "20,000,000 bytes" in problem_detail(response, 413)


def start_upload(client, size, headers=None):
    connection = socket.create_connection((client.base_url.host, client.base_url.port), timeout=60)
    head = f"POST /optimize HTTP/1.1\r\nHost: localhost\r\nContent-Length: {size}\r\n"
    head += "".join(f"{name}: {value}\r\n" for name, value in (headers or {}).items()) + "\r\n"
    connection.sendall(head.encode())
    return connection


@pytest.mark.usefixtures("nothing_is_left")
def test_an_upload_announced_as_too_large_is_refused_before_it_is_sent(client):
    with start_upload(client, 20_000_001) as connection:
        assert connection.recv(100).startswith(b"HTTP/1.1 413")


@pytest.mark.usefixtures("nothing_is_left")
def test_an_upload_streams_to_storage_and_is_removed_if_abandoned(client, data_dir):
    with start_upload(client, 19_000_000) as connection:
        connection.sendall(bytes(12_000_000))
        [partial] = wait_until(lambda: list(data_dir.glob("storage/uploads/*")))
        wait_until(lambda: partial.stat().st_size > 5_000_000)
    wait_until(lambda: not partial.exists())


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize("as_form", [False, True])
@pytest.mark.parametrize("padding", [0, 3_000_000])  # A large body makes the server stop reading.
def test_an_upload_whose_client_leaves_while_it_is_inspected_makes_no_job(
    client, data_dir, as_form, padding
):
    problem_detail(client.post("/optimize", content=b"no model"), 422)  # An inspector is now idle.
    server, model = client.server.pid, script(padding=" " * padding)
    body, headers = (PART + model + b"\r\n--b--\r\n", FORM) if as_form else (model, {})
    children = Path(f"/proc/{server}/task/{server}/children").read_text().split()
    inspectors = [
        int(p) for p in children if b"inspection" in Path(f"/proc/{p}/cmdline").read_bytes()
    ]
    assert inspectors
    with contextlib.ExitStack() as stack:
        for pid in inspectors:
            os.kill(pid, signal.SIGSTOP)
            stack.callback(resume, pid)
        with start_upload(client, len(body), headers) as connection:
            connection.sendall(body)
            [stored] = wait_until(lambda: list(data_dir.glob("storage/uploads/*.0")))
        # It need not wait for the inspector, whose 30 s would end in a job.
        wait_until(lambda: not stored.exists(), timeout=20)


def resume(pid):
    with contextlib.suppress(ProcessLookupError):  # The one in use has been ended.
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("method", "path", "status", "cause"),
    [
        ("GET", "/nowhere", 404, "GET /nowhere"),
        ("GET", "/static/missing.js", 404, "missing.js"),
        ("GET", "/jobs/unknown", 404, "no job 'unknown'"),
        ("GET", "/jobs/unknown/model", 404, "no job 'unknown'"),
        ("GET", "/jobs/unknown/report", 404, "no job 'unknown'"),
        ("GET", "/jobs/%00/events", 404, "no job"),
        ("POST", "/jobs/unknown/cancel", 404, "no job 'unknown'"),
        ("DELETE", "/jobs/unknown", 404, "no job 'unknown'"),
        ("GET", "/optimize", 405, "GET /optimize"),
        ("GET", "/jobs?limit=0", 422, "limit"),
        ("GET", "/jobs?status=done", 422, "status"),
    ],
)
def test_routing_errors_are_problem_documents(client, method, path, status, cause):
    assert cause in problem_detail(client.request(method, path), status)


@pytest.mark.usefixtures("nothing_is_left")
@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "https://other.example"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
    ],
)
def test_a_page_from_another_origin_cannot_submit(client, headers):
    response = client.post("/optimize", files=[MODEL], headers=headers)
    assert "another origin" in problem_detail(response, 403)


def test_a_page_from_another_origin_cannot_cancel_or_delete(client, tmp_path):
    job = client.post("/optimize", content=script(hold=tmp_path / "never")).json()
    foreign = {"origin": "https://other.example"}
    problem_detail(client.post(job["links"]["cancel"], headers=foreign), 403)
    problem_detail(client.delete(job["links"]["self"], headers=foreign), 403)
    assert client.get(job["links"]["self"]).json()["status"] in ("queued", "running")
    preflight = client.options(job["links"]["self"], headers=foreign)
    assert "access-control-allow-origin" not in preflight.headers


def test_the_services_own_page_can_submit_with_its_unused_inputs_empty(client):
    unused = b'--b\r\nContent-Disposition: form-data; name="data"; filename=""\r\n\r\n\r\n'
    body = unused + PART + script() + b"\r\n" + unused + b"--b--\r\n"
    headers = FORM | {"origin": str(client.base_url).rstrip("/")}
    response = client.post("/optimize", content=body, headers=headers)
    assert response.status_code == 202
    assert wait_for_job(client, response.json()["id"])["status"] == "succeeded"


@pytest.mark.parametrize(
    ("host", "status"),
    [
        ("localhost:8000", 200),
        ("[::1]:8000", 200),
        ("[::1]", 200),
        ("rebound.example:8000", 403),
        ("127.0.0.1.rebound.example", 403),
    ],
)
def test_only_loopback_names_are_answered(client, host, status):
    assert client.get("/jobs", headers={"host": host}).status_code == status
