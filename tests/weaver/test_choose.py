"""What `auto` chooses, and the occupancy arithmetic behind it and the register budget."""

from dataclasses import replace

import pytest

from onnxweave.cost.gpus import target_named
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.sass import load_waits
from onnxweave.cuda.targets import ARCHITECTURES
from onnxweave.sizes import symbol
from onnxweave.weaver import fuse
from onnxweave.weaver.machines import MACHINES, registers_at
from onnxweave.weaver.ranking import Demand
from tests.weaver.helpers import OWN_WORD, assert_same_bits, member, written

N, LARGE = symbol("n"), 100_000


def chasing(blocks, shared_bytes=0):
    """It moves few bytes, and waits for them three times in a row."""
    step = "shr.u32 %r1, %r1, 4; cvt.u64.u32 %rd1, %r1; add.u64 %x, %x, %rd1;"
    body = OWN_WORD + f"{step} ld.global.u8 %r1, [%x];" * 2 + "st.global.u32 [%y], %r1;"
    return replace(written(body, grid=(blocks, 1, 1), block=(256, 1, 1)), shared_bytes=shared_bytes)


@pytest.mark.parametrize(
    ("members", "strategy", "reason"),
    [
        ([("transcendental", LARGE), ("guarded", LARGE)], "weave", "less time than a partition"),
        ([("guarded", LARGE), ("table", LARGE)], "partition", "no clear gain"),
        ([("transcendental", 3), ("guarded", 3)], "partition", "no clear gain"),
        ([("transcendental", LARGE), ("guarded", 3)], "partition", "no clear gain"),
        ([("transcendental", N), ("guarded", N)], "partition", "are not known"),
        ([("transcendental", LARGE)] * 4, "partition", "no clear gain"),
    ],
)
def test_auto_says_why(members, strategy, reason):
    fused = fuse([member(name, (blocks,), (256,)) for name, blocks in members], arch="sm_90")
    assert fused.strategy == strategy, fused.reason
    assert reason in fused.reason


@pytest.mark.parametrize(("shared_bytes", "is_woven"), [(16_000, True), (17_000, False)])
def test_auto_adds_up_no_more_shared_memory_than_every_gpu_has(shared_bytes, is_woven):
    fused = fuse([chasing(LARGE, shared_bytes)] * 3, arch="sm_90")
    assert (fused.strategy == "weave") == is_woven, fused.reason


def test_the_machine_code_can_overrule_the_estimate(monkeypatch):
    assert "3 load waits in a row" in fuse([chasing(LARGE)] * 2, arch="sm_90").reason
    monkeypatch.setattr("onnxweave.cuda.sass.load_waits", lambda *_: 6)
    assert fuse([chasing(LARGE + 1)] * 2, arch="sm_90").strategy != "weave"


def test_known_work_goes_before_the_ptx_and_no_other_size_may_lose():
    members = [member("guarded", (N,), (256,))] * 2
    waiting = Work(Unit.FP32, LARGE, 256, 0, 0, 20, registers=16)
    few = Work(Unit.FP32, 2, 256, 10**6, 0, 1)
    demand = Demand((target_named("H100"),), ((waiting, waiting),))
    assert fuse(members, demand=demand).strategy == "weave"
    refused = fuse(members, demand=replace(demand, others=((few, few),)))
    assert refused.strategy == "partition" and "at worst" in refused.reason


def test_auto_takes_another_way_when_a_partition_cannot_be_launched():
    fused = fuse([member("transcendental", (2**31 - 1,))] * 2)
    assert fused.strategy == "sequential"
    assert "4294967294 blocks" in fused.reason


def test_every_architecture_has_a_table_and_keeps_the_bits():
    assert tuple(MACHINES) == ARCHITECTURES
    members = [member("nests"), member("sums_rows")]
    texts = {fuse(members, "lockstep", arch=arch).ptx for arch in ARCHITECTURES}
    assert len(texts) > 1
    assert_same_bits(members, "lockstep", arch="sm_120")


@pytest.mark.parametrize(
    ("arch", "threads", "registers", "shared_bytes", "blocks"),
    [
        ("sm_80", 256, 32, 0, 8),
        ("sm_80", 256, 33, 0, 6),
        ("sm_80", 32, 16, 0, 32),
        ("sm_86", 256, 32, 0, 6),
        ("sm_90", 128, 168, 0, 3),
        ("sm_90", 128, 32, 57 * 1024, 3),
    ],
)
def test_occupancy(arch, threads, registers, shared_bytes, blocks):
    machine = MACHINES[arch]
    assert machine.resident(threads, registers, shared_bytes) == blocks
    assert machine.resident(threads, registers_at(threads, blocks), shared_bytes) == blocks


def test_the_register_budget_lets_many_loads_overlap():
    loads = "".join(f"ld.global.f32 %v{n}, [%x+{4096 * n}];" for n in range(16))
    sums = "".join(f"fma.rn.f32 %v0, %v0, %v0, %v{n};" for n in range(1, 16))
    body = f".reg .f32 %v<16>; {OWN_WORD} {loads} {sums} st.global.f32 [%y], %v0;"
    fused = fuse([written(body, grid=(LARGE, 1, 1), block=(256, 1, 1))] * 2, "weave")
    cubin = assemble(fused.ptx, "sm_90")
    assert (load_waits(cubin, "fused"), cubin.resources["fused"].spill_bytes) == (1, 0)
    assert cubin.resources["fused"].registers <= 64
    unbounded = fused.ptx.replace(".maxnreg", "//").replace(".maxntid", "//")
    assert load_waits(assemble(unbounded, "sm_90"), "fused") > 1


@pytest.mark.parametrize(("strategy", "count"), [("weave", 2), ("auto", 2), ("auto", 1)])
def test_a_register_cap_replaces_the_budget(strategy, count):
    loads = "".join(f"ld.volatile.global.u32 %v{n}, [%x];" for n in range(60))
    stores = "".join(f"st.volatile.global.u32 [%y], %v{n};" for n in reversed(range(60)))
    members = [written(f".reg .b32 %v<60>; {loads} {stores}", directives=".maxnreg 99")] * count

    def used(**cap):
        return assemble(fuse(members, strategy, **cap).ptx, "sm_90").resources["fused"].registers

    assert used(max_registers=40) <= 40 < used()
    wide = [replace(one, block=(1024, 1, 1)) for one in members]
    assert ".maxnreg 64" in fuse(wide, strategy, max_registers=255).ptx


def test_a_result_is_remembered_and_one_member_needs_no_assembler(monkeypatch):
    pair = [member("guarded", (LARGE,), (256,))] * 2
    first = fuse(pair)
    monkeypatch.setattr("onnxweave.weaver.choose.assemble", None)
    assert fuse(pair) is first
    assert fuse(pair[:1]).strategy == "single"
