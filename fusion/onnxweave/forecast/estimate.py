"""The estimated time of a model file, as one JSON document.

docs/reference/estimate.md describes it.
"""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

from onnxweave.cost.gpus import Target
from onnxweave.forecast.provider import ProviderOptions
from onnxweave.forecast.timeline import Forecast, Step
from onnxweave.hub import fetch
from onnxweave.layout import model_file
from onnxweave.model.choose_inputs import resolve_inputs
from onnxweave.model.input_shapes import Shapes
from onnxweave.model.load import load
from onnxweave.model.normalise import normalise
from onnxweave.model.workspace import Workspace, temporary_workspace
from onnxweave.options import Options

_MOST_NAMES = 3  # In a note.


class Launch(TypedDict):
    nodes: list[str]
    operator: str
    microseconds: float
    bound: str  # "launch", "memory", "arithmetic" or "latency".
    on_cpu: bool
    prefetched_bytes: int


class Case(TypedDict):
    shapes: dict[str, list[int]]
    microseconds: float
    floor_microseconds: float
    launches: list[Launch]


class Estimate(Case):
    """Its own figures are those of the first case."""

    model: str
    target: str
    basis: str
    cases: list[Case]
    notes: list[str]


def estimate(
    model: str | os.PathLike[str],
    *,
    provider_options: Mapping[str, object] | None = None,
    **options: Any,
) -> Estimate:
    """How long one run of `model`, fused or not, would take on a GPU. Nothing is run.

    Of the `Options`, those that choose the GPU and the sizes apply: `target`, `dims` and `shapes`.
    `provider_options` are the CUDA provider's: `prefer_nhwc`, `fuse_conv_bias` and `use_tf32`.
    """
    chosen = Options.from_keywords(options)
    target, provider = chosen.targets[0], ProviderOptions.of(provider_options or {})
    path = model_file(fetch(model, chosen.file_name), chosen.file_name)
    with temporary_workspace() as workspace:
        forecast, sizes = forecast_of(path, chosen, workspace)
        forecast = forecast.under(provider)
        cases = [_case(forecast, shapes, target) for shapes in sizes]
    on_cpu = [launch["nodes"][-1] for launch in cases[0]["launches"] if launch["on_cpu"]]
    doubts = (
        ("ONNX Runtime runs some nodes on the CPU, and only their copies are counted", on_cpu),
        ("some results have no known shape, so their time may be far too low", forecast.shapeless),
        ("each body counts once, however often it runs", forecast.control_flow),
    )
    return {
        "model": Path(model).name,
        "target": target.name,
        "basis": "estimated",
        **cases[0],
        "cases": cases,
        "notes": [f"{doubt}: {_some(names)}" for doubt, names in doubts if names],
    }


def forecast_of(
    model: Path, options: Options, workspace: Workspace
) -> tuple[Forecast, Sequence[Shapes]]:
    """With the typical sizes."""
    proto = load(model, workspace, hollow=True).proto
    sizes = resolve_inputs(normalise(proto, workspace).graph, options).cases
    return Forecast(proto, sizes[0], workspace), sizes


def _case(forecast: Forecast, shapes: Shapes, target: Target) -> Case:
    launches = list(map(_launch, forecast.steps(shapes, target)))
    return {
        "shapes": {name: list(shape) for name, shape in shapes.items()},
        "microseconds": sum(launch["microseconds"] for launch in launches),
        "floor_microseconds": forecast.floor(shapes, target),
        "launches": launches,
    }


def _launch(step: Step) -> Launch:
    return {
        "nodes": list(step.nodes),
        "operator": step.operator,
        "microseconds": step.time.microseconds,
        "bound": step.time.bound,
        "on_cpu": step.on_cpu,
        "prefetched_bytes": step.prefetched_bytes,
    }


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + f" and {more} more" * (more > 0)
