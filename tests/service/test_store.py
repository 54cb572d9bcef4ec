"""The job store, on SQLite and on PostgreSQL, and the stores of earlier versions."""

import contextlib
import sqlite3
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime
from pathlib import Path

import pytest
import sqlalchemy as sa

from onnxweave_service.jobs import ANONYMOUS, Failure, File, Result, Submission
from onnxweave_service.store import schema, sign_ins, statistics, tuning
from onnxweave_service.store.database import Database, database_url
from onnxweave_service.store.jobs import JobStore, QueueFull
from onnxweave_service.store.queue import JobQueue
from onnxweave_service.store.tickets import Tickets
from onnxweave_service.store.workers import Profile, Roster
from tests.service.helpers import problem_detail, running_service, wait_for_job

VERSION_1 = Path(__file__).parent / "stores" / "version_1.sql"
FILE = File(name="m\N{SNOWMAN}.onnx", key="key", size=5 * 10**9)
RESULT = Result(model=FILE, report=FILE, summary="Fused.", launches={})
PROFILE = Profile(name="w", version="0", gpu=None, started_at=datetime.now(UTC))


@pytest.fixture
def database(backend, tmp_path):
    url = database_url(backend.get("ONNXWEAVE_DATABASE_URL"), tmp_path)
    with contextlib.closing(Database(url)) as database:
        with ThreadPoolExecutor(4) as pool:  # As when several machines start together.
            assert len(set(pool.map(schema.migrate, [database] * 4))) == 1
        with contextlib.closing(Tickets(url)) as database.tickets:
            database.queue = JobQueue(database, database.tickets, 3)
            yield database


def add(database, limit=100, **fields):
    model = FILE.model_copy(update={"key": uuid.uuid4().hex})
    submission = Submission(model=model, options={}, reuse=False, **fields)
    store = JobStore(database, database.tickets, limit)
    return store.get(store.add(uuid.uuid4().hex, ANONYMOUS, submission).id)


def test_racing_submissions_respect_the_queues_limit(database):
    with ThreadPoolExecutor(6) as pool:
        tries = [pool.submit(add, database, limit=3) for _ in range(12)]
    assert sum(isinstance(each.exception(), QueueFull) for each in tries) == 9
    assert statistics.queue(database).depth == 3
    assert statistics.stored_bytes(database) == 3 * FILE.size


def test_no_job_is_added_under_a_sign_in_that_has_ended(database):
    store, submission = JobStore(database, database.tickets, 9), Submission(model=FILE, options={})
    for name, seconds in {"live": 600, "ended": 600, "expired": 0}.items():
        sign_ins.begin(database, name, "owner", seconds, None)
    sign_ins.end(database, "ended")
    for name in ("ended", "expired"):
        with pytest.raises(sign_ins.SignedOut):
            store.add(uuid.uuid4().hex, "owner", submission, None, name)
    job = store.add(uuid.uuid4().hex, "owner", submission, None, "live")
    assert [each.id for each in store.newest("owner", 9)] == [job.id]


def test_a_worker_given_up_for_dead_cannot_touch_its_job(database):
    job, queue = add(database), database.queue
    stale = queue.claim(job.id, job.ticket, "a")
    assert queue.revoke(queue.lost(queue.busy_workers(), 0)) == [job.id]  # "a" has no heartbeat.
    fresh = queue.claim(job.id, job.ticket, "b")

    assert (queue.holds(stale), queue.holds(fresh)) == (False, True)
    queue.advance(stale, "verify", [], 0.9)
    queue.release(stale)
    assert queue.finish(stale, Failure(code="crashed", detail="late")) == fresh
    done = queue.finish(fresh, RESULT)
    assert queue.finish(fresh, RESULT) == queue.finish(stale, RESULT) == done
    assert (done.status, done.attempts) == ("succeeded", 2)
    assert statistics.read_totals(database)["succeeded"] == 1
    buckets = statistics.history(database, 60, 30).buckets
    assert [sum(b.succeeded for b in buckets), sum(b.timed for b in buckets)] == [1, 1]


def test_silence_counts_only_while_the_database_could_have_heard(database):
    queue, roster = database.queue, Roster(database)
    roster.beat("a", PROFILE, patience=100)
    assert (queue.lost({"a"}, 1000), roster.states()[0].state) == (set(), "idle")
    database.rows(schema.workers.update().values(heartbeat=schema.workers.c.heartbeat - 101))
    assert (queue.lost({"a"}, 99), roster.states()[0].state) == (set(), "lost")
    assert queue.lost({"a"}, 101) == {"a"}


def test_a_ticket_that_was_handed_back_is_void(database):
    job, queue = add(database), database.queue
    assert queue.hand_back(job.id, job.ticket)
    assert queue.hand_back(job.id, job.ticket) is queue.claim(job.id, job.ticket, "a") is None
    [ticket] = database.tickets.waiting() - {job.ticket}
    assert queue.claim(job.id, ticket, "a").attempts == 1


def test_reconciling_leaves_one_ticket_for_each_unfinished_job(database):
    kept, robbed, cancelled = (add(database) for _ in range(3))
    store = JobStore(database, database.tickets, 100)
    store.cancel(cancelled.id)
    database.tickets.withdraw([robbed.ticket])
    database.queue.reconcile()
    assert database.tickets.outstanding() == {kept.ticket, store.get(robbed.id).ticket}


def test_of_two_tuning_records_the_later_is_kept_and_each_is_read_once(database):
    first, stale, later = ({"key": "k", "written": written} for written in (2.0, 1.0, 3.0))
    tuning.write(database, [first])
    records, position = tuning.read(database, 0)
    assert records == [first]
    tuning.write(database, [stale])
    assert tuning.read(database, position) == ([], position)
    tuning.write(database, [later])
    assert tuning.read(database, position)[0] == tuning.read(database, 0)[0] == [later]


def test_a_transaction_that_fails_changes_nothing_and_issues_no_ticket(database):
    job = add(database)
    with pytest.raises(sa.exc.IntegrityError), database.transaction() as connection:
        database.tickets.issue(connection, job)
        connection.execute(schema.jobs.delete())
        connection.execute(schema.totals.insert().values(name="no value"))
    assert statistics.queue(database).depth == 1
    assert database.tickets.outstanding() == {job.ticket}


def test_migrations_run_once_in_order_and_wholly_or_not_at_all(database, monkeypatch):
    def running(statement):
        return lambda connection: connection.exec_driver_sql(statement)

    add(database)
    store_id, released = schema.migrate(database), schema.MIGRATIONS
    widen = running("ALTER TABLE onnxweave_jobs ADD COLUMN tally INTEGER DEFAULT 0")
    count = running("UPDATE onnxweave_jobs SET tally = tally + 1")
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, widen, running("NONSENSE")))
    with pytest.raises(sa.exc.DBAPIError):
        schema.migrate(database)
    monkeypatch.setattr(schema, "MIGRATIONS", (*released, widen, count))
    assert schema.migrate(database) == schema.migrate(database) == store_id
    assert database.rows(sa.text("SELECT tally FROM onnxweave_jobs")) == [{"tally": 1}]


def layout(url):
    tables = sa.inspect(sa.create_engine(url, poolclass=sa.NullPool))
    return {
        name: (
            [
                (c["name"], str(c["type"]), c["nullable"], c["default"])
                for c in tables.get_columns(name)
            ],
            tables.get_indexes(name),
        )
        for name in tables.get_table_names()
        if name.startswith("onnxweave_")
    }


def test_a_store_of_version_1_opens_whole_and_its_running_job_is_finished(tmp_path):
    connection = sqlite3.connect(tmp_path / "jobs.sqlite")
    connection.executescript(VERSION_1.read_text())
    connection.close()
    succeeded, failed, running = (32 * letter for letter in "abc")
    files = {
        f"results/{succeeded}/{32 * 'e'}.{k}": c
        for k, c in [("model", b"fused"), ("report", b"{}")]
    }
    for key, content in (files | {f"uploads/{running}.0": b"model"}).items():
        (tmp_path / "storage" / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "storage" / key).write_bytes(content)

    with running_service(tmp_path, standin=True, ONNXWEAVE_JOB_TTL_SECONDS="0") as client:
        assert wait_for_job(client, running)["status"] == "succeeded"
        assert client.get(f"/jobs/{running}/model").content == b"model"
        assert client.get(f"/jobs/{succeeded}/model").content == b"fused"
        assert "not an ONNX model" in client.get(f"/jobs/{failed}").json()["error"]["detail"]
        jobs = client.get("/jobs").json()["jobs"]
        assert [job["can_rerun"] for job in jobs] == [True, False, False]
        assert [(job["model_inputs"], job["folder"]) for job in jobs] == [(None, False)] * 3
        assert "upload the model again" in problem_detail(client.post(f"/jobs/{failed}/rerun"), 409)
        again = client.post(f"/jobs/{running}/rerun").json()["id"]
        client.delete(f"/jobs/{running}").raise_for_status()
        assert wait_for_job(client, again)["status"] == "succeeded"
        client.delete(f"/jobs/{succeeded}").raise_for_status()
        assert not (tmp_path / "storage" / "results" / succeeded).exists()


def test_migrating_version_1_keeps_every_row_and_gives_a_new_stores_layout(backend, tmp_path):
    url = database_url(backend.get("ONNXWEAVE_DATABASE_URL"), tmp_path)
    dump = VERSION_1.read_text()
    if backend:  # What version 1 wrote to PostgreSQL differs in these spellings.
        dump = dump.replace("position INTEGER", "position BIGSERIAL")
        dump = dump.replace(" DOUBLE", " DOUBLE PRECISION").replace("'[]',0,", "'[]',false,")
    with contextlib.closing(Database(url)) as database:

        def contents(names):
            return {name: database.rows(sa.text(f"SELECT * FROM {name}")) for name in names}

        with database.transaction() as connection:
            for statement in dump.split(";\n")[:-1]:
                connection.exec_driver_sql(statement)
        before = contents(set(layout(url)) - {"onnxweave_version"})
        assert len(before["onnxweave_jobs"]) == 3
        assert schema.migrate(database) == "1da2be03931f4f859241e51f5e3f98b4"
        after = contents(before)
        old, new = before.pop("onnxweave_jobs"), after.pop("onnxweave_jobs")
        assert after == before
        # The running job's upload is now counted in a table of its own.
        assert [dict(row) for row in sorted(new, key=lambda row: row["id"])] == [
            *({**row, "has_files": False} for row in old[:2]),
            {**old[2], "has_files": True, "stored_bytes": 0},
        ]
        assert statistics.stored_bytes(database) == sum(row["stored_bytes"] for row in old)
        sign_ins.begin(database, "cookie", "owner", 600, None)
        assert sign_ins.owner(database, "cookie") == "owner"

        migrated = layout(url)
        for name in migrated:
            database.rows(sa.text(f"DROP TABLE {name}"))
        schema.migrate(database)
        assert layout(url) == migrated
