"""`%tid` and the rest. The device is one sm_90, and each block is a cluster of its own."""

from __future__ import annotations

from collections.abc import Callable
from typing import Protocol

from onnxweave.emulator.layout import Layout
from onnxweave.emulator.values import Builder, Value
from onnxweave.errors import InvalidInput, Unsupported
from onnxweave.ptx import ir

MULTIPROCESSORS = 132
AXES = {axis: index for axes in ("xyzw", "rgba") for index, axis in enumerate(axes)}
# A field of the thread's or the block's state, or a constant.
VECTORS: dict[str, str | int] = {
    **{f"%{name}": name for name in ("tid", "ntid", "ctaid", "nctaid")},
    "%clusterid": "ctaid",
    "%nclusterid": "nctaid",
    "%cluster_ctaid": 0,
    "%cluster_nctaid": 1,
}
_SCALARS: dict[str, str | int] = {
    **{f"%{name}": name for name in ("laneid", "warpid", "dynamic_smem_size", "total_smem_size")},
    "%aggr_smem_size": "total_smem_size",
    "WARP_SZ": 32,
    "%nwarpid": 64,
    "%nsmid": MULTIPROCESSORS,
    "%gridid": 1,
    "%cluster_nctarank": 1,
    **dict.fromkeys(("%cluster_ctarank", "%is_explicit_cluster", "%current_graph_exec"), 0),
    **{f"%envreg{number}": 0 for number in range(32)},
    **{f"%pm{number}{width}": 0 for number in range(8) for width in ("", "_64")},
}
# Shared memory that the system sets aside in each block, and cooperative groups keep scratch in.
_RESERVED = ir.Variable("shared", "b8", "reserved shared memory", shape=(1024,), align=16)
_RESERVED_OFFSETS = {
    f"%reserved_smem_offset_{name}": offset
    for name, offset in {"begin": 0, "0": 0, "1": 256, "end": 1024, "cap": 1024}.items()
}


class Thread(Protocol):
    builder: Builder
    thread: Value

    def state(self, name: str, axis: int = 0) -> Value: ...


def read(frame: Thread, layout: Layout, name: ir.Name) -> Value:
    if name.name in _DERIVED:
        return _DERIVED[name.name](frame)
    if name.name in _RESERVED_OFFSETS:
        start = layout.place(_RESERVED.name, _RESERVED).address
        return frame.builder.word(start + _RESERVED_OFFSETS[name.name])
    if name.name in _SCALARS:
        source, axis = _SCALARS[name.name], 0
    elif name.name not in VECTORS:
        raise Unsupported(f"the emulator has no register {name.name}")
    elif name.component in AXES:
        axis = AXES[name.component]
        source = VECTORS[name.name] if axis < 3 else 0
    else:
        raise InvalidInput(f"{name.name} needs .x, .y or .z")
    return frame.state(source, axis) if isinstance(source, str) else frame.builder.word(source)


def _lanes_from(frame: Thread, mask: int) -> Value:
    return frame.builder.word(mask) << frame.state("laneid")


def _multiprocessor(frame: Thread) -> Value:
    index = frame.state("ctaid", 1) + frame.state("nctaid", 1) * frame.state("ctaid", 2)
    return (frame.state("ctaid") + frame.state("nctaid") * index).binary("urem", MULTIPROCESSORS)


def _clock(frame: Thread) -> Value:
    return frame.builder.helper("i64", "clock", frame.thread)


_DERIVED: dict[str, Callable[[Thread], Value]] = {
    "%smid": _multiprocessor,
    "%lanemask_eq": lambda frame: _lanes_from(frame, 1),
    "%lanemask_ge": lambda frame: _lanes_from(frame, -1),
    "%lanemask_gt": lambda frame: _lanes_from(frame, -2),
    "%lanemask_lt": lambda frame: ~_lanes_from(frame, -1),
    "%lanemask_le": lambda frame: ~_lanes_from(frame, -2),
    **dict.fromkeys(("%clock", "%clock64", "%globaltimer", "%globaltimer_lo"), _clock),
    **dict.fromkeys(("%clock_hi", "%globaltimer_hi"), lambda frame: _clock(frame) >> 32),
}
