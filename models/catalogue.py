"""The real models: where each comes from, and the sizes at which it is measured."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Model:
    """`source` is a Hugging Face repository, a folder of the onnx wheel, another entry, or one of
    our modules, which has random weights."""

    origin: Literal["published", "light", "fp16", "exported"]
    source: str
    file: str = ""
    dims: Mapping[str, int] = field(default_factory=dict)


_TEXT = {"batch_size": 1, "sequence_length": 128}
_STEP = {"batch_size": 1, "past_length": 127, "total_length": 128}  # One new token.
_BATCH = {"batch_size": 1}
_MINILM = "Xenova/all-MiniLM-L6-v2"
_DISTILBERT = "distilbert/distilbert-base-uncased"
_SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"

MODELS = {
    "minilm": Model("published", _MINILM, "onnx/model.onnx", _TEXT),
    "minilm-fp16": Model("fp16", "minilm", dims=_TEXT),
    "minilm-int8": Model("published", _MINILM, "onnx/model_quantized.onnx", _TEXT),
    "distilbert": Model("exported", _DISTILBERT, dims=_TEXT),
    "distilbert-torchscript": Model("exported", _DISTILBERT, dims=_TEXT),
    "distilgpt2": Model("exported", "distilbert/distilgpt2", dims=_STEP),
    "smollm2": Model("exported", _SMOLLM2, dims=_STEP),
    "resnet50": Model("exported", "microsoft/resnet-50", dims=_BATCH),
    "inception": Model("light", "light_inception_v1.onnx"),
    "densenet": Model("light", "light_densenet121.onnx"),
    "piper": Model("published", "rhasspy/piper-voices", _VOICE),
    "vit": Model("exported", "google/vit-base-patch16-224", dims=_BATCH),
    "whisper-encoder": Model("exported", "openai/whisper-tiny", dims=_BATCH),
    "t5-encoder": Model("exported", "google-t5/t5-small", dims=_TEXT),
    "bert": Model("exported", "google-bert/bert-base-uncased", dims=_TEXT),
    "unet": Model("exported", "models.unet", dims=_BATCH),
    "detector": Model("exported", "models.detector"),
}

# Folders from onnxruntime-genai's builder: the repository, and the precision.
DECODERS = {f"smollm2-{precision}": (_SMOLLM2, precision) for precision in ("fp16", "int4")}
