"""Rewrites the matrix kernels' sm_80 PTX for sm_75, which lacks some of its instructions.

Each is replaced where it stands, so a kernel keeps its grid, arguments and shared memory, and one
launch plan serves both forms.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from onnxweave.cuda.targets import PTX_ARCHITECTURE, TENSOR_ARCHITECTURE

_TARGET = re.compile(rf"^\.target {TENSOR_ARCHITECTURE}$", re.M)
_INSTRUCTION = re.compile(r"^\s*(?:@(!?)(\S+) )?((?:cp\.async|mma|cvt)\.\S+) ?(.*);$", re.M)
_END_OF_HEADER = ".address_size 64"
_OPERAND = re.compile(r"[^\s,{}]+")
_VECTORS = {"4": ("b32", "t0"), "8": ("v2.b32", "{t0, t1}"), "16": ("v4.b32", "{t0, t1, t2, t3}")}
_TEMPORARIES = ".reg .b32 t<4>", ".reg .b16 h<2>", ".reg .pred p"
# The types that its tensor cores lack, and how each number in a register becomes a float.
_UNPACKINGS = {
    "bf16": ("shl.b32 {}, {}, 16", "and.b32 {}, {}, 0xffff0000"),
    "tf32": ("mov.b32 {}, {}",),
}

Code = Iterator[str]


def needs_lowering(ptx: str, arch: str) -> bool:
    return arch == PTX_ARCHITECTURE and bool(_TARGET.search(ptx))


def lowered(ptx: str) -> str:
    """An instruction that is not in the table stays, and the assembler refuses it if it must."""
    text = _INSTRUCTION.sub(_replaced, _TARGET.sub(f".target {PTX_ARCHITECTURE}", ptx))
    functions = "".join(_function(kind) for kind in _UNPACKINGS if f"onnxweave_mma_{kind}" in text)
    return text.replace(_END_OF_HEADER, _END_OF_HEADER + functions, 1)


def _replaced(instruction: re.Match[str]) -> str:
    negated, guard, opcode, operands = instruction.groups()
    if opcode not in _REPLACEMENTS:
        return instruction[0]
    lines = [*_TEMPORARIES, *([f"@{'' if negated else '!'}{guard} bra done"] if guard else [])]
    lines += _REPLACEMENTS[opcode](*_OPERAND.findall(operands))
    return "\n".join(["{", *(f"\t{line};" for line in lines), *(["done:"] if guard else []), "}"])


def _nothing(*_: str) -> Code:
    yield from ()


def _copy(target: str, source: str, size: str, read: str) -> Code:
    """Our copies read all of their bytes or none. They need no wait, being done at once."""
    kind, words = _VECTORS[size]
    yield from (f"mov.b32 t{n}, 0" for n in range(int(size) // 4))
    yield f"setp.ne.u32 p, {read}, 0"
    yield f"@p ld.global.{kind} {words}, {source}"
    yield f"st.shared.{kind} {target}, {words}"


def _f16_pair(pair: str, high: str, low: str) -> Code:
    yield f"cvt.rn.f16.f32 h0, {low}"
    yield f"cvt.rn.f16.f32 h1, {high}"
    yield f"mov.b32 {pair}, {{h0, h1}}"


def _bf16_pair(pair: str, high: str, low: str) -> Code:
    for word, source in (("t0", low), ("t1", high)):
        yield f"mov.b32 {word}, {source}"
        yield f"bfe.u32 t2, {word}, 16, 1"  # A tie goes to the even neighbour.
        yield "add.u32 t2, t2, 0x7fff"
        yield from _rounded(word, "t2")
    yield f"prmt.b32 {pair}, t0, t1, 0x7632"


def _tf32(result: str, source: str) -> Code:
    yield f"mov.b32 t0, {source}"
    yield from _rounded("t0", "0x1000")
    yield "@p and.b32 t0, t0, 0xffffe000"
    yield f"mov.b32 {result}, t0"


def _rounded(word: str, half: str) -> Code:
    """Adds half of the last place that is kept, and leaves in `p` whether it is not NaN."""
    yield f"testp.number.f32 p, {word}"
    yield f"add.u32 {word}, {word}, {half}"
    yield f"selp.b32 {word}, {word}, 0x7fffffff, p"


def _f16_product(*operands: str) -> Code:
    """The tensor cores of sm_75 take half of the depth at a time."""
    sums, a, b, start = operands[:4], operands[4:8], operands[8:10], operands[10:]
    for into, left, right, onto in (
        (("t0", "t1", "t2", "t3"), a[:2], b[:1], start),
        (sums, a[2:], b[1:], ("t0", "t1", "t2", "t3")),
    ):
        vectors = ", ".join(f"{{{', '.join(part)}}}" for part in (into, left, right, onto))
        yield f"mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {vectors}"


def _call(kind: str, *operands: str) -> Code:
    """Written out at every product, the function would keep ptxas busy for minutes."""
    yield ".param .align 4 .b8 given[40]"
    yield ".param .align 4 .b8 sums[16]"
    yield from (f"st.param.b32 [given+{4 * n}], {value}" for n, value in enumerate(operands[4:]))
    yield f"call.uni (sums), onnxweave_mma_{kind}, (given)"
    yield from (f"ld.param.b32 {value}, [sums+{4 * n}]" for n, value in enumerate(operands[:4]))


def _function(kind: str) -> str:
    result, given = (f"(.param .align 4 .b8 {name})" for name in ("sums[16]", "given[40]"))
    body = "".join(f"\t{line};\n" for line in _shuffled_product(_UNPACKINGS[kind]))
    return f"\n\n.func {result} onnxweave_mma_{kind}{given}\n{{\n{body}}}"


def _shuffled_product(unpackings: Sequence[str]) -> Code:
    """With g = lane / 4 and t = lane % 4, the lanes 4g + n hold rows g and g + 8 between them.

    The lanes 8t + n and 8t + 4 + n hold this thread's two columns at the same depths.
    """
    yield ".reg .b32 a<4>, b<2>, sum<4>, packed<4>, x<4>, first, lane"
    names = [f"{name}{n}" for name, count in (("a", 4), ("b", 2), ("sum", 4)) for n in range(count)]
    yield from (f"ld.param.b32 {name}, [given+{4 * n}]" for n, name in enumerate(names))
    yield "mov.u32 first, %laneid"
    yield "shl.b32 first, first, 3"  # A shuffle reads only the low five bits.
    for owner, half in itertools.product(range(4), range(2)):
        for n in range(2):
            yield f"shfl.sync.idx.b32 packed{n}, a{2 * half + n}, {owner}, 0x1c1f, -1"
            yield f"add.u32 lane, first, {4 * n + owner}"
            yield f"shfl.sync.idx.b32 packed{2 + n}, b{half}, lane, 0x1f, -1"
        for unpacking in unpackings:
            yield from (unpacking.format(f"x{n}", f"packed{n}") for n in range(4))
            yield from (f"fma.rn.f32 sum{n}, x{n // 2}, x{2 + n % 2}, sum{n}" for n in range(4))
    yield from (f"st.param.b32 [sums+{4 * n}], sum{n}" for n in range(4))
    yield "ret"


_REPLACEMENTS: dict[str, Callable[..., Code]] = {
    "cp.async.ca.shared.global": _copy,
    "cp.async.cg.shared.global": _copy,
    "cp.async.commit_group": _nothing,
    "cp.async.wait_group": _nothing,
    "cp.async.wait_all": _nothing,
    "cvt.rn.f16x2.f32": _f16_pair,
    "cvt.rn.bf16x2.f32": _bf16_pair,
    "cvt.rna.tf32.f32": _tf32,
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": _f16_product,
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": partial(_call, "bf16"),
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": partial(_call, "tf32"),
}
