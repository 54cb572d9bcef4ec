"""Layers of the benchmark models at batch 1, each chosen to reach a kernel of ours."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx.parser

from benchmarks.gpu_checks import torch_layers
from benchmarks.gpu_checks.device import Array
from benchmarks.gpu_checks.features import (
    ROOMY,
    SMALL,
    SPLIT,
    TF32,
    Feature,
    a_kernel_for,
    fewer_operations_than,
    one_launch_of,
)
from benchmarks.gpu_checks.torch_layers import Rivals

_HEADER = '<ir_version: 9, opset_import: ["": 20, "com.microsoft": 1]>'
_CAUSAL = """shape = Shape(q)  count = Gather(shape, two)  keys = Range(zero, count, one)
    rows = Unsqueeze(keys, last)  seen = LessOrEqual(keys, rows)  z = Where(seen, m, hidden)"""


@dataclass(frozen=True)
class Random:
    """Normal values, which are drawn only when a layer runs."""

    shape: tuple[int | str, ...]
    spread: float = 1
    mean: float = 0
    dtype: str = ""  # If not the layer's. Integers are uniform below `spread`.


@dataclass(frozen=True)
class Layer:
    """The result of `body` is `y`."""

    name: str
    inputs: Mapping[str, Random]
    weights: Mapping[str, Random | Array]
    body: str
    features: Sequence[Feature]
    rivals: Rivals
    dtype: str = "float16"
    dims: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def feeds(self) -> dict[str, Array]:
        return self._drawn(self.inputs, 0)

    @property
    def constants(self) -> dict[str, Array]:
        return self._drawn(self.weights, 1)

    def model(self) -> onnx.ModelProto:
        model = onnx.parser.parse_model(f"{_HEADER} layer () => () {{ {self.body} }}")

        def described(name: str, dtype: str, shape: Any) -> onnx.ValueInfoProto:
            element = onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype or self.dtype))
            return onnx.helper.make_tensor_value_info(name, element, shape)

        graph, constants = model.graph, self.constants
        graph.input.extend(described(name, x.dtype, x.shape) for name, x in self.inputs.items())
        graph.output.append(described("y", "", None))
        graph.initializer.extend(map(onnx.numpy_helper.from_array, constants.values(), constants))
        return model

    def _drawn(self, wanted: Mapping[str, Random | Array], seed: int) -> dict[str, Array]:
        rng = np.random.default_rng(seed)

        def drawn(kind: Random) -> Array:
            shape = [self.dims[size] if isinstance(size, str) else size for size in kind.shape]
            if kind.dtype.startswith("int"):
                return rng.integers(0, int(kind.spread), shape).astype(kind.dtype)
            numbers = rng.standard_normal(shape, np.float32) * kind.spread + kind.mean
            return np.asarray(numbers, kind.dtype or self.dtype)

        return {name: drawn(x) if isinstance(x, Random) else x for name, x in wanted.items()}


def dense(rows: int, columns: int, depth: int, *features: Feature, dtype: str = "float16") -> Layer:
    """With `SMALL` the rows are dynamic, and with a norm among the features one comes first."""
    weights = {"w": Random((depth, columns), depth**-0.5), "b": Random((columns,), 0.1)}
    dims, has_norm = {"rows": rows} if SMALL in features else {}, FOLDED_NORM in features
    body = "p = MatMul(x, w)  s = Add(p, b)  y = Relu(s)"
    if has_norm:
        weights |= {"scale": Random((depth,), 0.1, 1), "shift": Random((depth,), 0.1)}
        body = "n = LayerNormalization(x, scale, shift)  p = MatMul(n, w)  s = Add(p, b)"
        body += '  y = Gelu<approximate = "tanh">(s)'
    name = f"{'norm and ' * has_norm}product {'dynamic ' * bool(dims)}{rows}x{columns}x{depth}"
    inputs = {"x": Random(("rows" if dims else rows, depth))}
    rivals = torch_layers.products(has_norm)
    return Layer(f"{name}, {dtype}", inputs, weights, body, features, rivals, dtype, dims)


def conv(
    channels: int,
    side: int,
    filters: int,
    taps: int,
    *features: Feature,
    stride: int = 1,
    dtype: str = "float16",
) -> Layer:
    """As inside a model, it gets and gives its channels last."""
    shape = filters, channels, taps, taps
    weights = {"w": Random(shape, math.prod(shape[1:]) ** -0.5), "b": Random((filters,), 0.1)}
    body = f"""t = Transpose<perm = [0, 3, 1, 2]>(x)
        c = Conv<pads = {[taps // 2] * 4}, strides = {[stride] * 2}>(t, w, b)
        r = Relu(c)  y = Transpose<perm = [0, 2, 3, 1]>(r)"""
    name = f"convolution {taps}x{taps}, {channels} to {filters} at {side}, {dtype}"
    inputs, rivals = {"x": Random((1, side, side, channels))}, torch_layers.convolutions(stride)
    return Layer(name, inputs, weights, body, (one_launch_of("Conv"), *features), rivals, dtype)


def attention(
    heads: int,
    tokens: int,
    size: int,
    *more: Feature,
    window: int = 0,
    is_computed: bool = False,
    dtype: str = "float16",
) -> Layer:
    """A query sees its own key and the `window` - 1 before it. With no window, it sees all.

    If the causal mask `is_computed`, the length is dynamic, and no tensor holds the mask.
    """
    length, dims = ("tokens", {"tokens": tokens}) if is_computed else (tokens, {})
    inputs = dict.fromkeys("qkv", Random((1, heads, length, size)))
    weights = {"scale": np.array(size**-0.5, dtype)}
    features, name, masking = [one_launch_of("Softmax", "MatMul"), *more], "", "z = Identity(m)"
    if window:
        back = np.subtract.outer(*[np.arange(tokens, dtype=np.int16)] * 2)
        is_seen, hidden = (back >= 0) & (back < window), np.array(-np.inf, dtype)
        # Halfway between the work for the keys that are seen, and that for all.
        features.append(fewer_operations_than(2 * heads * size * (tokens**2 + is_seen.sum())))
        name = "causal " if window == tokens else f"window of {window}, "
        if is_computed:
            name, masking = f"dynamic {name}", _CAUSAL
            numbers = {"zero": 0, "one": 1, "two": 2, "last": [1]}
            weights |= {"hidden": hidden, **{key: np.array(n) for key, n in numbers.items()}}
        else:
            weights["mask"], masking = np.where(is_seen, 0, hidden), "z = Add(m, mask)"
    body = f"""t = Transpose<perm = [0, 1, 3, 2]>(k)  s = MatMul(q, t)  m = Mul(s, scale)
        {masking}  p = Softmax(z)  y = MatMul(p, v)"""
    name += f"attention {heads}x{tokens}x{size}, {dtype}"
    rivals = torch_layers.attentions(window == tokens, 0 < window < tokens, dtype == "float16")
    return Layer(name, inputs, weights, body, features, rivals, dtype, dims)


def group_norm(channels: int, side: int) -> Layer:
    """After a convolution's bias. An operator that saves no launch would stay with ORT."""
    inputs = {"x": Random((1, side, side, channels))}
    weights = {n: Random((channels,), 0.1, mean, "float32") for n, mean in (("g", 1), ("b", 0))}
    weights["shift"] = Random((channels,), 0.1)
    body = "s = Add(x, shift)  y = com.microsoft.GroupNorm<groups = 32, activation = 1>(s, g, b)"
    name, rivals = f"GroupNorm of {channels} at {side}", torch_layers.group_norms()
    return Layer(name, inputs, weights, body, [a_kernel_for("GroupNorm")], rivals)


def gated_gelu(tokens: int, width: int) -> Layer:
    def compute(torch: Any, t: Any) -> Any:
        value, gate = (t.x * t.g + t.b).chunk(2, -1)
        return value * torch.nn.functional.gelu(gate)

    inputs = {"x": Random((1, tokens, width))}
    weights = {"g": Random((width,), 0.1, 1), "b": Random((width,), 0.1)}
    body = "s = Mul(x, g)  y = com.microsoft.BiasSplitGelu(s, b)"
    name, features = f"BiasSplitGelu {tokens}x{width}", [a_kernel_for("BiasSplitGelu")]
    return Layer(name, inputs, weights, body, features, torch_layers.eager(compute))


def embedding(tokens: int, width: int, words: int) -> Layer:
    def compute(torch: Any, t: Any) -> Any:
        rows = torch.nn.functional.embedding(t.ids, t.words) + t.places
        return torch.layer_norm(rows, t.g.shape, t.g, t.b, 1e-12)

    inputs = {"ids": Random((1, tokens), words, dtype="int32")}
    weights = {"words": Random((words, width)), "places": Random((tokens, width))}
    weights |= {"g": Random((width,), 0.1, 1), "b": Random((width,), 0.1)}
    body = "y, lengths = com.microsoft.EmbedLayerNormalization(ids, , words, places, , g, b)"
    name, features = f"embedding {tokens}x{width}", [a_kernel_for("EmbedLayerNormalization")]
    return Layer(name, inputs, weights, body, features, torch_layers.eager(compute))


def grid_sample(channels: int, side: int) -> Layer:
    def compute(torch: Any, t: Any) -> Any:
        return torch.nn.functional.grid_sample(t.x, t.grid, align_corners=False)

    inputs = {"x": Random((1, channels, side, side)), "grid": Random((1, side, side, 2), 0.5)}
    body, features = "s = GridSample(x, grid)  y = Relu(s)", [a_kernel_for("GridSample")]
    rivals = torch_layers.eager(lambda torch, t: compute(torch, t).relu_())
    return Layer(
        f"GridSample of {channels} at {side}", inputs, {}, body, features, rivals, "float32"
    )


FOLDED_NORM = one_launch_of("LayerNormalization", "MatMul")

# The kinds alternate, so that a run that is cut short still has some of each.
LAYERS = (
    dense(128, 768, 3072, SPLIT),
    conv(64, 56, 64, 3),
    attention(12, 128, 64),
    dense(128, 3072, 768, FOLDED_NORM),
    dense(128, 1152, 384, TF32, dtype="float32"),
    conv(512, 7, 512, 3, SPLIT),
    attention(12, 1024, 64, window=1024),
    dense(1500, 1536, 384, ROOMY),
    dense(32, 768, 768, SMALL),
    attention(12, 1024, 64, window=128),
    conv(256, 14, 1024, 1),
    conv(128, 28, 32, 3, TF32, dtype="float32"),
    attention(6, 1500, 64, SPLIT),
    dense(197, 2304, 768, FOLDED_NORM),
    conv(320, 32, 320, 3),
    group_norm(320, 32),
    conv(64, 160, 128, 3, stride=2),
    attention(8, 1024, 40),
    gated_gelu(1024, 2560),
    attention(12, 128, 32, TF32, dtype="float32"),
    embedding(128, 384, 4096),
    attention(12, 1024, 64, window=1024, is_computed=True),
    grid_sample(64, 80),
    attention(8, 256, 160),
)
