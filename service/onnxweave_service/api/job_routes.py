"""Following jobs, ending them, and downloading their results."""

import logging
import re
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any

from fastapi import APIRouter, Depends, HTTPException, Path, Query, Request, Response
from fastapi.responses import StreamingResponse

from onnxweave_service import housekeeping
from onnxweave_service.api.access import Bearer, Owner, owner_of
from onnxweave_service.api.dependencies import TheService, service_of
from onnxweave_service.api.downloads import BINARY, attachment, download
from onnxweave_service.api.envelope import EXAMPLE_ID, Envelope, Page, envelope
from onnxweave_service.api.problems import documented
from onnxweave_service.chores import wait_for
from onnxweave_service.jobs import FINISHED, Job, Result, Status
from onnxweave_service.logs import fields
from onnxweave_service.service import Service
from onnxweave_service.store.database import STORE_ERRORS

router = APIRouter(tags=["jobs"], responses=documented(401, 404, 422, 503))

_EVENT_SECONDS = 0.25
_KEEP_ALIVE_SECONDS = 15  # Proxies close a silent connection.

_log = logging.getLogger(__name__)


def _missing(job_id: str) -> HTTPException:
    return HTTPException(404, f"there is no job {job_id!r}")


async def _job(
    job_id: Annotated[str, Path(examples=[EXAMPLE_ID])], request: Request, bearer: Bearer
) -> Job:
    """Every route that names a job finds it here, where another owner's does not exist."""
    # Called, not injected: injection would be a third of the cost of a status request.
    service, owner = service_of(request), await owner_of(request, bearer)
    if re.fullmatch(r"[0-9a-f]{32}", job_id):
        job = await service.database.ask(service.jobs.get, job_id)
        if job and job.owner == owner:
            return job
    raise _missing(job_id)


TheJob = Annotated[Job, Depends(_job)]


@router.get("/jobs")
async def list_jobs(
    request: Request,
    service: TheService,
    owner: Owner,
    limit: Annotated[int, Query(ge=1, le=500, examples=[20])] = 50,
    status: Annotated[tuple[Status, ...], Query()] = (),
    before: Annotated[int, Query(ge=0, le=2**53, description="Given by `next`.")] = 2**53,
) -> Page:
    """Newest first. `next` is the address of the following page."""
    jobs = await service.database.ask(service.jobs.newest, owner, limit + 1, status, before)
    following = None
    if len(jobs) > limit:
        query = request.url.include_query_params(before=jobs[limit - 1].position).query
        following = f"/jobs?{query}"
    return Page(jobs=[envelope(job, service.settings) for job in jobs[:limit]], next=following)


@router.get("/jobs/{job_id}")
async def get_job(job: TheJob, request: Request) -> Envelope:
    """The job as it now is."""
    return envelope(job, service_of(request).settings)


@router.post("/jobs/{job_id}/cancel", responses=documented(403, 409))
async def cancel_job(job: TheJob, service: TheService) -> Envelope:
    """Stops a queued or running job. Cancelling it again changes nothing."""
    if not (now := await service.database.ask(service.jobs.cancel, job.id)):
        raise _missing(job.id)
    if now.status != Status.CANCELLED:
        raise HTTPException(409, f"the job has already {now.status}")
    _log.info("job cancelled", extra=fields(job_id=job.id))
    return envelope(now, service.settings)


@router.delete("/jobs/{job_id}", status_code=204, responses=documented(403))
async def delete_job(job: TheJob, service: TheService) -> None:
    """Stops the job if need be, and removes it with the files that no other job needs."""
    await housekeeping.delete_job(service, job.id)
    _log.info("job deleted", extra=fields(job_id=job.id))


@router.get(
    "/jobs/{job_id}/events",
    response_class=StreamingResponse,
    responses={200: {"content": {"text/event-stream": {}}}},
)
async def follow_job(job: TheJob, service: TheService) -> Response:
    """Server-sent events: the job now, and after each change until it has finished."""
    headers = {"X-Accel-Buffering": "no"}  # For nginx.
    return StreamingResponse(_events(service, job), 200, headers, "text/event-stream")


async def _events(service: Service, first: Job) -> AsyncIterator[str]:
    """Ends early if the job is deleted or the service cannot go on. Asking again then says why."""
    job: Job | None = first
    sent, sent_at = None, 0.0
    while job:
        if job != sent or time.monotonic() - sent_at > _KEEP_ALIVE_SECONDS:
            data = f"data: {envelope(job, service.settings).model_dump_json()}"
            yield f"{data if job != sent else ': waiting'}\n\n"
            sent, sent_at = job, time.monotonic()
        if job.status in FINISHED or await wait_for(service.stopping, _EVENT_SECONDS):
            return
        try:
            job = await service.database.ask(service.jobs.get, job.id)
        except STORE_ERRORS:
            return


def _download_responses(content: dict[str, Any]) -> dict[int | str, dict[str, Any]]:
    part = {"description": "The range that was asked for", "content": content}
    return {200: {"content": content}, 206: part, **documented(409, 416)}


_MODEL = _download_responses(BINARY["content"] | {"application/zip": {}})
_REPORT = _download_responses({"application/json": {}})


@router.head("/jobs/{job_id}/model", include_in_schema=False)
@router.get("/jobs/{job_id}/model", response_class=StreamingResponse, responses=_MODEL)
async def get_model(request: Request, job: TheJob, service: TheService) -> Response:
    """The fused model: one `.onnx`, or a zip of it with its other files. Takes `Range`."""
    model = _result(job).model
    media_type = "application/zip" if model.name.endswith(".zip") else "application/octet-stream"
    response = await download(request, service.storage, model, media_type)
    response.headers["Content-Disposition"] = attachment(model.name)
    return response


@router.head("/jobs/{job_id}/report", include_in_schema=False)
@router.get("/jobs/{job_id}/report", response_class=StreamingResponse, responses=_REPORT)
async def get_report(request: Request, job: TheJob, service: TheService) -> Response:
    """What was fused and why, the time before and after, and the checks, as JSON."""
    return await download(request, service.storage, _result(job).report, "application/json")


def _result(job: Job) -> Result:
    if job.error:
        raise HTTPException(409, f"the job failed: {job.error.detail}")
    if not job.result:
        raise HTTPException(409, f"the job has no result: it is {job.status}")
    return job.result
