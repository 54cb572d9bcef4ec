"""Each operator that a plan may invoke, as a node of its own and as the only step of a call."""

import math
from dataclasses import dataclass, field

import numpy as np
from onnx import TensorProto, helper

from onnxweave.runtime.operators import CONTRIB
from onnxweave.runtime.plan import (
    Branch,
    HostOperand,
    Invoke,
    LaunchPlan,
    Operand,
    Pointer,
    Scalar,
    Tensor,
)
from onnxweave.sizes import less
from tests.runtime.helpers import FLOAT, INT32, OUT, N, X, Y, fused_model, only, over

FLOAT16, BFLOAT16 = TensorProto.FLOAT16, TensorProto.BFLOAT16


@dataclass(frozen=True)
class Example:
    """An input is the shape of a floating-point tensor, an array, a host's number, or None."""

    op_type: str
    inputs: tuple
    outputs: tuple
    attributes: dict = field(default_factory=dict)
    domain: str = ""
    opset: int = 22

    def operands(self, dtype):
        def operand(given, index):
            if isinstance(given, int):
                return HostOperand((given,), Tensor(INT32, ()))
            if isinstance(given, np.ndarray):
                kind = helper.np_dtype_to_tensor_dtype(given.dtype)
                return Operand(Pointer("input", index), Tensor(kind, given.shape))
            return given and Operand(Pointer("input", index), Tensor(dtype, given))

        operands = []
        for given in self.inputs:
            operands.append(operand(given, sum(isinstance(o, Operand) for o in operands)))
        return tuple(operands)

    def plan(self, dtype):
        inputs = self.operands(dtype)
        outputs = tuple(
            shape and Operand(Pointer("output", number), Tensor(dtype, shape))
            for number, shape in enumerate(self.outputs)
        )
        version = 1 if self.domain else self.opset
        step = Invoke(self.op_type, self.domain, version, self.attributes, inputs, outputs)
        given = tuple(operand.tensor for operand in inputs if isinstance(operand, Operand))
        return LaunchPlan(given, tuple(o.tensor for o in outputs if o), only(step))

    def fused(self, dtype):
        return _between_casts(fused_model(self.plan(dtype)), dtype)

    def native(self, dtype):
        model = fused_model(self.plan(dtype))
        graph, names = model.graph, []
        del model.functions[:], graph.initializer[:], model.opset_import[:]
        for operand in self.operands(dtype):
            if isinstance(operand, HostOperand):
                graph.initializer.append(helper.make_tensor("total", INT32, [], operand.values))
                names.append("total")
            else:
                names.append(f"in{operand.buffer.index}" if operand else "")
        results = [output.name for output in graph.output]
        graph.node[0].CopyFrom(
            helper.make_node(self.op_type, names, results, domain=self.domain, **self.attributes)
        )
        model.opset_import.extend(map(helper.make_opsetid, ("", CONTRIB), (self.opset, 1)))
        return _between_casts(model, dtype)

    def feeds(self):
        """Sixteenths, which every type holds exactly."""
        random = np.random.default_rng(0)
        arrays = [
            given
            if isinstance(given, np.ndarray)
            else np.float32(random.integers(-9, 9, given) / 16)
            for given in self.inputs
            if not isinstance(given, int | None)
        ]
        return {f"in{number}": array for number, array in enumerate(arrays)}


def _between_casts(model, dtype):
    """NumPy has no bf16, so every model takes and gives floats."""
    graph = model.graph
    (node,) = graph.node
    for values, names in ((graph.input, node.input), (graph.output, node.output)):
        for value in values:
            if value.type.tensor_type.elem_type == dtype != FLOAT:
                value.type.tensor_type.elem_type = FLOAT
                names[list(names).index(value.name)] = inner = f"narrow_{value.name}"
                graph.value_info.append(helper.make_tensor_value_info(inner, dtype, None))
                if names is node.input:
                    graph.node.append(helper.make_node("Cast", [value.name], [inner], to=dtype))
                else:
                    graph.node.append(helper.make_node("Cast", [inner], [value.name], to=FLOAT))
    return model


_TOKENS, _HEADS, _CACHE = (2, 8, 32), (2, 2, 8, 16), (2, 2, 12, 16)
_PACKED = (np.arange(16 * 16) % 251).astype(np.uint8).reshape(16, 1, 16)
EXAMPLES = {
    "MatMul": Example("MatMul", (_TOKENS, (32, 16)), ((2, 8, 16),)),
    "Gemm": Example("Gemm", ((8, 32), (16, 32), (16,)), ((8, 16),), {"transB": 1, "alpha": 0.5}),
    "Gemm without a bias": Example("Gemm", ((8, 32), (32, 16), None), ((8, 16),)),
    "Conv": Example(
        "Conv",
        ((1, 4, 8, 8), (6, 2, 3, 3), (6,)),
        ((1, 6, 4, 4),),
        {"group": 2, "pads": (1, 1, 1, 1), "strides": (2, 2)},
    ),
    "Conv without a bias": Example(
        "Conv", ((1, 4, 8), (6, 4, 3), None), ((1, 6, 8),), {"auto_pad": "SAME_UPPER"}
    ),
    "Softmax": Example("Softmax", (_TOKENS,), (_TOKENS,)),
    "LogSoftmax": Example("LogSoftmax", (_TOKENS,), (_TOKENS,)),
    "Softmax, flattened": Example("Softmax", (_TOKENS,), (_TOKENS,), opset=12),
    "FusedMatMul": Example(
        "FusedMatMul", (_HEADS, _HEADS), ((2, 2, 8, 8),), {"transB": 1, "alpha": 0.25}, CONTRIB
    ),
    "Attention": Example("Attention", (_HEADS,) * 3, (_HEADS, None), {"is_causal": 1}, opset=23),
    "Attention with a cache": Example(
        "Attention",
        (_HEADS, _HEADS, _HEADS, None, (2, 2, 4, 16), (2, 2, 4, 16)),
        (_HEADS, _CACHE, _CACHE),
        {"scale": 0.5},
        opset=24,
    ),
    "ORT's Attention": Example(
        "Attention",
        (_TOKENS, (32, 96), (96,), None, None, (2, 2, 8, 8)),
        (_TOKENS, None),
        {"num_heads": 2},
        CONTRIB,
    ),
    "MultiHeadAttention": Example(
        "MultiHeadAttention",
        (_TOKENS, _TOKENS, _TOKENS, None, np.int32([8, 5]), None),
        (_TOKENS, None, None),
        {"num_heads": 2},
        CONTRIB,
    ),
    "MatMulNBits": Example(
        "MatMulNBits",
        (_TOKENS, _PACKED, (16,)),
        ((2, 8, 16),),
        {"K": 32, "N": 16, "bits": 4, "block_size": 32},
        CONTRIB,
    ),
    "SkipSimplifiedLayerNormalization": Example(
        "SkipSimplifiedLayerNormalization", (_TOKENS, _TOKENS, (32,)), (_TOKENS,), {}, CONTRIB
    ),
    "GroupQueryAttention": Example(
        "GroupQueryAttention",
        (*[(2, 1, 32)] * 3, _HEADS, _HEADS, np.int32([8, 8]), 9),
        ((2, 1, 32), (2, 2, 9, 16), (2, 2, 9, 16)),
        {"num_heads": 2, "kv_num_heads": 2},
        CONTRIB,
    ),
}


def operand(buffer, *shape):
    return Operand(buffer, Tensor(FLOAT, shape))


def operator_plan(op_type, *operands):
    """One operator, from the call's inputs to its one output."""
    step = Invoke(op_type, "", 17, {}, operands[:-1], operands[-1:])
    tensors = tuple(item.tensor for item in operands)
    return LaunchPlan(tensors[:-1], tensors[-1:], only(step))


def convolution_plan():
    return operator_plan(
        "Conv", operand(X, 1, 1, N), operand(Y, 1, 1, 2), operand(OUT, 1, 1, N - 1)
    )


def convolution_feeds(length):
    return {"in0": np.arange(length, dtype=np.float32)[None, None], "in1": np.float32([[[1, 2]]])}


def choosing_plan(op_type="MatMul", **attributes):
    """One kernel below 8 rows. From there on a kernel, a product, and another kernel."""

    doubled, product, count = Pointer("scratch", 0), Pointer("scratch", 1), 4 * N
    factors = operand(doubled, N, 4), operand(Y, 4, 4)

    def reverse(source, target):
        return (over(count, "twice_reversed", source, target, Scalar(count, 32)),)

    multiply = Invoke(op_type, "", 17, attributes, factors, (operand(product, N, 4),))
    steps = reverse(X, doubled), multiply, reverse(product, OUT)
    branches = Branch(less(N, 8), (reverse(X, OUT),)), Branch(1, steps, (4 * count,) * 2)
    matrix = Tensor(FLOAT, (N, 4))
    return LaunchPlan((matrix, Tensor(FLOAT, (4, 4))), (matrix,), branches)


def choosing_feeds(rows):
    shapes = {"in0": (rows, 4), "in1": (4, 4)}
    return {k: np.float32(np.arange(math.prod(s)) % 7).reshape(s) for k, s in shapes.items()}


def expected_choice(feeds):
    doubled = 2 * np.flip(feeds["in0"])
    return doubled if len(doubled) < 8 else 2 * np.flip(doubled @ feeds["in1"])
