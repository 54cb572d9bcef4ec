"""A kernel's `Work` describes it at any size."""

import pytest

from tests.kernels.lifted import Lifted

SIZES = {"N": 96}
BYTES = {
    "a broadcast operand": ("float[N,64] x, float[64] b", "y = Add(x, b)", 4 * (2 * 96 + 1) * 64),
    "a tensor read twice": ("float[N,64] x", "a = Exp(x)  y = Mul(a, x)", 8 * 96 * 64),
    "rows of a table": (
        "float[5000,64] t, int64[N] i",
        "y = Gather(t, i)",
        8 * 96 * 64 + 8 * 96,
    ),
    "a small table": ("float[2,64] t, int64[N] i", "y = Gather(t, i)", 4 * 98 * 64 + 8 * 96),
    "a slice": ("float[N,64] x", "y = Slice(x, zero, eight, one)", 8 * 96 * 8),
    "both sides of a concat": (
        "float[N,64] x, float[N,64] u",
        """a = Slice(x, zero, eight, one)  b = Slice(u, zero, one, one)
        y = Concat<axis = 1>(a, b)""",
        8 * 96 * 9,
    ),
    "overlapping windows": (
        "float16[1,N,10,10] x",
        "y = MaxPool<kernel_shape = [3, 3]>(x)",
        2 * 96 * (100 + 64),
    ),
    "a norm": ("float[N,64] x, float[64] w", "y = LayerNormalization(x, w)", 4 * (2 * 96 + 1) * 64),
    "a sum": ("float[N,64] x", "y = ReduceSum(x, one)", 4 * 96 * 65),
}
CONSTANTS = " ".join(
    f"{name} = Constant<value_ints = [{value}]>()"
    for name, value in {"zero": 0, "one": 1, "eight": 8}.items()
)


def work(inputs, body, planned=SIZES, general=False, **dims):
    ((only,),) = Lifted(inputs, f"{CONSTANTS} {body}", **planned).work(general, **dims)
    return only


@pytest.mark.parametrize("case", BYTES)
@pytest.mark.parametrize("general", [False, True])
def test_bytes_are_those_that_are_touched(case, general):
    inputs, body, expected = BYTES[case]
    assert work(inputs, body, {"N": 8}, general, N=96).bytes == expected


def test_dear_functions_and_recomputed_producers_count():
    plain, dear = (work("float[N,64] x", f"y = {op}(x)").operations for op in ("Neg", "Erf"))
    assert dear - plain == pytest.approx(24 * 96 * 64, rel=0.1)
    pooled = work("float[1,N,10,10] x", "e = Erf(x)  y = MaxPool<kernel_shape = [3, 3]>(e)")
    assert pooled.operations > 9 * 25 * 96 * 64


def test_a_block_waits_for_each_index_and_each_trip_along_a_row():
    assert work("float[N,64] x", "y = Neg(x)").round_trips == 1
    assert work("float[500,64] t, int64[N] i", "y = Gather(t, i)").round_trips == 2
    held, looped = (work(f"float[N,{n}] x", "y = Softmax(x)", {"N": 5000}) for n in (64, 65536))
    assert (held.round_trips, held.traffic) == (1, held.bytes)
    assert (looped.round_trips, looped.traffic) == (3 * 16, 2 * looped.bytes)
