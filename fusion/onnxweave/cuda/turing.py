"""Rewrites the matrix kernels' sm_80 PTX for sm_75, which lacks some of its instructions.

Each is replaced where it stands, so a kernel keeps its grid, arguments and shared memory, and one
launch plan serves both forms.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterator

from onnxweave.cuda.targets import PTX_ARCHITECTURE, TENSOR_ARCHITECTURE

_TARGET = re.compile(rf"^\.target {TENSOR_ARCHITECTURE}$", re.M)
_INSTRUCTION = re.compile(r"^\s*(?:@(!?)(\S+) )?((?:cp\.async|mma|cvt)\.\S+) ?(.*);$", re.M)
_OPERAND = re.compile(r"[^\s,{}]+")
_VECTORS = {"4": ("b32", "t0"), "8": ("v2.b32", "{t0, t1}"), "16": ("v4.b32", "{t0, t1, t2, t3}")}
_TEMPORARIES = ".reg .b32 t<16>", ".reg .b16 h<2>", ".reg .pred p"

Code = Iterator[str]


def needs_lowering(ptx: str, arch: str) -> bool:
    return arch == PTX_ARCHITECTURE and bool(_TARGET.search(ptx))


def lowered(ptx: str) -> str:
    """An instruction that is not in the table stays, and the assembler refuses it if it must."""
    return _INSTRUCTION.sub(_replaced, _TARGET.sub(f".target {PTX_ARCHITECTURE}", ptx))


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


def _shuffled_product(*unpackings: str) -> Callable[..., Code]:
    """For a type that its tensor cores lack. Each unpacking makes a float of a register's part.

    With g = lane / 4 and t = lane % 4, the four lanes 4g + n hold rows g and g + 8 between them,
    and the lanes 8t + n and 8t + 4 + n hold this thread's two columns at the same depths.
    """

    def product(*operands: str) -> Code:
        sums, a, b, start = operands[:4], operands[4:8], operands[8:10], operands[10:]
        yield from (f"mov.b32 t{n}, {value}" for n, value in enumerate(start))
        yield "mov.u32 t4, %laneid"
        yield "shl.b32 t4, t4, 3"  # A shuffle reads only the low five bits.
        for owner, half in itertools.product(range(4), range(2)):
            for n in range(2):
                yield f"shfl.sync.idx.b32 t{6 + n}, {a[2 * half + n]}, {owner}, 0x1c1f, -1"
                yield f"add.u32 t5, t4, {4 * n + owner}"
                yield f"shfl.sync.idx.b32 t{8 + n}, {b[half]}, t5, 0x1f, -1"
            for unpacking in unpackings:
                yield from (unpacking.format(f"t{10 + n}", f"t{6 + n}") for n in range(4))
                yield from (
                    f"fma.rn.f32 t{n}, t{10 + n // 2}, t{12 + n % 2}, t{n}" for n in range(4)
                )
        yield from (f"mov.b32 {value}, t{n}" for n, value in enumerate(sums))

    return product


_REPLACEMENTS: dict[str, Callable[..., Code]] = {
    "cp.async.ca.shared.global": _copy,
    "cp.async.cg.shared.global": _copy,
    "cp.async.commit_group": _nothing,
    "cp.async.wait_group": _nothing,
    "cvt.rn.f16x2.f32": _f16_pair,
    "cvt.rn.bf16x2.f32": _bf16_pair,
    "cvt.rna.tf32.f32": _tf32,
    "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32": _f16_product,
    "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32": _shuffled_product(
        "shl.b32 {}, {}, 16", "and.b32 {}, {}, 0xffff0000"
    ),
    "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32": _shuffled_product("mov.b32 {}, {}"),
}
