"""What the samples showed. With the rules, it decides the type of every value."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Literal

import onnx

from onnxweave.errors import InvalidInput

Cause = Literal["overflow", "underflow", "accuracy", "unreached", "rule"]

_KEY = "onnxweave.fp16"  # In the graph's metadata.


@dataclass(frozen=True)
class Findings:
    """A converted model carries them, so that `verify` can convert the original in the same way."""

    large: Mapping[str, float] = field(default_factory=dict)  # Values, with their largest element.
    tiny: Mapping[str, float] = field(default_factory=dict)
    unreached: tuple[str, ...] = ()  # Nodes in a body that no sample runs.
    lossy: tuple[str, ...] = ()  # Nodes that would take an output too far from the original's.

    def record_in(self, model: onnx.ModelProto) -> None:
        """In place of those of an earlier conversion."""
        entries = model.graph.metadata_props
        entry = next((entry for entry in entries if entry.key == _KEY), None) or entries.add(
            key=_KEY
        )
        entry.value = json.dumps(asdict(self))

    @classmethod
    def recorded_in(cls, model: onnx.ModelProto) -> Findings | None:
        if not (texts := [e.value for e in model.graph.metadata_props if e.key == _KEY]):
            return None
        try:
            found = json.loads(texts[0])
            large, tiny = ({k: float(v) for k, v in found[f].items()} for f in ("large", "tiny"))
            return cls(large, tiny, *(tuple(map(str, found[f])) for f in ("unreached", "lossy")))
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise InvalidInput(
                f"the model's record of its conversion, {_KEY}, is damaged"
            ) from None
