"""Uploads and results, in a folder or an S3 bucket. An object is visible only once it is whole."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import hashlib
import io
import os
import re
import shutil
from collections.abc import AsyncIterable, AsyncIterator, Iterable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any, BinaryIO
from urllib.parse import unquote, urlsplit

from obstore.exceptions import BaseError
from obstore.store import LocalStore, S3Store

from onnxweave import InvalidInput
from onnxweave_service.jobs import File

STORAGE_ERRORS = (BaseError, OSError)

_PART_BYTES = 8 << 20  # S3 takes 10,000 parts, so an object can have 83 GB.
_PARTS_IN_FLIGHT = 2  # This bounds the memory that a transfer takes.
_READ_BYTES = 4 << 20  # obstore's time limit covers a whole response, so reads go by ranges.

# obstore adds "#N" to a local file until it is whole.
_OUR_KEY = re.compile(r"(?:uploads|results)/([0-9a-f]{32})(?:\.\d+|/[0-9a-z.]+)(?:#\d+)?")


def upload_key(job_id: str, index: int) -> str:
    return f"uploads/{job_id}.{index}"


def result_key(job_id: str, claim: str | None, what: str) -> str:
    """Two attempts at a job can overlap, so each writes under its own claim."""
    return f"results/{job_id}/{claim}.{what}"


def check_space(folder: Path, needed: int) -> None:
    if shutil.disk_usage(folder).free < needed:
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def is_disk_full(error: BaseException | str) -> bool:
    """By the text, since libraries wrap the system's error in their own."""
    return any(os.strerror(code) in str(error) for code in (errno.ENOSPC, errno.EDQUOT))


class Storage:
    """`url` is `s3://BUCKET/PREFIX`, with the usual `AWS_*` variables, or `file:///FOLDER`."""

    def __init__(self, url: str, reserve: int = 0) -> None:
        self.url, self._reserve = url, reserve
        self.folder: Path | None = None
        self._objects: LocalStore | S3Store
        parts = urlsplit(url)
        if parts.scheme == "file" and parts.path and not parts.netloc:
            self.kind, self.folder = "folder", Path(unquote(parts.path))
            self._objects = LocalStore(self.folder, mkdir=True)
        elif parts.scheme == "s3" and re.fullmatch(r"[\w.-]+", parts.netloc):
            endpoint = os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT", "")
            self.kind = "s3"
            self._objects = S3Store(
                parts.netloc,
                prefix=parts.path.strip("/") or None,
                client_options={"allow_http": endpoint.startswith("http://")},
                retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=10)},
            )
        else:
            raise InvalidInput("ONNXWEAVE_STORAGE_URL must be s3://BUCKET/PREFIX or file:///FOLDER")

    def check_room(self, size: int) -> None:
        """Keeps some space free: on a full disk, SQLite could not even record a deletion."""
        if self.folder:
            check_space(self.folder, size + self._reserve)

    async def write(self, name: str, key: str, chunks: AsyncIterable[bytes]) -> File:
        """Stores `chunks` as they arrive."""
        digest, size = hashlib.sha256(), 0

        async def measured() -> AsyncIterator[bytes]:
            nonlocal size
            async for chunk in chunks:
                if (size + len(chunk)) // _PART_BYTES > size // _PART_BYTES:
                    self.check_room(_PART_BYTES)
                digest.update(chunk)
                size += len(chunk)
                yield chunk

        await self._objects.put_async(
            key, measured(), chunk_size=_PART_BYTES, max_concurrency=_PARTS_IN_FLIGHT
        )
        if self.folder:
            await asyncio.to_thread(_flush, self.folder / key)
        return File(name=name, key=key, size=size, sha256=digest.hexdigest())

    async def keep(self, key: str, path: Path) -> File:
        async def chunks(file: BinaryIO) -> AsyncIterator[bytes]:
            while chunk := await asyncio.to_thread(file.read, 1 << 20):
                yield chunk

        with path.open("rb") as file:
            return await self.write(path.name, key, chunks(file))

    async def read(self, file: File, span: range | None = None) -> AsyncIterator[bytes]:
        """The content, or a span of it. A missing object raises here, not at the first chunk."""
        await self._objects.head_async(file.key)
        wanted = range(file.size) if span is None else span

        async def chunks() -> AsyncIterator[bytes]:
            for start in wanted[::_READ_BYTES]:
                end = min(start + _READ_BYTES, wanted.stop)
                yield bytes(await self._objects.get_range_async(file.key, start=start, end=end))

        return chunks()

    async def has(self, files: Iterable[File]) -> bool:
        try:
            for file in files:
                await self._objects.head_async(file.key)
        except FileNotFoundError:
            return False
        return True

    async def fetch(self, file: File, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("xb") as target:
            async for chunk in await self.read(file):
                await asyncio.to_thread(target.write, chunk)

    def open(self, file: File) -> BinaryIO:
        """A seekable file that fetches only what is read."""
        return io.BufferedReader(_Ranges(self._objects, file), 1 << 18)

    async def discard(self, keys: Iterable[str]) -> None:
        """Deletes what it can; housekeeping takes the rest."""
        for key in keys:
            try:
                if self.folder:
                    await asyncio.to_thread(_unlink, self.folder, key)
                else:
                    await self._objects.delete_async(key)
            except STORAGE_ERRORS:
                return

    def inventory(self) -> Iterator[tuple[str, str, float]]:
        """The key, job and time of each object that we named. Others may be the user's own."""
        for key, written in self._listing():
            if ours := _OUR_KEY.fullmatch(key):
                yield key, ours[1], written

    def _listing(self) -> Iterator[tuple[str, float]]:
        if self.folder:  # obstore's listing would hide the half-written ones.
            for path in (*self.folder.glob("uploads/*"), *self.folder.glob("results/*/*")):
                with contextlib.suppress(FileNotFoundError):
                    yield path.relative_to(self.folder).as_posix(), path.stat().st_mtime
            return
        for prefix in ("uploads", "results"):
            for batch in self._objects.list(prefix):
                yield from ((each["path"], each["last_modified"].timestamp()) for each in batch)

    async def sign(self, store_id: str) -> None:
        """Marks this as a job store's storage. Raises unless it can be written."""
        self.check_room(0)
        await self._objects.put_async(f"stores/{store_id}", b"onnxweave")

    async def signatures(self) -> set[str]:
        found = await self._objects.list("stores").collect_async()
        return {each["path"].removeprefix("stores/") for each in found}


class _Ranges(io.RawIOBase):
    def __init__(self, objects: LocalStore | S3Store, file: File) -> None:
        self._objects, self._file, self._position = objects, file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if (position := offset + (0, self._position, self._file.size)[whence]) < 0:
            raise OSError(errno.EINVAL, os.strerror(errno.EINVAL))
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        if (end := min(start + len(buffer), self._file.size)) <= start:
            return 0
        buffer[: end - start] = self._objects.get_range(self._file.key, start=start, end=end)
        self._position = end
        return end - start


def _flush(path: Path) -> None:
    """A job must not be on record, after a power cut, without its files."""
    for each in (path, path.parent):
        descriptor = os.open(each, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _unlink(folder: Path, key: str) -> None:
    (folder / key).unlink(missing_ok=True)
    if key.startswith("results/"):
        with contextlib.suppress(OSError):  # It is not empty yet.
            (folder / key).parent.rmdir()
