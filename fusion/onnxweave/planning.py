"""Prepares, plans and measures in turn, until no measurement speaks against a group of the plan."""

from __future__ import annotations

import functools
from collections.abc import Mapping

import onnx
import onnx_ir as ir

from onnxweave.build.kernels import with_setting
from onnxweave.cost.gpus import target_of
from onnxweave.cuda.targets import capability
from onnxweave.errors import Error, Unsupported
from onnxweave.forecast.optimiser import survey
from onnxweave.kernels.matrix.options import MatrixOptions
from onnxweave.measure.measurements import Measurements, needs_proof
from onnxweave.measure.tuner import Tuner
from onnxweave.model.input_shapes import resolve_inputs
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.passes.prepare import prepare
from onnxweave.planner.fusion import Fusion, plan_fusion
from onnxweave.planner.policy import Policy
from onnxweave.planner.regions import Site
from onnxweave.progress import Stages
from onnxweave.verification.whole import Original

REJECTED = "its group"  # How the reason starts for a node whose group was planned and taken out.


class Planner:
    """`prepared` is the model that the last plan is for."""

    def __init__(
        self,
        proto: onnx.ModelProto,
        options: Options,
        measurements: Measurements,
        tuner: Tuner | None,
        workspace: Workspace,
        stage: Stages,
    ) -> None:
        self.notes: list[str] = []
        self._proto, self.options, self._workspace, self._stage = proto, options, workspace, stage
        self.measurements, self._tuner = measurements, tuner
        # To learn whether `auto` should take a product, the plan must first give it a kernel.
        self._tries_own = options.matmul == "auto" and bool(
            tuner or measurements.has_winning_products
        )
        with stage("load"):
            model = normalise(proto, workspace)
            self.inputs = resolve_inputs(model.graph, options)
        self._prepare(model)

    def plan(self) -> Fusion:
        while True:
            with self._stage("plan"):
                fusion = plan_fusion(self.prepared, self._survey, self._excluded, self._workspace)
            if faults := self._measure(fusion.sites):
                self.exclude(faults, fusion.sites)
            elif losers := self.measurements.losers(fusion.sites, self.prepared.facts):
                self._excluded.update(losers)
            elif self._tries_own and not self._has_heavy_product(fusion):
                self._tries_own = False  # Attention can then go to ORT's fused kernel.
                self._prepare(normalise(self._proto, self._workspace))
            else:
                return fusion

    def tuned(self, sites: Mapping[str, Site]) -> dict[str, Site]:
        """Each with the setting that was measured to be best for it."""
        return {n: with_setting(site, self.measurements.setting(site)) for n, site in sites.items()}

    def exclude(self, faults: Mapping[str, Error], sites: Mapping[str, Site]) -> None:
        """Keeps the faulty groups' nodes out of later plans, and notes each fault that is ours."""
        for name, error in faults.items():
            nodes = [str(node.name) for node in sites[name].group.nodes]
            if isinstance(error, Unsupported):
                reason = f"{REJECTED} cannot be fused: {error}"
            else:
                reason = f"{REJECTED} failed a check, which is a bug in onnxweave: {error}"
                self.notes.append(
                    f"{', '.join(nodes)} stayed unfused after a failed check: {error}"
                )
            self._excluded.update(dict.fromkeys(nodes, reason))

    @functools.cached_property
    def original(self) -> Original:
        return Original(self._proto, self.inputs, self._workspace)

    def _prepare(self, model: ir.Model) -> None:
        options, gpu = self.options, self.measurements.gpu
        count = gpu.multiprocessors if gpu and gpu.arch in options.arch else 0
        target = MatrixOptions(
            target_of(max(options.arch, key=capability), "", count), options.tf32
        )
        policy = Policy("own" if self._tries_own else options.matmul, target)
        self._excluded: dict[str, str] = {}
        with self._stage("prepare"):
            matches = self.original.matches
            self.prepared = prepare(model, self.inputs, self._workspace, matches, policy)
            self._survey = survey(self.prepared.proto, self._workspace)

    def _measure(self, sites: Mapping[str, Site]) -> dict[str, Error]:
        if not self._tuner:
            return {}
        with self._stage("measure"):
            feeds = next((sample.feeds for sample in self.original.samples), None)
            return self._tuner.measure(sites, self.prepared, feeds, self._stage)

    def _has_heavy_product(self, fusion: Fusion) -> bool:
        nodes = (node for site in fusion.sites.values() for node in site.group.nodes)
        return any(needs_proof(node, self.prepared.facts) for node in nodes)
