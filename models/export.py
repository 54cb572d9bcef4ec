"""Exports a model of the catalogue with PyTorch: python -m models.export NAME OUT.onnx"""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers

from models import detector, unet
from models.catalogue import MODELS

Axes = dict[int, str]


@dataclass(frozen=True)
class _Recipe:
    model: Any
    forward: Callable[..., Any]
    inputs: dict[str, tuple[Any, Axes]]  # An example of each, and its dynamic axes.
    outputs: list[str]
    traced: bool = False  # By the TorchScript exporter, as such models are usually published.


class _Wrapper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, recipe: _Recipe) -> None:
        super().__init__()
        self.model, self._forward = recipe.model, recipe.forward

    def forward(self, *tensors: Any) -> Any:
        return self._forward(self.model, *tensors)


def _load(kind: str, source: str, **settings: str) -> Any:
    loader = getattr(transformers, kind)
    return loader.from_pretrained(source, dtype=torch.float32, **settings).eval()


def _text_encoder(model: Any) -> _Recipe:
    axes = {0: "batch_size", 1: "sequence_length"}
    return _Recipe(
        model,
        lambda model, ids, mask: model(input_ids=ids, attention_mask=mask).last_hidden_state,
        {"input_ids": (torch.randint(100, (2, 16)), axes), "attention_mask": (_mask(16), axes)},
        ["last_hidden_state"],
    )


def _image_classifier(source: str) -> _Recipe:
    return _Recipe(
        _load("AutoModelForImageClassification", source),
        lambda model, pixels: model(pixel_values=pixels).logits,
        {"pixel_values": (torch.randn(2, 3, 224, 224), {0: "batch_size"})},
        ["logits"],
    )


def _speech_encoder(source: str) -> _Recipe:
    return _Recipe(
        _load("AutoModel", source).encoder,
        lambda model, features: model(features).last_hidden_state,
        {"input_features": (torch.randn(2, 80, 3000), {0: "batch_size"})},
        ["last_hidden_state"],
    )


def _decoder_step(source: str) -> _Recipe:
    """One new token, with the cache as inputs and outputs."""

    def step(model: Any, ids: Any, mask: Any, positions: Any, *past: Any) -> Any:
        cache = transformers.DynamicCache(list(zip(past[::2], past[1::2], strict=True)))
        logits = model(
            input_ids=ids, attention_mask=mask, position_ids=positions, past_key_values=cache
        ).logits
        return logits, *(part for layer in cache.layers for part in (layer.keys, layer.values))

    model = _load("AutoModelForCausalLM", source)
    config, batch = model.config, {0: "batch_size"}
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    shape = 2, heads, 15, config.hidden_size // config.num_attention_heads
    parts = [f"{n}.{part}" for n in range(config.num_hidden_layers) for part in ("key", "value")]
    inputs = {
        "input_ids": (torch.randint(100, (2, 1)), batch),
        "attention_mask": (_mask(16), {**batch, 1: "total_length"}),
        "position_ids": (torch.full((2, 1), 15), batch),
        **{f"past.{part}": (torch.randn(shape), {**batch, 2: "past_length"}) for part in parts},
    }
    return _Recipe(model, step, inputs, ["logits", *(f"present.{part}" for part in parts)])


def _unet(_: str) -> _Recipe:
    batch = {0: "batch_size"}
    inputs = {
        "sample": (torch.randn(2, unet.LATENT_CHANNELS, 32, 32), batch),
        "timestep": (torch.tensor([500.0]), {}),
        "encoder_hidden_states": (torch.randn(2, unet.PROMPT_TOKENS, unet.PROMPT_WIDTH), batch),
    }
    return _Recipe(unet.UNet(), unet.UNet.__call__, inputs, ["out_sample"], traced=True)


def _detector(_: str) -> _Recipe:
    inputs: dict[str, tuple[Any, Axes]] = {
        "images": (torch.rand(1, 3, detector.SIDE, detector.SIDE), {})
    }
    model = detector.Detector()
    return _Recipe(model, detector.Detector.__call__, inputs, ["detections"], traced=True)


def _mask(length: int) -> Any:
    """With padding, or the trace would leave the mask out."""
    mask = torch.ones(2, length, dtype=torch.int64)
    mask[0, :3] = 0
    return mask


_RECIPES: dict[str, Callable[[str], _Recipe]] = {
    "bert": lambda source: _text_encoder(_load("AutoModel", source)),
    "distilbert": lambda source: _text_encoder(_load("AutoModel", source)),
    # Its default attention does not export.
    "t5-encoder": lambda source: _text_encoder(
        _load("T5EncoderModel", source, attn_implementation="eager")
    ),
    "distilgpt2": _decoder_step,
    "smollm2": _decoder_step,
    "resnet50": _image_classifier,
    "vit": _image_classifier,
    "whisper-encoder": _speech_encoder,
    "unet": _unet,
    "detector": _detector,
}


def export(name: str, path: str) -> None:
    torch.manual_seed(0)
    recipe = _RECIPES[name.removesuffix("-torchscript")](MODELS[name].source)
    examples, axes = zip(*recipe.inputs.values(), strict=True)
    if recipe.traced or name.endswith("-torchscript"):
        dynamic_axes = dict(zip(recipe.inputs, axes, strict=True))
        how = {"dynamo": False, "opset_version": 17, "dynamic_axes": dynamic_axes}
    else:
        how = {"dynamo": True, "external_data": False, "dynamic_shapes": (axes,)}
    torch.onnx.export(
        _Wrapper(recipe).eval(),
        examples,
        path,
        input_names=list(recipe.inputs),
        output_names=recipe.outputs,
        **how,
    )


if __name__ == "__main__":
    export(*sys.argv[1:])
