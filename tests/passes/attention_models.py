"""Attention as exporters write it, with a choice of what is done to the scores."""

import numpy as np
import onnx

from tests.helpers import normal, parse

SCALED = "s = MatMul(q, kt)  scores = Div(s, four)"
ADDED = f"{SCALED}  hidden = Where(keep, zero, lowest)  masked = Add(hidden, scores)"
UNMASKED = "s = MatMul(q, kt)  masked = Mul(s, half)"
PLAIN = "p = Softmax<axis = 3>(masked)"
GUARDED = "raw = Softmax<axis = 3>(masked)  nan = IsNaN(raw)  p = Where(nan, zero, raw)"


def attention(scores=ADDED, softmax=PLAIN, dtype=np.float16, size=16, opset=17, sizes=(3, 16, 24)):
    """`sizes` are the batch, the queries and the keys."""
    kind, (batch, new, old) = "float16" if dtype == np.float16 else "float", sizes
    masks = {"keep": "bool", "bias": kind, "exact": "float"}
    declared = (f", {t}[{batch}, 1, {new}, {old}] {n}" for n, t in masks.items() if n in scores)
    text = f"""g ({kind}[{batch}, {new}, 2, {size}] x, {kind}[{batch}, 2, {old}, {size}] k,
        {kind}[{batch}, 2, {old}, {size}] v {"".join(declared)}) => ({kind}[?, ?, 2, {size}] y) {{
        q = Transpose<perm = [0, 2, 1, 3]>(x)  kt = Transpose<perm = [0, 1, 3, 2]>(k)
        {scores}  {softmax}
        o = MatMul(p, v)  y = Transpose<perm = [0, 2, 1, 3]>(o)
    }}"""
    numbers = {"zero": 0, "half": 0.5, "four": 4, "lowest": np.finfo(dtype).min}
    return parse(text, opset, **{name: np.array(n, dtype) for name, n in numbers.items()})


def feeds(model):
    """Every query sees the last key."""
    found = {}
    for seed, value in enumerate(model.graph.input):
        kind = value.type.tensor_type
        array = normal(*(size.dim_value for size in kind.shape.dim), seed=seed)
        if kind.elem_type == onnx.TensorProto.BOOL:
            array = (array > 0) | (np.arange(array.shape[-1]) == array.shape[-1] - 1)
        found[value.name] = array.astype(onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
    return found
