"""A worker: sees the jobs that DBOS delivers to an end, one at a time."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import AsyncIterator, Callable
from datetime import UTC, datetime
from typing import Any, TypeVar

import onnxweave
from onnxweave_service.chores import alongside, repeat, wait_for
from onnxweave_service.housekeeping import recover_jobs
from onnxweave_service.jobs import UNFINISHED, Failure, Job, Result
from onnxweave_service.logs import fields
from onnxweave_service.service import Service, open_service
from onnxweave_service.settings import Settings
from onnxweave_service.storage import STORAGE_ERRORS, is_disk_full
from onnxweave_service.store.database import STORE_ERRORS, cause
from onnxweave_service.store.tickets import ANY_QUEUE, GPU_QUEUE, POLL_SECONDS
from onnxweave_service.store.workers import Gpu, Profile
from onnxweave_service.worker.attempt import Attempt
from onnxweave_service.worker.dispatch import Dispatcher
from onnxweave_service.worker.fitness import disk_fault, storage_fault
from onnxweave_service.worker.measurements import Measurements

_T = TypeVar("_T")

_RETRY_SECONDS = 1
_BEATS_PER_TIMEOUT = 10
_STORAGE_ATTEMPTS = 3  # For a job whose files fail while storage itself is well.

_log = logging.getLogger(__name__)


def work(settings: Settings) -> None:
    """A worker process. Runs until SIGINT or SIGTERM, and prints one line when it is ready."""

    async def run(service: Service) -> None:
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, service.stopping.set)
        worker = Worker(service)
        async with worker.working():
            print(f"Working as {worker.profile.name}", flush=True)
            await service.stopping.wait()

    with open_service(settings, serving=False) as service:
        asyncio.run(run(service))


class Worker:
    def __init__(self, service: Service) -> None:
        self._service, self._ask, self._id = service, service.database.ask, service.scratch.id
        if obstacle := onnxweave.gpu_obstacle():
            _log.warning("the worker goes on without its GPU: %s", obstacle)
        if damage := onnxweave.ort_damage():
            _log.warning("the worker's ONNX Runtime is damaged: %s", damage)
        gpu = None if obstacle else onnxweave.local_gpu()
        self.profile = Profile(
            name=f"{socket.gethostname()}:{os.getpid()}",
            version=onnxweave.__version__,
            gpu=Gpu(name=gpu.name, arch=gpu.arch) if gpu else None,
            started_at=datetime.now(UTC),
            has_damaged_ort=bool(damage),
        )
        queues = [GPU_QUEUE, ANY_QUEUE] if gpu else [ANY_QUEUE]
        self._dispatcher = Dispatcher(service, queues, self._receive)
        self._measurements = Measurements(service)
        self._turn = asyncio.Lock()

    @contextlib.asynccontextmanager
    async def working(self) -> AsyncIterator[None]:
        """At the end of the block, the running job has `shutdown_seconds` to finish."""
        service = self._service
        with contextlib.suppress(*STORE_ERRORS):  # The heartbeat will try again.
            await self._examine()
            await self._beat()
        pause = service.settings.worker_timeout_seconds / _BEATS_PER_TIMEOUT
        async with (
            self._dispatcher.running(),
            alongside(
                repeat("the heartbeat", pause, self._beat),
                repeat("the worker's check", _RETRY_SECONDS, self._reexamine),
                recover_jobs(service, self._dispatcher.recover),
            ),
        ):
            try:
                yield
            finally:
                service.stopping.set()
                await self._turn.acquire()
        with contextlib.suppress(*STORE_ERRORS):  # It is then taken for lost, in a while.
            await self._ask(service.roster.remove, self._id)

    async def _receive(self, job_id: str, ticket: str) -> None:
        """A ticket that cannot be used now goes back, and its place here stays taken until then."""
        queue, stopping = self._service.queue, self._service.stopping
        if self._is_free():
            async with self._turn:
                job = await self._insist(queue.claim, job_id, ticket, self._id)
                if job and job.status in UNFINISHED:
                    await self._see_through(job)
                elif job:
                    self._log_end(job)
        else:
            job = await self._insist(queue.hand_back, job_id, ticket)
        while not self._is_free():
            await asyncio.sleep(POLL_SECONDS)
        if self.profile.gpu and job and not job.submission.gpu:
            await wait_for(stopping, 2 * POLL_SECONDS)  # Work that needs the GPU comes first.

    def _is_free(self) -> bool:
        return not (self._turn.locked() or self.profile.fault or self._service.stopping.is_set())

    async def _insist(self, function: Callable[..., _T], *arguments: Any) -> _T | None:
        """Waits out an outage, so that finished work is not done again. None if told to stop."""
        while True:
            with contextlib.suppress(*STORE_ERRORS):  # The heartbeat logs it.
                return await self._ask(function, *arguments)
            if await wait_for(self._service.stopping, _RETRY_SECONDS):
                return None

    async def _see_through(self, job: Job) -> None:
        about = {"job_id": job.id, "worker": self.profile.name, "attempt": job.attempts}
        _log.info("job started", extra=fields(**about))
        queue, attempt = self._service.queue, Attempt(self._service, job, self._measurements)
        running = asyncio.create_task(attempt.run())
        async with alongside(self._interrupt(job, running), self._drain(running)):
            await asyncio.wait([running])
        outcome = None if running.cancelled() else await self._outcome(job, running)
        if outcome is None:
            _log.info("job stopped", extra=fields(**about))
            is_jobs_own = not (running.cancelled() or self.profile.fault)
            await self._insist(queue.release, job, is_jobs_own)
            await self._service.storage.discard(attempt.keys)
        elif ended := await self._insist(queue.finish, job, outcome):
            if not (ended.result and ended.result.model.key in attempt.keys):
                await self._service.storage.discard(attempt.keys)
            if ended.status not in UNFINISHED and ended.attempts == job.attempts:
                self._log_end(ended)
        elif not self._service.stopping.is_set():  # Deleted. Otherwise `finish` may have committed.
            await self._service.storage.discard(attempt.keys)

    async def _interrupt(self, job: Job, running: asyncio.Task[Result | Failure]) -> None:
        while True:
            await asyncio.sleep(POLL_SECONDS)
            with contextlib.suppress(*STORE_ERRORS):  # The job goes on through an outage.
                if not await self._ask(self._service.queue.holds, job):
                    running.cancel()
                    return

    async def _drain(self, running: asyncio.Task[Result | Failure]) -> None:
        await self._service.stopping.wait()
        await asyncio.sleep(self._service.settings.shutdown_seconds)
        running.cancel()

    async def _outcome(
        self, job: Job, running: asyncio.Task[Result | Failure]
    ) -> Result | Failure | None:
        """None if the job is to go back to the queue, to wait for storage."""
        try:
            return running.result()
        except STORAGE_ERRORS as error:
            _log.warning("job's files failed", extra=fields(job_id=job.id, cause=cause(error)))
            if await self._examine():
                return None
            if job.attempts < _STORAGE_ATTEMPTS:
                await wait_for(self._service.stopping, _RETRY_SECONDS)
                return None
            if is_disk_full(error):
                return Failure(code="out_of_space", detail="the job needs more disk than is free")
            detail = "the service could not read or write this job's files: its log has the cause"
        except Exception:
            _log.exception("job could not be run", extra=fields(job_id=job.id))
            detail = "the service could not run this job: its log has the cause"
        return Failure(code="internal", detail=detail)

    def _log_end(self, job: Job) -> None:
        error = job.error.model_dump() if job.error else {}
        _log.info("job %s", job.status, extra=fields(job_id=job.id, **error))

    async def _beat(self) -> None:
        patience = self._service.settings.worker_timeout_seconds
        await self._ask(self._service.roster.beat, self._id, self.profile, patience)

    async def _reexamine(self) -> None:
        if self.profile.fault or disk_fault(self._service):
            await self._examine()

    async def _examine(self) -> str | None:
        """Finds out what keeps this worker from running jobs, and publishes it."""
        fault = disk_fault(self._service) or await storage_fault(self._service)
        if fault != self.profile.fault:
            self.profile.fault = fault
            _log.warning("the worker %s", f"is paused: {fault}" if fault else "takes jobs again")
            with contextlib.suppress(*STORE_ERRORS):
                await self._beat()
        return fault
