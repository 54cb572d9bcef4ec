"""The C library computes sizes exactly as onnxweave.sizes does."""

import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

from onnxweave import sizes
from onnxweave.runtime.encode import OPCODES
from onnxweave.runtime.plan import Launch, Scalar
from tests.runtime.helpers import ONE, OUT, emulated, fused_model, only, values_plan

SYMBOLS = A, B, C = tuple(map(sizes.symbol, "abc"))
UNARY = ("ceil_log2", "reciprocal32", "reciprocal64")
EDGES = (0, 1, 2, 3, 7, 2**31 - 1, 2**31, 2**32 + 1, 2**62 + 1, 2**63 - 1)


def computer(plan):
    session = emulated(fused_model(plan))
    return lambda *dims: session.run(None, {"dims": np.array(dims, np.int64)})[0].tolist()


def expected(expressions, point):
    return [sizes.evaluate(e, dict(zip(SYMBOLS, point, strict=True))) % 2**64 for e in expressions]


def test_every_operation_has_an_opcode():
    assert set(OPCODES) == {"constant", "add", "multiply", *sizes.OPERATIONS}


def test_operations_at_their_edges():
    expressions = [
        sizes.of_atom(sizes.Atom(operation, operands))
        for operation in sizes.OPERATIONS
        for a, b in itertools.product((A, -A), (B, -B))
        for operands in [(a,) if operation in UNARY else (a, b)]
    ]
    expressions += [sizes.broadcast(A, B, C), *sizes.reciprocal(7, 64), -(2**63), 2**64 - 1]
    compute = computer(values_plan(expressions, SYMBOLS))
    for point in itertools.product(EDGES, EDGES, [5]):
        assert compute(*point) == expected(expressions, point), point


def random_size(generator, depth):
    if depth == 0:
        return generator.choice([*SYMBOLS, *SYMBOLS, generator.randint(-4, 9)])
    a, b = random_size(generator, depth - 1), random_size(generator, generator.randrange(depth))
    operation = generator.choice(["+", "-", "*", *sorted(set(sizes.OPERATIONS) - set(UNARY))])
    if operation in sizes.OPERATIONS:
        return sizes.apply(operation, a, b)
    return a + b if operation == "+" else a - b if operation == "-" else a * b


def term_by_term(size, point):
    """The value of `size` as it is written, with no simplification on the way."""

    def of_atom(atom):
        if atom.op == "symbol":
            return point["abc".index(atom.name)]
        return sizes.OPERATIONS[atom.op](*(term_by_term(arg, point) for arg in atom.args))

    return sizes.map_atoms(size, of_atom)


def test_random_expressions():
    generator = random.Random(0)
    expressions = [random_size(generator, 4) for _ in range(1000)]  # Too many for the stack frame.
    compute = computer(values_plan(expressions, SYMBOLS))
    for point in [(0, 0, 0), (1, 1, 1), *(generator.choices(range(12), k=3) for _ in range(6))]:
        assert compute(*point) == [term_by_term(e, point) % 2**64 for e in expressions], point


def test_a_32_bit_scalar_is_the_low_bits():
    launch = Launch("store32", ONE, ONE, (OUT, Scalar(0, 32), Scalar(A - B, 32)))
    compute = computer(replace(values_plan([0], [A, B]), branches=only((launch,))))
    assert compute(2**32 + 5, 0) == [5]
    assert compute(0, 1) == [2**32 - 1]


@pytest.mark.parametrize("size", [A * A, A * A * A * A, A * A * A * A // (B + 1), 2**200 * A])
def test_overflow_is_an_error(size):
    with pytest.raises(Exception, match="a kernel argument overflows"):
        computer(values_plan([size], [A, B]))(2**40, 1)


def test_overflow_that_is_not_used_is_no_error():
    huge, is_small = A * A * A * A, sizes.less(A, 100)
    plan = values_plan([huge, sizes.select(is_small, huge // 3, A)], [A])
    (narrow,), choice = plan.branches[0].steps
    wide = Launch("store", ONE, ONE, (OUT, Scalar(0, 32), Scalar(A + 1, 64)))
    compute = computer(
        replace(plan, branches=only((replace(narrow, condition=is_small), wide), choice))
    )
    assert compute(3) == [81, 27]
    assert compute(2**40) == [2**40 + 1, 2**40]
