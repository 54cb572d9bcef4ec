"""Has each upload looked at before it becomes a job, in processes apart from the server."""

from __future__ import annotations

import asyncio
import contextlib
import json
import logging
import os
import shutil
import sys
from typing import Any

from onnxweave import InvalidInput
from onnxweave_service.intake.archives import TooLarge
from onnxweave_service.jobs import Submission
from onnxweave_service.logs import fields
from onnxweave_service.service import Service
from onnxweave_service.settings import FIELD_NAMES

_PROCESSES = 2
_PATIENCE_SECONDS = 30
_MAX_VERDICT_BYTES = 1 << 20

_log = logging.getLogger(__name__)


class Inspector:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._turns = asyncio.Semaphore(_PROCESSES)
        self._idle: list[asyncio.subprocess.Process] = []

    async def warm(self) -> None:
        self._idle.append(await _start())

    async def aclose(self) -> None:
        while self._idle:
            await _stop(self._idle.pop())

    async def checked(self, job_id: str, submission: Submission, advice: str = "") -> Submission:
        """The submission with its model's inputs. Raises if it is surely wrong.

        In any doubt it passes: the job checks again.
        """
        service = self._service
        scratch = service.scratch.folder / f"inspection-{job_id}"
        limits = {"max_nodes", "max_depth", "max_unpacked_size", "min_free_space"}
        request = {
            "submission": submission.model_dump(),
            "storage_url": service.storage.url,
            "scratch": str(scratch),
            **service.settings.model_dump(include=limits),
        }
        try:
            async with asyncio.timeout(_PATIENCE_SECONDS), self._turns:
                verdict = await self._ask(request)
        except (OSError, ValueError) as error:
            verdict = {"undecided": repr(error)}
        finally:  # Here, since the process may have been killed.
            await asyncio.to_thread(shutil.rmtree, scratch, ignore_errors=True)
        if "refusal" in verdict:
            kind = TooLarge if verdict["too_large"] else InvalidInput
            raise kind(verdict["refusal"] + advice, field=verdict["field"])
        if doubt := verdict.get("undecided"):
            _log.warning("upload not inspected", extra=fields(job_id=job_id, cause=doubt))
        return Submission.model_validate(
            {**dict(submission), "model_inputs": verdict.get("inputs")}
        )

    async def _ask(self, request: dict[str, Any]) -> dict[str, Any]:
        self._idle = [process for process in self._idle if process.returncode is None]
        process = self._idle.pop() if self._idle else await _start()
        try:
            assert process.stdin and process.stdout
            process.stdin.write(json.dumps(request).encode() + b"\n")
            verdict: dict[str, Any] = json.loads(await process.stdout.readline())
        except BaseException:
            await _stop(process)
            raise
        self._idle.append(process)
        return verdict


async def _start() -> asyncio.subprocess.Process:
    return await asyncio.create_subprocess_exec(
        *(sys.executable, "-P", "-m", "onnxweave_service.intake.inspection"),
        # Each thread's stack would count against the process's memory limit.
        env=os.environ | FIELD_NAMES | {"OPENBLAS_NUM_THREADS": "1", "TOKIO_WORKER_THREADS": "2"},
        stdin=asyncio.subprocess.PIPE,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.DEVNULL,
        start_new_session=True,  # Out of the way of the terminal's Ctrl-C.
        limit=_MAX_VERDICT_BYTES,
    )


async def _stop(process: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        process.kill()
    await process.wait()
