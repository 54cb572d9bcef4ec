"""The options of an optimisation, and how users spell them."""

from __future__ import annotations

import itertools
import math
import operator
import os
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, fields
from numbers import Real
from typing import Any, TypeVar

from onnxweave.cost.gpus import DEFAULT_TARGETS, Target, target_named, target_of
from onnxweave.cuda.driver import usable_gpu
from onnxweave.cuda.targets import (
    ARCHITECTURES,
    DEFAULT_ARCHITECTURES,
    architectures_in,
    capability,
)
from onnxweave.errors import Error, InvalidInput

STRATEGIES = ("auto", "weave", "partition", "sequential", "split")
MATMUL_MODES = ("auto", "library", "own")
PRECISIONS = ("fp16",)
MOST_CASES = 16

_Value = TypeVar("_Value")


@dataclass(frozen=True)
class Options:
    """Checked options. The fields are the keywords of `optimize`, `analyze` and `verify`."""

    dims: Mapping[str, int | Sequence[int]] = field(default_factory=dict)
    shapes: Mapping[str, Sequence[int]] = field(default_factory=dict)
    static: bool = False
    inputs: str | os.PathLike[str] | None = None
    arch: Sequence[str] = ()
    strategy: str = "auto"
    matmul: str = "auto"
    tf32: bool = True  # Whether our kernels have a TF32 form, for sessions that allow it.
    tune_seconds: float = 120
    tuning_db: str | os.PathLike[str] | None = None
    preemptible: bool = False
    target: str | None = None
    dump: str | os.PathLike[str] | None = None
    precision: str | None = None
    file_name: Sequence[str] = ()  # The graphs to take from a folder.
    early_launch: bool | None = None  # For experiments: it overrules what a GPU has measured.

    def __post_init__(self) -> None:
        with _about("dim"):
            dims = {name: _sizes(name, size) for name, size in (self.dims or {}).items()}
        with _about("shape"):
            shapes = {name: _shape(name, shape) for name, shape in (self.shapes or {}).items()}
        lists = [self.arch] if isinstance(self.arch, str | Real) else self.arch or ()
        with _about("arch"):
            arch = [name for text in lists for name in architectures_in(text)]
        object.__setattr__(self, "dims", dims)
        object.__setattr__(self, "shapes", shapes)
        object.__setattr__(self, "arch", tuple(dict.fromkeys(arch)))
        names = self.file_name or ()
        names = [names] if isinstance(names, str | os.PathLike) else names
        object.__setattr__(self, "file_name", tuple(map(os.fspath, names)))
        if self.target is not None:
            with _about("target"):
                object.__setattr__(self, "target", target_named(self.target).name)
        if self.static and len(self.dims_by_case) > 1:
            raise InvalidInput(
                "only one size of each dimension can be frozen, but several are given",
                field="static",
            )
        _check_choice("strategy", self.strategy, STRATEGIES)
        _check_choice("matmul", self.matmul, MATMUL_MODES)
        if self.precision is not None:
            object.__setattr__(self, "precision", str(self.precision).strip().lower())
            _check_choice("precision", str(self.precision), PRECISIONS)
        if not (isinstance(self.tune_seconds, Real) and 0 <= self.tune_seconds < math.inf):
            raise InvalidInput(
                f"tune_seconds must be a number, 0 or more, not {self.tune_seconds!r}",
                field="tune_seconds",
            )
        object.__setattr__(self, "tune_seconds", float(self.tune_seconds))

    @property
    def dims_by_case(self) -> list[dict[str, int]]:
        """Lists go together by position, and one that is shorter repeats its last size."""
        lists = {name: [n] if isinstance(n, int) else n for name, n in self.dims.items()}
        return [
            {name: sizes[min(place, len(sizes) - 1)] for name, sizes in lists.items()}
            for place in range(max(map(len, lists.values()), default=1))
        ]

    @property
    def targets(self) -> tuple[Target, ...]:
        """The GPUs that the plan must be good on. Kernels are made for the first."""
        gpu, wanted = usable_gpu(), self.architectures
        local = (
            [target_of(gpu.arch, gpu.name, gpu.multiprocessors)]
            if gpu and gpu.arch in wanted
            else []
        )
        if not (self.target or self.arch or local):
            return DEFAULT_TARGETS
        first = [target_named(self.target)] if self.target else local
        others = sorted(set(wanted) - {target.arch for target in first}, key=capability)
        return (*first, *map(target_of, reversed(others)))

    @property
    def architectures(self) -> tuple[str, ...]:
        """Those that kernels are assembled for."""
        named = [target_named(self.target).arch] if self.target else []
        if given := tuple(dict.fromkeys([*named, *self.arch])):
            return given
        gpu = usable_gpu()
        return (gpu.arch,) if gpu and gpu.arch in ARCHITECTURES else DEFAULT_ARCHITECTURES

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> Options:
        names = [field.name for field in fields(cls)]
        if unknown := sorted(set(keywords) - set(names)):
            raise InvalidInput(f"unknown option {unknown[0]!r}: the options are {', '.join(names)}")
        return cls(**keywords)

    @classmethod
    def from_text(
        cls, *, dim: Iterable[str] = (), shape: Iterable[str] = (), **others: Any
    ) -> Options:
        """Options from `NAME=N` and `INPUT=1x128` settings, and any of the other fields."""
        return cls(
            dims=_settings(dim, "dim", "NAME=N, as in batch_size=1 or length=1,128", _parse_sizes),
            shapes=_settings(shape, "shape", "INPUT=SIZES, as in input_ids=1x128", _parse_shape),
            **others,
        )


@contextmanager
def _about(option: str) -> Iterator[None]:
    try:
        yield
    except Error as error:
        error.field = option
        raise


def _check_choice(option: str, value: str, choices: Sequence[str]) -> None:
    if value not in choices:
        raise InvalidInput(
            f"unknown {option} {value!r}: choose one of {', '.join(choices)}", field=option
        )


def _size(name: str, size: int) -> int:
    try:
        whole = operator.index(size)
    except TypeError:
        whole = -1
    if not 0 <= whole < 2**63:
        raise InvalidInput(f"a size of {name!r} must be a whole number, 0 or more, not {size!r}")
    return whole


def _sizes(name: str, given: Any) -> int | tuple[int, ...]:
    if (
        isinstance(given, str | bytes)
        or not isinstance(given, Iterable)
        or getattr(given, "ndim", 1) == 0
    ):
        return _size(name, given)
    sizes = tuple(_size(name, size) for size in itertools.islice(given, MOST_CASES + 1))
    if not 0 < len(sizes) <= MOST_CASES:
        raise InvalidInput(f"dimension {name!r} must have from 1 to {MOST_CASES} typical sizes")
    return sizes if len(sizes) > 1 else sizes[0]


def _parse_sizes(text: str) -> int | tuple[int, ...]:
    first, *others = re.split(r"\s*,\s*", text.strip("()[] ").rstrip(", "))
    if any(re.match(r"0\d", other) for other in others):
        raise ValueError  # 1,024 is no list of 1 and 24.
    return tuple(map(int, (first, *others))) if others else int(first)


def _shape(name: str, shape: Sequence[int]) -> tuple[int, ...]:
    if isinstance(shape, str) or not isinstance(shape, Iterable):
        raise InvalidInput(f"the shape of {name!r} must be a sequence of sizes, not {shape!r}")
    return tuple(_size(name, size) for size in shape)


def _parse_shape(text: str) -> tuple[int, ...]:
    sizes = text.strip("()[] ").rstrip(",")
    parts = re.split(r"\s*[xX*,\N{MULTIPLICATION SIGN}]\s*|\s+", sizes) if sizes else []
    return tuple(map(int, parts))


def _settings(
    texts: Iterable[str], option: str, form: str, parse: Callable[[str], _Value]
) -> dict[str, _Value]:
    settings: dict[str, _Value] = {}
    for text in texts:
        malformed = InvalidInput(f"{option} {text!r} is not of the form {form}", field=option)
        name, _, spelled = text.rpartition("=")  # The name may itself hold a "=".
        if not (name := name.strip()):
            raise malformed
        try:
            value = parse(unicodedata.normalize("NFKC", spelled).strip())
        except ValueError:
            raise malformed from None
        if settings.setdefault(name, value) != value:
            raise InvalidInput(
                f"{option} {name!r} is given twice, with different values", field=option
            )
    return settings
