"""Options as form fields and query parameters spell them. A new one is a line in `FIELDS`."""

from __future__ import annotations

import dataclasses
import math
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any, Literal

from onnxweave import InvalidInput, Options
from onnxweave_service.jobs import MAX_PRIORITY


@dataclasses.dataclass(frozen=True)
class Field:
    """`type` is JSON Schema's; an `array` is a repeatable string."""

    type: Literal["array", "string", "boolean", "integer", "number"]
    description: str
    example: Any
    is_optimizers: bool = True  # A keyword of `Options.from_text`, and not a field of `Submission`.


FIELDS = {
    "folder": Field("boolean", "The files are a model's folder: return it whole.", False, False),
    "file_name": Field("array", "A graph to take from that folder.", ["model_fp16.onnx"]),
    "dim": Field("array", "Typical sizes, as NAME=N or NAME=N,N.", ["batch_size=1"]),
    "shape": Field("array", "An input's typical shape, as INPUT=SIZES.", ["input_ids=1x128"]),
    "static": Field("boolean", "Freeze those sizes into the model.", False),
    "target": Field("string", "A GPU by name. It implies its architecture.", "H100"),
    "arch": Field("array", "An architecture to build for, or several with commas.", ["sm_90"]),
    "strategy": Field("string", "How a group becomes one kernel.", "auto"),
    "matmul": Field("string", "Whether products stay with cuBLAS and cuDNN.", "auto"),
    "precision": Field("string", "Convert an fp32 model. Its inputs and outputs stay.", "fp16"),
    "tf32": Field("boolean", "Our matrix kernels use TF32 if the session does.", True),
    "tune_seconds": Field("number", "With a GPU: how long to search. 0 measures nothing.", 120),
    "preemptible": Field("boolean", "Long kernels can give way to an urgent model.", False),
    "priority": Field("integer", "From -100 to 100. Higher runs first.", 0, False),
    "gpu": Field("boolean", "Wait for a worker with a GPU.", False, False),
    "reuse": Field("boolean", "Take the result of an identical job, if any.", True, False),
}
RERUN_FIELDS = FIELDS | {
    "keep_inputs": Field("boolean", "Use the job's sample inputs, if none are sent.", True, False)
}

_BOOLEANS = {
    **dict.fromkeys(("true", "1", "yes", "on"), True),
    **dict.fromkeys(("false", "0", "no", "off"), False),
}
_EXPECTED = {"boolean": "true or false", "integer": "a whole number", "number": "a number"}


def check_name(name: str, known: Mapping[str, Field]) -> None:
    if name not in known:
        files = "the files are model, data and inputs" if known is FIELDS else "the file is inputs"
        raise InvalidInput(
            f"unknown option {name!r}: the options are {', '.join(known)}, and {files}"
        )


def parse_options(fields: Iterable[tuple[str, str]], known: Mapping[str, Field]) -> dict[str, Any]:
    """The `options` of a `Submission`, checked, and the other fields that are given."""
    given: dict[str, Any] = {}
    for name, spelled in fields:
        check_name(name, known)
        kind, text = known[name].type, spelled.strip()
        if not text and kind != "boolean":  # A form's field, left blank.
            continue
        if kind == "array":
            given.setdefault(name, []).append(text)
        elif given.setdefault(name, value := _value(name, kind, text)) != value:
            raise InvalidInput(f"{name} is given twice, with different values", field=name)
    if abs(given.get("priority", 0)) > MAX_PRIORITY:
        raise InvalidInput(
            f"priority must be from -{MAX_PRIORITY} to {MAX_PRIORITY}", field="priority"
        )
    keywords = {name: given.pop(name) for name in list(given) if known[name].is_optimizers}
    options = dataclasses.asdict(Options.from_text(**keywords))
    public = {"dims", "shapes", *FIELDS}  # The others name files on the worker.
    return {"options": {name: options[name] for name in options if name in public}, **given}


def _value(name: str, kind: str, text: str) -> Any:
    plain = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-")
    try:
        match kind:
            case "boolean":
                return _BOOLEANS[plain]
            case "integer":
                return int(plain)
            case "number" if math.isfinite(number := float(plain)):
                return number
            case "string":
                return plain
    except (KeyError, ValueError):
        pass
    raise InvalidInput(f"{name} must be {_EXPECTED[kind]}, not {text!r}", field=name)


def option_schemas(known: Mapping[str, Field]) -> dict[str, dict[str, Any]]:
    return {
        name: {"type": field.type, "description": field.description, "examples": [field.example]}
        | ({"items": {"type": "string"}} if field.type == "array" else {})
        for name, field in known.items()
    }
