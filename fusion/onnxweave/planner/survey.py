"""What ORT would make of a model by itself, which is what a group has to beat."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import onnx
import onnx_ir as ir

from onnxweave.forecast.optimiser import absorbed_nodes
from onnxweave.forecast.step import with_main_nodes
from onnxweave.forecast.timeline import Forecast
from onnxweave.kernels.operators import PRODUCTS
from onnxweave.model import protos
from onnxweave.model.workspace import Workspace
from onnxweave.planner.policy import Policy
from onnxweave.planner.times import Times


class Survey:
    def __init__(self, model: onnx.ModelProto, policy: Policy, workspace: Workspace) -> None:
        self.absorbed = absorbed_nodes(model, workspace)
        forecast, shape = (
            Forecast(model, policy.cases[0], workspace),
            (len(policy.cases), len(policy.targets)),
        )
        self._times: dict[str, Times] = defaultdict(lambda: np.zeros(shape))
        nodes = protos.all_nodes(model)
        products = {n.name for n in nodes if f"{n.domain}.{n.op_type}".lstrip(".") in PRODUCTS}
        for case, target in np.ndindex(shape):
            steps = forecast.steps(policy.cases[case], policy.targets[target])
            for name, step in with_main_nodes(steps, products):
                self._times[name][case, target] += step.time.microseconds

    def time_of(self, nodes: Iterable[ir.Node]) -> Times:
        """Of the launches that give these nodes' results."""
        return sum((self._times[str(node.name)] for node in nodes), np.zeros(1))
