"""What the speed of the kernel for GroupQueryAttention rests on, in its SASS and its traffic."""

import itertools
import re

import pytest
from onnx_ir import DataType

from onnxweave.cuda import sass
from onnxweave.cuda.assemble import assemble
from onnxweave.emulator.traffic import count_traffic
from onnxweave.kernels.matrix import grouped
from tests.kernels.matrix.grouped import H100, Step, form
from tests.kernels.matrix.test_grouped import GEMMA, SMOL

_LINE_BYTES, _SECTOR_BYTES = 128, 32
ALL = {"epsilons": (1e-6, 1e-6), "softcap": 50.0, "window": 4096, "evicts": True}
# The code depends on the group only through its rows, which are 8 or 16.
FORMS = [
    form(group, 1, size, dtype, rotary=size, **(ALL if group > 8 else {}))
    for (size, group), dtype in zip(
        itertools.product((64, 96, 128, 256), (7, 16)),
        itertools.cycle([DataType.FLOAT16, DataType.BFLOAT16, DataType.FLOAT16]),
    )
]


@pytest.mark.skipif(not sass.is_available(), reason="needs nvdisasm")
@pytest.mark.parametrize("f", FORMS, ids=lambda f: f"{f.head_size}x{f.group}")
def test_a_whole_tile_is_in_flight_one_trip_after_the_start(f):
    kernel, *_ = Step(f, (1,), rows=8).arguments(is_shared=True)
    cubin = assemble(kernel.ptx, "sm_90" if f.head_size % 128 else "sm_80")
    used, code = cubin.resources[kernel.entry], sass.disassemble(cubin, kernel.entry)
    assert used.spill_bytes == 0 and not any(one.opcode in ("LDL", "STL") for one in code)
    assert used.registers <= grouped.REGISTERS
    assert "ld.global.nc" not in kernel.ptx  # The cache changes while the kernel runs.
    start = list(itertools.takewhile(lambda one: one.opcode not in ("DEPBAR", "BAR"), code))
    copies = [n for n, one in enumerate(start) if one.opcode == "LDGSTS"]
    assert all(".128" in start[n].text for n in copies)
    assert len(copies) * 16 * kernel.block[0] >= 4 * f.tile * f.head_size >= 30 * 1024
    assert sass.serial_load_waits(start[: copies[-1]]) == 1  # For the length.
    assert copies[-1] - copies[0] <= 6 * len(copies)
    assert any(one.opcode == "HMMA" for one in code)


def cache_traffic(step):
    """The bytes that are copied to shared memory, and those of all stores of 16 bytes."""
    kernel, arguments, _ = step.arguments(is_shared=True)
    traffic, lines = count_traffic(kernel, *arguments, blocks=10**6), kernel.ptx.splitlines()
    conflicts = [each for each in traffic.wasteful if each.space == "shared"]
    # Where rows are padded, a copy that spans two of them may take a second pass.
    assert all(step.form.head_size % 64 and each.stores for each in conflicts)

    def those(pattern):
        found = (each for each in traffic.lines if re.search(pattern, lines[each.line - 1]))
        return [each for each in found if each.space == "global"]

    read, written = those("cp.async"), those(r"st\.global.*v4")
    assert all(each.used == each.needed for each in read + written)
    requests = sum(each.requests for each in read)
    moved = [_SECTOR_BYTES * sum(each.used for each in side) for side in (read, written)]
    assert moved[0] >= 3.5 * _LINE_BYTES * requests  # A warp asks for four neighbouring lines.
    return moved


@pytest.mark.parametrize(
    "step",
    [
        Step(SMOL, (128,), rows=4096),
        Step(SMOL, (2000,), rows=2048),
        Step(form(16, 1, 96), (500,), rows=512),
    ],
    ids=lambda step: f"{step.form.head_size}-on-{step.cached[0]}",
)
def test_the_used_rows_are_read_once_and_only_the_new_one_is_written(step):
    row = 4 * step.form.kv_heads * step.form.head_size
    assert cache_traffic(step) == [row * step.cached[0], row]


def test_a_full_window_is_read_once_and_written_once():
    step, row = Step(GEMMA, (700,)), 4 * GEMMA.kv_heads * GEMMA.head_size
    parts = grouped.work(GEMMA, step.extents, H100).blocks // GEMMA.kv_heads
    assert cache_traffic(step) == [row * (GEMMA.window - 1), row * (GEMMA.window + parts)]


@pytest.mark.parametrize("f", [SMOL, form(32, 8, 64), form(32, 8, 128), form(32, 32, 96)])
def test_a_long_cache_is_spread_over_the_gpu(f):
    work = grouped.work(f, Step(f, (4096,), rows=8192).extents, H100)
    assert 0.8 * H100.multiprocessors <= work.blocks <= 2 * H100.multiprocessors
