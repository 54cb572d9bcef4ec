"""The tuning database: one SQLite file, which any number of processes may read and write."""

from __future__ import annotations

import json
import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from onnxweave.errors import Error, InvalidInput, Unsupported
from onnxweave.tuning.records import Record

_APPLICATION_ID = int.from_bytes(b"OWtd")
_VERSION = 1
_PATIENCE_SECONDS = 60
_SCHEMA = (
    "CREATE TABLE records (key TEXT PRIMARY KEY, written REAL NOT NULL, document TEXT NOT NULL)",
    f"PRAGMA application_id = {_APPLICATION_ID}",
    f"PRAGMA user_version = {_VERSION}",
)
_KEEP_LATER = """
    INSERT INTO records VALUES (?, ?, ?) ON CONFLICT (key) DO UPDATE
    SET written = excluded.written, document = excluded.document WHERE excluded.written > written
"""


class Database:
    """A file of measurements, made by the first write. Without `path`, it is the user's own."""

    def __init__(self, path: str | os.PathLike[str] | None = None) -> None:
        self.path = Path(path or _default_path()).expanduser()

    def export(self) -> list[dict[str, Any]]:
        """Every record, oldest first, as JSON can hold it."""
        with self._connection(writing=False) as connection:
            query = "SELECT document FROM records ORDER BY written, key"
            return [json.loads(row[0]) for row in connection.execute(query)] if connection else []

    def merge(self, records: Iterable[dict[str, Any]]) -> int:
        """Adds exported records, all or none. Returns how many were new, or later than ours."""
        checked = map(Record.from_json, records)
        rows = [(record.key, record.written, json.dumps(record.to_json())) for record in checked]
        with self._connection(writing=True) as connection:
            assert connection
            return connection.executemany(_KEEP_LATER, rows).rowcount

    @contextmanager
    def _connection(self, writing: bool) -> Iterator[sqlite3.Connection | None]:
        """Within one transaction. None if there is nothing to read."""
        if self.path.is_dir():
            raise InvalidInput(f"the tuning database {self.path} is a folder")
        if not (writing or self.path.exists()):
            yield None
            return
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self.path, _PATIENCE_SECONDS)) as connection, connection:
                connection.execute("BEGIN IMMEDIATE" if writing else "BEGIN")
                is_new = self._is_new(connection)
                for statement in _SCHEMA if is_new and writing else ():
                    connection.execute(statement)
                yield connection if writing or not is_new else None
        except (sqlite3.OperationalError, OSError) as error:
            raise Error(f"cannot use the tuning database {self.path}: {error}") from None
        except (sqlite3.DatabaseError, json.JSONDecodeError):
            raise self._foreign() from None

    def _is_new(self, connection: sqlite3.Connection) -> bool:
        (application,) = connection.execute("PRAGMA application_id").fetchone()
        (version,) = connection.execute("PRAGMA user_version").fetchone()
        if application != _APPLICATION_ID:
            if connection.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise self._foreign()
            return True
        if version > _VERSION:
            raise Unsupported(f"{self.path} has format version {version}: upgrade onnxweave")
        return False

    def _foreign(self) -> InvalidInput:
        return InvalidInput(
            f"{self.path} is not a tuning database, or is damaged."
            " An exported file goes through `onnxweave tuning import`"
        )


def _default_path() -> Path:
    """Not with the cache: measurements cannot be made again without the GPU."""
    if chosen := os.environ.get("ONNXWEAVE_TUNING_DB"):
        return Path(chosen)
    data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local" / "share"
    return Path(data) / "onnxweave" / "tuning.sqlite"
