"""What to change in a model's inputs when one of its nodes fails on them."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave.analysis.dependences import all_nodes, subgraphs
from onnxweave.analysis.host_values import LONGEST
from onnxweave.model.choose_inputs import Findings
from onnxweave.model.decoder import Axis
from onnxweave.model.input_arrays import Input
from onnxweave.model.input_shapes import Inputs
from onnxweave.model.settings import numbers_in

MOST_INPUTS = 8
_MOST_NUMBERS = 8
_RANKS = (1, 3, 4, 2, 0, 5, 6, 7, 8)
_TINY = 8
_MOST_ELEMENTS = 1 << 24
_USUAL_SIZES = (256, 512, 224, 64, 32, 1024, 16, 8, 4, 3, 2, 1, 384, 640, 2048, 4096, 16000)
_NUMBER = re.compile(r"(?<![\w./])\d{1,7}(?![\w/]|\.\d)")
_LISTS = (ir.AttributeType.INTS, ir.AttributeType.STRINGS)


def changes(
    findings: Findings, inputs: Inputs, node: ir.Node, complaint: str
) -> Iterator[Findings]:
    """The likeliest first. Those of ranks, of values and of sizes take turns."""
    by_value, by_size = sources(node, inputs)
    yield replace(findings, body_of=node.name)
    numbers = _numbers(node, complaint)
    values = (
        replace(findings, values={**findings.values, **change})
        for change in _other_values(by_value, inputs, node, numbers)
    )
    sizes = (
        replace(findings, sizes={**findings.sizes, **change})
        for change in _other_sizes(by_size, inputs, numbers)
    )
    unranked = [fed for fed in by_size if not fed.has_rank]
    ranks = (
        Findings(ranks={**findings.ranks, **{fed.name: rank + fed.lists for fed in group}})
        for group in (unranked, *([fed] for fed in unranked))
        for rank in (_RANKS if group else ())
    )
    yield from _in_turn([ranks, values, sizes])
    yield Findings(is_decoder=False)


def sources(node: ir.Node, inputs: Inputs) -> tuple[list[Input], list[Input]]:
    """The inputs whose values it depends on, and all that it depends on. The nearest come first."""
    root = inputs.fed[0].value.graph if inputs.fed else None
    nodes = all_nodes(root) if root else ()
    owners: dict[object, ir.Node] = {body: each for each in nodes for body in subgraphs(each)}
    reached = {(node, True)}
    order, values = [*reached], dict[tuple[ir.Value, bool], None]()
    for each, by_value in order:
        by_value = by_value and each.op_type not in ("Shape", "Size")
        read = [*filter(None, each.inputs), *(v for b in subgraphs(each) for v in b.outputs)]
        read += filter(None, owners[each.graph].inputs) if each.graph in owners else ()
        for value in read:
            values[value, by_value] = None
            if (maker := value.producer()) and (maker, by_value) not in reached:
                reached.add((maker, by_value))
                order.append((maker, by_value))
    fed = {each.value: each for each in inputs.fed if each.name not in inputs.given}
    found = [(fed[value], by_value) for value, by_value in values if value in fed]
    return [each for each, by_value in found if by_value], [*dict.fromkeys(e for e, _ in found)]


def unasked_axes(fed: Iterable[Input], inputs: Inputs) -> list[Axis]:
    axes = ((each.name, axis) for each in fed for axis in each.dynamic_axes)
    return [axis for axis in axes if axis not in inputs.asked]


def _in_turn(lists: Iterable[Iterable[Any]]) -> Iterator[Any]:
    return (item for turn in itertools.zip_longest(*lists) for item in turn if item is not None)


def _numbers(failed: ir.Node, complaint: str) -> list[int]:
    """Those in ORT's complaint, and the constants at the node and just before it."""
    near = [failed]
    for node in itertools.islice(near, _MOST_NUMBERS):
        near += filter(None, (value.producer() for value in node.inputs if value))
    weights = (ir.convenience.get_const_tensor(value) for value in failed.inputs if value)
    found = [
        *map(int, _NUMBER.findall(complaint)),
        *(size for tensor in weights if tensor is not None for size in tensor.shape.numpy()),
        *(int(number) for node in near for number in numbers_in(node) if abs(number) < 1e7),
    ]
    return [*dict.fromkeys(number for number in found if number > 0)][:_MOST_NUMBERS]


def _other_values(
    fed: Sequence[Input], inputs: Inputs, node: ir.Node, numbers: Sequence[int]
) -> Iterator[Mapping[str, NDArray[Any]]]:
    """Of one input at a time, and then of all alike."""

    def is_data(each: Input) -> bool:
        return each.dtype.is_floating_point() and math.prod(inputs.shapes[each.name]) > LONGEST

    taken = inputs.decoder.contents if inputs.decoder else {}
    chosen = sorted((each for each in fed if each.name not in taken), key=is_data)[:MOST_INPUTS]
    lengths = [inputs.shapes[each.name][axis] for each, axis in inputs.open_axes]
    numbers = [*dict.fromkeys([*lengths[::-1], *numbers])]
    fills = [
        [{each.name: array} for array in _fills(each, inputs.shapes[each.name], node, numbers)]
        for each in chosen
    ]
    for turn in itertools.zip_longest(*fills):
        yield from (singles := [*filter(None, turn)])
        yield {name: array for change in singles for name, array in change.items()}


def _fills(
    fed: Input, shape: tuple[int, ...], node: ir.Node, numbers: Sequence[int]
) -> Iterator[NDArray[Any]]:
    """Those that leave most variety come first. The node may list the categories that it takes."""
    rng, count, is_text = (
        np.random.default_rng(0),
        math.prod(shape),
        fed.dtype == ir.DataType.STRING,
    )
    attributes = (a for a in node.attributes.values() if node.domain and a.type is _LISTS[is_text])
    kinds: list[Any] = [attribute.value for attribute in attributes if attribute.value]
    if count <= _TINY:  # They may be the extents of one tensor.
        numbers = [number for number in numbers if number**count <= _MOST_ELEMENTS]
    if is_text:
        kinds += ["1", "a b"]
    elif fed.dtype.is_floating_point():
        kinds += [rng.uniform(0.1, 0.9, count), 1, 0, *[2, -1, *numbers] * (count <= LONGEST)]
    else:
        kinds += [rng.integers(0, 2, count), 1, 0, np.arange(count), 2, -1, *numbers]
    return (np.resize(kind, shape).astype(fed.dtype.numpy()) for kind in kinds)


def _other_sizes(
    fed: Sequence[Input], inputs: Inputs, numbers: Sequence[int]
) -> Iterator[Mapping[Axis, int]]:
    """Lengths of one size change together, and also alone. A batch changes last."""
    sizes = {axis: inputs.shapes[axis[0]][axis[1]] for axis in unasked_axes(fed, inputs)}
    batches = [(each.name, a) for each in fed for a in each.dynamic_axes if each.is_batch(a)]
    lengths = {axis: size for axis, size in sizes.items() if axis not in batches}
    alike = [[a for a in lengths if sizes[a] == n] for n in sorted({*lengths.values()})]
    groups = [*alike, *([axis] for axis in [*lengths][:MOST_INPUTS] if [axis] not in alike)]
    if batches:  # That of a recurrent state comes second.
        batch = inputs.shapes[batches[0][0]][batches[0][1]]
        states = [(name, a) for name, a in lengths if a == 1 and len(inputs.shapes[name]) == 3]
        yield dict.fromkeys((axis for axis in states if (axis[0], 0) not in batches), batch)
    channels = [(n, a) for n, a in lengths if len(inputs.shapes[n]) > 2 and a == 1][:MOST_INPUTS]
    yield from ({axis: n} for n in numbers for axis in channels if 1 < n <= _TINY)
    yield from _in_turn(
        [dict.fromkeys(group, n) for n in _sizes_near(sizes[group[0]], numbers)] for group in groups
    )
    if open_batches := [axis for axis in batches if axis in sizes]:
        yield from (dict.fromkeys(open_batches, size) for size in (*numbers, 2, _TINY))


def _sizes_near(old: int, numbers: Sequence[int]) -> list[int]:
    """A size that is off by a factor may come from one that is off by that, or by its root."""
    ratios = [a / b for a, b in itertools.permutations(numbers, 2)]
    scaled = (old * ratio**power for power in (1, 0.5) for ratio in ratios)
    derived = [round(size) for size in scaled if size >= 1 and abs(size - round(size)) < 1e-9]
    derived += (-(-old // number) * number for number in numbers)
    derived.sort(key=lambda size: abs(math.log((size + 1) / (old + 1))))
    found = dict.fromkeys(_in_turn([[*numbers, *derived], _USUAL_SIZES]))
    return sorted((n for n in found if n not in (0, old)), key=lambda n: n <= _TINY < old)
