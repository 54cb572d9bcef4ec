"""Starting the optimizer's process, measuring it, and ending it."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import sys
from collections.abc import AsyncIterator
from pathlib import Path

from onnxweave_service.settings import FIELD_NAMES, PREFIX, SECRETS
from onnxweave_service.worker.workspace import LOG, TEMPORARY

_MAX_EVENT_BYTES = 1 << 20
_MEASURE_SECONDS = 0.1
_WITHHELD = ("AWS_", "PG", *(PREFIX + name.upper() for name in SECRETS))


@contextlib.asynccontextmanager
async def optimizer_process(
    workspace: Path, tuning_db: Path
) -> AsyncIterator[asyncio.subprocess.Process]:
    """The child, in a process group of its own that ends with this block, or with this process."""
    environment = {k: v for k, v in os.environ.items() if not k.upper().startswith(_WITHHELD)}
    environment |= {
        "TMPDIR": str(workspace / TEMPORARY),
        "ORT_DISABLE_TELEMETRY": "1",
    } | FIELD_NAMES
    environment["ONNXWEAVE_TUNING_DB"] = str(tuning_db)
    if cache := environment.get("ONNXWEAVE_CACHE_DIR"):
        environment["ONNXWEAVE_CACHE_DIR"] = str(Path(cache).absolute())
    with (workspace / LOG).open("wb") as log:
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-X", "faulthandler", "-m", "onnxweave_service.worker.child"),
            cwd=workspace,
            env=environment,
            stdin=asyncio.subprocess.PIPE,  # Never written to: the child dies when it closes.
            stdout=asyncio.subprocess.PIPE,
            stderr=log,
            start_new_session=True,
            limit=_MAX_EVENT_BYTES,
        )
    try:
        with contextlib.suppress(OSError):  # If the machine runs out, the kernel takes this first.
            Path(f"/proc/{process.pid}/oom_score_adj").write_text("1000")
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        await process.wait()


async def wait_for_memory(group: int, limit: int) -> None:
    """Returns once a process group holds more than `limit` bytes.

    Measured, not capped: CUDA reserves more address space than any useful RLIMIT_AS allows.
    """
    while await asyncio.to_thread(_private_bytes, group) <= limit:
        await asyncio.sleep(_MEASURE_SECONDS)


def _private_bytes(group: int) -> int:
    """Mapped files, the weights among them, are left out: the kernel can drop those pages."""
    pages = 0
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if os.getpgid(int(entry.name)) == group:
                _, resident, mapped, *_ = map(int, (entry / "statm").read_text().split())
                pages += resident - mapped
    return pages * os.sysconf("SC_PAGE_SIZE")
