"""A chain of products with few rows, whose weights do not stay in a T4's L2."""

import numpy as np

from tests.helpers import normal, parse

WIDTH, COUNT = 384, 4


def layers(rows="1", count=COUNT, width=WIDTH):
    body = "".join(
        f"n{n} = LayerNormalization(x{n}, g{n}) p{n} = MatMul(n{n}, w{n})"
        f" x{n + 1} = Add(p{n}, x{n}) "
        for n in range(count)
    )
    weights = {
        **{f"w{n}": normal(width, width, seed=n) / width**0.5 for n in range(count)},
        **{f"g{n}": normal(width, seed=count + n) for n in range(count)},
    }
    kind = f"float16[{rows}, {width}]"
    halves = {name: array.astype(np.float16) for name, array in weights.items()}
    return parse(f"g ({kind} x0) => ({kind} x{count}) {{ {body} }}", **halves)
