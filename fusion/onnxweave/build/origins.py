"""What a run that fails says of the original model's nodes, and of their sizes."""

from __future__ import annotations

from onnxweave.model.authored import as_authored
from onnxweave.planner.calls import Call, Complaint
from onnxweave.sizes import Expr, Size

_MOST_NODES = 3
_MOST_VALUES = 8


def call_origin(call: Call) -> str:
    names = list(dict.fromkeys(map(as_authored, call.nodes)))
    if len(names) > _MOST_NODES:
        names[1:-1] = [f"{len(names) - 2} more"]
    return f"node{'s' * (len(names) > 1)} {', '.join(names)}"


def check_origin(complaint: Complaint) -> tuple[str | Size, ...]:
    """An input that is a list of sizes, such as a Reshape's target, shows them."""
    if not (complaint.node and (operator := complaint.operator)):
        return ()
    parts: list[str | Size] = [f"node {as_authored(complaint.node)}"]
    for position, operand in ((n, one) for n, one in enumerate(operator.inputs) if one):
        values = operand.contents if position in operator.settings else None
        is_list = 0 < len(values or ()) <= _MOST_VALUES
        is_list = is_list and all(isinstance(value, int | Expr) for value in values or ())
        parts += [", " if len(parts) > 1 else ", given ", "values [" if is_list else "shape ["]
        numbers = values if values and is_list else operand.shape
        parts += [*(part for number in numbers for part in (", ", number))][1:]
        parts.append("]")
    return tuple(parts)
