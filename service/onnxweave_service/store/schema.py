"""The tables, and the migrations that bring an older store to them."""

from __future__ import annotations

import uuid
from collections.abc import Callable, Sequence

import sqlalchemy as sa

from onnxweave import Unsupported
from onnxweave_service.store.database import Database

_schema = sa.MetaData()
_Serial = sa.BigInteger().with_variant(sa.Integer, "sqlite")  # Only INTEGER counts by itself.

_version = sa.Table(
    "onnxweave_version",
    _schema,
    sa.Column("version", sa.Integer, nullable=False),
    sa.Column("store_id", sa.Text, nullable=False),
)
jobs = sa.Table(
    "onnxweave_jobs",
    _schema,
    sa.Column("position", _Serial, primary_key=True),
    sa.Column("id", sa.Text, nullable=False, unique=True),
    sa.Column("status", sa.Text, nullable=False),
    sa.Column("stage", sa.Text),
    sa.Column("progress", sa.Float, nullable=False),
    sa.Column("attempts", sa.Integer, nullable=False),
    sa.Column("submission", sa.JSON, nullable=False),
    sa.Column("result", sa.JSON(none_as_null=True)),
    sa.Column("error", sa.JSON(none_as_null=True)),
    sa.Column("created_at", sa.Text, nullable=False),
    sa.Column("started_at", sa.Text),
    sa.Column("finished_at", sa.Text),
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("stages", sa.JSON, nullable=False, server_default="[]"),
    sa.Column("gpu", sa.Boolean, nullable=False),
    sa.Column("fingerprint", sa.Text),
    sa.Column("idempotency_key", sa.Text),
    sa.Column("worker", sa.Text),
    sa.Column("ticket", sa.Text),
    sa.Column("claim", sa.Text),
    sa.Column("reused_from", sa.Text),
    sa.Column("holder", sa.Text),  # The job whose folder in storage holds this one's result.
    sa.Column("stored_bytes", sa.BigInteger, nullable=False),  # Of the result.
    sa.Column("has_files", sa.Boolean, nullable=False, server_default=sa.false()),
    sa.Index("onnxweave_jobs_by_status", "status", "position"),
    sa.Index("onnxweave_jobs_by_owner", "owner", "position"),
    sa.Index("onnxweave_jobs_by_owner_status", "owner", "status", "position"),
    sa.Index("onnxweave_jobs_by_fingerprint", "owner", "fingerprint", "status", "position"),
    sa.Index("onnxweave_jobs_by_key", "owner", "idempotency_key", unique=True),
    sa.Index("onnxweave_jobs_by_holder", "holder", "stored_bytes"),
    sa.Index("onnxweave_jobs_by_end", "finished_at"),
)
uploads = sa.Table(
    "onnxweave_uploads",
    _schema,
    sa.Column("job", sa.Text, primary_key=True),
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("size", sa.BigInteger, nullable=False),
    sa.Index("onnxweave_uploads_by_key", "key", "size"),
)
workers = sa.Table(
    "onnxweave_workers",
    _schema,
    sa.Column("id", sa.Text, primary_key=True),
    sa.Column("profile", sa.JSON, nullable=False),
    sa.Column("heartbeat", sa.Double, nullable=False),
    sa.Column("patience", sa.Double, nullable=False),  # It is lost after this many silent seconds.
)
# What happened to jobs, kept apart from them so that deleting one rewrites no chart or counter.
events = sa.Table(
    "onnxweave_events",
    _schema,
    sa.Column("at", sa.BigInteger, nullable=False, index=True),
    sa.Column("kind", sa.Text, nullable=False),
    sa.Column("seconds", sa.Double),
)
totals = sa.Table(
    "onnxweave_totals",
    _schema,
    sa.Column("name", sa.Text, primary_key=True),
    sa.Column("value", sa.Double, nullable=False),
)
# The tuner's measurements, which workers share. `position` grows with every write.
tuning = sa.Table(
    "onnxweave_tuning",
    _schema,
    sa.Column("key", sa.Text, primary_key=True),
    sa.Column("position", sa.BigInteger, nullable=False, index=True),
    sa.Column("written", sa.Double, nullable=False),
    sa.Column("record", sa.JSON, nullable=False),
)
sign_ins = sa.Table(
    "onnxweave_sign_ins",
    _schema,
    sa.Column("id", sa.Text, primary_key=True),  # The cookie's hash, which is no cookie.
    sa.Column("owner", sa.Text, nullable=False),
    sa.Column("expires", sa.Double, nullable=False),
)


def _keep_uploads(connection: sa.Connection) -> None:
    """Until now only unfinished jobs had their files, which `stored_bytes` counted."""
    uploads.create(connection)
    column = sa.schema.CreateColumn(jobs.c.has_files).compile(connection)
    connection.exec_driver_sql(f"ALTER TABLE {jobs.name} ADD COLUMN {column}")
    unfinished = jobs.update().where(jobs.c.finished_at.is_(None))
    change = unfinished.values(has_files=True, stored_bytes=0)
    for job, sent in connection.execute(change.returning(jobs.c.id, jobs.c.submission)).all():
        files = filter(None, [sent["model"], *sent["data"], sent["inputs"]])
        rows = [{"job": job, "key": file["key"], "size": file["size"]} for file in files]
        connection.execute(uploads.insert(), rows)


# Entry N takes a store from version N + 1 to the next. A new store is created at the last version.
MIGRATIONS: Sequence[Callable[[sa.Connection], None]] = (sign_ins.create, _keep_uploads)


def migrate(database: Database) -> str:
    """Creates or upgrades the store, wholly or not at all, and returns its id."""
    latest = 1 + len(MIGRATIONS)
    with database.transaction() as connection:
        if not sa.inspect(connection).has_table(_version.name):
            _schema.create_all(connection)
            new = {"version": latest, "store_id": uuid.uuid4().hex}
            connection.execute(_version.insert().values(new))
        found = connection.execute(sa.select(_version.c.version)).scalar_one()
        if found > latest:
            raise Unsupported(
                f"the job store has version {found}, and this release reads up to"
                f" {latest}: upgrade onnxweave, or use another store"
            )
        for version, migration in enumerate(MIGRATIONS[found - 1 :], start=found + 1):
            migration(connection)
            connection.execute(_version.update().values(version=version))
        return str(connection.execute(sa.select(_version.c.store_id)).scalar_one())
