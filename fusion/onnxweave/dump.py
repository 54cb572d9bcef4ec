"""Each stage's result as a numbered text file, so that two stages or two jobs can be diffed."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx_ir as ir

from onnxweave.analysis.dependences import operator_name, subgraphs
from onnxweave.analysis.facts import Facts
from onnxweave.build.compiled import BuiltCall
from onnxweave.build.early import starts_early
from onnxweave.errors import InvalidInput
from onnxweave.planner.plan import Plan
from onnxweave.planner.policy import Rejections
from onnxweave.planner.regions import Site
from onnxweave.report.terminal import printable
from onnxweave.verification.records import Comparison

_HEADER = b"# onnxweave dump\n"


class Dump:
    """Without a folder it does nothing. An earlier dump there is replaced, and no other file."""

    def __init__(self, folder: str | os.PathLike[str] | None) -> None:
        self._folder, self._numbers = None if folder is None else Path(folder), itertools.count(1)
        if self._folder is None:
            return
        with self._naming_faults():
            self._folder.mkdir(parents=True, exist_ok=True)
            earlier = [
                p for p in self._folder.iterdir() if re.fullmatch(r"\d{2,}-[a-z-]+\.txt", p.name)
            ]
            if foreign := [path for path in earlier if not _is_dump(path)]:
                raise InvalidInput(f"{foreign[0]} is in the way of the dump: name another folder")
            for path in earlier:
                path.unlink()

    def graph(self, stage: str, graph: ir.Graph, facts: Facts | None = None) -> None:
        self._write(stage, _graph_lines(graph, facts))

    def plan(self, plan: Plan) -> None:
        self._write("plan", _plan_lines(plan))

    def build(self, calls: Iterable[BuiltCall]) -> None:
        self._write("build", _build_lines(calls))

    def checks(self, stage: str, checks: Iterable[Comparison]) -> None:
        lines = (
            f"{c['subject']}, {c['sample']}, {c['shapes']}: {c['problem'] or 'passed'}"
            for c in checks
        )
        self._write(stage, lines)

    def rejections(self, found: Rejections) -> None:
        self._write(
            "rejections",
            (f"{n}: {why}" for n, why in (*found.passes.items(), *found.nodes.items())),
        )

    def _write(self, stage: str, lines: Iterable[str]) -> None:
        if self._folder is not None:
            path = self._folder / f"{next(self._numbers):02}-{stage.replace(' ', '-')}.txt"
            with self._naming_faults():
                path.write_bytes(
                    _HEADER + "".join(f"{printable(line)}\n" for line in lines).encode()
                )

    @contextmanager
    def _naming_faults(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise InvalidInput(f"cannot write a dump to {self._folder}: {error.strerror}") from None


def _is_dump(path: Path) -> bool:
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEADER)) == _HEADER


def _names(items: Iterable[ir.Value | ir.Node | None]) -> str:
    return ", ".join(str(item.name) if item is not None else "_" for item in items)


def _graph_lines(graph: ir.Graph, facts: Facts | None) -> Iterator[str]:
    def typed(values: Iterable[ir.Value]) -> Iterator[str]:
        for value in values:
            if facts and (kind := facts.types.get(value)):
                place = " constant" * (value in facts.constant) + " on host" * (
                    value in facts.on_host
                )
                yield f"  {value.name}: {kind.dtype.name.lower()}{list(kind.shape)}{place}"

    yield f"inputs {_names(graph.inputs)}"
    yield from typed(graph.inputs)
    for node in graph:
        plain = (
            a
            for _, a in sorted(node.attributes.items())
            if a.type.name[:3] in ("INT", "FLO", "STR")
        )
        settings = "".join(f" {attribute.name}={attribute.value}" for attribute in plain)
        call = f"{operator_name(node)}({_names(node.inputs)})"
        yield f"{node.name}: {_names(node.outputs)} = {call}{settings}"
        yield from (f"    {line}" for body in subgraphs(node) for line in _graph_lines(body, facts))
        yield from typed(node.outputs)
    yield f"outputs {_names(graph.outputs)}"


def _plan_lines(plan: Plan) -> Iterator[str]:
    for call in plan.calls:
        yield f"{call.name}: {_names(call.outputs)} = call({_names(call.inputs)})"
        for branch in call.branches:
            yield f"  if {branch.condition}" if branch.condition != 1 else "  at any size"
            for step in branch.steps:
                if isinstance(step, Site):
                    yield from (f"    kernel: {_names(member)}" for member in step.members)
                else:
                    yield f"    ORT's {step.op_type}: {step.node.name}"
    yield from (f"{node.name}: {reason}" for node, reason in plan.skipped.items())


def _build_lines(calls: Iterable[BuiltCall]) -> Iterator[str]:
    """The generated part of each kernel. Its PTX is in the report."""
    first: dict[bytes, str] = {}
    for call in calls:
        yield f"{call.name}: the code of {first.setdefault(call.code.image, call.name)}"
        if call.prefetched_bytes:
            yield f"  prefetches {call.prefetched_bytes} bytes of the next launch's weights"
        if starts_early(call):
            yield "  starts early on sm_90 and later"
        every = (kernel for site in call.code.kernels for launch in site for kernel in launch)
        for kernel in every if first[call.code.image] == call.name else ():
            yield f"  {kernel.fused.entry}, {kernel.fused.strategy}, if {kernel.variant.condition}"
            for source in kernel.variant.sources:
                yield f"    {source.work}"
                text = source.text[source.text.rindex('extern "C"') :]
                yield from (f"    {line}" for line in text.splitlines())
