"""The job for a model's folder: each of its graphs in turn, with the options that concern it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import onnx_ir as ir

from onnxweave.model.check import check_folder, naming_graph
from onnxweave.model.folder import FusedFolder, ModelFolder
from onnxweave.model.given import shared_out
from onnxweave.model.sample_file import read_samples, write_samples
from onnxweave.model.workspace import temporary_workspace
from onnxweave.options import Options
from onnxweave.progress import OnProgress, Progress
from onnxweave.report.schema import Folder, Report

Optimize = Callable[[Path, Path, Options, OnProgress], Report]


def optimize_folder(
    source: ModelFolder,
    output: Path,
    options: Options,
    others: list[Path],
    progress: OnProgress,
    optimize: Optimize,
) -> Report:
    """The first graph's report, which holds those of the rest."""
    inputs = check_folder(source, options)  # Faults show before any work.
    result, reports, count = FusedFolder(source, output), list[Report](), len(source.graphs)
    with result.replacing(others) as folder, temporary_workspace() as workspace:
        shares = _shares(options, source, inputs, workspace.folder) if count > 1 else [options]
        result.fill(folder)
        for number, (name, share) in enumerate(zip(result.graphs, shares, strict=True)):
            listener = progress and partial(_as_part, progress, number, count)
            with naming_graph(source, source.path / name), result.placing(folder, name) as place:
                report = optimize(source.path / name, place, share, listener)
            reports.append({**report, "model": str(name)})
    first, *rest = reports
    left, is_genai = [*map(str, result.left)], source.config is not None
    return {**first, "folder": Folder(reports=rest, left=left, is_for_genai=is_genai)}


def _shares(
    options: Options, source: ModelFolder, inputs: Sequence[Sequence[ir.Value]], scratch: Path
) -> list[Options]:
    samples, shares = read_samples(options.inputs), list[Options]()
    for graph, (share, own) in zip(
        source.graphs, shared_out(inputs, options, samples), strict=True
    ):
        file = scratch / f"{len(shares)}.npz"
        if own:
            write_samples(file, {name: samples[name].values for name in own})
        dump = options.dump and Path(options.dump, graph.relative_to(source.path))
        shares.append(replace(share, inputs=file if own else None, dump=dump))
    return shares


def _as_part(progress: Callable[[Progress], None], number: int, count: int, now: Progress) -> None:
    progress(replace(now, fraction=(number + now.fraction) / count))
