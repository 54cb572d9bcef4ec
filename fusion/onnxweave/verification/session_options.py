"""How ORT's CPU provider is set up for a check, so that it takes little memory."""

from __future__ import annotations

from collections.abc import Mapping

from onnxweave.runtime.ort import ort


def lean_options(optimised: bool, config: Mapping[str, str] | None = None) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.enable_cpu_mem_arena = False
    # In the default order, every fp16 weight is widened to fp32 before the first product runs.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    options.add_session_config_entry("session.disable_prepacking", "1")  # It copies the weights.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    for key, value in (config or {}).items():
        options.add_session_config_entry(key, value)
    if not optimised:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    return options
