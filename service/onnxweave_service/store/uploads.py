"""Which jobs hold which uploaded files. A file stays in storage until its last job is deleted."""

from __future__ import annotations

import sqlalchemy as sa

from onnxweave_service.jobs import File, Job
from onnxweave_service.store.schema import jobs, uploads

KEYS = sa.select(uploads.c.key)


class FilesGone(Exception):
    def __init__(self) -> None:
        super().__init__("this job's files are no longer stored: upload the model again")


def hold(connection: sa.Connection, job: Job) -> None:
    sizes = {file.key: file.size for file in job.submission.files}
    rows = [{"job": job.id, "key": key, "size": size} for key, size in sizes.items()]
    connection.execute(uploads.insert(), rows)


def require(connection: sa.Connection, job_id: str) -> None:
    """Raises `FilesGone`, or else this job's files outlast the transaction."""
    if not connection.scalar(KEYS.where(uploads.c.job == job_id).limit(1)):
        raise FilesGone


def release(connection: sa.Connection, job: Job) -> list[File]:
    """Returns the files that no other job holds."""
    other = uploads.alias()
    is_shared = sa.exists().where(other.c.key == uploads.c.key, other.c.job != job.id)
    keys = set(connection.scalars(KEYS.where(uploads.c.job == job.id, ~is_shared)))
    connection.execute(uploads.delete().where(uploads.c.job == job.id))
    return [file for file in job.submission.files if file.key in keys]


def share(connection: sa.Connection, job: Job, twin: Job) -> Job:
    """The job with the files of an identical one in place of its own, to keep them once."""
    keys = {file.sha256: file.key for file in twin.submission.files}

    def shared(file: File) -> File:
        return file.model_copy(update={"key": keys[file.sha256]})

    own = job.submission
    files = {
        "model": shared(own.model),
        "data": tuple(map(shared, own.data)),
        "inputs": own.inputs and shared(own.inputs),
    }
    submission = own.model_copy(update=files)
    connection.execute(
        jobs.update().where(jobs.c.id == job.id).values(submission=submission.model_dump())
    )
    return job.model_copy(update={"submission": submission})
