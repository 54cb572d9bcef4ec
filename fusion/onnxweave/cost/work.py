"""What a kernel asks of a GPU."""

from __future__ import annotations

import enum
from collections.abc import Callable
from dataclasses import dataclass, fields, replace

from onnxweave.sizes import Size


class Unit(enum.IntEnum):
    """What does the arithmetic. Fused models store these numbers."""

    FP32 = 0
    TF32 = 1
    HALF = 2
    FP64 = 3

    @property
    def item_bytes(self) -> int:
        return (4, 4, 2, 8)[self]


@dataclass(frozen=True)
class Work:
    """Sizes may be symbolic. Fused models store the fields in this order: add only at the end."""

    unit: Unit
    blocks: Size
    threads: Size  # Of a block.
    bytes: Size  # Read and written, each counted once however many blocks read it.
    operations: Size  # A multiplication with an addition counts as two.
    round_trips: Size  # To memory, that one block waits for one after the other.
    traffic: Size = 0  # Between the blocks and L2, if that is more than `bytes`.
    registers: Size = 32  # Of a thread.
    shared_bytes: Size = 0  # Of a block.
    weights: Size = 0  # Of `bytes`, those that no recent launch has left in L2. A KV cache counts.
    lead_trips: Size = 1  # Of `round_trips`, those before or after the bulk of the block's work.
    issued: Size = 0  # `operations` with the padding of tiles, if that is more.
    shared_traffic: Size = 0  # Bytes to and from shared memory.
    small_blocks: Size = 0  # Of `blocks`, the last ones, which have less to do than the others.
    small_percent: Size = 100  # What one of those does, beside one of the others.
    is_prefetch: Size = 0  # 1 if it only fetches `bytes` into L2, for the next launch.
    ordinary: Size = 0  # Instructions of all threads, beside `issued`. Each GPU has its price.

    def map_sizes(self, change: Callable[[Size], Size]) -> Work:
        sizes = (field.name for field in fields(self)[1:])
        return replace(self, **{name: change(getattr(self, name)) for name in sizes})  # type: ignore[arg-type]
