"""Integer expressions over sizes that are known only at run time.

Tensor shapes, loop indices, grids and kernel arguments are all a `Size`: a plain int, or a
polynomial over atoms. The form is canonical, so sizes that compare equal are equal for every input
(the converse need not hold). Symbols are never negative. Division rounds down. Dividing by zero
happens only for empty tensors, so it gives an arbitrary value and never an error.
"""

from __future__ import annotations

import hashlib
import math
import operator
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache, reduce
from typing import TypeAlias
from weakref import WeakValueDictionary

Size: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"

_NEVER_NEGATIVE = frozenset({"index", "equal", "less", "promised"})
_ATOMS: WeakValueDictionary[tuple[str, tuple[Size, ...], str], Atom] = WeakValueDictionary()
_LOCK = threading.Lock()
_ORDER = operator.attrgetter("key")
_REMEMBERED = 1 << 15  # Results of each operation. A model's layers repeat the same few.


class Atom:
    """A symbol, a loop index, or one of `OPERATIONS` applied to sizes."""

    op: str
    args: tuple[Size, ...]
    name: str
    nonnegative: bool
    indices: frozenset[str]
    key: bytes

    def __new__(cls, op: str, args: tuple[Size, ...] = (), name: str = "") -> Atom:
        """Equal atoms are one object, so they compare in constant time however deep they are."""
        if (atom := _ATOMS.get((op, args, name))) is not None:
            return atom
        atom = super().__new__(cls)
        atom.op, atom.args, atom.name = op, args, name
        signs = map(is_nonnegative, args)
        atom.nonnegative = op in _NEVER_NEGATIVE or (any if op == "max" else all)(signs)
        inner = frozenset[str]().union(*map(indices, args))
        atom.indices = frozenset([name]) if op == "index" else inner
        # A digest sorts alike in every process, which keeps generated code reproducible.
        spelled = repr((op, name, [_key(arg) for arg in args])).encode()
        atom.key = hashlib.blake2b(spelled, digest_size=16).digest()
        with _LOCK:
            return _ATOMS.setdefault((op, args, name), atom)

    def __reduce__(self) -> tuple[type[Atom], tuple[object, ...]]:
        return Atom, (self.op, self.args, self.name)

    def __repr__(self) -> str:
        return self.name or f"{self.op}({', '.join(map(repr, self.args))})"


class Expr:
    """A polynomial that is not a constant. Build one with `symbol` and the operators."""

    __slots__ = ("terms",)

    def __init__(self, terms: tuple[tuple[Monomial, int], ...]) -> None:
        self.terms = terms

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self.terms == other.terms

    def __hash__(self) -> int:
        return hash(self.terms)

    def __repr__(self) -> str:
        products = ([*([c] if c != 1 or not m else []), *m] for m, c in self.terms)
        return " + ".join("*".join(map(repr, factors)) for factors in products)

    def __add__(self, other: Size) -> Size:
        return _sum(self, other) if other != 0 else self

    def __mul__(self, other: Size) -> Size:
        return _product(self, other) if other != 1 else self

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _divide(self, other)[0]

    def __rfloordiv__(self, other: Size) -> Size:
        return _divide(other, self)[0]

    def __mod__(self, other: Size) -> Size:
        return _divide(self, other)[1]

    def __rmod__(self, other: Size) -> Size:
        return _divide(other, self)[1]


# ---- Building and taking apart ----


def symbol(name: str) -> Expr:
    return of_atom(Atom("symbol", name=name))


def loop_index(name: str, extent: Size) -> Expr:
    """A variable of a kernel, from 0 up to but excluding `extent`."""
    return of_atom(Atom("index", (extent,), name))


def indices(size: Size) -> frozenset[str]:
    """The names of the loop indices that `size` depends on."""
    return frozenset().union(*(atom.indices for atom in atoms(size)))


def of_atom(atom: Atom) -> Expr:
    return Expr((((atom,), 1),))


def as_atom(size: Size) -> Atom | None:
    match terms(size):
        case [[[atom], 1]]:
            return atom
    return None


def terms(size: Size) -> tuple[tuple[Monomial, int], ...]:
    if isinstance(size, Expr):
        return size.terms
    return (((), size),) if size else ()


@lru_cache(_REMEMBERED, typed=True)
def _sum(a: Expr, b: Size) -> Size:
    return from_terms((*a.terms, *terms(b)))


@lru_cache(_REMEMBERED, typed=True)
def _product(a: Expr, b: Size) -> Size:
    return from_terms((m + n, c * d) for m, c in a.terms for n, d in terms(b))


def from_terms(parts: Iterable[tuple[Monomial, int]]) -> Size:
    sums: dict[Monomial, int] = {}
    for monomial, coefficient in parts:
        ordered = tuple(sorted(monomial, key=_ORDER))
        sums[ordered] = sums.get(ordered, 0) + coefficient
    kept = sorted(((m, c) for m, c in sums.items() if c), key=lambda t: [*map(_ORDER, t[0])])
    return Expr(tuple(kept)) if any(monomial for monomial, _ in kept) else sums.get((), 0)


def atoms(size: Size) -> Iterator[Atom]:
    """The polynomial's own atoms, not those nested in them."""
    return iter(dict.fromkeys(atom for monomial, _ in terms(size) for atom in monomial))


def product(sizes: Iterable[Size]) -> Size:
    result: Size = 1
    for size in sizes:
        result = result * size
    return result


def constant_term(size: Size) -> int:
    return sum(coefficient for monomial, coefficient in terms(size) if not monomial)


def common_factor(size: Size) -> int:
    """The largest number that provably divides `size`; 0 for 0."""
    return math.gcd(*(coefficient for _, coefficient in terms(size)))


def is_nonnegative(size: Size) -> bool:
    """Whether that can be proved."""
    return all(c > 0 and all(atom.nonnegative for atom in m) for m, c in terms(size))


def _key(size: Size) -> list[tuple[list[bytes], int]]:
    return [([atom.key for atom in monomial], c) for monomial, c in terms(size)]


def _call(op: str, *args: Size) -> Expr:
    return of_atom(Atom(op, args))


# ---- Division ----


def exact_quotient(size: Size, divisor: Size) -> Size | None:
    """`size / divisor`, if that is a whole number for every input."""
    whole, rest = _split_multiples(size, divisor)
    return whole if rest == 0 else None


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def _split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`whole` and `rest`, with `size = whole * divisor + rest`."""
    if divisor in (0, 1):
        return (size, 0) if divisor else (0, size)
    if size == divisor:
        return 1, 0
    factors, scale = max(terms(divisor), key=lambda term: len(term[0]))
    needed = Counter(factors)
    whole = from_terms(
        (tuple((Counter(monomial) - needed).elements()), coefficient // scale)
        for monomial, coefficient in terms(size)
        if coefficient % scale == 0 and needed <= Counter(monomial)
    )
    rest = size - whole * divisor
    return (whole, rest) if is_nonnegative(rest) else (0, size)


@lru_cache(_REMEMBERED, typed=True)
def _divide(size: Size, divisor: Size) -> tuple[Size, Size]:
    if divisor == 0:
        return 0, size
    if isinstance(size, int) and isinstance(divisor, int):
        return divmod(size, divisor)
    whole, rest = _split_multiples(size, divisor)
    if rest == 0:
        return whole, 0
    # Kernels divide unsigned numbers, so no rule may turn a dividend negative or make it larger.
    if not (is_nonnegative(size) and is_nonnegative(divisor)):
        return _call("div", size, divisor), _call("mod", size, divisor)
    if is_nonnegative(divisor - 1 - _upper_bound(rest)):
        return whole, rest
    common = math.gcd(common_factor(rest - constant_term(rest)), common_factor(divisor))
    if common > 1:  # With r < g: (g*x + r) // (g*d) is x // d.
        low = constant_term(rest) % common
        quotient, remainder = _divide((rest - low) // common, divisor // common)
        return whole + quotient, remainder * common + low
    if isinstance(rest, int) and isinstance(divisor, int):
        return whole + rest // divisor, rest % divisor
    if (inner := as_atom(rest)) and inner.op == "div":
        return whole + inner.args[0] // (inner.args[1] * divisor), _call("mod", rest, divisor)
    return whole + _call("div", rest, divisor), _call("mod", rest, divisor)


@lru_cache(_REMEMBERED, typed=True)
def _upper_bound(size: Size) -> Size:
    """Of a polynomial without negative terms."""

    def largest(atom: Atom) -> Size:
        if atom.op in ("mod", "index"):
            return atom.args[-1] - 1
        if atom.op == "div" and atom.indices:
            count = exact_quotient(_upper_bound(atom.args[0]) + 1, atom.args[1])
            return of_atom(atom) if count is None else count - 1
        return of_atom(atom)

    return map_atoms(size, largest)


@lru_cache(_REMEMBERED, typed=True)
def expand_remainders(size: Size) -> Size:
    """With `x % d` written as `x - d * (x // d)`, so that an index taken apart closes up again."""

    def expand(atom: Atom) -> Size:
        if atom.op == "promised":
            return expand_remainders(atom.args[0])
        if atom.op == "mod" and atom.indices:
            dividend, divisor = atom.args
            return expand_remainders(dividend - divisor * (dividend // divisor))
        return of_atom(atom)

    return map_atoms(size, expand)


def reciprocal(divisor: Size, bits: int) -> tuple[Size, Size]:
    """The `multiplier` and `shift` that divide by multiplying, for 32 or 64 `bits`.

    For `n < 2 ** (bits - 1)`, `n // divisor` is the upper half of the unsigned product
    `2 * n * multiplier`, shifted right by `shift`.
    """
    return apply(f"reciprocal{bits}", divisor), apply("ceil_log2", divisor)


def _ceil_log2(value: int) -> int:
    return (max(value, 1) - 1).bit_length()


def _reciprocal(divisor: int, bits: int) -> int:
    return -(-(1 << (bits - 1 + _ceil_log2(divisor))) // max(divisor, 1))


# ---- Comparisons, which are 1 or 0, and choices ----


def equal(a: Size, b: Size) -> Size:
    difference = a - b
    if isinstance(difference, int):
        return int(difference == 0)
    return _call("equal", *sorted((a, b), key=_key))


@lru_cache(_REMEMBERED, typed=True)
def less(a: Size, b: Size) -> Size:
    if is_nonnegative(b - a - 1) or (is_nonnegative(a) and is_nonnegative(b - _upper_bound(a) - 1)):
        return 1
    if is_nonnegative(a - b):
        return 0
    if (quotient := as_atom(a)) and quotient.op == "div" and quotient.indices and not indices(b):
        return less(quotient.args[0], b * quotient.args[1])
    # Dividing by the common factor gives the lanes of a vector one and the same condition.
    reduced, _ = _without_common_factor(a - b)
    negated = from_terms((m, -c) for m, c in terms(reduced) if c < 0)
    return _call("less", reduced + negated, negated)


def promised(size: Size) -> Size:
    """`size`, in a branch where the caller knows it not to be negative."""
    if not indices(size) or is_nonnegative(size):
        return size
    reduced, common = _without_common_factor(size)
    return _call("promised", reduced) * common + constant_term(size) % common


def _without_common_factor(size: Size) -> tuple[Size, int]:
    common = common_factor(size - constant_term(size))
    return from_terms((monomial, c // common) for monomial, c in terms(size)), common


def select(condition: Size, then: Size, otherwise: Size) -> Size:
    return condition * then + (1 - condition) * otherwise


def _is_at_most(a: Size, b: Size) -> bool:
    if (atom := as_atom(a)) and atom.op in ("equal", "less") and b == 1:
        return True
    return is_nonnegative(b - a) or bool(atom and atom.op == "min" and b in atom.args)


def maximum(a: Size, b: Size) -> Size:
    if _is_at_most(b, a):
        return a
    return b if _is_at_most(a, b) else _call("max", *sorted((a, b), key=_key))


def minimum(a: Size, b: Size) -> Size:
    if _is_at_most(b, a):
        return b
    return a if _is_at_most(a, b) else _call("min", *sorted((a, b), key=_key))


def broadcast(*sizes: Size) -> Size:
    """The size that is not 1, if there is one. That they all fit together is checked elsewhere."""
    found: set[Size] = set()
    for size in sizes:
        atom = as_atom(size)
        found.update(atom.args if atom and atom.op == "broadcast" else [size])
    ordered = sorted(found - {1}, key=_key) or [1]
    if len(ordered) == 1 or isinstance(ordered[0], int):
        return ordered[0]
    return _call("broadcast", *ordered)


# ---- Substitution ----

OPERATIONS: Mapping[str, Callable[..., int]] = {
    "div": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else a,
    "min": min,
    "max": max,
    "equal": lambda a, b: int(a == b),
    "less": lambda a, b: int(a < b),
    "broadcast": lambda *sizes: reduce(lambda a, b: b if a == 1 else a, sizes),
    "ceil_log2": _ceil_log2,
    "reciprocal32": lambda divisor: _reciprocal(divisor, 32),
    "reciprocal64": lambda divisor: _reciprocal(divisor, 64),
}

_SIMPLIFIERS: Mapping[str, Callable[..., Size]] = {
    "div": lambda a, b: _divide(a, b)[0],
    "mod": lambda a, b: _divide(a, b)[1],
    "min": minimum,
    "max": maximum,
    "equal": equal,
    "less": less,
    "promised": promised,
    "broadcast": broadcast,
}


@lru_cache(_REMEMBERED, typed=True)
def apply(op: str, *args: Size) -> Size:
    if op in OPERATIONS and all(isinstance(arg, int) for arg in args):
        return OPERATIONS[op](*args)
    return _SIMPLIFIERS[op](*args) if op in _SIMPLIFIERS else _call(op, *args)


def map_atoms(size: Size, replace: Callable[[Atom], Size]) -> Size:
    """`size` with each of the polynomial's own atoms replaced."""
    if isinstance(size, int):
        return size
    return sum(product(map(replace, monomial)) * c for monomial, c in size.terms)


def substitute(size: Size, values: Mapping[Expr, Size]) -> Size:
    """`size` with the atoms in `values` replaced at any depth, and simplified."""
    return substitution(values)(size)


def substitution(values: Mapping[Expr, Size]) -> Callable[[Size], Size]:
    """The same for many sizes, which then share the work."""
    done: dict[Atom, Size] = {}

    def replace(atom: Atom) -> Size:
        if atom not in done:
            if (whole := of_atom(atom)) in values or atom.name:
                done[atom] = values.get(whole, whole)
            else:
                done[atom] = apply(atom.op, *(map_atoms(arg, replace) for arg in atom.args))
        return done[atom]

    return lambda size: map_atoms(size, replace)


def evaluate(size: Size, values: Mapping[Expr, int]) -> int:
    return Evaluator(values)(size)


class Evaluator:
    """The number that each size comes to, for given values of the atoms in it."""

    def __init__(
        self, values: Mapping[Expr, int], operations: Mapping[str, Callable[..., int]] = OPERATIONS
    ) -> None:
        self._values, self._operations, self._known = values, operations, dict[Atom, int]()

    def __call__(self, size: Size) -> int:
        if isinstance(size, int):
            return size
        return sum(math.prod(map(self._atom, monomial), start=c) for monomial, c in size.terms)

    def _atom(self, atom: Atom) -> int:
        if atom not in self._known:
            if (whole := of_atom(atom)) in self._values or atom.name:
                self._known[atom] = self._values[whole]
            else:
                arguments = list(map(self, atom.args))
                operation = operator.pos if atom.op == "promised" else self._operations[atom.op]
                self._known[atom] = operation(*arguments)
        return self._known[atom]


def symbols_in(size: Size) -> Iterator[Expr]:
    """At any depth, and perhaps more than once."""
    for atom in atoms(size):
        if atom.op == "symbol":
            yield of_atom(atom)
        else:
            yield from (found for argument in atom.args for found in symbols_in(argument))
