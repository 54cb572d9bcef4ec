"""A job as clients see it. Fields are added, never removed."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any

from pydantic import BaseModel, Field

from onnxweave_service.jobs import Failure, Job, Stage, Status
from onnxweave_service.settings import Settings

EXAMPLE_ID = "5f0c2b1e9d7a4c38b6e1a0f4d2c97e13"


class Links(BaseModel):
    self: str
    model: str
    report: str
    events: str
    cancel: str


class Outcome(BaseModel):
    summary: str
    launches: dict[str, Any] = Field(examples=[{"before": 20, "after": 9, "basis": "estimated"}])
    filename: str = Field(examples=["model.fused.onnx"])
    size: int
    sha256: str | None
    is_folder: bool


class Envelope(BaseModel):
    """The same fields in every state."""

    id: str = Field(examples=[EXAMPLE_ID])
    name: str = Field(examples=["model.onnx"])
    status: Status
    stage: str | None = Field(examples=["verify"])
    stages: tuple[Stage, ...]
    progress: float = Field(ge=0, le=1, examples=[0.6])
    options: dict[str, Any] = Field(examples=[{"dims": {"batch_size": 1}, "strategy": "auto"}])
    priority: int
    gpu: bool
    attempts: int
    result: Outcome | None
    reused_from: str | None
    error: Failure | None
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    expires_at: datetime | None
    links: Links


class Page(BaseModel):
    jobs: list[Envelope]
    next: str | None


def envelope(job: Job, settings: Settings) -> Envelope:
    outcome = expires_at = None
    if result := job.result:
        outcome = Outcome(
            summary=result.summary,
            launches=result.launches,
            filename=result.model.name,
            size=result.model.size,
            sha256=result.model.sha256,
            is_folder=result.is_folder,
        )
    if job.finished_at and settings.job_ttl_seconds:
        expires_at = job.finished_at + timedelta(seconds=settings.job_ttl_seconds)
    path = f"/jobs/{job.id}"
    links = {name: f"{path}/{name}" for name in ("model", "report", "events", "cancel")}
    return Envelope(
        id=job.id,
        name=job.submission.model.name,
        status=job.status,
        stage=job.stage,
        stages=job.stages,
        progress=job.progress,
        options=job.submission.options,
        priority=job.submission.priority,
        gpu=job.submission.gpu,
        attempts=job.attempts,
        result=outcome,
        reused_from=job.reused_from,
        error=job.error,
        created_at=job.created_at,
        started_at=job.started_at,
        finished_at=job.finished_at,
        expires_at=expires_at,
        links=Links(self=path, **links),
    )
