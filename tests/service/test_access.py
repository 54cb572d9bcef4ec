"""A service with tokens."""

import contextlib
import socket

import httpx
import pytest

from tests.service.helpers import (
    problem_detail,
    running_service,
    script,
    starts,
    submit,
    wait_for_job,
)

TOKENS = ("first-token", "second-token")


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokens")
    variables = {"ONNXWEAVE_TOKENS": ",".join(TOKENS), "AWS_SECRET_ACCESS_KEY": "dummy"}
    with running_service(folder, standin=True, **variables) as client:
        client.data_dir = folder
        yield client


@pytest.fixture
def clients(service):
    """One for each token, and one with none."""
    headers = [*({"Authorization": f"Bearer {token}"} for token in TOKENS), {}]
    shared = {"base_url": service.base_url, "trust_env": False, "timeout": 60}
    with contextlib.ExitStack() as stack:
        yield [stack.enter_context(httpx.Client(headers=each, **shared)) for each in headers]


def job_routes(client, job_id):
    paths = client.get("/openapi.json").json()["paths"]
    routes = [(method, path) for path in paths if "{job_id}" in path for method in paths[path]]
    assert len(routes) >= 6
    return [(method, path.format(job_id=job_id)) for method, path in routes]


def test_only_these_routes_are_open(clients):
    stranger = clients[2]
    answered = set()
    for path, methods in stranger.get("/openapi.json").json()["paths"].items():
        for method in methods:
            for headers in (
                {},
                {"Authorization": "Bearer first"},
                {"Cookie": "onnxweave_session=."},
            ):
                response = stranger.request(method, path.format(job_id=32 * "a"), headers=headers)
                if response.status_code == 401:
                    assert response.headers["www-authenticate"] == "Bearer"
                else:
                    answered.add(path)
    assert answered == {"/health", "/ready", "/session", "/runtime", "/example.onnx"}


def test_another_tokens_job_does_not_exist(clients):
    first, second, _ = clients
    job = wait_for_job(first, submit(first, script()))
    for method, path in job_routes(first, job["id"]):
        assert problem_detail(second.request(method, path), 404) == f"there is no job {job['id']!r}"
    assert second.head(job["links"]["model"]).status_code == 404
    assert job["id"] not in second.get("/jobs").text
    assert first.get("/jobs").json()["jobs"][0] == job


def test_tokens_share_neither_results_nor_keys(clients, tmp_path):
    request = {"content": script(log=tmp_path / "log"), "headers": {"Idempotency-Key": "same"}}
    jobs = [wait_for_job(c, c.post("/optimize", **request).json()["id"]) for c in clients[:2]]
    assert jobs[0]["id"] != jobs[1]["id"]
    assert [job["reused_from"] for job in jobs] == [None, None]
    assert len(starts(tmp_path / "log")) == 2


def test_secrets_reach_neither_the_optimizer_nor_the_job_store(service, clients, tmp_path):
    wait_for_job(clients[0], submit(clients[0], script(log=tmp_path / "log")))
    variables = starts(tmp_path / "log")[0]["variables"]
    assert "PATH" in variables
    assert not {"ONNXWEAVE_TOKENS", "AWS_SECRET_ACCESS_KEY"} & set(variables)
    stored = b"".join(path.read_bytes() for path in service.data_dir.glob("jobs.sqlite*"))
    assert b"pair.onnx" in stored and TOKENS[0].encode() not in stored


def test_health_is_open_under_any_name_and_tells_a_stranger_nothing_private(clients):
    first, _, stranger = clients
    health = stranger.get("/health", headers={"host": "optimizer.example"})
    assert health.json()["status"] == "ok"
    told = {name for name, value in health.json().items() if value is not None}
    assert told == {"status", "version", "checks", "limits"}
    assert stranger.get("/ready").json() == {"ready": True}
    assert first.get("/health").json()["workers"][0]["name"].startswith(socket.gethostname())


def test_a_cookie_stands_for_its_token_until_it_ends_and_not_for_other_origins(clients):
    first, _, browser = clients
    job_id = submit(first, script())
    problem_detail(browser.post("/session", json={"token": "first-tokén"}), 401)
    problem_detail(browser.post("/session", content=bytes(5000)), 413)
    cookie = browser.post("/session", json={"token": TOKENS[0]}).headers["set-cookie"]
    assert "HttpOnly" in cookie and "SameSite=strict" in cookie and TOKENS[0] not in cookie
    assert browser.get(f"/jobs/{job_id}").status_code == 200
    problem_detail(
        browser.delete(f"/jobs/{job_id}", headers={"origin": "http://other.example"}), 403
    )
    assert browser.get("/jobs").headers["cache-control"] == "no-store"
    problem_detail(browser.delete("/session", headers={"origin": "http://other.example"}), 403)
    assert browser.get("/session").json() == {"required": True, "signed_in": True}
    browser.delete("/session").raise_for_status()
    assert browser.get("/session").json() == {"required": True, "signed_in": False}
