"""The state of the service. It names no job and no secret, and a path only to those let in."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import logging
import platform
import shlex
import shutil
from collections.abc import Sequence
from importlib import metadata
from typing import Literal

from pydantic import BaseModel

import onnxweave
from onnxweave_service.jobs import Status
from onnxweave_service.logs import fields
from onnxweave_service.service import Service
from onnxweave_service.settings import PREFIX, Settings
from onnxweave_service.storage import STORAGE_ERRORS, is_disk_full
from onnxweave_service.store import statistics
from onnxweave_service.store.database import STORE_ERRORS, cause
from onnxweave_service.store.workers import WorkerState

PATIENCE_SECONDS = 5

_ESSENTIAL = ("database", "storage", "worker", "runtime", "server")  # Jobs need all of these.
_TOOLS = {
    "onnxweave": ["onnxweave"],
    "onnx": ["onnx"],
    "onnxruntime": ["onnxruntime-gpu", "onnxruntime"],
    "nvrtc": ["nvidia-cuda-nvrtc"],
    "nvjitlink": ["nvidia-nvjitlink"],
    "llvmlite": ["llvmlite"],
}

_log = logging.getLogger(__name__)


class Check(BaseModel):
    ok: bool = True
    detail: str | None = None
    remedy: str | None = None


class Limits(BaseModel):
    max_upload_size: int
    max_unpacked_size: int
    max_nodes: int
    max_depth: int
    max_queue_length: int
    job_timeout_seconds: float
    job_memory_limit: int
    job_ttl_seconds: float


class StorageUse(BaseModel):
    kind: str
    database: str
    used_bytes: int
    free_bytes: int | None = None
    total_bytes: int | None = None


class Health(BaseModel):
    """The nullable parts need the job store, and a token if the service has any."""

    status: Literal["ok", "degraded", "failing"] = "ok"
    version: str = onnxweave.__version__
    checks: dict[str, Check] = {}
    limits: Limits
    jobs: dict[Status, int] | None = None
    queue: statistics.Queue | None = None
    workers: list[WorkerState] | None = None
    storage: StorageUse | None = None
    tools: dict[str, str] | None = None

    def public(self) -> Health:
        private = ("jobs", "queue", "workers", "storage", "tools")
        return self.model_copy(update=dict.fromkeys(private))

    def obstacles(self) -> list[Check]:
        return [check for name, check in self.checks.items() if name in _ESSENTIAL and not check.ok]


async def examine(service: Service, *, is_trusted: bool = True) -> Health:
    """A trusted caller also gets paths, and the parts whose cost grows with the jobs kept."""
    limits = Limits.model_validate(service.settings, from_attributes=True)
    health = Health(limits=limits, tools=_tools())
    database, storage = await asyncio.gather(
        _read_store(service, health, is_trusted), _check_storage(service)
    )
    health.checks = {"database": database, "storage": storage, "runtime": _check_runtime()}
    if health.workers is not None and health.queue:
        health.checks |= _check_workers(
            health.workers, health.queue, _how_to_join(service.settings, is_trusted)
        )
        if health.queue.depth >= limits.max_queue_length:
            remedy = "add workers, cancel jobs, or raise ONNXWEAVE_MAX_QUEUE_LENGTH"
            health.checks["queue"] = _fault("the queue is full, so new jobs are refused", remedy)
    if service.stopping.is_set():
        health.checks["server"] = _fault("the server is stopping", "start it again")
    if not all(check.ok for check in health.checks.values()):
        health.status = "failing" if health.obstacles() else "degraded"
    return health


def _fault(detail: str, remedy: str) -> Check:
    return Check(ok=False, detail=detail, remedy=remedy)


async def _read_store(service: Service, health: Health, sizes: bool) -> Check:
    ask, database = service.database.ask, service.database
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            queue, workers = await ask(statistics.queue, database), await ask(service.roster.states)
            if sizes:
                jobs = await ask(statistics.counts, database)
                used = await ask(statistics.stored_bytes, database)
                health.jobs, health.storage = jobs, _storage_use(service, used)
    except (TimeoutError, *STORE_ERRORS):
        remedy = "check the database. The service reconnects by itself, and no job is lost"
        return _fault("the job store does not answer", remedy)
    health.queue, health.workers = queue, workers
    return Check()


def _storage_use(service: Service, used: int) -> StorageUse:
    use = StorageUse(kind=service.storage.kind, database=service.database.kind, used_bytes=used)
    if service.storage.folder:
        with contextlib.suppress(OSError):
            use.total_bytes, _, use.free_bytes = shutil.disk_usage(service.storage.folder)
    return use


async def _check_storage(service: Service) -> Check:
    try:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await service.storage.sign(service.store_id)
    except STORAGE_ERRORS as error:
        if is_disk_full(error):
            return _fault("storage is full", "free some space on its disk, or delete old jobs")
        _log.error("storage is failing", extra=fields(cause=cause(error)))
        remedy = "check its address, permissions and credentials. The service's log has the cause"
        return _fault("storage cannot be written", remedy)
    return Check()


def _check_runtime() -> Check:
    try:
        onnxweave.runtime_library()
    except (onnxweave.Error, OSError):
        return _fault("the runtime library is missing", "reinstall onnxweave")
    return Check()


def _how_to_join(settings: Settings, is_trusted: bool) -> str:
    """The command for a worker of this server. Its URLs are not shown: they may be secret."""
    urls = {"DATABASE_URL": settings.database_url, "STORAGE_URL": settings.storage_url}
    variables = [PREFIX + name for name, url in urls.items() if url]
    if (settings.storage_url or "").startswith("s3:"):
        variables.append("AWS_*")
    same = f", with the server's own {', '.join(variables)} in its environment" * bool(variables)
    if all(urls.values()):
        return f"`onnxweave-service worker`{same}"
    if not is_trusted:
        return f"a worker on the server's machine and its data folder{same}"
    folder = str(settings.data_dir.expanduser().resolve()).encode(errors="replace").decode()
    command = shlex.join(["onnxweave-service", "worker", "--data-dir", folder])
    return f"`{command}` on the server's machine{same}"


def _check_workers(
    workers: Sequence[WorkerState], queue: statistics.Queue, joining: str
) -> dict[str, Check]:
    up = [worker for worker in workers if worker.is_up]
    faults = sorted(
        {worker.fault for worker in workers if worker.state == "faulty" and worker.fault}
    )
    checks = {"worker": Check()}
    if faults:
        detail = f"a worker is paused, as {faults[0]}"
        remedy = (
            f"put that right, and it resumes by itself. If its settings are wrong, start {joining}"
        )
        checks["fleet" if up else "worker"] = _fault(detail, remedy)
    elif not up:
        remedy = f"start {joining}"
        checks["worker"] = _fault("no worker is running, so jobs wait", remedy)
    elif len(up) < len(workers):
        detail = "a worker has stopped sending heartbeats, and others have taken its work"
        checks["fleet"] = _fault(detail, "restart it. This notice goes after ten minutes")
    if any(worker.has_damaged_ort for worker in up):
        remedy = "run `onnxweave doctor` on it, then the command that it prints, and restart it"
        checks["onnxruntime"] = _fault(
            "a worker's onnxruntime-gpu is overwritten or incomplete", remedy
        )
    if queue.waiting_for_gpu and not any(worker.gpu for worker in up):
        remedy = f"where a GPU is visible, start {joining}. Or cancel them"
        checks["gpu"] = _fault("jobs are waiting for a GPU, and no worker has one", remedy)
    return checks


@functools.cache
def _tools() -> dict[str, str]:
    """From the packages' metadata, since the server loads none of them."""
    versions = {"python": platform.python_version()}
    for tool, distributions in _TOOLS.items():
        for distribution in distributions:
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions.setdefault(tool, metadata.version(distribution))
    return versions
