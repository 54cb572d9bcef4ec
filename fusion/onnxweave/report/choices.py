"""The sizes and values that were chosen to fit the model."""

from __future__ import annotations

from onnxweave.analysis.host_values import LONGEST
from onnxweave.model.input_shapes import Inputs
from onnxweave.report.schema import Choice

_TRIED = "found by running the model"


def choices(inputs: Inputs) -> list[Choice]:
    fit, found = inputs.fits[0], dict[str, Choice]()
    for fed in inputs.fed:
        for axis in fed.dynamic_axes:
            name, node = (
                fed.shared_label(axis) if fit.is_tied else "",
                fit.causes.get((fed.name, axis)),
            )
            if node or (fed.name, axis) in inputs.tried:
                reason = f"for {node.op_type} {node.name!r}" if node else _TRIED
                name = name or f"{fed.name}[{axis}]"
                found[name] = Choice(name=name, value=fit.shapes[fed.name][axis], reason=reason)
        array = fit.values.get(fed.name, inputs.found.get(fed.name))
        if array is not None and fed.name not in inputs.given and array.dtype.kind in "biuf":
            reason = _TRIED if fed.name in inputs.found else "it sets how the model runs"
            value = array.ravel()[:LONGEST].tolist() if array.ndim else array.item()
            found[f"{fed.name} "] = Choice(name=fed.name, value=value, reason=reason)
    return list(found.values())
