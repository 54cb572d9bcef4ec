"""Writes the nodes that work channels last as ONNX's operators between Transposes.

Stock ORT cancels the Transposes, and is left with the graph that it was given at first.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import onnx
import onnx_ir as ir
from onnx import helper

from onnxweave.kernels.operators.channels_last import (
    DEPTHWISE,
    DOMAIN,
    GROUPED_NORM,
    PLAIN_NAMES,
    PRODUCTS,
    filters_to_last,
    inverse,
    to_first,
    to_last,
)
from onnxweave.model import protos

RANK = "rank"  # An attribute of each such node.
UNMOVED = "unmoved"  # One of some: the result's shape as Reshape takes it, if no element moves.
_PART_OF = "onnxweave: part of "


def needs_call(node: ir.Node) -> bool:
    """Whether only a kernel of ours can spare it the Transposes. A convolution has cuDNN too."""
    return node.domain == DOMAIN and node.op_type not in PRODUCTS


def owner(node: onnx.NodeProto) -> str:
    """The name of the node that this one helps to spell, or else its own."""
    is_part = node.doc_string.startswith(_PART_OF)
    return node.doc_string.removeprefix(_PART_OF) if is_part else node.name


def spelled(model: onnx.ModelProto) -> onnx.ModelProto:
    """As ORT can run it. Each operator keeps its node's name."""
    if all(opset.domain != DOMAIN for opset in model.opset_import):
        return model
    model = protos.copy(model)
    for graph in protos.innermost_first(model):
        protos.assign(graph.node, [part for node in graph.node for part in spelling(node)])
    protos.assign(model.opset_import, [o for o in model.opset_import if o.domain != DOMAIN])
    return model


def spelling(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
    if node.domain != DOMAIN:
        yield node
        return
    settings = {attribute.name: attribute for attribute in node.attribute}
    rank, inputs, parts = settings.pop(RANK).i, list(node.input), _Parts(node)
    unmoved = settings.pop(UNMOVED, None)
    inputs[0] = parts.add("Transpose", inputs[:1], perm=to_first(rank))
    op_type, source = node.op_type, inputs[0]
    if op_type in PRODUCTS:
        inputs[1] = parts.add("Transpose", inputs[1:2], perm=to_first(rank))
    elif op_type == DEPTHWISE:
        inputs[1] = parts.add("Transpose", inputs[1:2], perm=inverse(filters_to_last(rank)))
    elif op_type == GROUPED_NORM:
        inputs[0] = parts.reshape(source, [0, settings.pop("groups").i, -1])
    result = parts.add(PLAIN_NAMES.get(op_type, op_type), inputs)
    main = parts.nodes[-1]
    main.name, main.doc_string = node.name, ""
    main.attribute.extend(settings.values())
    if node.op_type == GROUPED_NORM:
        result = parts.add("Reshape", [result, parts.add("Shape", [source])])
    if unmoved:
        parts.reshape(result, unmoved.ints)
    elif "keepdims" not in settings or settings["keepdims"].i:
        parts.add("Transpose", [result], perm=to_last(rank))
    parts.nodes[-1].output[0] = node.output[0]
    yield from parts.nodes


class _Parts:
    def __init__(self, whole: onnx.NodeProto) -> None:
        self._whole, self.nodes = whole, list[onnx.NodeProto]()

    def add(
        self, op_type: str, inputs: Sequence[str], **attributes: Sequence[int] | onnx.TensorProto
    ) -> str:
        result = f"{self._whole.output[0]}/channels_first_{len(self.nodes)}"
        name, note = (result, _PART_OF + self._whole.name) if self._whole.name else ("", "")
        node = helper.make_node(op_type, inputs, [result], name, note, None, None, **attributes)
        self.nodes.append(node)
        return result

    def reshape(self, source: str, shape: Sequence[int]) -> str:
        target = helper.make_tensor("", onnx.TensorProto.INT64, [len(shape)], shape)
        return self.add("Reshape", [source, self.add("Constant", [], value=target)])
