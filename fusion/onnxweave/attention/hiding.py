"""Finds the band of keys that a causal mask or a window leaves visible, however it is spelled.

It follows the scores back through the whole graph, since most models make their mask once for all
layers. The result is only an expectation: the kernel checks it, so a wrong one costs time alone.
"""

from __future__ import annotations

import numpy as np
import onnx_ir as ir
from numpy.typing import NDArray

from onnxweave import sizes
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.weights import map_tensor
from onnxweave.attention.found import Attention
from onnxweave.kernels.dtypes import FLOATS
from onnxweave.kernels.indexing import offset_of
from onnxweave.kernels.loops import Apply, Axis, Index, Literal, Load, SizeValue, Value, compute
from onnxweave.kernels.matrix import band
from onnxweave.kernels.matrix.band import Band, Edge
from onnxweave.kernels.matrix.nests import accumulator
from onnxweave.kernels.matrix.scores import varies
from onnxweave.kernels.matrix.tiles import THIN
from onnxweave.kernels.operators.base import Kind
from onnxweave.kernels.trace import known_scalar
from onnxweave.sizes import Atom, Size, less

_HIDING = -1000  # Models add -1e4, -1e9, their type's lowest number, or minus infinity.
_DEEPEST = 48
_LARGEST_TABLE = 1 << 26
_MOVES = frozenset({"ConstantOfShape", "Expand", "Range", "Slice", "Tile", "Transpose", "Trilu"})
_BOOL = ir.DataType.BOOL


def find_band(chain: Attention, facts: Facts) -> Band | None:
    scores = chain.softmax.inputs[0]
    assert scores is not None
    *lead, rows, keys = facts.types[scores].shape
    if isinstance(rows, int) and rows <= THIN:
        return None
    row, key = sizes.loop_index("row", rows), sizes.loop_index("key", keys)
    score = _Tracer(chain, facts).element(scores, (*[0] * len(lead), row, key), _DEEPEST)
    if _hides(score, Axis(key, keys)):
        return None
    found: dict[bool, list[Size]] = {False: [], True: []}
    for excess in dict.fromkeys(band.comparisons(score)):
        # The comparison changes between the diagonals `last` and `last + 1`.
        for last in (key - row - excess - 1, key - row + excess):
            for is_after, diagonal in (
                () if sizes.indices(last) else ((True, last), (False, last + 1))
            ):
                if _hides(
                    band.decided(score, band.beyond(diagonal, is_after, row, key)), Axis(key, keys)
                ):
                    found[is_after].append(diagonal)

    def edge(diagonal: Size | None) -> Edge | None:
        if diagonal is None or isinstance(diagonal, int):
            return None if diagonal is None else Edge(diagonal)
        return Edge(facts.at_typical(diagonal - keys + rows), has_past=True)

    first = edge(max(found[False], key=facts.at_typical, default=None))
    final = edge(min(found[True], key=facts.at_typical, default=None))
    return Band(first, final) if first or final else None


def _hides(value: Value, key: Axis) -> bool:
    """Whether it is, or adds, a number so low that it is meant to hide a key."""
    if not isinstance(value, Apply):
        return isinstance(value, Literal) and value.number <= _HIDING
    template, given = value.template, value.arguments
    low = [one.dtype in FLOATS and _hides(one, key) for one in given]
    if template == band.WHERE:  # Models lift the mask from a row that sees no key.
        return all(low[1:]) or (any(low[1:]) and not varies(given[0], key))
    if template == band.MULTIPLY:
        return any(low[n] and not varies(given[1 - n], key) for n in (0, 1))
    if template == band.SUBTRACT:
        return low[0] or (isinstance(given[1], Literal) and given[1].number >= -_HIDING)
    if template == band.LARGER:
        return all(low)
    if template in (band.ADD, band.SMALLER):
        return any(low)
    return template in (band.DIVIDE, band.CONVERT, *band.ROUNDINGS) and low[0]


class _Tracer:
    """What it does not follow becomes a load. Axes are broadcast only if they typically are."""

    def __init__(self, chain: Attention, facts: Facts) -> None:
        self._product, self._facts = chain.nodes[0], facts
        self._values: dict[tuple[ir.Value, Index], Value] = {}

    def element(self, value: ir.Value, index: Index, room: int) -> Value:
        index = tuple(sizes.map_atoms(position, self._as_typical) for position in index)
        if (value, index) not in self._values:
            self._values[value, index] = self._trace(value, index, room)
        return self._values[value, index]

    def _as_typical(self, atom: Atom) -> Size:
        if atom.op == "promised":
            return sizes.map_atoms(atom.args[0], self._as_typical)
        is_test = atom.op == "equal" and not atom.indices
        return self._facts.at_typical(sizes.of_atom(atom)) if is_test else sizes.of_atom(atom)

    def _trace(self, value: ir.Value, index: Index, room: int) -> Value:
        kind, node = self._facts.types[value], value.producer()
        unknown = Load(kind.dtype, 0, offset_of(index, kind.shape), kind.count)
        if node is self._product:
            return accumulator(kind.dtype)
        if value in self._facts.constant and value.const_value is not None:
            is_read = 0 < value.const_value.size <= _LARGEST_TABLE
            return _table(map_tensor(value.const_value), index, unknown) if is_read else unknown
        operator = self._facts.operators.get(node) if node and room else None
        if not (node and operator) or kind.count == 0:
            return unknown
        if operator.kind not in (Kind.POINTWISE, Kind.VIEW) and operator.name not in _MOVES:
            return unknown

        def read(position: int, at: Index) -> Value:
            if (operand := operator.operand(position)).contents:
                return known_scalar(operand)
            source = node.inputs[position]
            assert source is not None
            return self.element(source, at, room - 1)

        return operator.element(read, index, 0)


def _table(table: NDArray[np.generic], index: Index, unknown: Load) -> Value:
    """As a formula, if it counts positions or has triangles of one number."""
    varying = [axis for axis, position in enumerate(index) if sizes.indices(position)]
    part = table[tuple(slice(None) if axis in varying else 0 for axis in range(table.ndim))]
    if part.ndim == 1 and part.dtype == np.int64 and (np.diff(part) == 1).all():
        return SizeValue(unknown.dtype, index[varying[0]] + int(part[0]))
    if part.ndim != 2:
        return unknown
    down, across = (index[axis] for axis in varying)
    return _triangle(part, across - down, _triangle(part.T, down - across, unknown))


def _triangle(matrix: NDArray[np.generic], diagonal: Size, rest: Value) -> Value:
    """`rest`, but for the diagonals that hold only the number in the upper right corner."""
    corner = Literal(rest.dtype, float(matrix[0, -1]))
    differs = matrix[:, ::-1] != matrix[0, -1]
    lasts = matrix.shape[1] - 1 - differs.argmax(axis=1) - np.arange(len(matrix))
    if not (found := lasts[differs.any(axis=1)]).size:
        return corner
    is_outside = SizeValue(_BOOL, less(int(found.max()), diagonal))
    return compute(band.WHERE, is_outside, corner, rest, dtype=rest.dtype)
