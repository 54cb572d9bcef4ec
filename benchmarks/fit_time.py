"""Fits the libraries' model of time: python -m benchmarks.fit_time FOLDER

FOLDER holds bf16 timings of NVIDIA's aiconfigurator project, in two files:
gemm.csv (gpu, m, n, k, microseconds) and attention.csv (gpu, batch, heads, kv_heads, head_size,
queries, keys, microseconds). It prints the errors on sizes that a fit has not seen, and the
constants for cost/fitted.py.
"""

from __future__ import annotations

import argparse
import csv
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Any

import numpy as np
from scipy.optimize import least_squares

from onnxweave.cost.gpus import Target, target_named
from onnxweave.cost.libraries import attention_bytes, product_bytes
from onnxweave.cost.tiling import (
    Fit,
    Memory,
    VectorFit,
    Ways,
    attention_ways,
    product_ways,
    tiled_time,
    vector_time,
)
from onnxweave.cost.work import Unit

FOLDS = 4
_SCATTER = 0.06  # Errors beyond this count less: the libraries sometimes pick a poor kernel.
_SMALL_WEIGHTS = 4 << 20

# The first guess, the least and the most. None can exceed the data sheet.
_TILED = (
    Fit(2.5, 0.3, 1.8, 150, 30, 1, 50, 15, 0.8, 0.85, 0.8, 0.7),
    Fit(1, 0.01, 0.1, 20, 1, 0.05, 5, 2, 0.2, 0.4, 0.2, 0.01),
    Fit(20, 5, 10, 4000, 2000, 16, 128, 64, 1, 1, 1, 1),
)
_COUNT = len(astuple(_TILED[0]))
_VECTOR = (
    VectorFit(2, 0.3, 30, 1, 0.85, 0.6),
    VectorFit(1, 0.01, 1, 0.01, 0.4, 0.1),
    VectorFit(5, 3, 300, 10, 1, 1),
)


@dataclass(frozen=True)
class Timings:
    """Of one library on one GPU."""

    sizes: Any  # A row for each timing.
    microseconds: Any
    predict: Callable[[Any, Any], Any]  # From the constants, and the numbers of some rows.
    ranges: Any  # For each constant: the first guess, the least and the most.

    def fit(self, rows: Any) -> Any:
        def residuals(logarithms: Any) -> Any:
            return np.log(self.predict(np.exp(logarithms), rows) / self.microseconds[rows])

        first, *bounds = np.log(self.ranges)
        found = least_squares(
            residuals, first, bounds=bounds, loss="soft_l1", f_scale=_SCATTER, max_nfev=30
        )
        return np.array([float(f"{constant:.3g}") for constant in np.exp(found.x)])

    def held_out_errors(self, axes: Sequence[int]) -> Any:
        """For each row, from a fit that saw no row with its size on some one of `axes`."""
        errors = np.full(len(self.sizes), np.nan)
        ranks = [np.unique(self.sizes[:, axis], return_inverse=True)[1] for axis in axes]
        for fold in range(FOLDS):
            is_held = np.any([(rank + n) % FOLDS == fold for n, rank in enumerate(ranks)], axis=0)
            constants, held = self.fit(np.flatnonzero(~is_held)), np.flatnonzero(is_held)
            errors[held] = abs(self.predict(constants, held) / self.microseconds[held] - 1)
        return errors


def products(rows: Any, gpu: Target) -> Timings:
    sizes = rows[:, :-1].astype(int)
    ways = _stacked([product_ways(1, m, n, k, Unit.HALF, gpu) for m, n, k in sizes.tolist()])
    memory = _memory([product_bytes(1, m, n, k, Unit.HALF) for m, n, k in sizes.tolist()], gpu)

    def predict(constants: Any, chosen: Any) -> Any:
        own, (m, _, k) = Memory(*memory[:, chosen]), sizes[chosen].T
        tiled = tiled_time(Ways(*ways[:, chosen]), own, Fit(*constants[:_COUNT]), gpu)
        vector = vector_time(k, own, VectorFit(*constants[_COUNT:]), gpu)
        return np.where(m == 1, np.minimum(tiled, vector), tiled)

    ranges = [astuple(a) + astuple(b) for a, b in zip(_TILED, _VECTOR, strict=True)]
    return Timings(sizes, rows[:, -1], predict, ranges)


def attention(rows: Any, gpu: Target) -> Timings:
    """Every row is causal."""
    sizes = rows[:, :-1].astype(int)
    ways = _stacked(
        [
            attention_ways(batch * kv, heads // kv * queries, size, keys, queries, Unit.HALF, gpu)
            for batch, heads, kv, size, queries, keys in sizes.tolist()
        ]
    )
    memory = _memory([attention_bytes(*row, Unit.HALF) for row in sizes.tolist()], gpu)  # type: ignore[call-arg]

    def predict(constants: Any, chosen: Any) -> Any:
        return tiled_time(Ways(*ways[:, chosen]), Memory(*memory[:, chosen]), Fit(*constants), gpu)

    return Timings(sizes, rows[:, -1], predict, [astuple(fit) for fit in _TILED])


def read(path: Path) -> dict[Target, Any]:
    by_gpu = defaultdict(list)
    with path.open(newline="") as file:
        for name, *numbers in list(csv.reader(file))[1:]:
            by_gpu[target_named(name)].append(numbers)
    return {gpu: np.array(rows, float) for gpu, rows in by_gpu.items()}


def _stacked(ways: Sequence[Ways]) -> Any:
    return np.array(ways).transpose(1, 0, 2)


def _memory(sizes: Sequence[tuple[int, int]], gpu: Target) -> Any:
    """Each run is a model with just those weights."""
    return np.array([Memory.of(m, w, gpu.with_resident_weights(w)) for m, w in sizes]).T


def _cell(errors: Any) -> str:
    return "{:.1%} / {:.0%}".format(*np.percentile(errors, [50, 90]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    folder = parser.parse_args().folder
    layers, constants = read(folder / "attention.csv"), []
    print("Held-out errors, median / 90th percentile:")
    print("| GPU | Products | One row, weights up to 4 MB | Attention |")
    for gpu, rows in read(folder / "gemm.csv").items():
        product, layer = products(rows, gpu), attention(layers[gpu], gpu)
        errors, (m, n, k) = product.held_out_errors([0, 1, 2]), product.sizes.T
        cells = (
            errors,
            errors[(m == 1) & (2 * n * k <= _SMALL_WEIGHTS)],
            layer.held_out_errors([1, 5]),
        )
        print(f"| {gpu.name} | {' | '.join(map(_cell, cells))} |", flush=True)
        one, other = (t.fit(np.arange(len(t.sizes))).tolist() for t in (product, layer))
        fits = f"Fit{(*one[:_COUNT],)}, VectorFit{(*one[_COUNT:],)}, Fit{(*other,)}"
        constants.append(f'    "{gpu.name}": Fits({fits}),')
    print("FITS = {", *constants, "}", sep="\n")


if __name__ == "__main__":
    main()
