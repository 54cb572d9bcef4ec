"""A long sum that several blocks of one launch share. See split.cuh."""

from __future__ import annotations

from typing import NamedTuple

from onnxweave.sizes import Size, ceil_div, less, maximum, minimum

MOST_PARTS = 32
SHORTEST_PART = 128
PART_MULTIPLE = 64  # Keeps every vector aligned, and every stage but the last full.
_JOINED_BYTES = 16 << 10  # What one multiprocessor gets from L2 in the time of a round trip.


class Split(NamedTuple):
    """Each of `tiles` has `parts` blocks, and each of those sums `length` terms of the depth."""

    tiles: Size
    parts: Size
    length: Size

    @classmethod
    def of(cls, tiles: Size, depth: Size, filled: int) -> Split:
        """Into at most `filled` blocks. With too many tiles for that, no sum is split."""
        if not filled:
            return cls(tiles, 1, depth)
        units, most = ceil_div(depth, PART_MULTIPLE), minimum(depth // SHORTEST_PART, MOST_PARTS)
        each = maximum(ceil_div(units, maximum(minimum(filled // maximum(tiles, 1), most), 1)), 1)
        return cls(tiles, maximum(ceil_div(units, each), 1), each * PART_MULTIPLE)

    @property
    def blocks(self) -> Size:
        return self.tiles * self.parts

    def scratch_bytes(self, sums: int) -> Size:
        """For that many `sums` in a tile."""
        return less(1, self.parts) * self.blocks * 4 * sums

    def trips(self, sums: int) -> Size:
        """A tile's last block waits for its stores, for the counter, and for all the parts."""
        return less(1, self.parts) * (2 + ceil_div(self.parts * 4 * sums, _JOINED_BYTES))


def fillings(tiles: int, depth: int, places: int) -> list[int]:
    """The values of `filled` that are worth trying on a GPU with that many `places` for blocks."""
    wanted = (places // 2, places * 4 // 5, places, 2 * places) if tiles < places else ()
    found = {Split.of(tiles, depth, blocks).blocks for blocks in wanted}
    return sorted(blocks for blocks in found if isinstance(blocks, int) and blocks > tiles > 0)
