"""The measurements that a job can use."""

from __future__ import annotations

import time
from typing import Any

from onnxweave.analysis.dependences import operator_name
from onnxweave.cuda.assemble import nvjitlink_version
from onnxweave.cuda.driver import Gpu
from onnxweave.cuda.nvrtc import nvrtc_version
from onnxweave.errors import Error
from onnxweave.options import Options
from onnxweave.planner.regions import Site
from onnxweave.tuning.database import Database
from onnxweave.tuning.records import Record, key_of
from onnxweave.version import __version__


class Measurements:
    """Of one GPU: the local one, or else the last that was measured of those that are targets."""

    def __init__(self, options: Options, local: Gpu | None) -> None:
        self.notes: list[str] = []
        self.fresh: set[str] = set()  # The keys of the records that this job made.
        self._options, self._database = options, Database(options.tuning_db)
        self._tools = {
            "onnxweave": __version__,
            "nvrtc": nvrtc_version(),
            "nvjitlink": nvjitlink_version(),
        }
        usable = [
            record
            for record in map(Record.from_json, self._database.export())
            if record.tools == self._tools and record.gpu.arch in options.architectures
        ]
        self.gpu = local or (usable[-1].gpu if usable else None)
        self._records = {record.key: record for record in usable if record.gpu == self.gpu}

    def find(self, kind: str) -> Record | None:
        return self._records.get(self._key(kind)) if self._records else None

    def heading(self, site: Site, kind: str = "") -> dict[str, Any]:
        """The fields of a record that say what it is about."""
        region = site.region
        shapes = (list(map(region.at_typical, region.tensors[t].shape)) for t in region.outputs)
        operators = ", ".join(map(operator_name, site.group.launching))
        return {
            "key": self._key(kind or site.kind),
            "written": time.time(),
            "gpu": self.gpu,
            "tools": self._tools,
            "subject": f"{operators} -> {', '.join(map(str, shapes))}",
            "has_products": region.has_products,
        }

    def add(self, record: Record) -> None:
        """It is stored at once, so that a job that is stopped loses little."""
        self._records[record.key] = record
        self.fresh.add(record.key)
        try:
            self._database.merge([record.to_json()])
        except Error as error:
            self.notes = [f"the measurements were used but not stored: {error}"]

    def _key(self, kind: str) -> str:
        assert self.gpu
        return key_of(f"{self._options.strategy} {kind}", self.gpu, self._tools)
