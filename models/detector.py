"""A one-stage detector with the layers and widths of YOLOv8n, for 640 x 640 images."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

SIDE = 640
_CLASSES, _BINS, _STRIDES = 80, 16, (8, 16, 32)


def _conv(before: int, after: int, size: int = 1, stride: int = 1) -> Any:
    conv = nn.Conv2d(before, after, size, stride, size // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after, momentum=None), nn.SiLU())


class _CrossStage(nn.Module):  # type: ignore[misc]
    """C2f: half of the channels pass through the blocks, and every stage's result is kept."""

    def __init__(self, before: int, after: int, blocks: int = 1, residual: bool = False) -> None:
        super().__init__()
        half, self.residual = after // 2, residual
        self.enter, self.leave = _conv(before, after), _conv((2 + blocks) * half, after)
        self.blocks = nn.ModuleList(
            nn.Sequential(_conv(half, half, 3), _conv(half, half, 3)) for _ in range(blocks)
        )
        self.half_width = half

    def forward(self, image: Any) -> Any:
        stages = list(self.enter(image).split((self.half_width, self.half_width), dim=1))
        for block in self.blocks:
            stages.append(stages[-1] + block(stages[-1]) if self.residual else block(stages[-1]))
        return self.leave(torch.cat(stages, dim=1))


class _Pyramid(nn.Module):  # type: ignore[misc]
    """SPPF: three poolings in a row."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.enter, self.leave = _conv(width, width // 2), _conv(2 * width, width)
        self.pool = nn.MaxPool2d(5, 1, 2)

    def forward(self, image: Any) -> Any:
        stages = [self.enter(image)]
        for _ in range(3):
            stages.append(self.pool(stages[-1]))
        return self.leave(torch.cat(stages, dim=1))


def _tower(before: int, width: int) -> Any:
    return nn.Sequential(
        _conv(before, width, 3), _conv(width, width, 3), nn.Conv2d(width, width, 1)
    )


class _Head(nn.Module):  # type: ignore[misc]
    """Each side of a box is the expected value of a distribution over distances (DFL)."""

    def __init__(self, widths: tuple[int, ...]) -> None:
        super().__init__()
        self.boxes = nn.ModuleList(_tower(width, 4 * _BINS) for width in widths)
        self.classes = nn.ModuleList(_tower(width, _CLASSES) for width in widths)
        self.expectation = nn.Conv2d(_BINS, 1, 1, bias=False)
        self.expectation.weight.data = torch.arange(float(_BINS)).view(1, _BINS, 1, 1)
        cells = [
            (column + 0.5, row + 0.5, stride)
            for stride in _STRIDES
            for row in range(SIDE // stride)
            for column in range(SIDE // stride)
        ]
        self.centres, self.strides = torch.tensor(cells).T[None].split((2, 1), dim=1)

    def forward(self, levels: list[Any]) -> Any:
        batch = levels[0].shape[0]
        found = [
            torch.cat([boxes(level), classes(level)], dim=1).view(batch, 4 * _BINS + _CLASSES, -1)
            for level, boxes, classes in zip(levels, self.boxes, self.classes, strict=True)
        ]
        bins, scores = torch.cat(found, dim=2).split((4 * _BINS, _CLASSES), dim=1)
        chances = bins.view(batch, 4, _BINS, -1).transpose(2, 1).softmax(1)
        before, after = self.expectation(chances).view(batch, 4, -1).chunk(2, dim=1)
        first, last = self.centres - before, self.centres + after
        boxes = torch.cat([(first + last) / 2, last - first], dim=1) * self.strides
        return torch.cat([boxes, scores.sigmoid()], dim=1)


def _stage(before: int, blocks: int) -> Any:
    after = 2 * before
    return nn.Sequential(_conv(before, after, 3, 2), _CrossStage(after, after, blocks, True))


class Detector(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.fine = nn.Sequential(_conv(3, 16, 3, 2), _stage(16, 1), _stage(32, 2))
        self.middle = _stage(64, 2)
        self.coarse = nn.Sequential(_stage(128, 1), _Pyramid(256))
        self.grow = nn.Upsample(scale_factor=2)
        self.up = nn.ModuleList([_CrossStage(384, 128), _CrossStage(192, 64)])
        self.shrink = nn.ModuleList([_conv(64, 64, 3, 2), _conv(128, 128, 3, 2)])
        self.down = nn.ModuleList([_CrossStage(192, 128), _CrossStage(384, 256)])
        self.head = _Head((64, 128, 256))
        for layer in self.modules():
            if isinstance(layer, nn.BatchNorm2d):
                # In SiLU's straighter part, or sixty random layers would amplify every rounding.
                nn.init.normal_(layer.weight, 0.5, 0.05)
                nn.init.normal_(layer.bias, 0.5, 0.2)
        with torch.no_grad():  # The norms learn their statistics, which keeps activations in range.
            self(torch.cat([torch.rand(1, 3, SIDE, SIDE), torch.randn(1, 3, SIDE, SIDE)]))

    def forward(self, images: Any) -> Any:
        fine = self.fine(images)
        middle = self.middle(fine)
        coarse = self.coarse(middle)
        middle = self.up[0](torch.cat([self.grow(coarse), middle], dim=1))
        fine = self.up[1](torch.cat([self.grow(middle), fine], dim=1))
        middle = self.down[0](torch.cat([self.shrink[0](fine), middle], dim=1))
        coarse = self.down[1](torch.cat([self.shrink[1](middle), coarse], dim=1))
        return self.head([fine, middle, coarse])
