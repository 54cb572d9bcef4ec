"""Roughly how many machine instructions a line of generated C++ becomes."""

from __future__ import annotations

import re
from collections.abc import Mapping

_DIVISION = 8  # Of floats. An integer is divided by multiplying.
_INDEX_DIVISION = 2

# CUDA's functions and those of prelude.cuh. Any other name is a cast or an access.
_FUNCTIONS: Mapping[str, int] = {
    **dict.fromkeys(["add", "subtract", "multiply", "negate", "magnitude", "fma", "fabs"], 1),
    **dict.fromkeys(["min", "max", "ceil", "floor", "rint", "isinf", "convert", "f16"], 1),
    **dict.fromkeys(["larger", "smaller", "larger_number", "smaller_number", "unit_clamp"], 2),
    **dict.fromkeys(["divide", "rsqrt", "bf16", "bit_field", "floored_remainder"], 3),
    **dict.fromkeys(["log", "log1p", "expm1"], 20),
    **dict.fromkeys(["sin", "cos", "tan", "asin", "acos", "atan", "tanh_gelu"], 30),
    **dict.fromkeys(["sinh", "cosh", "asinh", "acosh", "atanh", "fmod", "integer_power"], 30),
    "sqrt": 8,
    "exp": 10,
    "__expf": 3,
    "gelu": 15,
    "sigmoid": 18,
    "tanh": 18,
    "erf": 25,
    "softplus": 35,
    "pow": 60,
}
_TOKEN = re.compile(r"(\w+)(?:<\w+>)?\(| ([-+*/%&|^?]|[<>=!]=|<<?|>>?) ")


def instructions(code: str, *, is_float: bool = True) -> int:
    division = _DIVISION if is_float else _INDEX_DIVISION
    return sum(
        _FUNCTIONS.get(function, 0) if function else division if operator in "/%" else 1
        for function, operator in _TOKEN.findall(code)
    )
