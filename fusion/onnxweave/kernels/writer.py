"""The text of one kernel: statements in scopes, index arithmetic, and the parameters they need."""

from __future__ import annotations

import itertools
import re
from collections import ChainMap, defaultdict
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any

from onnxweave import sizes
from onnxweave.kernels.instructions import instructions
from onnxweave.sizes import Atom, Expr, Size

BLOCK_THREADS = 256  # The default of all kernels, so that any can share a launch.

_FLOATS = ("float", "double")
_SIGNED_OPERATIONS = {
    "less": "{0} < {1}",
    "equal": "{0} == {1}",
    "min": "min({0}, {1})",
    "max": "max({0}, {1})",
}


class Writer:
    """Indices are unsigned numbers of `bits` bits, below half their range and free to wrap around
    on the way. Whatever does not depend on a loop index is left to the host, as a parameter."""

    def __init__(self, bits: int) -> None:
        self.bits = bits
        self.index_type = f"u{bits}"
        self.lines: list[str] = []
        self.parameters: dict[tuple[Size, int], str] = {}  # By value and width.
        self.known: ChainMap[Hashable, Any] = ChainMap()  # What the open scopes have computed.
        self.instructions: Size = 0  # Roughly what one thread executes.
        self._numbers = itertools.count()
        self._varying: set[str] | None = None  # The names that change in the innermost loop.
        self._hoisted: Size = 0  # Instructions that the compiler lifts out of that loop.

    def line(self, text: str, *, is_float: bool = False) -> None:
        self.instructions += instructions(text, is_float=is_float)
        self.lines.append("  " * len(self.known.maps) + text)

    @contextmanager
    def scope(self, header: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{header} {{".lstrip())
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.line(closing)

    @contextmanager
    def repeated(self, times: Size) -> Iterator[None]:
        """What is written inside runs that often."""
        before, self.instructions = self.instructions, 0
        yield
        self.instructions = before + times * self.instructions

    @contextmanager
    def when(self, condition: Size) -> Iterator[None]:
        if condition == 1:
            yield
        else:
            with self.scope(f"if ({self.size(condition)})"):
                yield

    def name(self, prefix: str = "v") -> str:
        return f"{prefix}{next(self._numbers)}"

    def let(self, kind: str, expression: str) -> str:
        """A name for the expression, which must have no side effect and read no variable."""
        if (kind, expression) not in self.known:
            self.known[kind, expression] = name = self.name()
            before = self.instructions
            self.line(f"const {kind} {name} = {expression};", is_float=kind in _FLOATS)
            if self._varying is not None and not self._is_invariant(kind, expression):
                self._varying.add(name)
            elif self._varying is not None:
                self._hoisted, self.instructions = (
                    self._hoisted + self.instructions - before,
                    before,
                )
        return str(self.known[kind, expression])

    def _is_invariant(self, kind: str, expression: str) -> bool:
        names = re.findall(r"\w+", expression)
        return kind == self.index_type and (self._varying or set()).isdisjoint(names)

    def variable(self, kind: str, initial: str = "") -> str:
        name = self.name()
        if self._varying is not None:
            self._varying.add(name)
        self.line(f"{kind} {name}{' = ' + initial if initial else ''};")
        return name

    def index(self, expression: str, extent: Size) -> Expr:
        """A loop index with the value of a C++ expression."""
        return sizes.loop_index(self.let(self.index_type, expression), extent)

    @contextmanager
    def loop(
        self, end: Size, bound: Size, start: Size = 0, step: Size = 1, unroll: int = 0
    ) -> Iterator[Expr]:
        """`bound` is at least `end`, and depends on no index."""
        name, first, limit = self.name("k"), self.size(start), self.size(end)
        stride = str(step) if isinstance(step, int) else self.size(step)
        if unroll:
            self.line(f"#pragma unroll {unroll}")
        header = f"for ({self.index_type} {name} = {first}; {name} < {limit}; {name} += {stride})"
        outer, self._varying, self._hoisted = (self._varying, self._hoisted), {name}, 0
        with self.repeated(sizes.ceil_div(bound, step)), self.scope(header):
            yield sizes.loop_index(name, bound)
        self.instructions += self._hoisted
        self._varying, self._hoisted = outer

    def host_value(self, size: Size, bits: int) -> str:
        if isinstance(size, int):
            return f"u{bits}({size % 2**bits}ull)"
        return self.parameters.setdefault((size, bits), f"s{len(self.parameters)}")

    def size(self, size: Size) -> str:
        if not sizes.indices(size):
            return self.host_value(size, self.bits)
        factors: dict[tuple[Atom, ...], list[Any]] = defaultdict(list)
        for monomial, coefficient in sizes.terms(sizes.expand_remainders(size)):
            on_host = tuple(atom for atom in monomial if not atom.indices)
            factors[tuple(atom for atom in monomial if atom.indices)].append((on_host, coefficient))
        products = []
        for on_device, parts in factors.items():
            scale = sizes.from_terms(parts)
            first = [] if scale == 1 and on_device else [self.host_value(scale, self.bits)]
            products.append(" * ".join(first + [self._atom(atom) for atom in on_device]))
        total = " + ".join(products) or "0"
        return total if total.isidentifier() else self.let(self.index_type, total)

    def _atom(self, atom: Atom) -> str:
        if atom.op == "index":
            return atom.name
        if atom.op == "div":
            return self.let(self.index_type, self._quotient(*atom.args))
        signed = (f"i{self.bits}({self.size(argument)})" for argument in atom.args)
        return self.let(self.index_type, _SIGNED_OPERATIONS[atom.op].format(*signed))

    def _quotient(self, dividend: Size, divisor: Size) -> str:
        if isinstance(divisor, int):  # The compiler finds the reciprocal.
            return f"{self.size(dividend)} / {self.size(divisor)}"
        multiplier, shift = map(self.size, sizes.reciprocal(divisor, self.bits))
        return f"divide({self.size(dividend)}, {multiplier}, {shift})"
