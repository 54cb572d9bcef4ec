"""What a job is. The job store keeps these types as JSON: add fields only with a default."""

from __future__ import annotations

import hashlib
import json
from datetime import datetime
from enum import StrEnum
from pathlib import PurePosixPath
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

import onnxweave
from onnxweave_service.names import is_graph

ANONYMOUS = ""  # The owner of every job while the service has no tokens.
MAX_PRIORITY = 100


class Status(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"


UNFINISHED = (Status.QUEUED, Status.RUNNING)
FINISHED = (Status.SUCCEEDED, Status.FAILED, Status.CANCELLED)


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True)


class File(_Record):
    """An object in storage. `name` is the user's; `key` holds none of their text."""

    name: str
    key: str
    size: int
    sha256: str | None = None
    sent_name: str | None = None  # If `name` is where it was put beside its model.

    def as_sent(self) -> File:
        return self.model_copy(update={"name": self.sent_name or self.name, "sent_name": None})


class ModelInput(_Record):
    name: str
    type: str = Field(description="NumPy's name for it.", examples=["int64"])
    dims: tuple[int | str | None, ...] | None = Field(
        description="For each axis its fixed size, its name or null; or null if the rank is open.",
        examples=[["batch_size", 128]],
    )


class Submission(_Record):
    model: File
    data: tuple[File, ...] = ()
    inputs: File | None = None
    options: dict[str, Any]  # Keywords of `onnxweave.optimize`.
    priority: int = 0
    gpu: bool = False
    reuse: bool = True
    folder: bool = False
    model_inputs: tuple[ModelInput, ...] | None = None  # If the upload was inspected.

    @property
    def asks_for_folder(self) -> bool:
        return self.folder or bool(self.options.get("file_name"))

    @property
    def model_files(self) -> tuple[File, ...]:
        return (self.model, *self.data)

    @property
    def files(self) -> tuple[File, ...]:
        return (*self.model_files, *([self.inputs] if self.inputs else []))

    def fingerprint(self) -> str:
        """A hash of all that the result depends on, which a lone model's name is not."""
        data = sorted((file.name, file.sha256) for file in self.data)
        inputs = self.inputs.sha256 if self.inputs else None
        parts = [onnxweave.__version__, self.model.sha256, data, inputs, self.options, self.gpu]
        if self.asks_for_folder or any(is_graph(PurePosixPath(name)) for name, _ in data):
            parts += [self.model.name, self.folder]
        return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()

    def is_repeated_by(self, other: Submission) -> bool:
        """Whether both ask for the same result, and for the same treatment of the job."""
        own, others = ((each.fingerprint(), each.priority, each.reuse) for each in (self, other))
        return own == others


class Result(_Record):
    model: File
    report: File
    summary: str
    launches: dict[str, Any]
    is_folder: bool = False  # Whether `model` is a zip of a model's folder.

    @property
    def files(self) -> tuple[File, ...]:
        return (self.model, self.report)


class Failure(_Record):
    """Why a job failed: a `code` for programs, and one message for people."""

    code: str = Field(description="The kind of failure.", examples=["invalid_input"])
    detail: str = Field(description="The cause.")


class Stage(_Record):
    """`seconds` is the measured wall time, or null while the stage first runs."""

    name: str
    seconds: float | None


class Job(_Record):
    id: str
    position: int
    owner: str
    status: Status
    stage: str | None
    stages: tuple[Stage, ...]
    progress: float
    attempts: int
    ticket: str | None  # The DBOS workflow that brings it to a worker.
    claim: str | None  # Names the attempt under way. Only that one may change the job.
    submission: Submission
    has_files: bool  # Earlier releases deleted an upload when its job finished.
    result: Result | None
    reused_from: str | None
    error: Failure | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
