"""A job as clients see it. Fields are added, never removed."""

from __future__ import annotations

from datetime import datetime, timedelta
from typing import Any, Literal

from pydantic import BaseModel, Field

from onnxweave_service.jobs import Failure, Job, ModelInput, Stage, Status
from onnxweave_service.settings import Settings

EXAMPLE_ID = "5f0c2b1e9d7a4c38b6e1a0f4d2c97e13"


class Links(BaseModel):
    self: str
    model: str
    report: str
    events: str
    cancel: str
    rerun: str


class Outcome(BaseModel):
    summary: str = Field(description="It leads with the time before and after.")
    launches: dict[str, Any] = Field(
        description="With several graphs, those of the first.",
        examples=[{"before": 20, "after": 9, "basis": "estimated"}],
    )
    filename: str = Field(description="Of the download.", examples=["model.fused.onnx"])
    size: int = Field(description="Of the download, in bytes.")
    sha256: str | None = Field(description="Of the download.")
    is_folder: bool = Field(description="Whether the download is a zip of a model's folder.")


class SentFile(BaseModel):
    field: Literal["model", "data", "inputs"] = Field(
        description="The form's field that it came in."
    )
    name: str = Field(examples=["model.onnx"])
    size: int = Field(description="In bytes.")


class Envelope(BaseModel):
    """The same fields in every state."""

    id: str = Field(description="Names the job in its paths.", examples=[EXAMPLE_ID])
    name: str = Field(
        description="The uploaded model's, or `model.onnx` for a raw body.", examples=["model.onnx"]
    )
    status: Status = Field(description="A job is queued, then runs, and ends in one of the others.")
    stage: str | None = Field(
        description="The one that is running, or that failed.", examples=["verify"]
    )
    stages: tuple[Stage, ...] = Field(description="Those so far, with their measured seconds.")
    progress: float = Field(ge=0, le=1, description="The fraction done.", examples=[0.6])
    options: dict[str, Any] = Field(
        description="As keywords of `onnxweave.optimize`, with the defaults filled in.",
        examples=[{"dims": {"batch_size": 1}, "strategy": "auto"}],
    )
    priority: int = Field(description="As submitted.")
    gpu: bool = Field(description="As submitted.")
    folder: bool = Field(description="As submitted.")
    files: list[SentFile] = Field(description="Those that the job works on.")
    model_inputs: tuple[ModelInput, ...] | None = Field(
        description="What a run of the model must be fed, over all of a folder's graphs. Null if"
        " the upload could not be checked in time, or was made to an earlier release."
    )
    can_rerun: bool = Field(description="Whether its files are still kept, for `links.rerun`.")
    attempts: int = Field(
        description="How often it was started. More than 1 means that a worker was lost, or that"
        " its files failed."
    )
    result: Outcome | None = Field(description="Once it has succeeded.")
    reused_from: str | None = Field(description="The identical job whose result it took.")
    error: Failure | None = Field(description="Once it has failed.")
    created_at: datetime = Field(description="When it was accepted. Times are in UTC.")
    started_at: datetime | None = Field(description="When a worker began its latest attempt.")
    finished_at: datetime | None = Field(description="When it succeeded, failed or was cancelled.")
    expires_at: datetime | None = Field(description="When it is deleted, with its files.")
    links: Links = Field(description="The paths of the job and of its routes.")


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
    links = {name: f"{path}/{name}" for name in ("model", "report", "events", "cancel", "rerun")}
    sent = job.submission
    files = [SentFile(field="model", name=sent.model.name, size=sent.model.size)]
    files += (
        SentFile(field="data", name=file.as_sent().name, size=file.size) for file in sent.data
    )
    if sent.inputs:
        files.append(SentFile(field="inputs", name=sent.inputs.name, size=sent.inputs.size))
    return Envelope(
        id=job.id,
        name=sent.model.name,
        status=job.status,
        stage=job.stage,
        stages=job.stages,
        progress=job.progress,
        options=sent.options,
        priority=sent.priority,
        gpu=sent.gpu,
        folder=sent.folder,
        files=files,
        model_inputs=sent.model_inputs,
        can_rerun=job.has_files,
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
