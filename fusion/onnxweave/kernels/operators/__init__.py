"""The registry of operators that we generate kernels for."""

from __future__ import annotations

from collections.abc import Mapping

from onnxweave.kernels.operators import (
    convolution,
    diffusion,
    elementwise,
    embedding,
    gather,
    layout,
    norms,
    packed,
    products,
    quantise,
    reductions,
    resize,
    rotary,
    sample,
    scatter,
    views,
    windows,
)
from onnxweave.kernels.operators.base import Operator

# Before this, broadcasting was an attribute and several operators meant something else.
FIRST_OPSET = 7

OPERATORS: Mapping[str, type[Operator]] = {
    **dict.fromkeys(elementwise.FORMULAS, elementwise.Tabled),
    "BitShift": elementwise.BitShift,
    "Cast": elementwise.Cast,
    "Clip": elementwise.Clip,
    "Gelu": elementwise.Gelu,
    "com.microsoft.FastGelu": elementwise.Gelu,
    "Mean": elementwise.Mean,
    "Mod": elementwise.Mod,
    "Pow": elementwise.Pow,
    "Sign": elementwise.Sign,
    "Where": elementwise.Where,
    "Flatten": views.Flatten,
    "Identity": views.View,
    "Reshape": views.Reshape,
    "Squeeze": views.Squeeze,
    "Unsqueeze": views.Unsqueeze,
    "Concat": layout.Concat,
    "ConstantOfShape": layout.ConstantOfShape,
    "Expand": layout.Expand,
    "Pad": layout.Pad,
    "Range": layout.Range,
    "Slice": layout.Slice,
    "Split": layout.Split,
    "Tile": layout.Tile,
    "Transpose": layout.Transpose,
    "Trilu": layout.Trilu,
    "Resize": resize.Resize,
    "GridSample": sample.GridSample,
    "ScatterND": scatter.ScatterND,
    "Gather": gather.Gather,
    "com.microsoft.GatherBlockQuantized": packed.GatherBlockQuantized,
    "GatherElements": gather.GatherElements,
    "GatherND": gather.GatherND,
    **dict.fromkeys(reductions.REDUCTIONS, reductions.Reduction),
    **dict.fromkeys(["ArgMax", "ArgMin"], reductions.ArgExtreme),
    **dict.fromkeys(["Softmax", "LogSoftmax"], reductions.Softmax),
    "GlobalLpPool": reductions.GlobalLpPool,
    "BatchNormalization": norms.BatchNorm,
    "GroupNormalization": norms.GroupNorm,
    "InstanceNormalization": norms.GroupNorm,
    "LayerNormalization": norms.LayerNorm,
    "RMSNormalization": norms.LayerNorm,
    "SimplifiedLayerNormalization": norms.LayerNorm,
    "com.microsoft.SkipLayerNormalization": norms.SkipLayerNorm,
    "com.microsoft.SkipSimplifiedLayerNormalization": norms.SkipLayerNorm,
    "com.microsoft.GroupNorm": diffusion.SkipGroupNorm,
    "com.microsoft.SkipGroupNorm": diffusion.SkipGroupNorm,
    "com.microsoft.BiasSplitGelu": diffusion.BiasSplitGelu,
    "com.microsoft.EmbedLayerNormalization": embedding.EmbedLayerNorm,
    **dict.fromkeys(["AveragePool", "LpPool", "MaxPool"], windows.Pool),
    "CumSum": windows.CumSum,
    "LRN": windows.LRN,
    "DequantizeLinear": quantise.Dequantize,
    "QuantizeLinear": quantise.Quantize,
    "RotaryEmbedding": rotary.RotaryEmbedding,
    "com.microsoft.RotaryEmbedding": rotary.RotaryEmbedding,
}

# These have kernels in cuBLAS, cuDNN or ORT too, so the option `matmul` decides.
PRODUCTS: Mapping[str, type[Operator]] = {
    "Conv": convolution.Conv,
    "Gemm": products.Gemm,
    "MatMul": products.MatMul,
    "com.microsoft.FusedMatMul": products.MatMul,
    "com.microsoft.MatMulNBits": packed.MatMulNBits,
}
