"""The workers and their heartbeats."""

from __future__ import annotations

from datetime import datetime
from typing import Literal

import sqlalchemy as sa
from pydantic import BaseModel

from onnxweave_service.jobs import Status
from onnxweave_service.store.database import Database
from onnxweave_service.store.schema import jobs, workers

_SHOWN_LOST_SECONDS = 600

State = Literal["idle", "busy", "faulty", "lost"]


class Gpu(BaseModel):
    name: str
    arch: str


class Profile(BaseModel):
    """What a worker says of itself. It takes no jobs while it has a `fault`."""

    name: str
    version: str
    gpu: Gpu | None
    started_at: datetime
    fault: str | None = None
    has_damaged_ort: bool = False


class WorkerState(Profile):
    state: State
    heartbeat_age_seconds: float

    @property
    def is_up(self) -> bool:
        return self.state in ("idle", "busy")


class Roster:
    def __init__(self, database: Database) -> None:
        self._database = database

    def beat(self, worker: str, profile: Profile, patience: float) -> None:
        changes = {"profile": profile.model_dump(mode="json"), "heartbeat": self._database.clock}
        row = {"id": worker, "patience": patience, **changes}
        self._database.rows(self._database.upsert(workers, row, changes))

    def remove(self, worker: str) -> None:
        self._database.rows(workers.delete().where(workers.c.id == worker))

    def prune(self) -> None:
        silent = self._database.clock - workers.c.heartbeat - workers.c.patience
        self._database.rows(workers.delete().where(silent > _SHOWN_LOST_SECONDS))

    def states(self) -> list[WorkerState]:
        age = (self._database.clock - workers.c.heartbeat).label("age")
        running = sa.exists().where(jobs.c.status == Status.RUNNING, jobs.c.worker == workers.c.id)
        found = []
        for row in self._database.rows(sa.select(workers, age, running.label("busy"))):
            state: State = "busy" if row["busy"] else "idle"
            if row["age"] > row["patience"]:
                state = "lost"
            elif row["profile"]["fault"]:
                state = "faulty"
            seconds = round(max(row["age"], 0), 1)
            found.append(WorkerState(**row["profile"], state=state, heartbeat_age_seconds=seconds))
        return sorted(found, key=lambda worker: worker.started_at)
