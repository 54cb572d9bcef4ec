"""Models whose kernels start early: their machine code, and their verification."""

import re
from collections import defaultdict

import pytest

import onnxweave
from models.decoders import Decoder, write_decoder
from onnxweave.analysis.weights import is_weight
from onnxweave.build import early
from onnxweave.cost.gpus import Target
from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.dump import Dump
from onnxweave.ptx import parse, print_module
from onnxweave.ptx.link import extract
from onnxweave.runtime.format import newest_ptx
from onnxweave.runtime.plan import Pointer
from tests.helpers import fuse, save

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


def parameters_behind(code, first_offset):
    """For each load of global memory, the 8-byte slots of the parameters that gave its address."""
    slots, found = defaultdict(set), []
    for instruction in code:
        mnemonic, _, operands = re.sub(r"^@\S+ ", "", instruction.text).partition(" ")
        offsets = [int(at, 16) for at in re.findall(r"c\[0x0\]\[(0x\w+)\]", operands)]
        target, *sources = re.findall(
            r"\bU?R(?:\d+|Z)\b", re.sub(r"desc\[\w+\]", "", operands)
        ) or [""]
        given = {(at - first_offset) // 8 for at in offsets}.union(*(slots[r] for r in sources))
        if instruction.opcode == "LDG":
            found.append((instruction, given))
        if re.match(r"(U?P\w, )?U?R\d", operands):
            stem, number = re.fullmatch(r"(U?R)(\d+)", target).groups()
            words = 4 if ".128" in mnemonic else 2 if re.search("[.](64|WIDE)", mnemonic) else 1
            for word in range(words):
                own = {slot + word // 2 for slot in given} if "LDC" in mnemonic else given
                slots[f"{stem}{int(number) + word}"] = set() if instruction.opcode == "LDG" else own
    return found


def packed(fused):
    return next(t.raw_data for t in fused.model.graph.initializer if "onnxweave_code" in t.name)


@pytest.fixture(scope="module")
def decoder(tmp_path_factory):
    """Its built calls, and the result. Its weights count as too large to stay in L2."""
    folder, built = tmp_path_factory.mktemp("early"), []
    path = write_decoder(Decoder(layers=1), folder / "given")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Dump, "build", lambda _, calls: built.append(calls))
        patch.setattr(Target, "with_resident_weights", lambda target, _: target)
        dims = {"sequence_length": 1, "total_sequence_length": 40}
        fused = fuse(path, folder, dims=dims, early_launch=True)
    return built[-1], fused


def test_attention_prefetches_for_a_token_with_a_short_cache(decoder):
    def prefetched(new, total):
        dims = {"sequence_length": new, "total_sequence_length": total}
        launches = onnxweave.estimate(decoder[1].path, dims=dims)["launches"]
        return {launch["nodes"][0] for launch in launches if launch["prefetched_bytes"]}

    (attention,) = (call.name for call in decoder[0] if "Attention" in call.nodes[-1].op_type)
    assert prefetched(1, 40) - prefetched(1, 500) == {attention}
    assert prefetched(1, 500)
    assert not prefetched(64, 64)


def test_a_decoder_is_verified_and_older_gpus_get_code_without_waits(decoder):
    _, fused = decoder
    assert all(group["starts_early"] for group in fused.report["groups"])
    assert "start early" in fused.report["tuning"]["statement"]
    for arch, waits in [("sm_75", False), ("sm_89", False), ("sm_90", True), ("sm_100", True)]:
        assert (b"griddepcontrol" in newest_ptx(packed(fused), arch)) == waits


@pytest.mark.skipif(not sass.is_available(), reason="needs nvdisasm")
@pytest.mark.parametrize(("arch", "first_offset"), [("sm_90", 0x210), ("sm_120", 0x380)])
def test_the_weights_and_nothing_else_are_loaded_before_the_wait(decoder, arch, first_offset):
    for call in {call.code.image: call for call in decoder[0]}.values():
        launch = call.plan.branches[0].steps[-1][0]
        cubin = assemble(print_module(extract(parse(call.code.early_ptx), launch.entry)), arch)
        code = sass.disassemble(cubin, launch.entry)
        first = before_the_wait(code)
        assert launch.starts_early
        assert call.code.cubins == (assemble(call.code.early_ptx, "sm_90"),)
        assert not cubin.resources[launch.entry].spill_bytes
        assert "PREEXIT" in {i.opcode for i in code}
        assert not {"ST", "STG", "LD", "LDGSTS", "ATOMG", "RED", "REDG"} & {i.opcode for i in first}

        offset, pointers = 0, {}
        for argument in launch.arguments:
            size = 8 if isinstance(argument, Pointer) else argument.bits // 8
            offset += -offset % size + size
            if isinstance(argument, Pointer):
                is_input = argument.kind == "input"
                pointers[offset // 8 - 1] = is_input and is_weight(call.inputs[argument.index])
        loads = parameters_behind(first, first_offset)
        for load, slots in loads:
            assert {pointers[slot] for slot in slots if slot in pointers} == {True}, load.text
        if any("MatMul" in node.op_type for node in call.nodes):
            assert any(".128" in load.text for load, _ in loads), call.nodes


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
