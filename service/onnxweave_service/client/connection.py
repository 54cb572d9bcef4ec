"""Requests to a service. Once a job is on its way, they outlast a restart or a broken line."""

from __future__ import annotations

import contextlib
import hashlib
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import httpx

from onnxweave import Error, InvalidInput, Unsupported
from onnxweave_service.settings import is_loopback

_T = TypeVar("_T")

_POLL_SECONDS = 0.25
_RETRY_SECONDS = 1
_OUTAGE_SECONDS = 120
_CANCEL_SECONDS = 1  # The user is waiting for the command to stop.
_FAILURES = {"invalid_input": InvalidInput, "unsupported": Unsupported}

OnBytes = Callable[[int, int], None]  # Takes the bytes done, and their total.


@dataclass(frozen=True)
class Part:
    field: str
    name: str
    path: Path


class _Away(Error):
    """The service may well be back soon."""


class Connection:
    def __init__(
        self, url: str, token: str | None = None, on_outage: Callable[[str], None] | None = None
    ) -> None:
        """`on_outage` is told why, each time that a wait for the service begins."""
        self._on_outage = on_outage
        url = url.strip().partition("#")[0].rstrip("/").removesuffix("/optimize")
        self._url = url = url if "://" in url else f"http://{url}"
        headers = {b"Authorization": f"Bearer {token.strip()}".encode()} if token else {}
        try:
            direct = is_loopback(httpx.URL(url).host)  # Loopback needs no proxy.
            self._http = httpx.Client(
                base_url=url, headers=headers, timeout=120, trust_env=not direct
            )
        except httpx.InvalidURL as error:
            raise InvalidInput(f"{url!r} is no address: {error}") from None

    def close(self) -> None:
        self._http.close()

    def submit(
        self, parts: Sequence[Part], options: Sequence[tuple[str, str]], on_bytes: OnBytes
    ) -> Any:
        self._check(sum(part.path.stat().st_size for part in parts))
        headers = {"Idempotency-Key": uuid.uuid4().hex}  # So a second try makes no second job.

        def send() -> Any:
            with contextlib.ExitStack() as stack:
                files = [(p.field, (p.name, stack.enter_context(p.path.open("rb")))) for p in parts]
                form = self._http.build_request("POST", "/optimize", files=files)
                total = int(form.headers["Content-Length"])

                def content() -> Iterator[bytes]:
                    assert isinstance(form.stream, httpx.SyncByteStream)
                    sent = 0
                    for chunk in form.stream:
                        yield chunk
                        on_bytes(sent := sent + len(chunk), total)

                described = {**form.headers, **headers}
                request = {"content": content(), "headers": described, "params": tuple(options)}
                return self._json("POST", "/optimize", **request)

        return self._persist(send)

    def wait(self, job: Any, on_job: Callable[[Any], None]) -> Any:
        """The job once it has succeeded. Raises if it ends in another way."""
        path = job["links"]["self"]
        while job["status"] in ("queued", "running"):
            on_job(job)
            time.sleep(_POLL_SECONDS)
            job = self.get(path)
        if error := job["error"]:
            raise _FAILURES.get(error["code"], Error)(error["detail"])
        if job["status"] != "succeeded":
            raise Error(f"the job was {job['status']}")
        return job

    def get(self, path: str) -> Any:
        return self._persist(lambda: self._json("GET", path))

    def cancel(self, job: Any) -> None:
        self._json("POST", job["links"]["cancel"], timeout=_CANCEL_SECONDS)

    def download(self, job: Any, path: Path, on_bytes: OnBytes) -> None:
        size, digest = job["result"]["size"], hashlib.sha256()
        with path.open("wb") as file:

            def resume() -> None:
                start = file.tell()
                headers = {"Range": f"bytes={start}-"}
                with self._request("GET", job["links"]["model"], headers=headers) as response:
                    skip = 0 if response.status_code == 206 else start  # A proxy may ignore ranges.
                    with contextlib.suppress(httpx.TransportError):
                        for chunk in response.iter_bytes():
                            file.write(new := chunk[skip:])
                            digest.update(new)
                            skip -= len(chunk) - len(new)
                            on_bytes(file.tell(), size)
                if file.tell() == start:
                    raise _Away("the download keeps breaking off")

            while file.tell() < size:
                self._persist(resume)
        if job["result"]["sha256"] not in (None, digest.hexdigest()):
            raise Error("the download does not match the service's checksum")

    def _check(self, size: int) -> None:
        """Learns at once what the service would otherwise say after the whole upload."""
        if not self._json("GET", "/session").get("signed_in"):
            raise InvalidInput("the token is missing or wrong: give --token or set ONNXWEAVE_TOKEN")
        if size > (limit := self._json("GET", "/health")["limits"]["max_upload_size"]):
            raise InvalidInput(f"the upload has {size:,} bytes, over the limit of {limit:,}")

    def _json(self, method: str, path: str, **request: Any) -> Any:
        with self._request(method, path, **request) as response:
            response.read()
        if response.headers.get("content-type") != "application/json":
            raise InvalidInput(f"{self._url} does not answer like an onnxweave service")
        return response.json()

    @contextlib.contextmanager
    def _request(self, method: str, path: str, **request: Any) -> Iterator[httpx.Response]:
        try:
            with self._http.stream(method, path, **request) as response:
                if not response.is_success:
                    response.read()
                    raise self._refusal(response)
                yield response
        except httpx.UnsupportedProtocol:
            raise InvalidInput(f"{self._url!r} is no http or https address") from None
        except httpx.TransportError as error:
            raise _Away(f"cannot reach {self._url}: {error or type(error).__name__}") from None

    def _refusal(self, response: httpx.Response) -> Error:
        status = response.status_code
        detail = f"{self._url} answered {status} {response.reason_phrase}"
        if response.headers.get("content-type") == "application/problem+json":
            problem = response.json()
            detail, field = problem["detail"], problem.get("field")
            if field not in (None, "model", "data"):
                detail = f"--{field.replace('_', '-')}: {detail}"
        if status in (429, 502, 503, 504):
            return _Away(detail)
        return InvalidInput(detail) if status < 500 else Error(detail)

    def _persist(self, call: Callable[[], _T]) -> _T:
        deadline = None
        while True:
            try:
                return call()
            except _Away as away:
                if deadline is None:
                    deadline = time.monotonic() + _OUTAGE_SECONDS
                    if self._on_outage:
                        self._on_outage(f"Trying again for up to {_OUTAGE_SECONDS} s: {away}")
                elif time.monotonic() > deadline:
                    raise
            time.sleep(_RETRY_SECONDS)
