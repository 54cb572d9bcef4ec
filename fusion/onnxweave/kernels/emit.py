"""Loop IR values to C++, for all the points that one thread computes at once.

Seeing those points (the lanes) together is what finds the wide accesses: lanes whose offsets
provably follow one another from an aligned start share a load or a store.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.kernels import dtypes
from onnxweave.kernels.loops import (
    Apply,
    Choose,
    Let,
    Literal,
    Load,
    Lookup,
    Reduce,
    Register,
    SizeValue,
    Store,
    Value,
)
from onnxweave.kernels.writer import Writer
from onnxweave.sizes import Expr, Size

WIDEST_ACCESS = 16


@dataclass(frozen=True, eq=False)
class Lanes:
    """The value of each loop index, for each lane."""

    points: Sequence[Mapping[Expr, Size]]

    def at(self, size: Size) -> list[Size]:
        return [sizes.substitute(size, point) for point in self.points]

    def binding(self, variable: Expr, positions: Sequence[Size]) -> Lanes:
        return Lanes([{**p, variable: at} for p, at in zip(self.points, positions, strict=True)])

    def agreeing_on(self, size: Size) -> Iterator[tuple[Size, list[int], Lanes]]:
        """Each value of `size`, with the numbers of the lanes that have it and those lanes."""
        numbers = defaultdict(list)
        for number, value in enumerate(self.at(size)):
            numbers[value].append(number)
        for value, chosen in numbers.items():
            yield (
                value,
                chosen,
                self if len(numbers) == 1 else Lanes([self.points[n] for n in chosen]),
            )


class Emitter:
    """`alignment` is what the address of every tensor is a multiple of."""

    def __init__(self, writer: Writer, alignment: int) -> None:
        self.writer = writer
        self.alignment = alignment
        self.loaded: dict[int, DataType] = {}
        self.stored: dict[int, DataType] = {}
        self.finished: dict[Value, str] = {}  # The row's reductions, which the schedule computes.

    def value(self, value: Value, lanes: Lanes) -> list[str]:
        if value in self.finished:
            return [self.finished[value]] * len(lanes.points)
        if (value, lanes) not in self.writer.known:
            self.writer.known[value, lanes] = self._emit(value, lanes)
        return list(self.writer.known[value, lanes])

    def stores(self, stores: Sequence[Store], lanes: Lanes, condition: Size = 1) -> None:
        by_condition = defaultdict(list)
        for store in stores:
            by_condition[store.condition].append(store)
        for own, alike in by_condition.items():
            for holds, _, agreeing in lanes.agreeing_on(own):
                if holds != 0:
                    with self.writer.when(holds):
                        self._stores(alike, agreeing, condition)

    def _stores(self, stores: Sequence[Store], lanes: Lanes, condition: Size) -> None:
        results = [self.value(store.value, lanes) for store in stores]  # Every load comes first.
        with self.writer.when(condition):
            for store, names in zip(stores, results, strict=True):
                self._store(store, dict(zip(_offsets(store.offset, lanes), names, strict=True)))

    def _emit(self, value: Value, lanes: Lanes) -> list[str]:
        kind = dtypes.register_type(value.dtype)
        match value:
            case Literal():
                return [dtypes.spell(value.number, value.dtype)] * len(lanes.points)
            case SizeValue():
                return [f"{kind}({self._signed(size)})" for size in lanes.at(value.size)]
            case Load():
                return self._load(value, _offsets(value.offset, lanes))
            case Register():
                return [f"{value.array}[{position}]" for position in lanes.at(value.position)]
            case Apply():
                by_lane = zip(*(self.value(a, lanes) for a in value.arguments), strict=True)
                return [self.writer.let(kind, value.template.format(*a, T=kind)) for a in by_lane]
            case Let():
                return self.value(
                    value.body, lanes.binding(value.variable, lanes.at(value.position))
                )
            case Lookup():
                (extent,) = next(sizes.atoms(value.variable)).args
                found = [
                    self.writer.index(name, extent) for name in self.value(value.position, lanes)
                ]
                return self.value(value.body, lanes.binding(value.variable, found))
            case Choose():
                return _by_agreement(lanes, value.condition, partial(self._choose, value))
            case Reduce():
                return _by_agreement(lanes, value.extent, partial(self._reduce, value))
        raise NotImplementedError(type(value).__name__)

    def _choose(self, value: Choose, condition: Size, lanes: Lanes) -> list[str]:
        if isinstance(condition, int):
            return self.value(value.then if condition else value.otherwise, lanes)
        results = [self.writer.variable(dtypes.register_type(value.dtype)) for _ in lanes.points]
        test = self.writer.size(condition)
        before, counts = self.writer.instructions, list[Size]()
        for header, side in (
            (f"if ({test})", value.then),
            ("else", value.otherwise),
        ):
            self.writer.instructions = 0
            with self.writer.scope(header):
                for result, name in zip(results, self.value(side, lanes), strict=True):
                    self.writer.line(f"{result} = {name};")
            counts.append(self.writer.instructions)
        self.writer.instructions = before + sizes.maximum(*counts)
        return results

    def _reduce(self, value: Reduce, extent: Size, lanes: Lanes) -> list[str]:
        kind, identity = (
            dtypes.register_type(value.dtype),
            dtypes.spell(value.identity, value.dtype),
        )
        results = [self.writer.variable(kind, identity) for _ in lanes.points]
        (bound,) = next(sizes.atoms(value.variable)).args
        with self.writer.loop(extent, bound) as step:
            names = self.value(value.body, lanes.binding(value.variable, [step] * len(results)))
            for result, name in zip(results, names, strict=True):
                self.writer.line(f"{result} = {value.combine}({result}, {name});")
        return results

    def _signed(self, size: Size) -> str:
        if sizes.indices(size):
            return f"i{self.writer.bits}({self.writer.size(size)})"
        return f"i64({self.writer.host_value(size, 64)})"

    def _load(self, load: Load, offsets: Sequence[Size]) -> list[str]:
        self.loaded[load.tensor] = load.dtype
        known, kind = self.writer.known, dtypes.register_type(load.dtype)
        missing = [offset for offset in offsets if (load.tensor, offset) not in known]
        for start, count in self._runs(missing, load.dtype):
            address = f"t{load.tensor} + {self.writer.size(start)}"
            if count == 1:
                elements = [f"*({address})"]
            else:
                pack = self.writer.let("auto", f"load<{count}>({address})")
                elements = [f"{pack}.at[{lane}]" for lane in range(count)]
            for lane, element in enumerate(elements):
                known[load.tensor, start + lane] = self.writer.let(kind, f"{kind}({element})")
        return [known[load.tensor, offset] for offset in offsets]

    def _store(self, store: Store, names: Mapping[Size, str]) -> None:
        self.stored[store.tensor] = dtype = store.value.dtype
        kind = dtypes.memory_type(dtype)
        for start, count in self._runs(list(names), dtype):
            address = f"t{store.tensor} + {self.writer.size(start)}"
            elements = ", ".join(f"{kind}({names[start + lane]})" for lane in range(count))
            if count == 1:
                self.writer.line(f"*({address}) = {elements};")
            else:
                self.writer.line(f"store({address}, Pack<{kind}, {count}>{{{{{elements}}}}});")

    def _runs(self, offsets: Sequence[Size], dtype: DataType) -> Iterator[tuple[Size, int]]:
        """The start and the length of each access, as few as alignment allows."""
        by_base: dict[Size, set[int]] = defaultdict(set)
        for offset in offsets:
            by_base[offset - sizes.constant_term(offset)].add(sizes.constant_term(offset))
        for base, steps in by_base.items():
            while steps:
                first, count = min(steps), max(self.alignment // dtypes.item_bytes(dtype), 1)
                while sizes.common_factor(base + first) % count or not steps.issuperset(
                    range(first, first + count)
                ):
                    count //= 2
                steps.difference_update(range(first, first + count))
                yield base + first, count


def _by_agreement(lanes: Lanes, size: Size, emit: Callable[[Size, Lanes], list[str]]) -> list[str]:
    """Lanes that agree on `size` share one branch or loop."""
    names: dict[int, str] = {}
    for value, numbers, agreeing in lanes.agreeing_on(size):
        names.update(zip(numbers, emit(value, agreeing), strict=True))
    return [names[number] for number in range(len(names))]


def _offsets(offset: Size, lanes: Lanes) -> list[Size]:
    return [sizes.expand_remainders(size) for size in lanes.at(offset)]
