"""What each operator does to precision, and which of them ORT's CUDA provider has in fp16."""

from __future__ import annotations

import onnx_ir as ir

from onnxweave.analysis.dependences import all_nodes, operator_name
from onnxweave.analysis.facts import Facts
from onnxweave.analysis.placement import is_left_to_cpu


def _names(standard: str, contrib: str = "") -> frozenset[str]:
    return frozenset([*standard.split(), *(f"com.microsoft.{name}" for name in contrib.split())])


PRODUCTS = _names(
    "Attention Conv ConvTranspose Einsum Gemm MatMul",
    "Attention FusedMatMul GroupQueryAttention MatMulNBits MultiHeadAttention NhwcConv",
)
MOVES = _names(
    """Concat DepthToSpace Expand Flatten Gather GatherElements GatherND Identity Pad Reshape Slice
    SpaceToDepth Split Squeeze Tile Transpose Trilu Unsqueeze Where"""
)
# They keep their sums in fp32 whatever their inputs are, in ORT's kernels as in ours.
NORMS = _names(
    """BatchNormalization InstanceNormalization LayerNormalization RMSNormalization
    SimplifiedLayerNormalization""",
    """EmbedLayerNormalization GroupNorm SkipGroupNorm SkipLayerNormalization
    SkipSimplifiedLayerNormalization""",
)
SOFTMAXES = _names("LogSoftmax Softmax")
BOUNDS = _names("Clip Max Min")
_OTHERS = _names(
    """Abs Add AveragePool Div Elu Erf Gelu GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish
    LeakyRelu LRN MaxPool Mul Neg Pow PRelu ReduceMax ReduceMin Relu Resize RotaryEmbedding Selu
    Sigmoid Softplus Softsign Sqrt Sub Sum Tanh ThresholdedRelu Upsample""",
    "BiasAdd BiasGelu BiasSplitGelu FastGelu Gelu QuickGelu RotaryEmbedding",
)
CONVERTIBLE = PRODUCTS | MOVES | NORMS | SOFTMAXES | BOUNDS | _OTHERS

# Their results grow with the sizes or explode with the values, so no sample bounds them.
UNBOUNDED = _names(
    """CumSum Exp Reciprocal ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMean ReduceProd
    ReduceSum ReduceSumSquare"""
)
# They give the same for a value in either type.
INDIFFERENT = _names("Cast IsNaN Shape Size")
DECISIONS = _names(
    """ArgMax ArgMin Ceil Equal Floor Greater GreaterOrEqual Hardmax Less LessOrEqual NonZero
    NonMaxSuppression QuantizeLinear Round Sign TopK Unique"""
)
MASKS = {"Attention": 3, "com.microsoft.Attention": 5, "com.microsoft.MultiHeadAttention": 5}

# Scales. ORT's group norms declare fp16 ones too, but refuse them when they run.
_ALWAYS_FLOAT = dict.fromkeys(_names("Resize Upsample", "GroupNorm SkipGroupNorm"), (1, 2))
_STATISTICS = dict.fromkeys(NORMS, (1, 2)) | {"com.microsoft.SkipGroupNorm": ()}
_STATISTICS["com.microsoft.EmbedLayerNormalization"] = ()
_OF_ONE_TYPE = NORMS | _names("Add Concat Conv ConvTranspose Div Gemm MatMul Mul Sub")


def has_half_kernel(operator: str, opset: int) -> bool:
    if operator == "Clip" and opset < 12:
        return False
    return operator in CONVERTIBLE and not is_left_to_cpu(operator, opset, ir.DataType.FLOAT16)


class Floats:
    """The fp32 values of a graph. `Facts` knows no type where it knows no rank."""

    def __init__(self, graph: ir.Graph, facts: Facts) -> None:
        self._opset = graph.opset_imports.get("", 0)
        self._types = {value: kind.dtype for value, kind in facts.types.items()}
        for node in all_nodes(graph):
            inputs, name = [*filter(None, node.inputs)], operator_name(node)
            if name == "Cast":
                self._types[node.outputs[0]] = ir.DataType(node.attributes.get_int("to", 0))
            if name in _OF_ONE_TYPE and "Embed" not in name and any(v in self for v in inputs):
                self._types |= {v: ir.DataType.FLOAT for v in inputs if self.dtype(v) is None}
            if name in CONVERTIBLE | UNBOUNDED and self.operands(node):
                self._types |= dict.fromkeys(self.results(node, unknown=True), ir.DataType.FLOAT)

    def __contains__(self, value: ir.Value | None) -> bool:
        return value is not None and self.dtype(value) == ir.DataType.FLOAT

    def dtype(self, value: ir.Value) -> ir.DataType | None:
        declared = value.dtype if isinstance(value.type, ir.TensorType) else None
        return self._types.get(value, declared)

    def operands(self, node: ir.Node) -> dict[int, ir.Value]:
        """By position, the inputs that change their type with the node."""
        wide = _ALWAYS_FLOAT.get(operator_name(node), ())
        found = {p: v for p, v in enumerate(node.inputs) if v and v in self and p not in wide}
        return {} if node.op_type == "Pow" and 0 not in found else found

    def results(self, node: ir.Node, unknown: bool = False) -> list[ir.Value]:
        """Likewise the outputs. With `unknown`, the first if its type was not inferred."""
        if unknown:
            return [value for value in node.outputs[:1] if self.dtype(value) is None]
        others = _STATISTICS.get(operator_name(node), ())
        return [v for place, v in enumerate(node.outputs) if v in self and place not in others]

    def is_convertible(self, node: ir.Node) -> bool:
        values = (value for value in (*node.inputs, *node.outputs) if value and value.name)
        used = (value for value in values if value.uses() or value.is_graph_output())
        narrower = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16, None)
        return (
            has_half_kernel(operator_name(node), self._opset)
            and bool(self.operands(node))
            and not any(self.dtype(value) in narrower for value in used)
            and node.attributes.get_int("stash_type", 1) == ir.DataType.FLOAT
            and not (node.op_type == "BatchNormalization" and len(node.outputs) > 1)
        )
