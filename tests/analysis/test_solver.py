import random

import pytest

from onnxweave import sizes
from onnxweave.analysis.solver import Solver
from onnxweave.sizes import equal, less

SYMBOLS = A, B, C = [sizes.symbol(name) for name in "abc"]
START = dict.fromkeys(SYMBOLS, 128)


@pytest.mark.parametrize(
    ("conditions", "expected"),
    [
        ([less(A, 200)], (128, 128, 128)),
        ([equal(A % 14, 0), equal(A % 4, 0)], (140, 128, 128)),
        ([equal(C, A + B)], (128, 128, 256)),
        ([equal(A, B), equal(B, C), equal(A, 197)], (197, 197, 197)),
        ([equal(A, 1_000_003)], (1_000_003, 128, 128)),
        ([less(A, 0), equal(B, 5)], (128, 5, 128)),
    ],
)
def test_it_changes_no_more_than_it_must(conditions, expected):
    assert tuple(Solver(SYMBOLS).solve(conditions, START).values.values()) == expected


def test_a_symbol_that_is_not_movable_stays():
    solution = Solver([A]).solve([condition := equal(C, A + 28)], START)
    assert solution.values == {**START, A: 100} and solution.causes == {A: condition}


def test_many_lengths_share_a_short_total():
    parts = [sizes.symbol(f"p{number}") for number in range(10)]
    values = Solver(parts).solve([equal(sum(parts), 13)], dict.fromkeys(parts, 128)).values
    assert sum(values.values()) == 13 and min(values.values()) > 0


def test_conditions_that_contradict_each_other_end():
    values = Solver(SYMBOLS).solve([equal(A, 3), equal(A, 4), equal(B, 9)], START).values
    assert values[A] in (3, 4) and values[B] == 9


@pytest.mark.parametrize("seed", range(40))
def test_it_meets_conditions_that_some_sizes_meet(seed):
    rng = random.Random(seed)
    hidden = {symbol: rng.randint(2, 400) for symbol in SYMBOLS}

    def condition():
        (a, b), n = rng.sample(SYMBOLS, 2), rng.randint(2, 16)
        size = rng.choice([a, a + b, a % n, a // n, a - b])
        value = sizes.evaluate(size, hidden)
        return rng.choice([equal(size, value), less(size, value + n), less(value - n, size)])

    conditions = [condition() for _ in range(3)]
    values = Solver(SYMBOLS).solve(conditions, START).values
    assert all(sizes.evaluate(condition, values) for condition in conditions)
