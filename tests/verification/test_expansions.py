from dataclasses import replace

import numpy as np
import onnx
import pytest

from models.decoders import FAMILIES, write_decoder
from onnxweave.model.workspace import Workspace
from onnxweave.verification.runner import Runner
from tests.helpers import assert_same, fuse, normal, parse, stock

HEADS, SHARED, SIZE = 4, 2, 32


def attention(sources, norms="", settings=""):
    angles = normal(20, SIZE // 2)
    return parse(
        f"""g ({", ".join(f"float[2, 1, ?] {name}" for name in sources if name != '""')},
               float[2, 2, 9, 32] pk, float[2, 2, 9, 32] pv, int32[2] last, int32 total)
            => (float[?, ?, ?] y, float[?, ?, ?, ?] k2, float[?, ?, ?, ?] v2) {{
            y, k2, v2 = com.microsoft.GroupQueryAttention
                <num_heads = {HEADS}, kv_num_heads = {SHARED}, do_rotary = 1 {settings}>
                ({", ".join(sources)}, pk, pv, last, total, cos, sin {norms})
        }}""",
        cos=np.cos(angles),
        sin=np.sin(angles),
        qw=normal(SIZE, seed=1),
        kw=normal(SIZE, seed=2),
    )


def normalised(x, weight, epsilon):
    heads = x.reshape(2, 1, -1, SIZE)
    return (heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon) * weight).reshape(x.shape)


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("settings", "epsilons"),
    [("", (1e-6, 1e-6)), (", qk_norm_epsilon = 1e-5, k_norm_epsilon = 1e-4", (1e-5, 1e-4))],
)
def test_each_head_is_normalised_before_it_turns(is_packed, settings, epsilons, tmp_path):
    q, k, v = (normal(2, 1, n * SIZE, seed=s) / 500 for s, n in enumerate((HEADS, SHARED, SHARED)))
    rest = {"pk": normal(2, 2, 9, SIZE, seed=3), "pv": normal(2, 2, 9, SIZE, seed=4)}
    rest |= {"last": np.array([8, 3], np.int32), "total": np.array(9, np.int32)}
    weights = normal(SIZE, seed=1), normal(SIZE, seed=2)
    by_hand = dict(zip("qk", map(normalised, (q, k), weights, epsilons), strict=True))
    expected = stock(attention("qkv")).run(None, {**by_hand, "v": v, **rest})

    given = {"x": np.concatenate([q, k, v], -1)} if is_packed else {"q": q, "k": k, "v": v}
    model = attention([*given, '""', '""'][:3], ', "", "", "", "", "", qw, kw', settings)
    assert_same(Runner(model, Workspace(tmp_path)).run({**given, **rest}), expected)


def test_the_reference_does_not_round_activations_to_int8(tmp_path):
    codes = np.random.default_rng(0).integers(0, 256, (8, 2, 16), np.uint8)
    model = parse(
        """g (float[1, 64] x) => (float[1, 8] y) {
            y = com.microsoft.MatMulNBits
                <K = 64, N = 8, bits = 4, block_size = 32, accuracy_level = 4>(x, codes, scales)
        }""",
        codes=codes,
        scales=np.ones(16, np.float32),
    )
    x, weights = normal(1, 64), np.stack([codes & 15, codes >> 4], -1).reshape(8, 64) - 8.0
    (found,) = Runner(model, Workspace(tmp_path), optimised=True).run({"x": x})
    np.testing.assert_allclose(found, x @ weights.T, atol=1e-4)


def test_a_decoder_that_the_cpu_provider_refuses_is_verified(tmp_path):
    decoder = replace(FAMILIES["qwen3"], layers=1, context=40, dtype=onnx.TensorProto.BFLOAT16)
    fused = fuse(write_decoder(decoder, tmp_path), tmp_path, static=True, target="H100")
    verification = fused.report["verification"]
    assert {"model", "fallback"} < {check["subject"] for check in verification["checks"]}
    assert any("norms of Q and K" in note for note in verification["notes"])
