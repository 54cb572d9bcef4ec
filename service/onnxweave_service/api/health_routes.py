"""The state of the service, for people, orchestrators and Prometheus."""

import asyncio
import contextlib
from typing import Annotated

from fastapi import APIRouter, HTTPException, Query, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from pydantic import BaseModel

from onnxweave_service.api.access import OPEN, Bearer, Owner, visitor_of
from onnxweave_service.api.dependencies import TheService
from onnxweave_service.api.problems import documented
from onnxweave_service.health import PATIENCE_SECONDS, Health, examine
from onnxweave_service.metrics import exposition
from onnxweave_service.store import statistics
from onnxweave_service.store.database import STORE_ERRORS

router = APIRouter(tags=["health"])


class Ready(BaseModel):
    ready: bool = True


@router.head("/health", include_in_schema=False)
@router.get("/health", openapi_extra=OPEN)
async def health(request: Request, bearer: Bearer, service: TheService) -> Health:
    """200 for as long as the server is alive; the document says what is failing."""
    visitor = None
    with contextlib.suppress(TimeoutError, *STORE_ERRORS):  # A cookie is looked up in the store.
        async with asyncio.timeout(PATIENCE_SECONDS):
            visitor = await visitor_of(request, bearer)
    if visitor is None:
        return (await examine(service, is_trusted=False)).public()
    return await examine(service)


@router.head("/ready", include_in_schema=False)
@router.get("/ready", responses=documented(503))
async def ready(service: TheService) -> Ready:
    """503 unless jobs can run."""
    if obstacles := (await examine(service, is_trusted=False)).obstacles():
        detail = "; ".join(f"{check.detail}: {check.remedy}" for check in obstacles)
        raise HTTPException(503, detail, {"Retry-After": "10"})
    return Ready()


@router.get("/history", responses=documented(401, 422, 503))
async def history(
    service: TheService,
    _: Owner,
    minutes: Annotated[int, Query(ge=1, le=statistics.HISTORY_MINUTES, examples=[1440])] = 60,
    buckets: Annotated[int, Query(ge=1, le=500)] = 30,
) -> statistics.History:
    """How many jobs were submitted and finished, and how long they ran, up to now."""
    return await service.database.ask(statistics.history, service.database, minutes, buckets)


@router.get("/metrics", response_class=PlainTextResponse, responses=documented(401))
async def metrics(service: TheService, _: Owner) -> Response:
    """For Prometheus. It answers while the job store is down."""
    state, totals = await examine(service), None
    if state.checks["database"].ok:
        with contextlib.suppress(*STORE_ERRORS):
            totals = await service.database.ask(statistics.read_totals, service.database)
    return Response(exposition(state, totals), media_type=CONTENT_TYPE_PLAIN_0_0_4)
