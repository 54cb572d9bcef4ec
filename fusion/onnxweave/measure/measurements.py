"""The measurements that a job can use, and what follows from them for its plan."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from typing import Any

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name
from onnxweave.build import kernels as build
from onnxweave.cuda.assemble import nvjitlink_version
from onnxweave.cuda.driver import Gpu
from onnxweave.cuda.nvrtc import nvrtc_version
from onnxweave.errors import Error
from onnxweave.options import Options
from onnxweave.planner.kernel_facts import KernelFacts
from onnxweave.planner.neighbours import is_product
from onnxweave.planner.policy import is_bandwidth_bound
from onnxweave.planner.regions import Site
from onnxweave.tuning.database import Database
from onnxweave.tuning.records import Record, key_of
from onnxweave.version import __version__

_UNMEASURED = (
    "it stays with cuBLAS or cuDNN: it is not bandwidth-bound, and no GPU has measured our kernel"
    " to be faster. --matmul own takes it"
)


def needs_proof(node: ir.Node, facts: KernelFacts) -> bool:
    """Whether it is a product that `auto` takes only if ours was measured to be faster."""
    return is_product(node, facts) and not is_bandwidth_bound(
        facts.operators[node], facts.at_typical
    )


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
            if record.tools == self._tools and record.gpu.arch in options.arch
        ]
        self.gpu = local or (usable[-1].gpu if usable else None)
        self._records = {record.key: record for record in usable if record.gpu == self.gpu}

    @property
    def has_winning_products(self) -> bool:
        return any(record.wins and record.has_products for record in self._records.values())

    def find(self, site: Site) -> Record | None:
        return self._records.get(self._key(site)) if self._records else None

    def setting(self, site: Site) -> build.Setting:
        return record.setting if (record := self.find(site)) else {}

    def heading(self, site: Site) -> dict[str, Any]:
        """The fields of a record that say what it is about."""
        region = site.region
        shapes = (list(map(region.at_typical, region.tensors[t].shape)) for t in region.outputs)
        operators = ", ".join(map(operator_name, site.group.launching))
        return {
            "key": self._key(site),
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

    def losers(self, sites: Mapping[str, Site], facts: KernelFacts) -> dict[str, str]:
        """The names of the nodes that must stay with ORT, with the reasons."""
        return dict(item for site in sites.values() for item in self._losers(site, facts))

    def _losers(self, site: Site, facts: KernelFacts) -> Iterator[tuple[str, str]]:
        """Of a group with products, only those go: the rest can form other groups."""
        record = self.find(site)
        products = [node for node in site.group.nodes if is_product(node, facts)]
        if products and self._options.matmul == "own":
            return
        if record and record.wins is False:
            reason = f"on {record.gpu.name}, its group was no faster than {record.rival}"
            yield from ((str(node.name), reason) for node in products or site.group.nodes)
        elif not (record and record.wins):
            yield from ((str(n.name), _UNMEASURED) for n in products if needs_proof(n, facts))

    def _key(self, site: Site) -> str:
        assert self.gpu
        return key_of(f"{self._options.strategy} {site.kind}", self.gpu, self._tools)
