"""Counts and durations over all jobs, for the dashboard and for Prometheus."""

from __future__ import annotations

import math
import time
from datetime import UTC, datetime

import sqlalchemy as sa
from pydantic import BaseModel

from onnxweave_service.jobs import Status
from onnxweave_service.store.database import Database
from onnxweave_service.store.schema import events, jobs, totals, uploads

HISTORY_MINUTES = 7 * 24 * 60
DURATION_BOUNDS = (1, 5, 15, 60, 300, 900, 3600, math.inf)


class Queue(BaseModel):
    depth: int
    oldest_seconds: float | None
    waiting_for_gpu: int


class Bucket(BaseModel):
    """The durations are of the jobs that ran and succeeded, of which there were `timed`."""

    start: datetime
    submitted: int = 0
    succeeded: int = 0
    failed: int = 0
    cancelled: int = 0
    timed: int = 0
    mean_seconds: float | None = None
    max_seconds: float | None = None


class History(BaseModel):
    bucket_seconds: int
    buckets: list[Bucket]


def record(
    database: Database, connection: sa.Connection, kind: str, seconds: float | None = None
) -> None:
    connection.execute(events.insert().values(at=int(time.time()), kind=kind, seconds=seconds))
    add(database, connection, kind)
    if seconds is not None:
        add(database, connection, "seconds", seconds)
        add(database, connection, f"within {next(b for b in DURATION_BOUNDS if seconds <= b)}")


def add(database: Database, connection: sa.Connection, name: str, amount: float = 1) -> None:
    row = {"name": name, "value": amount}
    connection.execute(database.upsert(totals, row, {"value": totals.c.value + amount}))


def read_totals(database: Database) -> dict[str, float]:
    return {row["name"]: row["value"] for row in database.rows(totals.select())}


def counts(database: Database) -> dict[Status, int]:
    query = sa.select(jobs.c.status, sa.func.count().label("count")).group_by(jobs.c.status)
    found = {row["status"]: row["count"] for row in database.rows(query)}
    return {status: found.get(status, 0) for status in Status}


def queue(database: Database) -> Queue:
    [row] = database.rows(
        sa.select(
            sa.func.count().label("depth"),
            sa.func.count().filter(jobs.c.gpu).label("gpu"),
            sa.func.min(jobs.c.created_at).label("oldest"),
        ).where(jobs.c.status == Status.QUEUED)
    )
    age = None
    if row["oldest"]:
        age = round(max(time.time() - datetime.fromisoformat(row["oldest"]).timestamp(), 0), 1)
    return Queue(depth=row["depth"], oldest_seconds=age, waiting_for_gpu=row["gpu"])


def stored_bytes(database: Database) -> int:
    """A result or an upload that several jobs share counts once."""
    total = 0
    for size, shared in ((jobs.c.stored_bytes, jobs.c.holder), (uploads.c.size, uploads.c.key)):
        each = sa.select(sa.func.max(size).label("size")).group_by(shared)
        [row] = database.rows(sa.select(sa.func.sum(each.subquery().c.size).label("size")))
        total += int(row["size"] or 0)
    return total


def history(database: Database, minutes: int, count: int) -> History:
    width = max(60 * minutes // count, 1)
    first = (int(time.time()) // width - count + 1) * width
    starts = (datetime.fromtimestamp(first + index * width, UTC) for index in range(count))
    buckets = [Bucket(start=start) for start in starts]
    recent = (
        sa.select(events, ((events.c.at - first) // width).label("bucket"))
        .where(events.c.at >= first, events.c.at < first + count * width)
        .subquery()
    )
    query = sa.select(
        recent.c.bucket,
        recent.c.kind,
        sa.func.count().label("count"),
        sa.func.count(recent.c.seconds).label("timed"),
        sa.func.avg(recent.c.seconds).label("mean"),
        sa.func.max(recent.c.seconds).label("most"),
    ).group_by(recent.c.bucket, recent.c.kind)
    for row in database.rows(query):
        bucket = buckets[row["bucket"]]
        setattr(bucket, row["kind"], row["count"])
        if row["timed"]:
            bucket.timed = row["timed"]
            bucket.mean_seconds, bucket.max_seconds = row["mean"], row["most"]
    return History(bucket_seconds=width, buckets=buckets)


def prune(database: Database) -> None:
    database.rows(events.delete().where(events.c.at < int(time.time()) - 60 * HISTORY_MINUTES))
