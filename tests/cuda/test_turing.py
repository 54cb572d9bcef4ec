"""The matrix kernels as sm_75 gets them."""

import re

import numpy as np
import pytest

import onnxweave
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.nvrtc import compile_ptx
from onnxweave.kernels.generate import ENTRY
from onnxweave.weaver import Member, fuse
from tests import helpers as models
from tests.kernels.matrix import helpers
from tests.kernels.matrix.helpers import Kernels, graph

PRODUCT = graph("a[40,66] b[66,24]", "y = MatMul(a, b)", y=2)
ATTENTION = graph(
    "q[2,20,16] k[2,16,36] v[2,36,16]", "s = MatMul(q, k)  p = Softmax(s)  y = MatMul(p, v)", y=3
)


def for_sm_75(ptx):
    lowered = assemble(ptx, "sm_75").image.decode()
    assert ".target sm_80" in ptx and ".target sm_75" in lowered
    return lowered


@pytest.mark.parametrize(
    ("text", "kind", "tf32"),
    [
        (PRODUCT, "float", False),
        (PRODUCT, "float", True),
        (ATTENTION, "float16", False),
        (ATTENTION, "bfloat16", False),
    ],
    ids=["fp32", "tf32", "fp16", "bf16"],
)
def test_lowered_kernels_give_the_right_results(text, kind, tf32, monkeypatch):
    monkeypatch.setattr(helpers, "compile_ptx", lambda *source: for_sm_75(compile_ptx(*source)))
    Kernels(text, kind, tf32=tf32).check()


@pytest.mark.parametrize(
    "targets", [{"arch": ["sm_75", "sm_90"]}, {"target": "T4", "arch": ["sm_90"]}], ids=str
)
def test_sm_75_among_the_targets_leaves_the_others_their_tensor_cores(targets, tmp_path):
    text = "g (float16[64, 64] x) => (float16[64, 32] y) { a = MatMul(x, w)  y = Relu(a) }"
    model = models.parse(text, w=models.normal(64, 32, dtype=np.float16))
    code = models.fuse(model, tmp_path, matmul="own", **targets).code()
    shapes = [
        set(re.findall(r"mma.sync.aligned.(\w+)", t))
        for t in (code.ptx, code.cubins["sm_75"].decode())
    ]
    assert shapes == [{"m16n8k16"}, {"m16n8k8"}]
    assert code.cubins["sm_90"] == assemble(code.ptx, "sm_90").image


def test_what_the_weaver_adds_is_lowered_too():
    (source,) = Kernels(PRODUCT, "float16").launches[0][0].sources
    member = Member(compile_ptx(source.text, source.arch), ENTRY, (1, 1, 1), (source.threads, 1, 1))
    ptx = fuse([member] * 2, "sequential").ptx
    assert "cp.async.wait_all" in ptx and "cp.async" not in for_sm_75(ptx)


@pytest.mark.parametrize(
    "instruction",
    [
        "cvt.rna.tf32.f32 %r1, %f0",
        "cvt.rn.bf16x2.f32 %r1, %f0, %f1",
        "@%p cvt.rn.f16x2.f32 %r1, %f0, %f1",
        "@!%p cvt.rn.f16x2.f32 %r1, %f1, %f0",
    ],
)
def test_conversions_round_alike(instruction):
    ptx = f""".version 8.0\n.target sm_80\n.address_size 64
        .visible .entry k(.param .u64 x) {{
            .reg .b32 %r<2>; .reg .b64 %x; .reg .f32 %f<2>; .reg .pred %p;
            ld.param.u64 %x, [x]; mov.u32 %r0, %tid.x; mad.wide.u32 %x, %r0, 4, %x;
            ld.f32 %f0, [%x]; mov.f32 %f1, 1.5; mov.b32 %r1, 7; setp.lt.u32 %p, %r0, 10;
            {instruction};
            st.u32 [%x], %r1;
        }}"""
    ties = [0x3F808000, 0x3F818000, 0xBF801000, 0x3F800FFF, 0x3F803000, 0x00008000]
    results = []
    for text in (ptx, for_sm_75(ptx)):
        words = np.uint32([*ties, 0x7F7FFFFF, 0xFF800000, 0x80000000, 0x7FFFFFFF] * 2)
        onnxweave.emulate(onnxweave.Kernel(text, "k", (1,), (len(words),)), words)
        results.append(words)
    np.testing.assert_array_equal(*results)
