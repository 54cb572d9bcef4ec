"""What Python and generated code share with the C side: a mirror of `fusion/emulator/abi.h`."""

from ctypes import (
    POINTER,
    Structure,
    c_char,
    c_char_p,
    c_int64,
    c_uint32,
    c_uint64,
    c_void_p,
)
from enum import IntEnum, IntFlag

HELPER_PREFIX = "onnxweave_emulator_"
SPACES = ("generic", "global", "shared", "local", "const", "param")
WINDOW_SHIFT = 60
DYNAMIC_SIZE = 2**32 - 1
MESSAGE_BYTES = 1024
MAX_SHARED_BYTES = 227 << 10
SHADOW_PLANE_BYTES = 4 * (MAX_SHARED_BYTES + 80)
MAX_THREADS = 1024
NON_COHERENT = 16
ELEMENTS = (
    "f16",
    "bf16",
    "tf32",
    "f32",
    "f64",
    "e4m3",
    "e5m2",
    "s8",
    "u8",
    "s4",
    "u4",
    "b1",
    "s32",
)
ROUNDINGS = ("rn", "rz", "rm", "rp", "rna")
FAULT_KINDS = (
    "none",
    "launch",
    "no memory",
    "out of bounds",
    "misaligned",
    "read-only",
    "deadlock",
    "divergence",
    "runaway",
    "illegal operand",
    "trap",
    "stack overflow",
    "race",
    "global race",
)


class Collective(IntEnum):
    BARRIER_SYNC = 0
    BARRIER_ARRIVE = 1
    BARRIER_REDUCE = 2
    WARP_SYNC = 3
    ACTIVE_MASK = 4
    BALLOT = 5
    SHUFFLE_UP = 6
    SHUFFLE_DOWN = 7
    SHUFFLE_BUTTERFLY = 8
    SHUFFLE_INDEX = 9
    MATCH = 10
    REDUCE_ADD = 11
    REDUCE_MIN = 12
    REDUCE_MAX = 13
    REDUCE_AND = 14
    REDUCE_OR = 15
    REDUCE_XOR = 16
    WHOLE_WARP_SYNC = 17
    MULTIPLY_MATRICES = 18
    LOAD_MATRIX = 19
    STORE_MATRIX = 20
    TRANSPOSE_MATRIX = 21


class Access(IntFlag):
    LOADS = 0
    STORES = 1
    STRONG = 2
    ACQUIRES = 4
    UNCHANGED = 8


def window(space: str) -> int:
    """What turns an address in `space` into a generic one."""
    return 0 if space == "global" else SPACES.index(space) << WINDOW_SHIFT


def _words(names: str) -> list[tuple[str, type[c_uint32]]]:
    return [(name, c_uint32) for name in names.split()]


class Variable(Structure):
    _fields_ = (("name", c_char_p), *_words("space address size offset"))


class Site(Structure):
    _fields_ = (("address", c_uint64), ("count", c_uint64), ("host", c_uint64))


class ThreadState(Structure):
    _fields_ = (
        ("tid", c_uint32 * 3),
        *_words("laneid warpid index call_depth stack_used"),
        ("local", c_void_p),
        ("exchange", c_uint32 * 36),
    )


class BlockState(Structure):
    _fields_ = (
        ("fuel", c_int64),
        ("parameters", c_void_p),
        ("globals", c_void_p),
        ("shadow", c_uint64),
        *_words("now horizon"),
        ("ntid", c_uint32 * 3),
        ("ctaid", c_uint32 * 3),
        ("nctaid", c_uint32 * 3),
        *_words("dynamic_smem_size total_smem_size"),
    )


class Program(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("entry", c_void_p),
        ("variables", POINTER(Variable)),
        ("constants", c_char_p),
        ("globals", POINTER(c_uint64)),
        *_words("variable_count parameter_count site_count"),
        *_words("parameter_bytes shared_bytes local_bytes stack_bytes cell_shift max_threads"),
        ("required_block", c_uint32 * 3),
    )


class Shape(Structure):
    _fields_ = (
        ("grid", c_uint32 * 3),
        ("block", c_uint32 * 3),
        *_words("shared_bytes shared_limit"),
    )


class Record(Structure):
    _fields_ = (("address", c_uint64), ("thread", c_uint64), *_words("access site iteration line"))


class Trace(Structure):
    _fields_ = (
        ("records", POINTER(Record)),
        *((name, c_uint64) for name in ("count", "capacity", "max_blocks")),
    )


class Fault(Structure):
    _fields_ = (
        *_words("kind line"),
        ("block", c_uint32 * 3),
        ("thread", c_uint32 * 3),
        ("message", c_char * MESSAGE_BYTES),
    )
