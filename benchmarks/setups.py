"""The estimated launches of a model under the provider options that suit it best."""

from __future__ import annotations

import hashlib
import itertools
import json
import pickle
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

import onnxweave
from benchmarks.peers import Chain, half_peer_models, peer_folder
from onnxweave.analysis.case import Shapes
from onnxweave.cost.gpus import target_named
from onnxweave.forecast.estimate import forecast_of
from onnxweave.forecast.provider import ProviderOptions
from onnxweave.forecast.step import Step, microseconds
from onnxweave.forecast.timeline import Forecast
from onnxweave.model.workspace import temporary_workspace

GPUS = ("A100", "H100")
_PROVIDERS = tuple(itertools.starmap(ProviderOptions, itertools.product((False, True), repeat=2)))
_ESTIMATING = ("analysis", "cost", "forecast")  # The packages that a peer's time depends on.


@dataclass(frozen=True)
class SetUp:
    chain: Chain  # What made the graph.
    provider: ProviderOptions
    steps: Sequence[Step]
    shapeless: Sequence[str]  # Nodes whose time may be far too low.
    calls: Mapping[str, str] = field(default_factory=dict)  # The operators in each call of ours.

    @property
    def microseconds(self) -> float:
        return microseconds(self.steps)

    def __str__(self) -> str:
        changed = asdict(self.provider).items() - asdict(ProviderOptions()).items()
        options = [f"{name}={is_on:d}" for name, is_on in sorted(changed)]
        doubt = f" ({len(self.shapeless)} nodes have no known shape)" * bool(self.shapeless)
        return ", ".join([*self.chain, *options]) + doubt


SetUps = Mapping[str, SetUp]  # By GPU.


def with_best_options(chain: Chain, forecast: Forecast, shapes: Shapes) -> SetUps:
    forecasts = {provider: forecast.under(provider) for provider in _PROVIDERS}
    return fastest(
        {
            gpu: SetUp(chain, provider, under.steps(shapes, target_named(gpu)), forecast.shapeless)
            for gpu in GPUS
        }
        for provider, under in forecasts.items()
    )


def fastest(candidates: Iterable[SetUps]) -> SetUps:
    every = list(candidates)
    return {gpu: min((each[gpu] for each in every), key=lambda s: s.microseconds) for gpu in GPUS}


def best_peer(name: str, is_quick: bool = False) -> SetUps:
    """Kept until the model of time changes. If `is_quick`, only the last winners are then tried."""
    folder = peer_folder(name)
    winners, stored = folder / "winners.json", folder / f"{_source_hash()}.pickle"
    if stored.exists():
        found: SetUps = pickle.loads(stored.read_bytes())
        return found
    if is_quick and winners.exists():
        paths = {tuple(chain): Path(path) for chain, path in json.loads(winners.read_text())}
        return fastest(estimates_of(paths))
    found = fastest(estimates_of(paths := half_peer_models(name)))
    winners.write_text(json.dumps([(s.chain, str(paths[s.chain])) for s in found.values()]))
    stored.write_bytes(pickle.dumps(found))
    return found


def estimates_of(paths: Mapping[Chain, Path]) -> Iterator[SetUps]:
    """A graph that ORT refuses is no rival."""
    for chain, path in paths.items():
        with temporary_workspace() as workspace:
            try:
                forecast, sizes = forecast_of(path, onnxweave.Options(), workspace)
            except onnxweave.InvalidInput as error:
                print(f"{path.parent.name}: {', '.join(chain)}: {error}", file=sys.stderr)
            else:
                yield with_best_options(chain, forecast, sizes[0])


def _source_hash() -> str:
    package, here = Path(onnxweave.__file__).parent, Path(__file__)
    files = sorted(file for folder in _ESTIMATING for file in (package / folder).glob("*.py"))
    files += [here, here.with_name("peers.py")]
    return hashlib.sha256(b"".join(map(Path.read_bytes, files))).hexdigest()[:16]
