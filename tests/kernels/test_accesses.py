"""How the kernels reach memory: read from their machine code, and checked by value."""

import itertools
import re

import pytest

from onnxweave.cuda.assemble import Cubin
from onnxweave.cuda.sass import disassemble
from tests.helpers import fuse, normal

BIAS = "g ({0}[B,S,384] x, {0}[384] b) => ({0}[B,S,384] y) {{ a = Add(x, b)  y = Relu(a) }}"


def machine_code(fused, variant=0):
    cubin = Cubin("sm_90", fused.code().cubins["sm_90"], {})
    return disassemble(cubin, f"onnxweave_fused_v{variant}")


def accesses(fused, variant=0):
    """The loads and the stores of a kernel, as sets of widths in bits."""
    code = machine_code(fused, variant)
    found = [
        re.search(r"(LDG|STG)\.E\S*?(\.128|\.64|\.U16|\.U8|)(\.|\s)(?!128|64|U16|U8)", i.text)
        for i in code
    ]
    return [
        {int(m[2].lstrip(".U") or 32) for m in found if m and m[1] == kind}
        for kind in ("LDG", "STG")
    ]


@pytest.mark.parametrize("kind", ["float", "float16"])
def test_a_broadcast_bias_takes_16_byte_accesses(kind, tmp_path):
    assert accesses(fuse(BIAS.format(kind), tmp_path)) == [{128}, {128}]


@pytest.mark.parametrize("perm", ["0, 2, 1, 3", "0, 2, 3, 1"])
def test_a_transpose_takes_16_byte_accesses_on_both_sides(perm, tmp_path):
    text = f"""g (float[B,S,12,32] x) => (float[?,?,?,?] y) {{
        a = Neg(x)  y = Transpose<perm = [{perm}]>(a)
    }}"""
    fused = fuse(text, tmp_path)
    assert accesses(fused) == [{128}, {128}]
    for length in (1, 4, 13, 20):
        fused.check(x=normal(2, length, 12, 32))
    assert not re.search(r"\b(div|rem)\.[us](32|64)", fused.code().ptx)


def test_an_odd_length_is_still_read_in_vectors_up_to_its_tail(tmp_path):
    fused = fuse("g (float[1001] x) => (float[1001] y) { a = Neg(x)  y = Relu(a) }", tmp_path)
    assert accesses(fused) == [{128, 32}, {128, 32}]
    fused.check(x=normal(1001))


def test_only_a_model_that_may_need_them_gets_64_bit_indices(tmp_path):
    assert "mul.hi.u64" in fuse(BIAS.format("float"), tmp_path).code().ptx
    assert "mul.hi.u64" not in fuse(BIAS.format("float"), tmp_path, static=True).code().ptx


@pytest.mark.parametrize("dims", [("A", "B", "C"), (6, 8, 4), (3, "B", 5)])
def test_every_permutation(dims, tmp_path):
    orders = list(itertools.permutations(range(3)))[1:]
    outputs = ", ".join(f"float[?,?,?] y{n}" for n in range(len(orders)))
    body = " ".join(f"y{n} = Transpose<perm = {list(order)}>(a)" for n, order in enumerate(orders))
    text = f"g (float[{','.join(map(str, dims))}] x) => ({outputs}) {{ a = Neg(x)  {body} }}"
    fused = fuse(text, tmp_path, dims={name: 8 for name in dims if isinstance(name, str)})
    assert len(fused.groups) == 1
    for sizes in [(1, 1, 1), (4, 8, 12), (3, 33, 2), (2, 0, 3)]:
        fused.check(
            x=normal(*(d if isinstance(d, int) else n for d, n in zip(dims, sizes, strict=True)))
        )


def test_any_axis_may_be_broadcast_at_run_time(tmp_path):
    fused = fuse(
        "g (float[A,B] x, float[C,D] u) => (float[E,F] y) { a = Sub(x, u)  y = Abs(a) }", tmp_path
    )
    for first, second in itertools.product(itertools.product([1, 5], [1, 8]), repeat=2):
        fused.check(x=normal(*first), u=normal(*second, seed=1))


@pytest.mark.parametrize("strategy", ["weave", "partition", "sequential"])
def test_each_strategy_takes_members_of_any_sizes(strategy, tmp_path):
    text = """g (float[N,300] x, float16[M] u, float[P,Q] v)
        => (float[N,300] y, float16[M] z, float[Q,P] t) {
        y = Erf(x)  z = Tanh(u)  t = Transpose(v)
    }"""
    fused = fuse(text, tmp_path, strategy=strategy)
    assert [group["strategy"] for group in fused.report["groups"]] == [strategy]
    for n, m, p in [(0, 5000, 3), (40, 0, 0), (1, 7, 64), (0, 0, 0)]:
        fused.check(x=normal(n, 300), u=normal(m, dtype="float16"), v=normal(p, 20))


@pytest.mark.parametrize("kind", ["float", "float16"])
@pytest.mark.parametrize("length", [768, 4096])
@pytest.mark.parametrize("last", ["Softmax(a)", "LayerNormalization(a, w)"])
def test_a_row_is_read_once_in_vectors_and_reduced_by_shuffles(kind, length, last, tmp_path):
    text = f"""g ({kind}[N,{length}] x, {kind}[{length}] w) => ({kind}[N,{length}] y) {{
        a = Add(x, w)  y = {last}
    }}"""
    fused = fuse(text, tmp_path, dims={"N": 4}, matmul="own")  # Even where ORT's kernel ties.
    code = [instruction.text for instruction in machine_code(fused)]
    shuffles = [number for number, text in enumerate(code) if "SHFL" in text]
    assert accesses(fused) == [{128}, {128}]
    assert shuffles and not any("LDG" in text for text in code[shuffles[0] :])
    assert fused.report["groups"][0]["resources"]["sm_90"]["spill_bytes"] == 0


@pytest.mark.parametrize(
    "body",
    [
        "y = Concat<axis = 1>(a, x)",
        "p, q = Split<axis = 1>(a)  y = Mul(p, q)",
        "g = Gather(x, ids)  y = Neg(g)",
    ],
)
def test_whole_vectors_move_through_the_layout_operators(body, tmp_path):
    text = f"g (float[N,256] x, int64[N] ids) => (float[?,?] y) {{ a = Neg(x)  {body} }}"
    loads, stores = accesses(fuse(text, tmp_path, dims={"N": 16}))
    assert (loads - {64}, stores) == ({128}, {128})  # An index has 64 bits.
