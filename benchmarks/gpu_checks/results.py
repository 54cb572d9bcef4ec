"""The results file: saved after each part, and taken up again for the same GPU and code."""

from __future__ import annotations

import hashlib
import json
import platform
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path
from typing import Any

import onnxweave
from benchmarks.gpu_checks.outcome import Check, Finding, Outcome, Timing
from benchmarks.gpu_checks.target import Target

RESULTS_VERSION = 2
CHECKOUT = Path(__file__).resolve().parents[2]

_SOURCES = {".py", ".c", ".h", ".cu", ".cuh", ".lark", ".onnxtxt"}
_PACKAGES = re.compile(r"onnx.*|torch|nvidia.(cublas|cudnn.*|cuda.nvrtc|nvjitlink)")


@dataclass
class Progress:
    """Of one check."""

    names: list[str] | None = None  # Of its parts, once they have been listed.
    done: dict[str, Outcome] = field(default_factory=dict)
    summary: list[Timing] = field(default_factory=list)
    conclusions: list[str] = field(default_factory=list)

    @property
    def pending(self) -> list[str]:
        return [name for name in self.names or () if name not in self.done]

    @property
    def is_finished(self) -> bool:
        return self.names is not None and not self.pending

    @property
    def outcome(self) -> Outcome:
        return Outcome.joined(self.done.values())

    @property
    def passed(self) -> bool:
        return self.is_finished and self.outcome.passed


class Results:
    """It starts from the file at `path` or, while there is none, from the GPU's usual one."""

    def __init__(self, checks: Sequence[Check], target: Target, path: Path | None) -> None:
        self.path, self._heading = path or default_path(target), _heading(target)
        self.of = {check.name: Progress() for check in checks}
        source = self.path if self.path.exists() else default_path(target)
        if source.exists():
            heading, saved = read(source)
            if all(heading.get(key) == value for key, value in self._heading.items()):
                print(f"Going on from {source}")
                self.of |= saved
            elif source == self.path:
                aside = source.replace(source.with_suffix(".earlier.json"))
                print(f"The results of another GPU or other code have moved to {aside}")
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self.save()

    def save(self) -> None:
        checks = {
            name: {"passed": one.passed, "pending": one.pending, **asdict(one)}
            for name, one in self.of.items()
        }
        document = {
            **self._heading,
            "date": datetime.now(UTC).date().isoformat(),
            "passed": all(one.passed for one in self.of.values()),
            "checks": checks,
        }
        staged = self.path.with_name(f"{self.path.name}.partial")
        staged.write_text(json.dumps(document, indent=1) + "\n")
        staged.replace(self.path)


def read(path: Path) -> tuple[dict[str, Any], dict[str, Progress]]:
    """The file's heading, and each check's progress."""

    def timings(stored: list[dict[str, Any]]) -> list[Timing]:
        return [Timing(**timing) for timing in stored]

    def outcome(stored: dict[str, Any]) -> Outcome:
        findings = [Finding(**finding) for finding in stored["findings"]]
        return Outcome(findings, timings(stored["timings"]), stored["skipped"])

    try:
        document = json.loads(path.read_bytes())
        return document, {
            name: Progress(
                one["names"],
                {part: outcome(stored) for part, stored in one["done"].items()},
                timings(one["summary"]),
                one.get("conclusions", []),
            )
            for name, one in document["checks"].items()
        }
    except (ValueError, LookupError, TypeError, AttributeError):
        raise onnxweave.InvalidInput(f"{path} is not a results file of the GPU check") from None


def default_path(target: Target) -> Path:
    name = re.sub(r"[^a-z0-9]+", "-", target.gpu.name.lower()).strip("-")
    return CHECKOUT / "benchmarks" / "results" / f"gpu-{name}.json"


def code_digest() -> str:
    """Of sources only, since a library that is built again need not have the same bytes."""
    folders = ("fusion/runtime", "fusion/emulator", "benchmarks", "models", "tests")
    digest = hashlib.sha256()
    for root in (Path(onnxweave.__file__).parent, *(CHECKOUT / folder for folder in folders)):
        for path in sorted(path for path in root.rglob("*") if path.suffix in _SOURCES):
            digest.update(bytes(path.relative_to(root)) + b"\0" + path.read_bytes())
    return digest.hexdigest()


def _heading(target: Target) -> dict[str, Any]:
    """All that must be the same for a run to go on."""
    found = [p for p in metadata.distributions() if _PACKAGES.fullmatch(str(p.name))]
    versions = {package.name: package.version for package in reversed(found)}  # The first wins.
    return {
        "version": RESULTS_VERSION,
        "gpu": asdict(target.gpu),
        "times": f"measured on {target.gpu.name}" if target.is_hardware else "none: not a GPU",
        "code": code_digest(),
        "versions": {"python": platform.python_version(), **dict(sorted(versions.items()))},
    }
