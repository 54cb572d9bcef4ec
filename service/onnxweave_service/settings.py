"""What an operator can set, through `ONNXWEAVE_*` variables or the command line."""

from __future__ import annotations

import contextlib
import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ByteSize, Field, ValidationError, field_validator
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from onnxweave import InvalidInput

PREFIX = "ONNXWEAVE_"
SECRETS = ("tokens", "database_url", "storage_url")  # Never shown, nor handed to the optimizer.
# With this the library calls an option by its field in a form, and not by its flag.
FIELD_NAMES = {"ONNXWEAVE_OPTION_STYLE": "field"}

_CENTURY = 100 * 365 * 86_400
_MEMORY_SHARE = 0.8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")

_Size = Annotated[ByteSize, Field(gt=0)]
_Seconds = Annotated[float, Field(ge=0, le=_CENTURY, allow_inf_nan=False)]


def _most_memory() -> ByteSize:
    sizes = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # No limit is spelled "max".
            sizes.append(int(Path(path).read_text()))
    return ByteSize(_MEMORY_SHARE * min(sizes))


def _split_tokens(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    # Read as "no tokens", a stray comma would leave the service open.
    if not (tokens := tuple(filter(None, map(str.strip, given.split(","))))):
        raise ValueError("it holds no token")
    if not all(re.fullmatch(r"[!#-&(-~]+", token) for token in tokens):
        raise ValueError("separate tokens with commas, and use ASCII with no spaces or quotes")
    return tokens


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix=PREFIX, env_ignore_empty=True, frozen=True, use_attribute_docstrings=True
    )

    host: str = "127.0.0.1"
    """The address to listen on. Beyond loopback, it needs tokens or anonymous access."""
    port: int = Field(default=8000, ge=0, le=65535)
    """0 picks a free port. The address is printed on standard output."""
    data_dir: Path = Path("onnxweave-data")
    """A local folder for scratch files, and by default for the next two."""
    database_url: str | None = Field(default=None, repr=False)
    """`postgresql://USER:PASSWORD@HOST/NAME` or `sqlite:///FILE`. Default: `jobs.sqlite` there."""
    storage_url: str | None = Field(default=None, repr=False)
    """`s3://BUCKET/PREFIX` or `file:///FOLDER`. Default: `storage` there."""
    tokens: Annotated[tuple[str, ...], NoDecode, BeforeValidator(_split_tokens)] = Field(
        default=(), repr=False
    )
    """Bearer tokens, separated by commas."""
    allow_anonymous: bool = False
    """Serve beyond loopback without tokens."""
    worker: bool = True
    """Whether the server also runs jobs."""
    log_format: Literal["auto", "json", "text"] = "auto"
    """`json` or `text`. `auto` is `text` on a terminal."""

    max_upload_size: _Size = ByteSize(20 * 10**9)
    """The largest body of a request."""
    max_unpacked_size: _Size = ByteSize(20 * 10**9)
    """The most that a zip may unpack to."""
    max_nodes: int = Field(default=200_000, gt=0)
    """The most nodes in a model, with each call of a function written out."""
    max_depth: int = Field(default=16, ge=0)
    """How deep its subgraphs may nest."""
    max_queue_length: int = Field(default=1000, gt=0)
    """How many jobs may wait."""
    min_free_space: ByteSize = ByteSize(100 * 10**6)
    """What is left free on the disk, so that jobs can still be deleted."""

    job_timeout_seconds: _Seconds = Field(default=3600, gt=0)
    """How long a job may run."""
    job_memory_limit: _Size = Field(default_factory=_most_memory)
    """For a job's processes together, without mapped weights, sampled ten times a second.
    Default: 80% of the machine's or the container's memory."""
    job_ttl_seconds: _Seconds = 7 * 86_400
    """How long a finished job is kept. 0 keeps it for ever."""
    max_attempts: int = Field(default=10, gt=0)
    """A job fails once this many workers have died under it."""
    worker_timeout_seconds: _Seconds = Field(default=20, ge=1)
    """A worker that is silent for this long is lost."""
    shutdown_seconds: _Seconds = 5
    """How long a job may go on after SIGTERM. Then it returns to the queue."""

    @field_validator("*", mode="before")
    @classmethod
    def _trim(cls, value: Any) -> Any:
        """A file of variables saved on Windows ends each value with a carriage return."""
        return (value.strip() or value) if isinstance(value, str) else value


def load_settings(**flags: Any) -> Settings:
    """The environment's settings, overridden by the `flags` that are not None."""
    given = {name: value for name, value in flags.items() if value is not None}
    try:
        return Settings(**given)
    except ValidationError as error:
        first = error.errors()[0]
        name = str(first["loc"][0])
        source = f"--{name.replace('_', '-')}" if name in given else PREFIX + name.upper()
        value = "wrong" if name in SECRETS else repr(first["input"])
        reason = first["msg"].removeprefix("Value error, ")
        raise InvalidInput(f"{source} is {value}: {reason}") from None


def check_exposure(settings: Settings) -> None:
    if not (settings.tokens or settings.allow_anonymous or is_loopback(settings.host)):
        raise InvalidInput(
            f"{settings.host!r} is not a loopback address, so anyone who can reach it could submit"
            " jobs and download every model. Set ONNXWEAVE_TOKENS, or, if the network is trusted,"
            " add --allow-anonymous"
        )


def is_loopback(host: str) -> bool:
    """Judged by the text alone: what DNS answers for any other name can change."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
