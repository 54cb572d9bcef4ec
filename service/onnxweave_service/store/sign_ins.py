"""The dashboard's sign-ins. One lasts for as long as its row, which every server reads."""

from __future__ import annotations

import sqlalchemy as sa

from onnxweave_service.store.database import Database
from onnxweave_service.store.schema import sign_ins


class SignedOut(Exception):
    def __init__(self) -> None:
        super().__init__("this sign-in has ended: sign in again")


def begin(database: Database, sign_in: str, owner: str, seconds: int, replaced: str | None) -> None:
    row = {"id": sign_in, "owner": owner, "expires": database.clock + seconds}
    with database.transaction() as connection:
        connection.execute(sign_ins.delete().where(sign_ins.c.id == replaced))
        connection.execute(sign_ins.insert().values(row))


def end(database: Database, sign_in: str) -> None:
    if owner(database, sign_in) is None:  # A made-up cookie gets no turn at the write lock.
        return
    with database.transaction() as connection:  # So that no job is being added under it.
        connection.execute(sign_ins.delete().where(sign_ins.c.id == sign_in))


def owner(database: Database, sign_in: str) -> str | None:
    """None once it has ended."""
    return next((row["owner"] for row in database.rows(_live(database, sign_in))), None)


def require(database: Database, connection: sa.Connection, sign_in: str) -> None:
    """Raises `SignedOut`, or else nobody can end the sign-in before this transaction is over."""
    if not connection.execute(_live(database, sign_in)).first():
        raise SignedOut


def prune(database: Database) -> None:
    database.rows(sign_ins.delete().where(sign_ins.c.expires <= database.clock))


def _live(database: Database, sign_in: str) -> sa.Executable:
    return sign_ins.select().where(sign_ins.c.id == sign_in, sign_ins.c.expires > database.clock)
