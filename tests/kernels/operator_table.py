"""Writes the table of docs/reference/operators.md: python -m tests.kernels.operator_table"""

import re
from collections import defaultdict
from pathlib import Path

from onnxweave.kernels import dtypes
from onnxweave.kernels.operators import OPERATORS, PRODUCTS, channels_last

PAGE = Path(__file__).parents[2] / "docs" / "reference" / "operators.md"
CLASSES = {"floats": dtypes.FLOATS, "integers": dtypes.INTEGERS}


def spell(types):
    if types == dtypes.ALL:
        return "all"
    whole = {name: members for name, members in CLASSES.items() if members <= types}
    return ", ".join([*whole, *sorted(t.name.lower() for t in types.difference(*whole.values()))])


def table():
    rows = defaultdict(list)
    for name, operator in sorted({**OPERATORS, **PRODUCTS}.items()):
        if name.startswith(channels_last.DOMAIN):  # No model has these.
            continue
        rows[
            operator.kind.value, operator.kind.name.lower(), spell(operator.input_types(name))
        ].append(name)
    lines = (
        f"| {kind} | {types} | {', '.join(names)} |\n"
        for (_, kind, types), names in sorted(rows.items())
    )
    return "| Kind | First input | Operators |\n|---|---|---|\n" + "".join(lines)


def page():
    return re.sub(r"\| Kind \| First input .*\n(\|.*\n)*", table(), PAGE.read_text())


if __name__ == "__main__":
    PAGE.write_text(page())
