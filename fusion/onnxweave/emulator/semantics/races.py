"""The part of the race detector that runs inline. `fusion/emulator/shadow.h` describes it all."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Iterator, Mapping
from functools import reduce

from onnxweave.emulator import abi
from onnxweave.emulator.abi import Access
from onnxweave.emulator.semantics.bits import VECTORS
from onnxweave.emulator.step import Step
from onnxweave.emulator.values import Value
from onnxweave.ptx import ir

_LARGEST_CELL = 16
_WIDTHS = (8, 4, 2, 1)  # How many stamps the host compares at once.


def cell_bytes(module: ir.Module, functions: Iterable[ir.Function]) -> int:
    """The size of the smallest access that may go to shared memory, or 0 if there is none."""
    statements = [each for function in functions for each in ir.walk(function.body or ())]
    declared = (*module.variables.values(), *statements)
    if not any(isinstance(each, ir.Variable) and each.space == "shared" for each in declared):
        return 0
    instructions = (each for each in statements if isinstance(each, ir.Instruction))
    sizes = (_size(each) for each in instructions if each.space in ("shared", None))
    return min((_LARGEST_CELL, *sizes))


def _size(instruction: ir.Instruction) -> int:
    match instruction:
        case ir.Instruction("ld" | "ldu" | "st" | "atom" | "red", modifiers) if instruction.types:
            count = max(VECTORS.get(modifier, 1) for modifier in modifiers)
            return max(ir.TYPE_BITS[instruction.types[0]] // 8, 1) * count
        case ir.Instruction("cp", _, (_, _, ir.Integer(4 | 8 as size), *_)):
            return size
        case ir.Instruction("wmma", modifiers) if "mma" not in modifiers:
            return min((4, *(ir.TYPE_BITS[type] // 8 for type in instruction.types)))
        case ir.Instruction("mbarrier"):
            return 8
    return _LARGEST_CELL


def watch(
    step: Step,
    pointer: Value,
    space: str,
    size: int,
    kind: Access,
    stored: Mapping[int, Value] | None = None,
) -> None:
    """Call before the access. `stored` holds what a store will write, by offset."""
    frame, builder = step.frame, step.builder
    cell = frame.unit.cell_bytes
    if not cell or space not in ("shared", "generic", "global"):
        return

    def check_fully() -> None:
        access = builder.word(kind)
        if stored:
            same = builder.constant("i1", 1)
            for at, value in stored.items():
                same &= pointer.at(at).load(value.type).compare("eq", value)
            access = same.select(access | Access.UNCHANGED, access)
        arguments = frame.thread, pointer, builder.word(size), access, builder.word(step.line)
        call = builder.saving_helper if inline else builder.helper
        call("void", "watch", *arguments)

    inline = space == "shared" and not kind & Access.STRONG
    if not inline:
        if space != "global" or kind & Access.STRONG:
            check_fully()
        return

    if not kind & Access.STORES:
        watch_loads(step, pointer, size, {0: step.line})
        return
    written, _, last_load, line = _planes(step, pointer)
    cells = _Cells(size // cell)
    latest = cells.maximum(written.load(cells.type), last_load.load(cells.type))
    horizon = cells.spread(frame.state("horizon"))
    with builder.when(cells.any(cells.at_least(latest, horizon)), rarely=True):
        check_fully()
    written.store(cells.spread(frame.state("now") | frame.state("index")))
    line.store(cells.spread(builder.word(step.line)))


def watch_loads(step: Step, pointer: Value, size: int, lines: Mapping[int, int]) -> None:
    """For plain loads of shared memory. `lines` has their lines by offset from `pointer`."""
    frame, builder, cell = step.frame, step.builder, step.frame.unit.cell_bytes
    if not cell:
        return
    written, first_load, last_load, _ = _planes(step, pointer)
    touched = {(offset + byte) // cell for offset in lines for byte in range(0, size, cell)}
    runs: dict[int, list[int]] = {}
    for first, count in _runs(touched):
        runs.setdefault(count, []).append(4 * first)

    horizon, recent = frame.state("horizon"), []
    for count, offsets in runs.items():
        cells = _Cells(count)
        latest = reduce(cells.maximum, (written.at(at).load(cells.type) for at in offsets))
        recent.append(cells.any(cells.at_least(latest, cells.spread(horizon))))
    with builder.when(reduce(operator.or_, recent), rarely=True):
        table = builder.table([word for pair in lines.items() for word in pair])
        arguments = frame.thread, pointer, builder.word(size), table, builder.word(len(lines))
        builder.saving_helper("void", "watch_loads", *arguments)

    now = frame.state("now") | frame.state("index")
    for count, offsets in runs.items():
        cells = _Cells(count)
        horizons, stamps = cells.spread(horizon), cells.spread(now)
        for at in offsets:
            old = (slot := first_load.at(at)).load(cells.type)
            slot.store(cells.at_least(old, horizons).select(old, stamps))
            last_load.at(at).store(stamps)


def _planes(step: Step, pointer: Value) -> list[Value]:
    """Where the cell at `pointer` has its last store, first and last load, and the store's line."""
    host, cell = pointer.cast("ptrtoint", "i64"), step.frame.unit.cell_bytes
    scaled = host * (4 // cell) if cell < 4 else host >> (cell // 4).bit_length() - 1
    first = step.frame.block.at(abi.BlockState.shadow.offset).load("ptr").at(scaled)
    return [first.at(plane * abi.SHADOW_PLANE_BYTES) for plane in range(4)]


def _runs(cells: set[int]) -> Iterator[tuple[int, int]]:
    """The first and the count of neighbours, which together cover `cells`."""
    end = 0
    for first in sorted(cells):
        if first >= end:
            count = next(n for n in _WIDTHS if cells.issuperset(range(first, first + n)))
            end = first + count
            yield first, count


class _Cells:
    """Operations on the stamps of `count` cells at once."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.type, self.truths = (f"<{count} x {t}>" if count > 1 else t for t in ("i32", "i1"))

    def spread(self, word: Value) -> Value:
        if self.count == 1:
            return word
        one = word.builder.value("<1 x i32>", f"bitcast {word} to <1 x i32>")
        return word.builder.value(
            self.type, f"shufflevector {one}, {one}, {self.type} zeroinitializer"
        )

    def at_least(self, a: Value, b: Value) -> Value:
        return a.builder.value(self.truths, f"icmp uge {a}, {b.text}")

    def maximum(self, a: Value, b: Value) -> Value:
        return self.at_least(a, b).select(a, b)

    def any(self, truths: Value) -> Value:
        return truths.cast("bitcast", f"i{self.count}").compare("ne", 0)
