"""The pass that lets a kernel start early."""

import ctypes
import math
import random

import numpy as np
import pytest

from onnxweave import sizes
from onnxweave.cuda.assemble import assemble
from onnxweave.cuda.stream import Stream
from onnxweave.emulator import driver_library
from onnxweave.ptx import parse
from onnxweave.weaver.early import Buffers, with_early_start
from tests.emulator.helpers import cuda_kernel
from tests.weaver.helpers import arguments_for, launch, written
from tests.weaver.random_members import SYMBOLS, WORDS, random_member

WEIGHT, ACTIVATION = "ld.global.nc.u32 %r1, [%x];", "ld.global.nc.u32 %r2, [%y];"
TEST = "mov.u32 %r0, %tid.x; setp.eq.u32 %p0, %r0, 0;"
PREVIOUS = """KERNEL k(unsigned* x, unsigned* y, int count) {
    asm volatile("griddepcontrol.launch_dependents;");
    for (int n = 0; n < count; ++n) y[n] = 0x41100000;
}"""


def outline(body):
    """The memory instructions and waits, when nothing writes to %x."""
    ptx = with_early_start(written(body).ptx, {"k": Buffers((0, 1), (0,))})
    assemble(ptx, "sm_90")
    code = [i for i in parse(ptx).entries["k"].instructions if i.space != "param"]
    words = {"ld.global.nc.u32": "nc", "ld.global.u32": "ld", "ld.global.u64": "ld"}
    words |= {"griddepcontrol.wait": "wait", "st.global.u32": "st", "bra": "bra", "ret": "ret"}
    return " ".join("@" * bool(i.guard) + words[i.mnemonic] for i in code if i.mnemonic in words)


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (f"{WEIGHT} {ACTIVATION} {WEIGHT} st.global.u32 [%y], 0;", "nc wait ld nc st ret"),
        (WEIGHT, "nc wait ret"),
        (f"{TEST} @%p0 ret; {WEIGHT} {ACTIVATION}", "@wait @ret nc wait ld ret"),
        (
            f"{TEST} @%p0 bra a; {WEIGHT} a: @%p0 bra b; {ACTIVATION} b: {ACTIVATION}",
            "@bra nc wait @bra ld ld ret",
        ),
        (f"{TEST} {WEIGHT} a: {ACTIVATION} {WEIGHT} @%p0 bra a;", "nc wait ld nc @bra ret"),
        (f"{TEST} a: {WEIGHT} {ACTIVATION} @%p0 bra a;", "nc wait ld @bra ret"),
        (f"{TEST} selp.b64 %x, %x, %y, %p0; {WEIGHT}", "wait ld ret"),
        (
            f"{TEST} ld.global.u64 %rd0, [%x]; selp.b64 %rd1, %x, %rd0, %p0;"
            " ld.global.nc.u32 %r1, [%rd1];",
            "ld wait ld ret",
        ),
    ],
)
def test_the_wait_comes_after_the_weights_and_before_all_else(body, expected):
    assert outline(body) == expected


@pytest.mark.parametrize("seed", range(8))
def test_random_kernels_give_the_same_bits_and_never_race(seed):
    rng = random.Random(f"early {seed}")
    member, values = random_member(rng, seed % 2, seed == 1), dict.fromkeys(SYMBOLS, 2)
    ((x, expected, n),) = arguments_for([member], values, WORDS)
    ptx = with_early_start(member.ptx, {"k": Buffers((0, 1), (0,))})
    assemble(ptx, "sm_90")
    launch(member, values, [x, expected, n])

    stream = Stream(ctypes.CDLL(str(driver_library())))
    grid, block = ([sizes.evaluate(s, values) for s in e] for e in (member.grid, member.block))
    assert math.prod(grid)
    with stream.scope():
        given, result = stream.copy_of(x), stream.allocate(x.nbytes)
        previous, one = stream.load(cuda_kernel(PREVIOUS).ptx.encode()), (1, 1, 1)
        stream.launcher(previous, "k", (one, one, 0), [given, result, x.size])()
        shape = grid, block, member.shared_bytes
        stream.launcher(stream.load(ptx.encode()), "k", shape, [given, result, int(n)], True)()
        assert stream.download(result, x.shape, x.dtype).tobytes() == expected.tobytes()
    assert (expected != np.float32(9)).any() or not n
