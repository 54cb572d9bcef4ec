"""How a job ends. Each is called in the transaction that found the job unfinished."""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Any

import sqlalchemy as sa

from onnxweave_service.jobs import Job, Result, Status
from onnxweave_service.names import fused_name
from onnxweave_service.store import statistics
from onnxweave_service.store.database import Database, timestamp
from onnxweave_service.store.schema import jobs


def end(
    database: Database,
    connection: sa.Connection,
    job: Job,
    status: Status,
    result: Result | None = None,
    **values: Any,
) -> Job:
    now, seconds = datetime.now(UTC), None
    values |= {"status": status, "finished_at": timestamp(now), "claim": None}
    if result:
        size = sum(file.size for file in result.files)
        values |= {
            "result": result.model_dump(),
            "stored_bytes": size,
            "progress": 1,
            "stage": None,
        }
        if job.started_at:
            seconds = (now - job.started_at).total_seconds()
    update = jobs.update().where(jobs.c.id == job.id).values(values).returning(jobs)
    ended = Job.model_validate(dict(connection.execute(update).mappings().one()))
    statistics.record(database, connection, status, seconds)
    return ended


def reuse(database: Database, connection: sa.Connection, job: Job) -> Job | None:
    """Ends a queued job with the result of an identical one of its owner's, if there is one."""
    if not job.submission.reuse:
        return None
    twins = jobs.select().where(
        jobs.c.owner == job.owner,
        jobs.c.fingerprint == job.submission.fingerprint(),
        jobs.c.status == Status.SUCCEEDED,
    )
    newest = twins.order_by(jobs.c.position.desc()).limit(1)
    if not (row := connection.execute(newest).mappings().first()):
        return None
    twin, result = Job.model_validate(dict(row)), Result.model_validate(row["result"])
    if result.model.name == fused_name(twin.submission.model.name):
        model = result.model.model_copy(update={"name": fused_name(job.submission.model.name)})
        result = result.model_copy(update={"model": model})
    statistics.add(database, connection, "reused")
    shared = {"reused_from": twin.id, "holder": row["holder"]}
    return end(database, connection, job, Status.SUCCEEDED, result, **shared)
