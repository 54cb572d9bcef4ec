"""Finds the ScatterND that PyTorch exports for `x[:, a:b] = y`, and writes it as Split and Concat.

Those fuse, and need no tensor of indices.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
import onnx_ir as ir

from onnxweave import sizes
from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.host_values import UnknownValue
from onnxweave.analysis.index_bounds import anywhere, element_of
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.loops import Index, Shape
from onnxweave.model.editor import Editor
from onnxweave.passes.simplify import remove_unused
from onnxweave.planner.policy import Policy
from onnxweave.sizes import Atom, Size
from onnxweave.wording import counted

_SIZES_AS_INPUT = 13  # The opset from which Split takes them so.
_OPERATORS = {"min": "Min", "max": "Max", "div": "Div"}


@dataclass(frozen=True)
class _Slice:
    """Along one axis of the data. `source` is that of the updates, unless `count` is 1."""

    extent: Size
    start: Size
    step: int
    count: Size
    source: int | None

    @property
    def parts(self) -> tuple[Size, Size, Size]:
        return self.start, self.count, self.extent - self.start - self.count


class Assignment(NamedTuple):
    node: ir.Node
    slices: tuple[_Slice, ...]


def find_assignments(graph: ir.Graph, facts: Facts, policy: Policy) -> list[Assignment]:
    found = []
    for node in all_nodes(graph):
        if operator_name(node) == "ScatterND" and node.outputs[0] not in facts.constant:
            with suppress(UnknownValue):
                found.append(Assignment(node, _slices(node, facts)))
    return found


def assign_slices(assignments: Sequence[Assignment], facts: Facts, editor: Editor) -> str:
    # One's result may be the next one's input, and the facts do not know the new value.
    kinds = [[facts.types[value] for value in one.node.inputs if value] for one in assignments]
    for (node, slices), (whole, indices, given) in zip(assignments, kinds, strict=True):
        editor.move_before(node)
        data, _, updates = node.inputs
        assert data and updates
        leading = indices.shape[:-1]
        if given.shape != (wanted := (*leading, *whole.shape[len(slices) :])):
            # They are equal on every run that ORT accepts.
            updates = editor.add("Reshape", updates, _spelled(wanted, facts, editor))
        for axis in reversed([axis for axis, extent in enumerate(leading) if extent == 1]):
            updates = editor.along("Squeeze", updates, axis)
        for axis in (axis for axis, one in enumerate(slices) if one.source is None):
            updates = editor.along("Unsqueeze", updates, axis)
        if _suits_mask(slices) and whole.dtype in FLOATS:
            result = _masked(data, updates, slices, len(whole.shape), editor)
        else:
            result = _assigned(data, updates, list(enumerate(slices)), facts, editor)
        editor.replace(node, editor.add("Identity", result))
    remove_unused(editor.graph)
    _measure_nothing_idle(facts, editor)
    return f"{counted(len(assignments), 'ScatterND')} as slices"


def _slices(node: ir.Node, facts: Facts) -> tuple[_Slice, ...]:
    """Raises `UnknownValue` unless the indices go over a box, with its axes in their order."""
    kinds = [facts.types[value] for value in node.inputs if value in facts.types]
    if len(kinds) != 3 or node.attributes.get_string("reduction", "none") != "none":
        raise UnknownValue
    whole, (*leading, depth), given = kinds[0].shape, kinds[1].shape or (0,), kinds[2].shape
    if not isinstance(depth, int) or not 0 < depth <= len(whole) or 0 in given:
        raise UnknownValue
    point = anywhere(tuple(leading))
    found = tuple(
        _slice(element_of(node.inputs[1], (*point, axis), facts), point, (*leading,), whole[axis])
        for axis in range(depth)
    )
    sources = [one.source for one in found if one.source is not None]
    is_box = sources == [axis for axis, extent in enumerate(leading) if extent != 1]
    dynamic = [size for one in found for size in one.parts if not isinstance(size, int)]
    wanted = (*leading, *whole[depth:])
    if not is_box or len(given) != len(wanted) or 0 in map(sizes.equal, given, wanted):
        raise UnknownValue
    if not all(map(_can_spell, [*dynamic, *wanted * (given != wanted)])):
        raise UnknownValue
    if dynamic and facts.opsets[""] < _SIZES_AS_INPUT and any(map(_is_dynamic_cut, found)):
        raise UnknownValue
    return found


def _slice(position: Size, point: Index, counts: Shape, extent: Size) -> _Slice:
    position = sizes.expand_remainders(position)
    variables = {item: axis for axis, item in enumerate(point) if not isinstance(item, int)}
    start = sizes.substitute(position, dict.fromkeys(variables, 0))
    step: Size | None = 1
    source = next(
        (a for v, a in variables.items() if sizes.indices(v) & sizes.indices(position)), None
    )
    if source is not None:
        step = sizes.exact_quotient(position - start, point[source])
    count = 1 if source is None else counts[source]
    if not isinstance(step, int) or step < 1:
        raise UnknownValue
    last = start + step * (count - 1)
    if isinstance(last, int) and last < 0:
        start, last = start + extent, last + extent
    elif not sizes.is_nonnegative(start):
        raise UnknownValue
    if not isinstance(count, int):  # An empty slice may start anywhere.
        start = sizes.minimum(start, extent)
    one = _Slice(extent, start, step, count, source)
    # Where a dynamic slice does not fit, Split refuses its sizes.
    if (
        sizes.less(start, 0) == 1
        or sizes.less(last, extent) == 0
        or (step > 1 and _is_dynamic_cut(one))
    ):
        raise UnknownValue
    return one


def _is_dynamic_cut(one: _Slice) -> bool:
    return one.parts != (0, one.extent, 0) and not all(isinstance(n, int) for n in one.parts)


def _suits_mask(slices: Sequence[_Slice]) -> bool:
    """Split and Concat would cost stock ORT two launches for each axis that is cut."""
    cuts = [one for one in slices if one.count != one.extent]
    return len(cuts) > 1 and all(one.step == 1 and not _is_dynamic_cut(one) for one in slices)


def _masked(
    data: ir.Value, updates: ir.Value, slices: Sequence[_Slice], rank: int, editor: Editor
) -> ir.Value:
    parts = [(0, 1, 0) if one.count == one.extent else one.parts for one in slices]
    before, counts, after = np.array([*parts, *[(0, 1, 0)] * (rank - len(parts))], np.int64).T
    mask = editor.constant(np.pad(np.ones(counts, bool), np.stack([before, after], 1)))
    padded = editor.add("Pad", updates, editor.constant(np.concatenate([before, after])))
    return editor.add("Where", mask, padded, data)


def _assigned(
    data: ir.Value,
    updates: ir.Value,
    slices: Sequence[tuple[int, _Slice]],
    facts: Facts,
    editor: Editor,
) -> ir.Value:
    if not slices:
        return updates
    (axis, one), inside = (
        slices[0],
        partial(_assigned, slices=slices[1:], facts=facts, editor=editor),
    )
    if one.step > 1:
        start, count, extent = map(facts.at_typical, (one.start, one.count, one.extent))
        places, sources = start + one.step * np.arange(count), np.arange(extent)
        sources[places] = extent + np.arange(count)
        new = inside(editor.add("Gather", data, editor.constant(places), axis=axis), updates)
        both = editor.add("Concat", data, new, axis=axis)
        return editor.add("Gather", both, editor.constant(sources), axis=axis)
    widths = [width for width in one.parts if width != 0]
    if len(widths) == 1:
        return inside(data, updates)
    fixed = [width for width in widths if isinstance(width, int)]
    given = fixed if fixed == widths else _spelled(widths, facts, editor)
    parts, place = list(editor.split(data, axis, given, len(widths))), int(one.start != 0)
    parts[place] = inside(parts[place], updates)
    return editor.add("Concat", *parts, axis=axis)


def _measure_nothing_idle(facts: Facts, editor: Editor) -> None:
    """The exporter takes the shape of the updates from that of the indices, or of the slice."""
    for node in [n for n in all_nodes(editor.graph) if operator_name(n) == "Shape"]:
        source, shape = node.inputs[0], facts.contents(node.outputs[0])
        if source is None or source.producer() not in facts.operators or source.is_graph_output():
            continue
        is_idle = all(operator_name(user) == "Shape" for user in source.consumers())
        if is_idle and shape is not None and shape.size and all(map(_can_spell, shape.tolist())):
            editor.move_before(node)
            editor.replace(node, _spelled(shape.tolist(), facts, editor))


def _can_spell(size: Size) -> bool:
    return all(
        atom.op == "symbol"
        or (atom.op in _OPERATORS and all(map(_can_spell, atom.args)) and _rounds_alike(atom))
        for atom in sizes.atoms(size)
    )


def _rounds_alike(atom: Atom) -> bool:
    """ONNX's Div rounds towards zero, and refuses to divide by it."""
    return atom.op != "div" or (atom.nonnegative and isinstance(atom.args[1], int))


def _spelled(items: Sequence[Size], facts: Facts, editor: Editor) -> ir.Value:
    """As a tensor, from the shapes of the values that define the symbols."""

    def of_atom(atom: Atom) -> ir.Value:
        if atom.op != "symbol":
            return editor.add(_OPERATORS[atom.op], *map(of_size, atom.args))
        origin, axis = facts.origins[sizes.of_atom(atom)]
        return editor.add("Gather", editor.add("Shape", origin), [axis])

    def terms(size: Size) -> Iterator[ir.Value]:
        for monomial, factor in sizes.terms(size) or [((), 0)]:
            first = editor.constant(np.array([factor], np.int64))
            yield reduce(partial(editor.add, "Mul"), map(of_atom, monomial), first)

    def of_size(size: Size) -> ir.Value:
        return reduce(partial(editor.add, "Add"), terms(size))

    return editor.add("Concat", *map(of_size, items), axis=0)
