"""One token of a Llama from `models.decoders` in PyTorch, as its users would write it for speed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

_EPSILON = 1e-5


def step_in_torch(
    model: onnx.ModelProto, caches: Mapping[str, NDArray[Any]], device: str
) -> Callable[[Any, Any], Any]:
    """From a token and its position, the cache's last, to the logits.

    The cache is updated in place, and Q, K and V are one product, as are gate and up.
    """
    import torch

    functional, nodes = torch.nn.functional, model.graph.node
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}

    def tensor(array: NDArray[Any]) -> Any:
        return torch.from_numpy(np.array(array, order="C")).to(device)

    *products, embedding = (tensor(stored[n.input[1]].T) for n in nodes if n.op_type == "MatMul")
    scales = iter([tensor(stored[n.input[-1]]) for n in nodes if "Normalization" in n.op_type])
    attentions = [node for node in nodes if node.op_type == "GroupQueryAttention"]
    cos, sin = (tensor(stored[name]) for name in attentions[0].input[7:9])
    layers = []
    for number, node in enumerate(attentions):
        qkv, out, gate, up, down = products[5 * number : 5 * number + 5]
        cache = (tensor(caches[name]) for name in node.input[3:5])
        layers.append((next(scales), qkv, *cache, out, next(scales), torch.cat([gate, up]), down))
    last = next(scales)

    def norm(x: Any, scale: Any) -> Any:
        return functional.rms_norm(x, scale.shape, scale, _EPSILON)

    def turned(x: Any, c: Any, s: Any) -> Any:
        low, high = x.float().chunk(2, dim=-1)
        return torch.cat([low * c - high * s, high * c + low * s], dim=-1).to(x.dtype)

    def forward(token: Any, position: Any) -> Any:
        x, c, s = functional.embedding(token, embedding), cos[position], sin[position]
        for first, qkv, keys, values, out, second, gate_up, down in layers:
            _, groups, _, size = keys.shape
            heads = functional.linear(norm(x, first), qkv).view(1, -1, 1, size)
            qk = turned(heads[:, :-groups], c, s)
            keys[:, :, position], values[:, :, position] = qk[:, -groups:], heads[:, -groups:]
            queries = qk[:, :-groups]
            mixed = functional.scaled_dot_product_attention(queries, keys, values, enable_gqa=True)
            x = x + functional.linear(mixed.reshape(1, 1, -1), out)
            gate, up = functional.linear(norm(x, second), gate_up).chunk(2, dim=-1)
            x = x + functional.linear(functional.silu(gate) * up, down)
        return functional.linear(norm(x, last), embedding)

    return forward
