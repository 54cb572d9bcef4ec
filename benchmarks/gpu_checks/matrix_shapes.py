"""The products that are timed beside cuBLAS and cuDNN, each with the work that follows it."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Case:
    """The result of `body` is `y`."""

    name: str
    inputs: dict[str, tuple[int, ...]]
    body: str
    weights: tuple[str, ...] = ("w", "b")  # The inputs that the layer before has not just written.
    family: str | None = None  # Of our kernels for it.


def dense(name: str, rows: int, columns: int, depth: int) -> Case:
    inputs = {"x": (rows, depth), "w": (depth, columns), "b": (columns,)}
    body = "p = MatMul(x, w)  s = Add(p, b)  y = Relu(s)"
    return Case(f"{name} {rows}x{columns}x{depth}", inputs, body)


def conv(
    name: str, channels: int, side: int, filters: int, taps: int, stride: int = 1, groups: int = 1
) -> Case:
    inputs = {
        "x": (1, channels, side, side),
        "w": (filters, channels // groups, taps, taps),
        "b": (filters, 1, 1),
    }
    attributes = f"pads = {[taps // 2] * 4}, strides = {[stride] * 2}, group = {groups}"
    body = f"p = Conv<{attributes}>(x, w)  s = Add(p, b)  y = Relu(s)"
    return Case(f"{name} {taps}x{taps}, {channels} to {filters} at {side}", inputs, body)


def attention(name: str, heads: int, rows: int, keys: int, size: int) -> Case:
    inputs = {
        "q": (heads, rows, size),
        "k": (heads, size, keys),
        "v": (heads, keys, size),
        "mask": (keys,),
    }
    body = "s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  y = MatMul(p, v)"
    return Case(f"{name} attention {heads}x{rows}x{keys}x{size}", inputs, body, ("k", "v"))


# At batch 1. The models alternate, so that a run that is cut short still has some of each.
OF_MODELS = (
    dense("MiniLM", 128, 1152, 384),
    conv("ResNet-50", 64, 56, 64, 3),
    dense("SmolLM2", 1, 3072, 576),
    attention("MiniLM", 12, 128, 128, 32),
    dense("DistilBERT", 128, 3072, 768),
    conv("ResNet-50", 256, 14, 1024, 1),
    dense("distilgpt2", 1, 768, 3072),
    conv("DenseNet-121", 128, 28, 32, 3),
    dense("MiniLM", 128, 384, 1536),
    conv("Inception", 3, 224, 64, 7, stride=2),
    attention("distilgpt2", 12, 1, 128, 64),
    dense("DistilBERT", 128, 768, 3072),
    conv("ResNet-50", 512, 7, 512, 3),
)


def across_waves(multiprocessors: int) -> list[Case]:
    """Just under, just over and halfway past whole waves of the largest tile, then large shapes."""
    wave = multiprocessors // 8  # The rows of tiles in a wave, at 8 tiles to a row.
    counts = (
        n for waves in (1, 2) for n in (waves * wave, waves * wave + 1, waves * wave + wave // 2)
    )
    return [
        *(dense("sweep", 128 * count, 1024, 1024) for count in counts),
        dense("large", 4096, 4096, 4096),
        conv("depthwise", 144, 56, 144, 3, groups=144),
    ]
