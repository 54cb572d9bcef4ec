"""Numbers and names in sentences."""

import itertools
import os
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence


def option(name: str, value: str | None = None) -> str:
    """An option as the reader would give it: a flag, or a field of the service's form.

    The service chooses with a variable, which also reaches the processes that a job starts.
    """
    if os.environ.get("ONNXWEAVE_OPTION_STYLE") == "field":
        return f"`{name}`" if value is None else f"`{name}={value}`"
    flag = f"--{name.replace('_', '-')}"
    return flag if value is None else shlex.join([flag, value])


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 'es' if noun.endswith(('s', 'ch')) else 's'}"


def duration(microseconds: float) -> str:
    if abs(microseconds) < 1:
        return f"{microseconds:.2g} us"
    return f"{microseconds:.1f} us" if abs(microseconds) < 100 else f"{microseconds / 1000:.3f} ms"


def tally(operators: Iterable[str], most: int = 10) -> str:
    counts = Counter(name.rpartition(".")[2] for name in operators)
    listed = [name if count == 1 else f"{name} x{count}" for name, count in counts.items()]
    return ", ".join(listed[:most]) + ", ..." * (len(listed) > most)


def shapes_text(shapes: Mapping[str, Sequence[int]]) -> str:
    listed = [f"{name} {list(shape)}" for name, shape in itertools.islice(shapes.items(), 3)]
    return ", ".join(listed or ["none"]) + ", ..." * (len(shapes) > len(listed))
