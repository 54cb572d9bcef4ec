"""How an error names a node to the model's author, also after a rewrite has replaced it."""

from __future__ import annotations

import onnx_ir as ir

_KEY = "onnxweave stands for"
_MOST_BYTES = 150  # Of a name, so that the runtime's message has room for the sizes.


def stand_for(new: ir.Node, old: ir.Node) -> None:
    new.metadata_props[_KEY] = as_authored(old)


def as_authored(node: ir.Node) -> str:
    """With its output, since a node that had no name was given one by us."""
    output = next((value.name for value in node.outputs if value.name), None)
    own = f"{_quoted(node.name)} ({node.op_type}, output {_quoted(output)})"
    return node.metadata_props.get(_KEY, own)


def _quoted(name: str | None) -> str:
    """Of a long one, the end, which is where exporters' names differ."""
    encoded = repr(name or "").encode()
    if len(encoded) > _MOST_BYTES:
        encoded = encoded[:1] + b"..." + encoded[-_MOST_BYTES:]
    return encoded.decode(errors="ignore")
