"""Jobs as their owners handle them: adding, finding, cancelling and deleting."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from datetime import datetime

import sqlalchemy as sa

from onnxweave import InvalidInput
from onnxweave_service.jobs import UNFINISHED, File, Job, Status, Submission
from onnxweave_service.store import sign_ins, statistics, uploads
from onnxweave_service.store.database import Database, timestamp
from onnxweave_service.store.endings import end, reuse
from onnxweave_service.store.schema import jobs
from onnxweave_service.store.tickets import Tickets

_BY_ID = jobs.select().where(jobs.c.id == sa.bindparam("id"))  # Built once: clients poll with it.


class QueueFull(Exception):
    def __init__(self, limit: int) -> None:
        super().__init__(f"the queue is at its limit of {limit:,} jobs: try again later")


class JobStore:
    def __init__(self, database: Database, tickets: Tickets, max_queue_length: int) -> None:
        self._database, self._tickets = database, tickets
        self._max_queue_length = max_queue_length

    def check_room(self, owner: str, key: str | None) -> None:
        """Raises `QueueFull` if `add` now would, so that a client need not upload in vain."""
        if self._database.rows(_queued())[0]["count"] >= self._max_queue_length and not (
            key and self._database.rows(_by_key(owner, key))
        ):
            raise QueueFull(self._max_queue_length)

    def add(
        self,
        job_id: str,
        owner: str,
        submission: Submission,
        key: str | None = None,
        sign_in: str | None = None,
        lender: str | None = None,
    ) -> Job:
        """The new job, or the earlier one that has this idempotency key.

        `lender` is the job whose files the submission names, if they are not its own.
        """
        fingerprint = submission.fingerprint()
        with self._database.transaction() as connection:
            if sign_in:
                sign_ins.require(self._database, connection, sign_in)
            if key and (earlier := connection.execute(_by_key(owner, key)).mappings().first()):
                job = Job.model_validate(dict(earlier))
                if not job.submission.is_repeated_by(submission):
                    raise InvalidInput(
                        f"this Idempotency-Key was used for job {job.id}, with other files or"
                        " options: use a new key"
                    )
                return job
            if connection.execute(_queued()).scalar_one() >= self._max_queue_length:
                raise QueueFull(self._max_queue_length)
            if lender:
                uploads.require(connection, lender)
            insert = jobs.insert().values(
                id=job_id,
                owner=owner,
                status=Status.QUEUED,
                progress=0,
                attempts=0,
                submission=submission.model_dump(),
                gpu=submission.gpu,
                fingerprint=fingerprint,
                idempotency_key=key,
                holder=job_id,
                stored_bytes=0,
                has_files=True,
                created_at=timestamp(),
            )
            [job] = _parse(connection.execute(insert.returning(jobs)).mappings())
            statistics.record(self._database, connection, "submitted")
            if reused := reuse(self._database, connection, job):
                [twin] = _parse(connection.execute(_BY_ID, {"id": reused.reused_from}).mappings())
                job = uploads.share(connection, reused, twin) if twin.has_files else reused
            else:
                self._tickets.issue(connection, job)
            uploads.hold(connection, job)
            return job

    def get(self, job_id: str) -> Job | None:
        return next(iter(_parse(self._database.rows(_BY_ID, id=job_id))), None)

    def newest(
        self, owner: str, limit: int, statuses: Collection[Status] = (), before: int | None = None
    ) -> list[Job]:
        query = jobs.select().where(jobs.c.owner == owner)
        query = query.order_by(jobs.c.position.desc()).limit(limit)
        if before is not None:
            query = query.where(jobs.c.position < before)
        # One query a status, since only then does an index give the order.
        queries = [query.where(jobs.c.status == status) for status in set(statuses)] or [query]
        rows = [row for each in queries for row in self._database.rows(each)]
        return _parse(sorted(rows, key=lambda row: -row["position"])[:limit])

    def cancel(self, job_id: str) -> Job | None:
        """The job as it now is, which is unchanged if it had finished."""
        with self._database.transaction() as connection:
            for job in _parse(connection.execute(_BY_ID, {"id": job_id}).mappings()):
                if job.status in UNFINISHED:
                    return end(self._database, connection, job, Status.CANCELLED)
                return job
        return None

    def delete(self, job_id: str) -> Sequence[File]:
        """Returns the files that no job needs any more."""
        with self._database.transaction() as connection:
            delete = jobs.delete().where(jobs.c.id == job_id).returning(jobs)
            if not (row := connection.execute(delete).mappings().first()):
                return ()
            job = Job.model_validate(dict(row))
            if job.status in UNFINISHED:
                statistics.record(self._database, connection, Status.CANCELLED)
            files = uploads.release(connection, job)
            sharer = sa.select(jobs.c.id).where(jobs.c.holder == row["holder"]).limit(1)
            if job.result and not connection.scalar(sharer):
                files += job.result.files
            return files

    def finished_before(self, moment: datetime, limit: int) -> list[str]:
        query = sa.select(jobs.c.id).where(jobs.c.finished_at < timestamp(moment)).limit(limit)
        return [row["id"] for row in self._database.rows(query)]

    def keys_in_use(self) -> tuple[set[str], set[str]]:
        """The ids of unfinished jobs, all of whose files are needed, and the other needed keys."""
        # In this order, a job that finishes in between is in both.
        unfinished = self._database.rows(sa.select(jobs.c.id).where(jobs.c.status.in_(UNFINISHED)))
        results = self._database.rows(sa.select(jobs.c.result).where(jobs.c.result.is_not(None)))
        keys = {row["result"][file]["key"] for row in results for file in ("model", "report")}
        keys |= {row["key"] for row in self._database.rows(uploads.KEYS)}
        return {row["id"] for row in unfinished}, keys


def _parse(rows: Iterable[sa.RowMapping]) -> list[Job]:
    return [Job.model_validate(dict(row)) for row in rows]


def _by_key(owner: str, key: str) -> sa.Executable:
    return jobs.select().where(jobs.c.owner == owner, jobs.c.idempotency_key == key)


def _queued() -> sa.Executable:
    return sa.select(sa.func.count().label("count")).where(jobs.c.status == Status.QUEUED)
