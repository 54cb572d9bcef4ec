"""A diffusion U-Net with the first two levels of Stable Diffusion's, at their real widths."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import nn

LATENT_CHANNELS, PROMPT_TOKENS, PROMPT_WIDTH = 4, 77, 768
_NARROW, _WIDE, _TIME_WIDTH = 320, 640, 1280
_GROUPS, _HEADS = 32, 8


class _Residual(nn.Module):  # type: ignore[misc]
    def __init__(self, before: int, after: int) -> None:
        super().__init__()
        self.first, self.second = _norm_and_conv(before, after), _norm_and_conv(after, after)
        self.time = nn.Linear(_TIME_WIDTH, after)
        self.shortcut = nn.Identity() if before == after else nn.Conv2d(before, after, 1)

    def forward(self, image: Any, time: Any) -> Any:
        inner = self.first(image) + self.time(nn.functional.silu(time))[:, :, None, None]
        inner = self.second(inner)
        return self.shortcut(image) + inner


def _norm_and_conv(before: int, after: int) -> Any:
    conv = nn.Conv2d(before, after, 3, padding=1)
    return nn.Sequential(nn.GroupNorm(_GROUPS, before), nn.SiLU(), conv)


class _Attention(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int, source_width: int) -> None:
        super().__init__()
        self.query = nn.Linear(width, width, bias=False)
        self.key = nn.Linear(source_width, width, bias=False)
        self.value = nn.Linear(source_width, width, bias=False)
        self.out = nn.Linear(width, width)

    def forward(self, tokens: Any, source: Any) -> Any:
        parts = self.query(tokens), self.key(source), self.value(source)
        batch, head = source.shape[0], parts[1].shape[-1] // _HEADS
        heads = [part.view(batch, -1, _HEADS, head).transpose(1, 2) for part in parts]
        mixed = nn.functional.scaled_dot_product_attention(*heads)
        return self.out(mixed.transpose(1, 2).reshape(batch, -1, _HEADS * head))


class _Transformer(nn.Module):  # type: ignore[misc]
    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter = nn.Sequential(nn.GroupNorm(_GROUPS, width, 1e-6), nn.Conv2d(width, width, 1))
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(3))
        self.own, self.cross = _Attention(width, width), _Attention(width, PROMPT_WIDTH)
        self.up, self.down = nn.Linear(width, 8 * width), nn.Linear(4 * width, width)
        self.leave = nn.Conv2d(width, width, 1)

    def forward(self, image: Any, prompt: Any) -> Any:
        batch, _, rows, columns = image.shape
        inner = self.enter(image)
        width = inner.shape[1]
        tokens = inner.permute(0, 2, 3, 1).reshape(batch, rows * columns, width)
        normed = self.norms[0](tokens)
        tokens = self.own(normed, normed) + tokens
        tokens = self.cross(self.norms[1](tokens), prompt) + tokens
        values, gates = self.up(self.norms[2](tokens)).chunk(2, dim=-1)
        tokens = self.down(values * nn.functional.gelu(gates)) + tokens
        return self.leave(tokens.reshape(batch, rows, columns, width).permute(0, 3, 1, 2)) + image


class UNet(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.time = nn.Sequential(
            nn.Linear(_NARROW, _TIME_WIDTH), nn.SiLU(), nn.Linear(_TIME_WIDTH, _TIME_WIDTH)
        )
        self.enter = nn.Conv2d(LATENT_CHANNELS, _NARROW, 3, padding=1)
        self.down = nn.ModuleList([_Residual(_NARROW, _NARROW), _Residual(_NARROW, _WIDE)])
        self.down_attention = _Transformer(_NARROW)
        self.shrink = nn.Conv2d(_NARROW, _NARROW, 3, stride=2, padding=1)
        self.middle = nn.ModuleList(_Residual(_WIDE, _WIDE) for _ in range(2))
        self.middle_attention = _Transformer(_WIDE)
        self.wide_up = nn.ModuleList(_Residual(_WIDE + skip, _WIDE) for skip in (_WIDE, _NARROW))
        self.grow = nn.Sequential(nn.Upsample(scale_factor=2), nn.Conv2d(_WIDE, _WIDE, 3, 1, 1))
        self.narrow_up = nn.ModuleList(_Residual(n + _NARROW, _NARROW) for n in (_WIDE, _NARROW))
        self.up_attention = nn.ModuleList(_Transformer(_NARROW) for _ in range(2))
        self.leave = _norm_and_conv(_NARROW, LATENT_CHANNELS)
        for layer in self.modules():
            if isinstance(layer, nn.GroupNorm | nn.LayerNorm):
                # The exporter would merge equal weights, which a trained model does not have.
                nn.init.normal_(layer.weight, 1, 0.1)
                nn.init.normal_(layer.bias, 0, 0.1)
            elif isinstance(layer, nn.Conv2d | nn.Linear):
                nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")

    def forward(self, sample: Any, timestep: Any, prompt: Any) -> Any:
        time = self.time(_sinusoids(timestep.expand(sample.shape[0])))
        skips = [self.enter(sample)]
        skips.append(self.down_attention(self.down[0](skips[-1], time), prompt))
        skips.append(self.shrink(skips[-1]))
        skips.append(self.down[1](skips[-1], time))
        image = self.middle[1](self.middle_attention(self.middle[0](skips[-1], time), prompt), time)
        for block in self.wide_up:
            image = block(torch.cat([image, skips.pop()], dim=1), time)
        image = self.grow(image)
        for block, attention in zip(self.narrow_up, self.up_attention, strict=True):
            image = attention(block(torch.cat([image, skips.pop()], dim=1), time), prompt)
        return self.leave(image)


def _sinusoids(timesteps: Any) -> Any:
    half = _NARROW // 2
    frequencies = torch.exp(-math.log(10000) * torch.arange(half, dtype=torch.float32) / half)
    angles = timesteps[:, None].float() * frequencies[None, :]
    waves = torch.cat([angles.sin(), angles.cos()], dim=-1)
    return torch.cat([waves[:, half:], waves[:, :half]], dim=-1)  # As exported models have it.
