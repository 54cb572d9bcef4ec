"""A sign-in ends on the server: on every replica, and with whatever it has under way."""

import contextlib
import http.client
import json

import httpx
import pytest

from onnxweave_service.store import schema, sign_ins
from onnxweave_service.store.database import Database, database_url
from tests.service.helpers import (
    job_files,
    problem_detail,
    running_service,
    script,
    submit,
    wait_for_job,
    wait_until,
)

TOKEN, OTHER_TOKEN = "first-token", "second-token"
ENDED = "this sign-in has ended: sign in again"
# From the release that signed its cookies: for TOKEN, until the year 2100.
SIGNED_COOKIE = "4102444800.1c802bfe71a5c8dfe04d1bd10394b9d5f0d2ee89d26fc669e35998fc6d9206f1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("replicas")


@pytest.fixture(scope="module")
def replicas(folder):
    """Two servers of one service, whose clients bear TOKEN. The second lacks OTHER_TOKEN."""
    shared = {"ONNXWEAVE_STORAGE_URL": (folder / "storage").as_uri(), "standin": True}
    first = running_service(folder, ONNXWEAVE_TOKENS=f"{TOKEN},{OTHER_TOKEN}", **shared)
    second = running_service(folder, ONNXWEAVE_TOKENS=TOKEN, ONNXWEAVE_WORKER="false", **shared)
    with first as here, second as there:
        for client in (here, there):
            client.headers["Authorization"] = f"Bearer {TOKEN}"
        yield here, there


def ask(server, method, path, cookie=None, **request):
    """A request with this cookie, and no token."""
    headers = {"Cookie": f"onnxweave_session={cookie}"} if cookie else {}
    url = server.base_url.join(path)
    return httpx.request(method, url, headers=headers, trust_env=False, verify=False, **request)


def sign_in(server, token=TOKEN, over=None):
    response = ask(server, "POST", "/session", over, json={"token": token})
    return response.raise_for_status().cookies["onnxweave_session"]


def sign_out(server, cookie):
    return ask(server, "DELETE", "/session", cookie).raise_for_status()


def is_let_in(server, cookie):
    return {200: True, 401: False}[ask(server, "GET", "/jobs", cookie).status_code]


@contextlib.contextmanager
def begun(server, method, path, cookie, length=0):
    """A connection on which a request's headers have been sent."""
    connection = http.client.HTTPConnection(server.base_url.host, server.base_url.port, timeout=60)
    with contextlib.closing(connection):
        headers = {"Cookie": f"onnxweave_session={cookie}", "Content-Length": str(length)}
        connection.request(method, path, headers=headers)
        yield connection


def test_a_copy_of_the_cookie_is_worthless_everywhere_and_others_carry_on(replicas):
    here, there = replicas
    job_id = submit(here, script(), gpu="true")
    cookie, neighbour = sign_in(here), sign_in(here)
    assert is_let_in(there, cookie)
    assert "Max-Age=0" in sign_out(here, cookie).headers["set-cookie"]

    paths = here.get("/openapi.json").json()["paths"]
    private = set(paths) - {"/health", "/ready", "/session", "/runtime", "/example.onnx"}
    assert {"/optimize", "/jobs", "/jobs/{job_id}/model", "/jobs/{job_id}/cancel"} < private
    routes = [(method, path) for path in private for method in paths[path]]
    for server in replicas:
        for method, path in routes:
            response = ask(server, method, path.format(job_id=job_id), cookie)
            assert problem_detail(response, 401) == ENDED
        assert not ask(server, "GET", "/session", cookie).json()["signed_in"]
        assert ask(server, "GET", "/health", cookie).json()["workers"] is None
        assert is_let_in(server, neighbour)
        assert server.get(f"/jobs/{job_id}").json()["status"] == "queued"
    sign_out(there, cookie)
    here.delete(f"/jobs/{job_id}").raise_for_status()


def test_signing_in_again_ends_the_earlier_sign_in_unless_it_fails(replicas):
    here, there = replicas
    earlier = sign_in(here)
    problem_detail(ask(there, "POST", "/session", earlier, json={"token": "wrong"}), 401)
    assert is_let_in(here, earlier)
    later = sign_in(there, over=earlier)
    assert (is_let_in(here, earlier), is_let_in(here, later)) == (False, True)


def test_a_removed_tokens_cookie_and_an_earlier_releases_are_refused(replicas):
    here, there = replicas
    cookie = sign_in(here, OTHER_TOKEN)
    assert (is_let_in(here, cookie), is_let_in(there, cookie)) == (True, False)
    sign_out(there, cookie)
    assert not is_let_in(here, cookie)
    assert not is_let_in(here, SIGNED_COOKIE)


def test_the_store_holds_no_cookie_and_a_sign_in_lasts_a_week(replicas, folder):
    here, _ = replicas
    cookie, table = sign_in(here), schema.sign_ins
    with contextlib.closing(Database(database_url(None, folder))) as database:
        for row in database.rows(table.select()):
            assert cookie not in row.values() and not is_let_in(here, row["id"])
        for seconds, lasts in [(7 * 86_400 - 600, True), (600, False)]:
            database.rows(table.update().values(expires=table.c.expires - seconds))
            assert is_let_in(here, cookie) == lasts
        fresh = sign_in(here)
        sign_ins.prune(database)
        assert len(database.rows(table.select())) == 1 and is_let_in(here, fresh)


@pytest.mark.parametrize("changes", [False, True])
def test_an_event_stream_ends_and_tells_nothing_more(replicas, changes):
    here, there = replicas
    job_id = submit(here, script(), gpu="true")
    path, cookie = f"/jobs/{job_id}/events", sign_in(here)
    with (
        begun(there, "GET", path, cookie) as ours,
        begun(there, "GET", path, sign_in(here)) as other,
    ):
        stream, others_stream = ours.getresponse(), other.getresponse()
        assert b'"queued"' in stream.readline()
        sign_out(here, cookie)
        if changes:
            here.post(f"/jobs/{job_id}/cancel").raise_for_status()
        assert stream.read() == b"\n"
        here.post(f"/jobs/{job_id}/cancel").raise_for_status()
        assert b'"cancelled"' in others_stream.read()


def test_a_download_is_cut_short(replicas):
    here, there = replicas
    job = wait_for_job(here, submit(here, script(repeat=5000)))  # More than sockets buffer.
    cookie = sign_in(here)
    assert len(ask(there, "GET", job["links"]["model"], cookie).content) == job["result"]["size"]
    with begun(there, "GET", job["links"]["model"], cookie) as connection:
        response = connection.getresponse()
        response.read(1000)
        sign_out(here, cookie)
        with pytest.raises(http.client.IncompleteRead):
            response.read()
    here.delete(job["links"]["self"]).raise_for_status()


@pytest.mark.parametrize("goes_on", [False, True])
def test_an_upload_is_refused_and_leaves_neither_job_nor_file(replicas, folder, goes_on):
    here, there = replicas
    cookie, jobs = sign_in(here), here.get("/jobs").json()
    before, start = job_files(folder), bytes(20 << 20)
    with begun(there, "POST", "/optimize", cookie, len(start) + 1) as connection:
        connection.send(start)
        wait_until(lambda: job_files(folder) - before, what="the upload to reach the disk")
        sign_out(here, cookie)
        if goes_on:
            connection.send(b"\0")
        response = connection.getresponse()
        assert (response.status, json.load(response)["detail"]) == (401, ENDED)
    wait_until(lambda: job_files(folder) <= before, what="the upload's files to go")
    assert here.get("/jobs").json() == jobs


def test_a_job_does_not_run_again_for_a_sign_in_that_ends_meanwhile(replicas):
    here, there = replicas
    cookie, path = sign_in(here), f"/jobs/{submit(here, script(), gpu='true')}/rerun"
    assert ask(there, "POST", path, cookie, data={"gpu": "true"}).status_code == 202
    jobs = here.get("/jobs").json()
    with begun(there, "POST", path, cookie, 1) as connection:
        sign_out(here, cookie)
        response = connection.getresponse()
        assert (response.status, json.load(response)["detail"]) == (401, ENDED)
    assert here.get("/jobs").json() == jobs


@pytest.mark.cluster
def test_a_sign_in_outlasts_an_outage_and_a_restart_and_its_end_does_too(cluster, tmp_path):
    variables = cluster.namespace() | {"ONNXWEAVE_TOKENS": TOKEN, "ONNXWEAVE_WORKER": "false"}
    with running_service(tmp_path, standin=True, **variables) as server:
        kept, ended = sign_in(server), sign_in(server)
        with cluster.postgres.down():
            refusal = ask(server, "DELETE", "/session", ended)
            assert refusal.status_code == 503 and "set-cookie" not in refusal.headers
            assert not ask(server, "GET", "/health", ended).json()["checks"]["database"]["ok"]
        with begun(server, "POST", "/optimize", ended, 30 << 20) as connection:
            connection.send(bytes(20 << 20))
            sign_out(server, ended)
            assert connection.getresponse().status == 401
    with running_service(tmp_path, standin=True, **variables) as server:
        assert (is_let_in(server, kept), is_let_in(server, ended)) == (True, False)
    objects = cluster.objects(variables["ONNXWEAVE_STORAGE_URL"].rpartition("/")[2])
    assert not objects.list("uploads").collect()
