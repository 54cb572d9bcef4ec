"""Faults of the GroupQueryAttention kernel that no typical token shows."""

import numpy as np
import pytest

import onnxweave
from onnxweave.build import kernels as build
from tests.helpers import normal, parse, save

MODEL = """
    g (float16[B, S, 256] qkv, int64[B, T] mask, float16[B, 1, P, 64] k, float16[B, 1, P, 64] v)
        => (float16[B, S, 128] y, float16[B, 1, ?, 64] k2, float16[B, 1, ?, 64] v2)
        <int64[1] ones = {1}, int64 one = {1}> {
    count = ReduceSum<keepdims = 0>(mask, ones)  less = Sub(count, ones)  last = Cast<to = 6>(less)
    shape = Shape(mask)  length = Gather(shape, one)  total = Cast<to = 6>(length)
    y, k2, v2 = com.microsoft.GroupQueryAttention
        <num_heads = 2, kv_num_heads = 1, do_rotary = 1, local_window_size = 3000>
        (qkv, "", "", k, v, last, total, cos, sin)
}"""


def report_with(right, wrong, folder, monkeypatch):
    def compile_wrongly(text, arch, compile_ptx=build.compile_ptx):
        assert right in text or "void attend(" not in text
        return compile_ptx(text.replace(right, wrong), arch)

    monkeypatch.setattr(build, "compile_ptx", compile_wrongly)
    angles = normal(4200, 32, dtype=np.float16)
    path = save(parse(MODEL, opset=21, cos=np.cos(angles), sin=np.sin(angles)), folder)
    return onnxweave.optimize(path, folder / "fused.onnx", target="H100", dims={"T": 20})


def test_the_right_kernel_passes_at_every_kind_of_step(tmp_path, monkeypatch):
    report = report_with("", "", tmp_path, monkeypatch)
    (name,) = (group["name"] for group in report["groups"] if "y" in group["nodes"])
    kinds = {c["sample"] for c in report["verification"]["checks"] if c["subject"] == name}
    assert kinds >= {"a length at an edge", "unequal lengths", "a cache that grows", "a prompt"}
    assert kinds >= {"a long cache", "many sequences", "several tokens"}


@pytest.mark.parametrize(
    ("right", "wrong", "symptom"),
    [
        ("after - i32(Form::window)", "after + 1 - i32(Form::window)", "y has"),
        ("join(shares, span.parts,", "join(shares, min(span.parts, 2u),", "y has"),
        ("if (!is_query && writes && !(", "if (false && !(", "2 differs in where it is NaN"),
    ],
    ids=["one key of 3,000 is missed", "a third part is lost", "nothing is appended in place"],
)
def test_a_faulty_kernel_is_left_out(right, wrong, symptom, tmp_path, monkeypatch):
    report = report_with(right, wrong, tmp_path, monkeypatch)
    (reason,) = (item["reason"] for item in report["skipped"] if item["node"] == "y")
    assert "failed a check" in reason
    assert symptom in reason
