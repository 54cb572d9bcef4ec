"""The libraries' best for one layer, through the PyTorch operators that lead straight to them."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Mapping
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np

from benchmarks.gpu_checks.device import Array

Run = Callable[[], Any]
# From the module `torch` and the layer's tensors by name. What it does before its `Run` is free.
Rival = Callable[[Any, SimpleNamespace], Run]
Rivals = Mapping[str, Rival]


def prepared(
    rival: Rival, feeds: Mapping[str, Array], weights: Mapping[str, Array], device: str, runs: int
) -> list[Run]:
    """Each has a copy of the weights to itself."""
    import torch

    torch.backends.cudnn.benchmark = True  # It times cuDNN's engines, and keeps the fastest.
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True

    def tensors(arrays: Mapping[str, Array]) -> dict[str, Any]:
        return {name: torch.from_numpy(np.array(a)).to(device) for name, a in arrays.items()}

    fed = tensors(feeds)
    return [rival(torch, SimpleNamespace(**fed, **tensors(weights))) for _ in range(runs)]


def products(has_norm: bool) -> Rivals:
    """With a bias that is a vector, PyTorch asks cuBLASLt for the epilogue. Its GELU uses tanh."""

    def rival(is_transposed: bool, torch: Any, t: SimpleNamespace) -> Run:
        w = t.w.T.contiguous().T if is_transposed else t.w

        def run() -> Any:
            x = torch.layer_norm(t.x, t.scale.shape, t.scale, t.shift) if has_norm else t.x
            return torch._addmm_activation(t.b, x, w, use_gelu=has_norm)

        return run

    return {"cuBLASLt": partial(rival, False), "cuBLASLt, TN": partial(rival, True)}


def convolutions(stride: int) -> Rivals:
    """Permuting channels-last tensors to PyTorch's order of axes moves nothing."""

    def rival(is_fused: bool, torch: Any, t: SimpleNamespace) -> Run:
        x, w = t.x.permute(0, 3, 1, 2), t.w.contiguous(memory_format=torch.channels_last)
        given = x, w, t.b, [stride] * 2, [w.shape[-1] // 2] * 2, [1, 1], 1
        if is_fused:
            return lambda: torch.cudnn_convolution_relu(*given).permute(0, 2, 3, 1)
        return lambda: torch.conv2d(*given).relu_().permute(0, 2, 3, 1)

    return {"cuDNN, fused": partial(rival, True), "cuDNN": partial(rival, False)}


def attentions(is_causal: bool, has_mask: bool, is_half: bool) -> Rivals:
    """A window reaches these only as a mask, which flash attention does not take."""

    def rival(backend: str, torch: Any, t: SimpleNamespace) -> Run:
        kernels = importlib.import_module("torch.nn.attention")
        attend, mask = (
            torch.nn.functional.scaled_dot_product_attention,
            t.mask if has_mask else None,
        )

        def run() -> Any:
            with kernels.sdpa_kernel(getattr(kernels.SDPBackend, f"{backend}_ATTENTION")):
                return attend(t.q, t.k, t.v, mask, is_causal=is_causal)

        return run

    backends = ["FLASH"] * (is_half and not has_mask) + ["EFFICIENT"] + ["CUDNN"] * is_half
    return {f"{backend.lower()} attention": partial(rival, backend) for backend in backends}


def group_norms() -> Rivals:
    def rival(torch: Any, t: SimpleNamespace) -> Run:
        scale, bias = t.g.to(t.x.dtype), t.b.to(t.x.dtype)

        def run() -> Any:
            normed = torch.group_norm((t.x + t.shift).permute(0, 3, 1, 2), 32, scale, bias)
            return torch.nn.functional.silu(normed).permute(0, 2, 3, 1)

        return run

    return {"PyTorch": rival}


def eager(compute: Callable[[Any, SimpleNamespace], Any]) -> Rivals:
    return {"PyTorch": lambda torch, t: partial(compute, torch, t)}
