"""Finds inputs that a model runs on, where its graph does not tell them.

The model runs on the inputs that were chosen. If a node fails, the inputs that it depends on are
changed one at a time, and the search goes on from whichever change gets furthest.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import onnx
import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes
from onnxweave.analysis.host_values import LONGEST
from onnxweave.analysis.opaque_shapes import schema_of
from onnxweave.model.choose_inputs import Chooser, Findings
from onnxweave.model.decoder import Axis
from onnxweave.model.input_arrays import Input
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.value_limits import can_run
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.verification.input_changes import MOST_INPUTS, changes, sources, unasked_axes
from onnxweave.verification.pieces import is_large
from onnxweave.verification.runner import RunFailed, Runner, TooLong, with_unrunnable_marked
from onnxweave.verification.samples import typical_sample
from onnxweave.verification.substitutes import can_substitute, front_of
from onnxweave.wording import option

_MOST_RUNS, _MOST_SECONDS = 400, 120
# Neither an input nor another tensor is made larger than this, unless one already is.
_MOST_IN_INPUT, _MOST_ELEMENTS = 1 << 22, 1 << 25
_FAILED_NODE = re.compile(r"node\. Name:'(.*?)' Status Message: ")


@dataclass(frozen=True)
class _Attempt:
    findings: Findings
    inputs: Inputs
    error: RunFailed | None
    node: ir.Node | None = None  # That failed.

    @property
    def complaint(self) -> str:
        """Of the innermost node."""
        return _FAILED_NODE.split(str(self.error))[-1]


def runnable_inputs(model: ir.Model, options: Options, workspace: Workspace) -> Inputs:
    """If nothing runs, they are the first that were chosen, with the `refusal`."""
    first = (chooser := Chooser(model.graph, options)).choose(Findings())
    proto = workspace.serialize(model)
    is_settled = first.decoder and is_large(proto)  # A run is dear, and its steps are well known.
    if first.obstacle or is_settled or not can_run(model.graph, first.shapes):
        return first
    nodes = {str(node.name): node for node in all_nodes(model.graph)}
    runner = Runner(proto, workspace)

    def attempt(findings: Findings, inputs: Inputs) -> _Attempt:
        try:
            runner.run(typical_sample(inputs), runner.first_limit)
        except RunFailed as error:
            return _Attempt(findings, inputs, error, _failed_node(error, nodes))
        return _Attempt(findings, inputs, None)

    start = attempt(Findings(), first)
    if start.error and not (start.node or isinstance(start.error, TooLong)):
        marked = with_unrunnable_marked(proto, workspace)
        runner = Runner(marked if can_substitute(marked) else front_of(marked), workspace)
        start = attempt(Findings(), first)
    if not start.error:
        return first
    last = _search(start, chooser, attempt, [*nodes.values()])
    if last.error:
        return replace(first, refusal=refusal(last.inputs, last.error, last.node))
    changed: list[str | Axis] = [*last.findings.values, *last.findings.sizes]
    for key in changed[::-1] if 1 < len(changed) <= 2 * MOST_INPUTS else ():
        inputs = chooser.choose(findings := _without(last.findings, key))  # Was it needed?
        if _is_modest(inputs, first) and not (leaner := attempt(findings, inputs)).error:
            last = leaner
    return last.inputs


def _search(
    start: _Attempt,
    chooser: Chooser,
    attempt: Callable[[Findings, Inputs], _Attempt],
    nodes: Sequence[ir.Node],
) -> _Attempt:
    """The first that runs, or else the one that got furthest."""
    places = {node: place for place, node in enumerate(nodes)}
    queue: list[tuple[int, int, Iterator[Findings]]] = []
    seen, tried, end = set[object](), {_key(start.inputs)}, time.monotonic() + _MOST_SECONDS
    furthest = last = start
    while last.error and len(tried) < _MOST_RUNS and time.monotonic() < end:
        if last.node and (sign := (last.node, re.sub(r"-?\d+", "", last.complaint))) not in seen:
            seen.add(sign)
            further = changes(last.findings, last.inputs, last.node, last.complaint)
            heapq.heappush(queue, (-places[last.node], len(seen), further))
            furthest = last if places[last.node] > places[furthest.node or last.node] else furthest
        if not queue or isinstance(last.error, TooLong):
            break
        if (findings := next(queue[0][-1], None)) is None:
            heapq.heappop(queue)
        elif _key(inputs := chooser.choose(findings)) not in tried:
            tried.add(_key(inputs))
            last = attempt(findings, inputs) if _is_modest(inputs, start.inputs) else last
    return furthest if last.error else last


def _without(findings: Findings, key: str | Axis) -> Findings:
    values = {name: array for name, array in findings.values.items() if name != key}
    sizes = {axis: size for axis, size in findings.sizes.items() if axis != key}
    return replace(findings, values=values, sizes=sizes)


def too_long(where: str, error: TooLong) -> str:
    return (
        f"a Loop did not end {where}: {error}. Give inputs that end it sooner with"
        f" {option('inputs')}, or smaller sizes with {option('dim')} or {option('shape')}."
        " If it needs that long, set ONNXWEAVE_LOOP_SECONDS"
    )


def _failed_node(error: RunFailed, nodes: Mapping[str, ir.Node]) -> ir.Node | None:
    """The innermost. ORT spells out some operators, in nodes whose names are not the model's."""

    def is_spelled_out(node: ir.Node) -> bool:
        schema: Any = schema_of(node.op_type, node.domain, onnx.defs.onnx_opset_version())
        return bool(schema and (schema.has_function or schema.has_context_dependent_function))

    names = _FAILED_NODE.findall(str(error))
    named = (nodes[name] for name in reversed(names) if name in nodes)
    others = filter(is_spelled_out, reversed([*nodes.values()] if names else []))
    return next(itertools.chain(named, others), None)


def _key(inputs: Inputs) -> object:
    arrays = {**inputs.found, **inputs.fits[0].values}
    values = frozenset(
        (name, repr(array.ravel()[:LONGEST].tolist())) for name, array in arrays.items()
    )
    return *inputs.shapes.values(), values, inputs.decoder is None


def _is_modest(inputs: Inputs, first: Inputs) -> bool:
    new, old = (each.fitter.peak(each.fits[0]) for each in (inputs, first))
    return new <= max(old, _MOST_ELEMENTS) and all(
        math.prod(shape) <= max(math.prod(first.shapes[name]), _MOST_IN_INPUT)
        for name, shape in inputs.shapes.items()
    )


def refusal(inputs: Inputs, error: RunFailed, node: ir.Node | None = None) -> str:
    """With the flags that give the inputs on which the failed `node` depends."""
    is_given = set(inputs.given) == set(inputs.shapes)
    if isinstance(error, TooLong):
        return too_long(f"on {'the given' if is_given else 'generated'} inputs", error)
    if is_given:
        return f"the model does not run on the given inputs: {error}"
    ungiven = [fed for fed in inputs.fed if fed.name not in inputs.given]
    culprits = (sources(node, inputs)[1] if node else ungiven)[:MOST_INPUTS]
    if not culprits:
        return f"the model does not run on {'the given' if inputs.given else 'any'} inputs: {error}"
    shapes = ", ".join(f"{fed.name} {list(inputs.shapes[fed.name])}" for fed in culprits)
    return (
        f"the model does not run on generated inputs ({shapes}). {_advice(culprits, inputs)}."
        f" ONNX Runtime said: {error}"
    )


def _advice(culprits: Sequence[Input], inputs: Inputs) -> str:
    names = list(inputs.given)
    for fed in culprits:
        names += (f"{fed.name}.{n}" for n in range(2)) if fed.lists else [fed.name]
    arrays = ", ".join(f"{n}=..." if n.isidentifier() else f"**{{{n!r}: ...}}" for n in names)
    samples = option("inputs", "inputs.npz")
    advice = f'Add {samples}, with real ones from numpy.savez("inputs.npz", {arrays})'
    open_axes = unasked_axes(culprits, inputs)
    given = {
        fed.name: [a for a in fed.dynamic_axes if (fed.name, a) not in open_axes]
        for fed in culprits
    }
    if flags := _flags(culprits, given, lambda name, axis: str(inputs.shapes[name][axis]), inputs):
        return f"It may not take the sizes that you gave, {flags}. {advice}, if it does"
    lengths = {
        fed.name: [a for a in fed.dynamic_axes if not fed.is_batch(a) or len(open_axes) == 1]
        for fed in culprits
        if not fed.lists
    }
    if flags := _flags(culprits, lengths, lambda *_: "N", inputs):
        advice += f". Or, if a size is at fault, add {flags}, with sizes that it takes"
    return advice


def _flags(
    fed: Sequence[Input],
    axes: Mapping[str, Sequence[int]],
    size: Callable[[str, int], str],
    inputs: Inputs,
) -> str:
    """Those that give these axes their `size`."""
    flags: list[str] = []
    for each, chosen in ((each, axes[each.name]) for each in fed if axes.get(each.name)):
        if all(map(each.shared_label, chosen)):
            flags += (option("dim", f"{each.labels[a]}={size(each.name, a)}") for a in chosen)
            continue
        own = enumerate(inputs.shapes[each.name])
        shape = "x".join(size(each.name, a) if a in chosen else str(n) for a, n in own)
        flags.append(
            option(
                "shape", f"{each.name}={shape if each.has_rank or 'N' not in shape else 'SIZES'}"
            )
        )
    return " ".join(dict.fromkeys(flags))
