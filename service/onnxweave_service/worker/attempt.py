"""One attempt at a job: fetch its files, follow the optimizer's process, keep the result."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
import errno
import json
import logging
import os
import shutil
import signal
import time
from pathlib import Path
from typing import Any

from onnxweave_service.chores import alongside
from onnxweave_service.jobs import Failure, Job, Result, Stage
from onnxweave_service.logs import fields
from onnxweave_service.service import Service
from onnxweave_service.storage import check_space, is_disk_full, result_key
from onnxweave_service.store.database import STORE_ERRORS
from onnxweave_service.worker.measurements import Measurements
from onnxweave_service.worker.process import optimizer_process, wait_for_memory
from onnxweave_service.worker.workspace import LOG, REPORT, TASK, TEMPORARY, Task, private_folder

_LOG_TAIL_BYTES = 8192
_PROGRESS_SECONDS = 0.2  # Each report is a write to the job store.

_log = logging.getLogger(__name__)


class Attempt:
    def __init__(self, service: Service, job: Job, measurements: Measurements) -> None:
        self._service, self._job, self._measurements = service, job, measurements
        self._workspace = service.scratch.folder / f"attempt-{job.claim}"
        self._timeline = _Timeline()
        self.keys = [result_key(job.id, job.claim, what) for what in ("model", "report")]

    async def run(self) -> Result | Failure:
        """Raises if storage or the disk fails, which need not be the job's fault."""
        try:
            async with alongside(self._publish_changes()):
                self._timeline.enter("fetch", 0)
                await self._fetch()
                await self._measurements.pull()
                answer = await self._optimize()
                await self._measurements.push()
                outcome = await self._conclude(answer)
            self._timeline.close()
            await self._publish()
            return outcome
        finally:
            await asyncio.to_thread(shutil.rmtree, self._workspace, ignore_errors=True)

    async def _fetch(self) -> None:
        submission, settings = self._job.submission, self._service.settings
        (self._workspace / TEMPORARY).mkdir(parents=True)
        size = sum(file.size for file in submission.files)
        check_space(self._workspace, size + settings.min_free_space)
        upload, samples = private_folder(self._workspace), private_folder(self._workspace)
        for file in submission.model_files:
            await self._service.storage.fetch(file, upload / file.name)
        if submission.inputs:  # They are no part of the model's folder.
            await self._service.storage.fetch(submission.inputs, samples / submission.inputs.name)
        task = Task(
            upload=upload.name,
            samples=samples.name,
            model=submission.model.name,
            data=[file.name for file in submission.data],
            inputs=submission.inputs.name if submission.inputs else None,
            as_folder=submission.asks_for_folder,
            options=submission.options,
            max_unpacked_size=settings.max_unpacked_size,
            max_nodes=settings.max_nodes,
            max_depth=settings.max_depth,
        )
        (self._workspace / TASK).write_text(json.dumps(dataclasses.asdict(task)))

    async def _optimize(self) -> dict[str, Any]:
        """The child's answer, or one in the same form that says why it gave none."""
        settings = self._service.settings
        self._timeline.enter("load", 0)
        async with optimizer_process(self._workspace, self._measurements.path) as process:
            answer = asyncio.create_task(self._listen(process))
            memory = asyncio.create_task(wait_for_memory(process.pid, settings.job_memory_limit))
            try:
                done, _ = await asyncio.wait(
                    [answer, memory],
                    timeout=settings.job_timeout_seconds,
                    return_when=asyncio.FIRST_COMPLETED,
                )
            finally:
                answer.cancel()
                memory.cancel()
        if answer in done:
            return answer.result()
        code, limit = "timed_out", f"time limit of {settings.job_timeout_seconds:g} s"
        if memory in done:
            memory.result()
            size = settings.job_memory_limit.human_readable(decimal=True, separator=" ")
            code, limit = "out_of_memory", f"memory limit of {size}"
        return {
            "code": code,
            "detail": f"the job passed its {limit}, during {self._timeline.stage}",
        }

    async def _listen(self, process: asyncio.subprocess.Process) -> dict[str, Any]:
        assert process.stdout
        while (line := await process.stdout.readline()).endswith(b"\n"):
            event: dict[str, Any] = json.loads(line)
            if "stage" not in event:
                return event
            self._timeline.enter(event["stage"], event["fraction"])
        return _crash(await process.wait(), self._timeline.stage)

    async def _conclude(self, answer: dict[str, Any]) -> Result | Failure:
        if "code" in answer:
            failure = Failure.model_validate(answer)
            if output := _tail(self._workspace / LOG):
                details = fields(job_id=self._job.id, output=output)
                _log.warning("the optimizer's last output", extra=details)
            if is_disk_full(failure.detail):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            if failure.code in ("internal", "crashed"):  # Native code may not say why it failed.
                check_space(self._workspace, self._service.settings.min_free_space)
            return failure
        self._timeline.enter("store", self._timeline.fraction)
        storage, (model_key, report_key) = self._service.storage, self.keys
        return Result(
            model=await storage.keep(model_key, self._workspace / answer["download"]),
            report=await storage.keep(report_key, self._workspace / REPORT),
            summary=answer["summary"],
            launches=answer["launches"],
            is_folder=answer["is_folder"],
        )

    async def _publish_changes(self) -> None:
        while await self._timeline.changed.wait():
            self._timeline.changed.clear()
            if not await self._publish():
                self._timeline.changed.set()
            await asyncio.sleep(_PROGRESS_SECONDS)

    async def _publish(self) -> bool:
        service, now = self._service, self._timeline
        with contextlib.suppress(*STORE_ERRORS):  # The job goes on through an outage.
            progress = (now.stage, now.stages(), now.fraction)
            await service.database.ask(service.queue.advance, self._job, *progress)
            return True
        return False


class _Timeline:
    """The stages so far. One that comes round again adds to its time."""

    def __init__(self) -> None:
        self.stage: str | None = None
        self.fraction = 0.0
        self.changed = asyncio.Event()
        self._seconds: dict[str, float | None] = {}
        self._since = 0.0

    def enter(self, stage: str, fraction: float) -> None:
        if stage != self.stage:
            self.close()
            self._seconds.setdefault(stage, None)
        self.stage, self.fraction = stage, fraction
        self.changed.set()

    def close(self) -> None:
        since, self._since = self._since, time.monotonic()
        if self.stage:
            spent = (self._seconds[self.stage] or 0) + self._since - since
            self._seconds[self.stage] = round(spent, 3)

    def stages(self) -> list[Stage]:
        return [Stage(name=name, seconds=seconds) for name, seconds in self._seconds.items()]


def _crash(status: int, stage: str | None) -> dict[str, Any]:
    if status == -signal.SIGKILL:
        how = "was killed (SIGKILL, most often for want of memory)"
    elif status < 0:
        how = f"crashed (signal {-status}: {signal.strsignal(-status)})"
    else:
        how = f"ended with status {status} and no result"
    return {"code": "crashed", "detail": f"the optimizer {how} during {stage}"}


def _tail(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_TAIL_BYTES))
        return file.read().decode(errors="replace")
