"""Recovering lost workers' jobs, expiring old jobs, and sweeping files that no job needs."""

from __future__ import annotations

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

from onnxweave_service.chores import alongside, repeat
from onnxweave_service.logs import fields
from onnxweave_service.service import Service
from onnxweave_service.store import sign_ins, statistics

_RECOVERY_SECONDS = 1
_EXPIRY_SECONDS = 60
_SWEEP_SECONDS = 3600
_ORPHAN_SECONDS = 86_400  # A younger file may belong to an upload that is still arriving.
_BATCH = 100

_log = logging.getLogger(__name__)


async def recover_jobs(
    service: Service, redeliver: Callable[[Callable[[set[str]], set[str]]], None] | None = None
) -> None:
    """Every process ends lost workers' claims. A worker also has DBOS `redeliver` their tickets."""
    in_touch_since: float | None = None

    def recover(contact_seconds: float) -> None:
        def give_up(candidates: set[str]) -> set[str]:
            lost = service.queue.lost(candidates, contact_seconds)
            for job_id in service.queue.revoke(lost):
                _log.warning("job queued again: its worker is lost", extra=fields(job_id=job_id))
            return lost

        for process in service.scratch.bury_neighbours():
            service.roster.remove(process)
        if redeliver:
            redeliver(give_up)
        else:
            give_up(service.queue.busy_workers())

    async def chore() -> None:
        nonlocal in_touch_since
        start = time.monotonic()
        since, in_touch_since = in_touch_since or start, None
        await service.database.ask(recover, start - since)
        if time.monotonic() - start < service.settings.worker_timeout_seconds / 4:
            in_touch_since = since  # A stall is an outage too: it held up the heartbeats.

    await repeat("recovery", _RECOVERY_SECONDS, chore)


async def tidy(service: Service) -> None:
    """Only servers run this, so a worker's settings never decide what is deleted."""
    ttl = service.settings.job_ttl_seconds
    pause = min(max(ttl / 2, 0.5), _EXPIRY_SECONDS) if ttl else _EXPIRY_SECONDS
    async with alongside(repeat("sweeping", _SWEEP_SECONDS, lambda: sweep(service))):
        await repeat("expiry", pause, lambda: _expire(service))


async def delete_job(service: Service, job_id: str) -> None:
    files = await service.database.ask(service.jobs.delete, job_id)
    await service.storage.discard(file.key for file in files)


async def _expire(service: Service) -> None:
    ask = service.database.ask
    await ask(service.queue.reconcile)
    await ask(service.roster.prune)
    await ask(statistics.prune, service.database)
    await ask(sign_ins.prune, service.database)
    if ttl := service.settings.job_ttl_seconds:
        moment = datetime.now(UTC) - timedelta(seconds=ttl)
        while expired := await ask(service.jobs.finished_before, moment, _BATCH):
            for job_id in expired:
                await delete_job(service, job_id)
                _log.info("job expired", extra=fields(job_id=job_id))


async def sweep(service: Service, min_age: float = _ORPHAN_SECONDS) -> None:
    """Removes what killed processes left in storage."""
    if await service.storage.signatures() - {service.store_id}:
        _log.warning("storage is not swept: another job store has used it")
        return
    before = time.time() - min_age
    old = await asyncio.to_thread(lambda: [e for e in service.storage.inventory() if e[2] < before])
    if old:
        unfinished, needed = await service.database.ask(service.jobs.keys_in_use)
        await service.storage.discard(
            key for key, job_id, _ in old if job_id not in unfinished and key not in needed
        )
