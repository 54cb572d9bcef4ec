"""Finds inputs that a model runs on, where its graph does not tell them.

The model runs on the inputs that were chosen. If a node fails, the inputs that it depends on are
changed one at a time, and the search goes on from whichever change gets furthest.
"""

from __future__ import annotations

import heapq
import itertools
import math
import re
import shlex
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes, subgraphs
from onnxweave.analysis.host_values import LONGEST
from onnxweave.analysis.opaque_shapes import schema_of
from onnxweave.model.choose_inputs import Chooser, Findings
from onnxweave.model.decoder import Axis
from onnxweave.model.input_arrays import Input
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.settings import numbers_in
from onnxweave.model.value_limits import can_run
from onnxweave.model.workspace import Workspace
from onnxweave.options import Options
from onnxweave.verification.pieces import is_large
from onnxweave.verification.runner import RunFailed, Runner, TooLong, with_unrunnable_marked
from onnxweave.verification.samples import typical_sample
from onnxweave.verification.substitutes import can_substitute, front_of

_MOST_RUNS, _MOST_SECONDS = 400, 120
_MOST_ELEMENTS = 1 << 25  # No tensor is made larger than this, unless one already is.
_MOST_INPUTS, _MOST_NUMBERS = 8, 8
_MOST_RANK = 5
_TINY = 8
_USUAL_SIZES = (256, 512, 224, 64, 32, 1024, 16, 8, 4, 3, 2, 1, 384, 640, 2048, 4096, 16000)
_FAILED_NODE = re.compile(r"node\. Name:'(.*?)' Status Message: ")
_NUMBER = re.compile(r"(?<![\w./])\d{1,7}(?![\w/]|\.\d)")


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
    places = {node: place for place, node in enumerate(nodes.values())}
    queue: list[tuple[int, int, _Attempt, Iterator[Findings]]] = []
    seen, tried, end = set[object](), {_key(first)}, time.monotonic() + _MOST_SECONDS
    furthest = last = start
    while len(tried) < _MOST_RUNS and time.monotonic() < end:
        if last.node and (sign := (last.node, re.sub(r"-?\d+", "", last.complaint))) not in seen:
            seen.add(sign)
            heapq.heappush(queue, (-places[last.node], len(seen), last, _changes(last)))
            furthest = last if places[last.node] > places[furthest.node or last.node] else furthest
        if not queue or isinstance(last.error, TooLong):
            break
        if (findings := next(queue[0][-1], None)) is None:
            heapq.heappop(queue)
        elif _key(inputs := chooser.choose(findings)) not in tried and _is_modest(inputs, first):
            tried.add(_key(inputs))
            if not (last := attempt(findings, inputs)).error:
                return inputs
    return replace(
        first, refusal=refusal(furthest.inputs, furthest.error or start.error, furthest.node)
    )


def too_long(where: str, error: TooLong) -> str:
    return (
        f"a Loop did not end {where}: {error}. Give inputs that end it sooner with --inputs, or"
        " smaller sizes with --dim or --shape. If it needs that long, set ONNXWEAVE_LOOP_SECONDS"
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
    return new <= max(old, _MOST_ELEMENTS)


def _changes(failed: _Attempt) -> Iterator[Findings]:
    """The likeliest first. Those of values and those of sizes take turns."""
    findings, inputs = failed.findings, failed.inputs
    assert failed.node
    by_value, by_size = _sources(failed.node, inputs)
    yield replace(findings, body_of=failed.node.name)
    numbers = _numbers(failed)
    values = (
        replace(findings, values={**findings.values, **change})
        for change in _other_values(by_value, inputs, numbers)
    )
    sizes = (
        replace(findings, sizes={**findings.sizes, **change})
        for change in _other_sizes(by_size, inputs, numbers)
    )
    ranks = (
        replace(findings, ranks={**findings.ranks, fed.name: rank}, sizes={}, values={})
        for rank in (1, 3, 4, 2, 0, _MOST_RANK)
        for fed in by_size
        if not fed.has_rank and rank >= fed.lists
    )
    for turn in itertools.zip_longest(ranks, values, sizes):
        yield from filter(None, turn)
    yield Findings(is_decoder=False)


def _sources(node: ir.Node, inputs: Inputs) -> tuple[list[Input], list[Input]]:
    """The inputs whose values it depends on, and all that it depends on. The nearest come first."""
    root = inputs.fed[0].value.graph if inputs.fed else None
    owners = {body: each for each in all_nodes(root or node.graph) for body in subgraphs(each)}  # type: ignore[arg-type]
    reached = {(node, True): None}
    order, values = [*reached], dict[tuple[ir.Value, bool], None]()
    for each, by_value in order:
        by_value = by_value and each.op_type not in ("Shape", "Size")
        read = [*filter(None, each.inputs), *(v for b in subgraphs(each) for v in b.outputs)]
        read += filter(None, owners[each.graph].inputs) if each.graph in owners else ()
        for value in read:
            values[value, by_value] = None
            if (maker := value.producer()) and (maker, by_value) not in reached:
                reached[maker, by_value] = None
                order.append((maker, by_value))
    fed = {each.value: each for each in inputs.fed if each.name not in inputs.given}
    found = [(fed[value], by_value) for value, by_value in values if value in fed]
    return [each for each, by_value in found if by_value], [*dict.fromkeys(e for e, _ in found)]


def _numbers(failed: _Attempt) -> list[int]:
    """Those in ORT's complaint, and the constants at the node and just before it."""
    assert failed.node
    near = [failed.node]
    for node in itertools.islice(near, _MOST_NUMBERS):
        near += filter(None, (value.producer() for value in node.inputs if value))
    weights = (ir.convenience.get_const_tensor(value) for value in failed.node.inputs if value)
    found = [
        *map(int, _NUMBER.findall(failed.complaint)),
        *(size for tensor in weights if tensor is not None for size in tensor.shape.numpy()),
        *(int(number) for node in near for number in numbers_in(node) if abs(number) < 1e7),
    ]
    return [*dict.fromkeys(number for number in found if number > 0)][:_MOST_NUMBERS]


def _other_values(
    sources: Sequence[Input], inputs: Inputs, numbers: Sequence[int]
) -> Iterator[Mapping[str, NDArray[Any]]]:
    def is_data(fed: Input) -> bool:
        return fed.dtype.is_floating_point() and math.prod(inputs.shapes[fed.name]) > LONGEST

    taken = inputs.decoder.contents if inputs.decoder else {}
    chosen = sorted((fed for fed in sources if fed.name not in taken), key=is_data)[:_MOST_INPUTS]
    fills = [
        [{fed.name: array} for array in _fills(fed, inputs.shapes[fed.name], numbers)]
        for fed in chosen
    ]
    for turn in itertools.zip_longest(*fills):
        yield from (changes := [*filter(None, turn)])
        yield {name: array for change in changes for name, array in change.items()}


def _fills(fed: Input, shape: tuple[int, ...], numbers: Sequence[int]) -> Iterator[NDArray[Any]]:
    """Those that leave most variety come first."""
    rng, count = np.random.default_rng(0), math.prod(shape)
    kinds: Iterable[Any]
    if fed.dtype == ir.DataType.STRING:
        kinds = ["1", "a b"]
    elif fed.dtype.is_floating_point():
        kinds = [rng.uniform(0.1, 0.9, count), 1, 0, *[2, -1] * (count <= LONGEST)]
    else:
        kinds = [rng.integers(0, 2, count), 1, 0, np.arange(count), 2, -1]
    if count <= LONGEST and fed.dtype not in (ir.DataType.STRING, ir.DataType.BOOL):
        kinds = [*kinds, *(numbers if count == 1 else (n for n in numbers if n <= LONGEST))]
    return (np.resize(kind, shape).astype(fed.dtype.numpy()) for kind in kinds)


def _other_sizes(
    sources: Sequence[Input], inputs: Inputs, numbers: Sequence[int]
) -> Iterator[Mapping[Axis, int]]:
    """Lengths of one size change together, and then alone. A batch changes last."""
    sizes = {axis: inputs.shapes[axis[0]][axis[1]] for axis in _unasked(sources, inputs)}
    batches = [(fed.name, a) for fed in sources for a in fed.dynamic_axes if fed.is_batch(a)]
    lengths = {axis: size for axis, size in sizes.items() if axis not in batches}
    alike = [[a for a in lengths if sizes[a] == n] for n in sorted({*lengths.values()})]
    groups = [*alike, *([axis] for axis in [*lengths][:_MOST_INPUTS] if [axis] not in alike)]
    if batches:  # That of a recurrent state comes second.
        batch = inputs.shapes[batches[0][0]][batches[0][1]]
        states = [(name, a) for name, a in lengths if a == 1 and len(inputs.shapes[name]) == 3]
        yield dict.fromkeys((axis for axis in states if (axis[0], 0) not in batches), batch)

    def candidates(old: int) -> list[int]:
        """A size that is off by some factor may come from one that is off by that, or its root."""
        ratios = [a / b for a, b in itertools.permutations(numbers, 2)]
        scaled = (old * ratio**power for power in (1, 0.5) for ratio in ratios)
        whole = [round(size) for size in scaled if size >= 1 and abs(size - round(size)) < 1e-9]
        pairs = itertools.zip_longest([*numbers, *whole], _USUAL_SIZES)
        found = dict.fromkeys(size for pair in pairs for size in pair if size and size != old)
        return sorted(found, key=lambda size: size <= _TINY < old)  # Those fit most things.

    lists = [[dict.fromkeys(group, n) for n in candidates(sizes[group[0]])] for group in groups]
    for turn in itertools.zip_longest(*lists):
        yield from filter(None, turn)
    if open_batches := [axis for axis in batches if axis in sizes]:
        yield from (dict.fromkeys(open_batches, size) for size in (*numbers, 2, _TINY))


def _unasked(sources: Iterable[Input], inputs: Inputs) -> list[Axis]:
    axes = ((fed.name, axis) for fed in sources for axis in fed.dynamic_axes)
    return [axis for axis in axes if axis not in inputs.asked]


def refusal(inputs: Inputs, error: RunFailed, node: ir.Node | None = None) -> str:
    """With the flags that give the inputs on which the failed `node` depends."""
    is_given = set(inputs.given) == set(inputs.shapes)
    if isinstance(error, TooLong):
        return too_long(f"on {'the given' if is_given else 'generated'} inputs", error)
    if is_given:
        return f"the model does not run on the given inputs: {error}"
    ungiven = [fed for fed in inputs.fed if fed.name not in inputs.given]
    sources = (_sources(node, inputs)[1] if node else ungiven)[:_MOST_INPUTS]
    if not sources:
        return f"the model does not run on {'the given' if inputs.given else 'any'} inputs: {error}"
    shapes = ", ".join(f"{fed.name} {list(inputs.shapes[fed.name])}" for fed in sources)
    names = [*inputs.given, *(fed.name for fed in sources)]
    arrays = ", ".join(f"{n}=..." if n.isidentifier() else f"**{{{n!r}: ...}}" for n in names)
    advice = f'Add --inputs inputs.npz, with real ones from numpy.savez("inputs.npz", {arrays})'
    if flags := dict.fromkeys(flag for fed in sources for flag in _flags(fed, inputs)):
        advice += f", or add {' '.join(flags)}, with a size that it takes for each N"
    elif any(fed.dynamic_axes for fed in sources):
        advice += ", or give other sizes with --dim or --shape"
    return (
        f"the model does not run on generated inputs ({shapes}). {advice}."
        f" ONNX Runtime said: {error}"
    )


def _flags(fed: Input, inputs: Inputs) -> list[str]:
    """Those that give its open sizes."""
    axes = [axis for _, axis in _unasked([fed], inputs)]
    if all(map(fed.shared_label, axes)):
        return [f"--dim {shlex.quote(f'{fed.labels[axis]}=N')}" for axis in axes]
    shape = ("N" if a in axes else str(size) for a, size in enumerate(inputs.shapes[fed.name]))
    return [f"--shape {shlex.quote(fed.name + '=' + 'x'.join(shape))}"]
