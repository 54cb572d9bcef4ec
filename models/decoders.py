"""Decoders with random weights, in the forms that onnxruntime-genai's builder writes."""

from __future__ import annotations

import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper

from onnxweave.model.workspace import INLINE_BYTES, append_external

_MICROSOFT = "com.microsoft"
_CONTRIB = "GatherBlockQuantized", "GroupQueryAttention", "MatMulNBits", "SkipSimplified"


@dataclass(frozen=True)
class Decoder:
    layers: int = 2
    hidden: int = 128
    inner: int = 192
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    vocabulary: int = 200
    context: int = 512
    dtype: int = TensorProto.FLOAT16
    bits: int = 0  # Of the weights. 0 leaves them floats.
    block_size: int = 32
    has_zero_points: bool = False
    is_tied: bool = False  # Whether the embedding is also the last product's weights.
    is_packed: bool = True  # Whether Q, K and V come from one product.
    has_bias: bool = False
    has_head_norms: bool = False
    rotary: int = 0  # The features of a head that turn, if not all.
    is_interleaved: bool = False
    window: int = -1  # Of the even layers.
    evicts: bool = False  # Whether those layers' caches hold only the window.
    softcap: float = 0.0
    is_gemma: bool = False  # A scaled embedding, and GELU.
    has_outer_norms: bool = False  # One more after each block, and all of them in fp32.


_GEMMA = Decoder(heads=2, kv_heads=1, head_size=256, is_gemma=True, is_tied=True)
_GEMMA2 = replace(_GEMMA, has_outer_norms=True, window=40, evicts=True)
FAMILIES = {
    "llama": Decoder(is_tied=True),
    "qwen2": Decoder(has_bias=True),
    "qwen3": Decoder(head_size=128, has_head_norms=True),
    "phi3": Decoder(heads=2, head_size=96, rotary=48),
    "mistral": Decoder(window=40, is_packed=False),
    "gemma": _GEMMA,
    "gemma2": replace(_GEMMA2, softcap=50.0),
    "gemma3": replace(_GEMMA2, has_head_norms=True),
}
LLAMA_1B = Decoder(16, 2048, 8192, 32, 8, 64, 128256, 8192, is_tied=True)  # Llama 3.2's sizes.


def write_decoder(decoder: Decoder, folder: Path) -> Path:
    """Fills the folder as the builder does, but for the tokenizer. Returns the model's path."""
    folder.mkdir(exist_ok=True)
    (folder / "genai_config.json").write_text(json.dumps(_config(decoder), indent=4))
    onnx.save(_Writer(decoder, folder / "model.onnx.data").model(), folder / "model.onnx")
    return folder / "model.onnx"


def _config(d: Decoder) -> dict[str, Any]:
    decoder: dict[str, Any] = {
        "session_options": {"provider_options": [{"cuda": {"enable_cuda_graph": "0"}}]},
        "filename": "model.onnx",
        "head_size": d.head_size,
        "hidden_size": d.hidden,
        "inputs": {
            "input_ids": "input_ids",
            "attention_mask": "attention_mask",
            "past_key_names": "past_key_values.%d.key",
            "past_value_names": "past_key_values.%d.value",
        },
        "outputs": {
            "logits": "logits",
            "present_key_names": "present.%d.key",
            "present_value_names": "present.%d.value",
        },
        "num_attention_heads": d.heads,
        "num_hidden_layers": d.layers,
        "num_key_value_heads": d.kv_heads,
    }
    if d.evicts:
        decoder["sliding_window"] = {
            "window_size": d.window,
            "slide_key_value_cache": False,
            "slide_inputs": False,
            "layers": list(range(0, d.layers, 2)),
            "cache_slack": 0,
        }
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0, "vocab_size": d.vocabulary}
    return {
        "model": {**tokens, "context_length": d.context, "decoder": decoder, "type": "llama"},
        "search": {"do_sample": False, "max_length": d.context, "past_present_share_buffer": True},
    }


class _Writer:
    def __init__(self, decoder: Decoder, data: Path) -> None:
        self._d, self._data, self._rng = decoder, data, np.random.default_rng(0)
        self._type = ir.DataType(decoder.dtype).numpy()
        self._graph = onnx.GraphProto(name="decoder")
        data.unlink(missing_ok=True)

    def model(self) -> onnx.ModelProto:
        d, graph, tokens = self._d, self._graph, ["batch_size", "sequence_length"]
        graph.input.append(_declared("input_ids", TensorProto.INT64, tokens))
        graph.input.append(
            _declared("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"])
        )
        graph.output.append(_declared("logits", d.dtype, [*tokens, d.vocabulary]))
        shared, last = self._positions(), self._matrix(d.hidden, d.vocabulary)
        stream = self._widened(self._embedding(last))
        x = self._narrowed(self._norm(stream))
        for layer in range(d.layers):
            x, stream = self._skip_norm(stream, self._attention(x, layer, shared))
            x, stream = self._skip_norm(stream, self._gated(x))
        x = self._product(x, d.hidden, d.vocabulary, last)
        if d.softcap:
            cap = self._weight(np.array(30, self._type))
            self._add("Mul", self._add("Tanh", self._add("Div", x, cap)), cap)
        graph.node[-1].output[0] = "logits"
        opsets = [helper.make_opsetid("", 22), helper.make_opsetid(_MICROSOFT, 1)]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets)

    def _positions(self) -> list[str]:
        """The lengths and the rotary tables, which all layers share."""
        d, ones, int32 = self._d, self._weight(np.array([1])), TensorProto.INT32
        filled = self._add("Sub", self._add("ReduceSum", "attention_mask", ones, keepdims=0), ones)
        total = self._add("Gather", self._add("Shape", "attention_mask"), self._weight(np.array(1)))
        half = (d.rotary or d.head_size) // 2
        angles = np.outer(np.arange(d.context), 1e4 ** -(np.arange(half) / half))
        tables = (self._weight(turn(angles).astype(self._type)) for turn in (np.cos, np.sin))
        return [*(self._add("Cast", length, to=int32) for length in (filled, total)), *tables]

    def _embedding(self, last: list[str]) -> str:
        d = self._d
        if d.is_tied and d.bits:
            rows = self._add("Reshape", last[0], self._weight(np.array([d.vocabulary, -1])))
            inputs = rows, "input_ids", *last[1:]
            x = self._add("GatherBlockQuantized", *inputs, bits=d.bits, block_size=d.block_size)
        elif d.is_tied:
            x = self._add("Gather", self._add("Transpose", last[0], perm=[1, 0]), "input_ids")
        else:
            x = self._add("Gather", self._random((d.vocabulary, d.hidden), 1), "input_ids")
        return self._add("Mul", x, self._weight(np.array(11, self._type))) if d.is_gemma else x

    def _attention(self, x: str, layer: int, shared: list[str]) -> str:
        d, is_local = self._d, layer % 2 == 0
        widths = [count * d.head_size for count in (d.heads, d.kv_heads, d.kv_heads)]
        parts = []
        for width in [sum(widths)] if d.is_packed else widths:
            parts.append(self._product(x, d.hidden, width))
            if d.has_bias:
                parts[-1] = self._add("Add", parts[-1], self._random((width,), 0.3))
        if d.is_packed and d.has_head_norms:
            parts = self._node("Split", [*parts, self._weight(np.array(widths))], 3, axis=-1)
        settings: dict[str, Any] = {"sliding_window_cache": 1} if d.evicts and is_local else {}
        length = "sliding_length" if settings else "sequence_length"
        inputs = [*parts, "", ""][:3] + [f"past_key_values.{layer}.{n}" for n in ("key", "value")]
        inputs += [*shared, "", "", ""]
        if d.has_head_norms:
            inputs += ["", "", *(self._random((d.head_size,), 0.2, 1) for _ in "qk")]
            settings["qk_norm_epsilon"] = 1e-6
        result, *_ = self._node(
            "GroupQueryAttention",
            inputs,
            3,
            num_heads=d.heads,
            kv_num_heads=d.kv_heads,
            scale=d.head_size**-0.5,
            local_window_size=d.window if is_local else -1,
            softcap=d.softcap,
            do_rotary=1,
            rotary_interleaved=int(d.is_interleaved),
            **settings,
        )
        self._graph.node[-1].output[1:] = [f"present.{layer}.{n}" for n in ("key", "value")]
        for field, names, age in (
            (self._graph.input, inputs[3:5], "past"),
            (self._graph.output, self._graph.node[-1].output[1:], "total"),
        ):
            shape = ["batch_size", d.kv_heads, f"{age}_{length}", "kv_cache_dim"]
            field.extend(_declared(name, d.dtype, shape) for name in names)
        return self._product(result, widths[0], d.hidden)

    def _gated(self, x: str) -> str:
        d = self._d
        gate, up = (self._product(x, d.hidden, d.inner) for _ in range(2))
        if d.is_gemma:
            gate = self._add("Gelu", gate, approximate="tanh")
        else:
            gate = self._add("Mul", gate, self._add("Sigmoid", gate))
        return self._product(self._add("Mul", gate, up), d.inner, d.hidden)

    def _norm(self, x: str) -> str:
        scale = self._scale()
        return self._add("SimplifiedLayerNormalization", x, scale, epsilon=1e-5, axis=-1)

    def _skip_norm(self, stream: str, x: str) -> tuple[str, str]:
        x = self._norm(self._widened(x)) if self._d.has_outer_norms else x
        inputs = [stream, x, self._scale()]
        result, *_, total = self._node("SkipSimplifiedLayerNormalization", inputs, 4, epsilon=1e-5)
        self._graph.node[-1].output[1:3] = "", ""
        return self._narrowed(result), total

    def _widened(self, x: str) -> str:
        return self._add("Cast", x, to=TensorProto.FLOAT) if self._d.has_outer_norms else x

    def _narrowed(self, x: str) -> str:
        return self._add("Cast", x, to=self._d.dtype) if self._d.has_outer_norms else x

    def _scale(self) -> str:
        kind = np.float32 if self._d.has_outer_norms else self._type
        return self._weight(self._rng.normal(1, 0.2, self._d.hidden).astype(kind))

    def _product(self, x: str, depth: int, columns: int, weights: list[str] | None = None) -> str:
        d, inputs = self._d, (x, *(weights or self._matrix(depth, columns)))
        if not d.bits:
            return self._add("MatMul", *inputs)
        shape = {"K": depth, "N": columns, "bits": d.bits, "block_size": d.block_size}
        return self._add("MatMulNBits", *inputs, **shape)

    def _matrix(self, depth: int, columns: int) -> list[str]:
        d = self._d
        if not d.bits:
            return [self._random((depth, columns), depth**-0.5)]
        blocks, step = -(-depth // d.block_size), 3.5 * depth**-0.5 / 2**d.bits
        codes = self._rng.integers(0, 256, (columns, blocks, d.block_size * d.bits // 8), np.uint8)
        scales = self._rng.choice([-1, 1], (columns, blocks)) * self._rng.uniform(0.5, 1.5, blocks)
        found = [self._weight(codes), self._weight((scales * step).astype(self._type))]
        if d.has_zero_points:
            shape = columns, -(-blocks * d.bits // 8)
            middling = np.array([0x67, 0x78, 0x89, 0x96], np.uint8)
            found.append(self._weight(self._rng.choice(middling, shape)))
        return found

    def _random(self, shape: tuple[int, ...], deviation: float, mean: float = 0) -> str:
        values = self._rng.random(shape, np.float32)
        values *= deviation * 12**0.5
        values += mean - deviation * 3**0.5
        return self._weight(values.astype(self._type))

    def _weight(self, array: NDArray[Any]) -> str:
        tensor = numpy_helper.from_array(array, f"w{len(self._graph.initializer)}")
        if array.nbytes > INLINE_BYTES:
            append_external(tensor, [tensor.raw_data], self._data)
        self._graph.initializer.append(TensorProto.FromString(tensor.SerializeToString()))
        return tensor.name

    def _add(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self._node(op_type, list(inputs), 1, **attributes)[0]

    def _node(self, op_type: str, inputs: list[str], count: int, **attributes: Any) -> list[str]:
        name = f"{op_type}_{len(self._graph.node)}"
        outputs = [f"{name}/{number}" for number in range(count)]
        domain = _MICROSOFT if op_type.startswith(_CONTRIB) else None
        node = helper.make_node(op_type, inputs, outputs, name, domain=domain, **attributes)
        self._graph.node.append(node)
        return outputs


def _declared(name: str, dtype: int, shape: list[Any]) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, dtype, shape)
