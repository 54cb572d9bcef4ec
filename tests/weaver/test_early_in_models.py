"""Models whose kernels start early: their machine code, and their verification."""

import re

import numpy as np
import pytest

import onnxweave
from onnxweave.build import early
from onnxweave.cuda import sass
from onnxweave.cuda.assemble import Cubin
from onnxweave.ptx import parse
from onnxweave.runtime.format import newest_ptx
from tests.helpers import fuse, normal, save
from tests.weaver.layers import WIDTH, layers

CHAIN = "g (float[n] x) => (float[n] y) { r = Relu(x) y = Mul(r, x) }"


def before_the_wait(code):
    """The instructions that a thread can reach without having waited."""
    seen, pending = set(), [0]
    while pending:
        if (place := pending.pop()) in seen or code[place].text == "ACQBULK":
            continue
        seen.add(place)
        instruction = code[place]
        if instruction.opcode == "BRA":
            pending.append(instruction.target)
        if instruction.opcode not in ("BRA", "EXIT") or re.search(r"\bU?P\d", instruction.text):
            pending.append(place + 1)
    return [code[place] for place in sorted(seen)]


def packed(fused):
    return next(t.raw_data for t in fused.model.graph.initializer if "onnxweave_code" in t.name)


@pytest.fixture(scope="module")
def fused(tmp_path_factory):
    folder = tmp_path_factory.mktemp("early")
    return fuse(layers(), folder, target="T4", arch=["sm_90", "sm_120"], early_launch=True)


def test_results_hold_and_older_gpus_get_code_without_waits(fused):
    assert all(group["starts_early"] for group in fused.report["groups"])
    fused.check({"x0": normal(1, WIDTH, dtype=np.float16)}, 0.03)
    for arch, waits in [("sm_75", False), ("sm_89", False), ("sm_90", True), ("sm_100", True)]:
        assert (b"griddepcontrol" in newest_ptx(packed(fused), arch)) == waits


@pytest.mark.skipif(not sass.is_available(), reason="needs nvdisasm")
@pytest.mark.parametrize("arch", ["sm_90", "sm_120"])
def test_only_weights_are_loaded_before_the_wait(fused, arch):
    cubin = Cubin(arch, fused.code().cubins[arch], {})
    for entry in parse(fused.code().ptx).entries:
        code = sass.disassemble(cubin, entry)
        first = before_the_wait(code)
        assert not {"ST", "STG", "LD", "ATOMG", "RED", "REDG"} & {i.opcode for i in first}
        assert all("CONSTANT" in i.text for i in first if i.opcode == "LDG")
        assert any("CONSTANT" not in i.text for i in code if i.opcode == "LDG")
        assert "PREEXIT" in {i.opcode for i in code}
        assert ("prefetching" in entry) == any(i.text.startswith("CCTL.E.PF2") for i in first)


def test_preemptible_forms_do_not_wait(tmp_path):
    fused = fuse(CHAIN, tmp_path, preemptible=True, early_launch=True)
    entries = parse(newest_ptx(packed(fused), "sm_90").decode()).entries
    assert {name.endswith("_preemptible") for name in entries} == {True, False}
    for name, entry in entries.items():
        waits = any(i.opcode == "griddepcontrol" for i in entry.instructions)
        assert waits != name.endswith("_preemptible")


@pytest.mark.parametrize(
    ("pattern", "planted", "complaint"),
    [
        (r"griddepcontrol.wait;", "", "before griddepcontrol.wait"),
        (r"griddepcontrol.wait;(.*?ld.global.*?;)", r"\1 griddepcontrol.wait;", "before griddep"),
        (r"ld.global", "ld.global.nc", "with .nc"),
    ],
)
def test_verification_rejects_a_wrong_wait(monkeypatch, tmp_path, pattern, planted, complaint):
    right = early._with_early_start
    monkeypatch.setattr(
        early, "_with_early_start", lambda *a: re.sub(pattern, planted, right(*a), flags=re.S)
    )
    report = onnxweave.optimize(
        save(CHAIN, tmp_path), tmp_path / "fused.onnx", arch="sm_90", early_launch=True
    )
    assert report["groups"] == []
    assert "race on global memory" in report["skipped"][0]["reason"]
    assert complaint in report["skipped"][0]["reason"]
