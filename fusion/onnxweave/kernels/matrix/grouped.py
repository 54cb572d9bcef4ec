"""The kernel for GroupQueryAttention with few queries: its tiles, its grid and its text."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import NamedTuple

from onnx_ir import DataType

from onnxweave import sizes
from onnxweave.cost.gpus import Target
from onnxweave.cost.work import Unit, Work
from onnxweave.cuda.targets import TENSOR_ARCHITECTURE
from onnxweave.kernels.dtypes import spell
from onnxweave.kernels.generate import ENTRY, Source, prelude
from onnxweave.kernels.matrix.tiles import SHARED_BYTES
from onnxweave.kernels.writer import BLOCK_THREADS
from onnxweave.sizes import Size, ceil_div, less, maximum, minimum

MOST_QUERIES = 8  # A part is never shorter, so the new keys are all in one.
MOST_ROWS = 16  # Of the tensor cores' left operand.
LARGEST_HEAD = 256
REGISTERS = 128  # Two blocks fit a multiprocessor.

_BLOCKS_OF_A_MULTIPROCESSOR = 2
_JOIN_BATCH = 8  # The loads of 16 bytes that a thread has in flight when it joins.
# A part's result is as large as `group` keys with their values, and one block reads all results.
# So the best number of parts is the root of keys / group. These give its tangent at 32.
_FREE_PARTS, _KEYS_OF_A_JOIN = 16, 64
_TRIPS_OF_A_TILE = 3  # Its 350 instructions in a row take about as long as so many trips to L2.
_TOKENS = "query", "key", "value", "query_norm", "key_norm", "cosines", "sines"
_READ = *_TOKENS, "past_key", "past_value", "last_positions"
_WRITTEN = "result", "present_key", "present_value", "shares"
_OTHER_TYPES = {"last_positions": "i32", "shares": "float"}


@dataclass(frozen=True)
class Form:
    """All that the code depends on."""

    dtype: DataType
    heads: int
    kv_heads: int
    head_size: int
    scale: float
    is_packed: bool = True  # Whether Q, K and V lie in one tensor.
    rotary: int = 0  # The features of a head that turn.
    is_interleaved: bool = False
    window: int = 0  # The keys that a query sees, with its own. 0 for all.
    evicts: bool = False  # Whether the cache holds only the window.
    softcap: float = 0
    epsilons: tuple[float, float] | None = None  # Of the norms of Q and K, if it has them.

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """The heads of queries that one block takes."""
        return 8 if self.group <= 8 else MOST_ROWS

    @functools.cached_property
    def tile(self) -> int:
        """The keys that one block has in flight, with their values."""
        return max(n for n in range(16, 257, 16) if self._stage_bytes(n) <= SHARED_BYTES)

    @property
    def shared_bytes(self) -> int:
        return self._stage_bytes(self.tile)

    @property
    def share_bytes(self) -> int:
        """What a block leaves for the one that joins the parts."""
        held = 4 * self.head_size if self.evicts else 64
        return 4 * self.rows * self.head_size + 8 * MOST_ROWS + held

    def _stage_bytes(self, tile: int) -> int:
        def line(length: int) -> int:
            return 2 * length + 16 * bool(length % 64)

        of_rows = self.rows * (line(tile) + 4 * (tile + 8) + 8)
        return -(-((2 * tile + self.rows) * line(self.head_size) + of_rows) // 128) * 128


class Extents(NamedTuple):
    batch: Size
    queries: Size
    total: Size  # The longest sequence, with the new tokens.
    past_rows: Size
    present_rows: Size
    table_rows: Size


def attending(form: Form, extents: Extents, tensors: Mapping[str, int], gpu: Target) -> Source:
    """`tensors` has the number of each operand that there is, by its name in the kernel."""
    divisors = _units(form, extents), _row_tiles(form, extents)
    scalars = {
        "queries": extents.queries,
        "past_rows": extents.past_rows,
        "present_rows": extents.present_rows,
        "table_rows": extents.table_rows,
        "most_parts": (parts := _most_parts(form, extents, gpu)),
        **{
            f"{name}_{field}": value
            for name, divisor in zip(("units", "row_tiles"), divisors, strict=True)
            for field, value in zip("vms", (divisor, *sizes.reciprocal(divisor, 32)), strict=True)
        },
    }
    given = [f"{{{_names(_TOKENS, tensors)}}}", *_READ[len(_TOKENS) :], *_WRITTEN, "counters"]
    body = f"attend({{{', '.join([*given, *scalars])}}});"
    parameters = [*_pointers(tensors), "u32* counters", *(f"u32 {name}" for name in scalars)]
    return Source(
        _text(form, parameters, body, "grouped_cache.cuh", "grouped.cuh"),
        divisors[0] * parts,
        tuple(tensors.values()),
        tuple((value, 32) for value in scalars.values()),
        less(extents.present_rows * form.head_size, 2**31) * less(divisors[0], 2**31),
        TENSOR_ARCHITECTURE,
        BLOCK_THREADS,
        work(form, extents, gpu),
        counters=_places(gpu) // 2,  # More units than this have one part each.
    )


def normalising(form: Form, tokens: Size, tensors: Mapping[str, int]) -> Source:
    """Writes Q, K and V to `result`, packed and with their norms applied."""
    heads = tokens * (form.heads + 2 * form.kv_heads)
    team = next(lanes for lanes in (8, 16, 32) if 8 * lanes >= form.head_size)
    blocks = ceil_div(heads, BLOCK_THREADS // team)
    body = f"normalise({{{_names(_TOKENS, tensors)}}}, result, count);"
    text = _text(form, [*_pointers(tensors), "u64 count"], body)
    needs = Work(Unit.FP32, blocks, BLOCK_THREADS, 4 * heads * form.head_size, 0, 1)
    numbers, scalars = tuple(tensors.values()), ((tokens, 64),)
    return Source(text, blocks, numbers, scalars, 1, TENSOR_ARCHITECTURE, BLOCK_THREADS, needs)


def scratch_bytes(form: Form, extents: Extents, gpu: Target) -> Size:
    parts = _most_parts(form, extents, gpu)
    return less(1, parts) * parts * _units(form, extents) * form.share_bytes


def work(form: Form, extents: Extents, gpu: Target) -> Work:
    """With every sequence as long as the longest. Caches of one length are taken to be one."""
    batch, queries, total, past_rows, present_rows, _ = extents
    keys, units = _visible(form, extents, total), _units(form, extents)
    parts = _parts(form, units, keys, gpu)
    row, is_split = 4 * batch * form.kv_heads * form.head_size, less(1, parts)  # In both caches.
    is_copied = 1 - sizes.equal(past_rows, present_rows)
    stored = less(form.window, total) * keys if form.evicts else 0
    stored += is_copied * (present_rows + total - keys)
    moved = row * (keys + stored) + 4 * batch * queries * form.heads * form.head_size
    rows = minimum(form.group * queries, form.rows)
    results = is_split * parts * rows * 4 * form.head_size  # Of a unit.
    # The length, the first tile, and its arithmetic. A join waits for stores, counter and results.
    lead = 2 + _TRIPS_OF_A_TILE + 2 * is_split + ceil_div(results, 16 * _JOIN_BATCH * BLOCK_THREADS)
    row_tiles, tiles = _row_tiles(form, extents), ceil_div(ceil_div(keys, parts), form.tile)
    return Work(
        Unit.HALF,
        units * parts,
        BLOCK_THREADS,
        moved,
        4 * batch * queries * form.heads * keys * form.head_size,
        lead + 2 * maximum(tiles - 1, 0),
        traffic=moved + (row_tiles - 1) * row * keys + 2 * units * results,
        registers=REGISTERS,
        shared_bytes=form.shared_bytes,
        weights=row * keys,
        lead_trips=lead,
        issued=6 * units * MOST_ROWS * keys * form.head_size,
        shared_traffic=3 * row_tiles * row * keys,
    )


def _places(gpu: Target) -> int:
    return _BLOCKS_OF_A_MULTIPROCESSOR * gpu.multiprocessors


def _row_tiles(form: Form, extents: Extents) -> Size:
    return ceil_div(form.group * extents.queries, form.rows)


def _units(form: Form, extents: Extents) -> Size:
    return extents.batch * form.kv_heads * _row_tiles(form, extents)


def _visible(form: Form, extents: Extents, length: Size) -> Size:
    return minimum(length, form.window - 1 + extents.queries) if form.window else length


def _most_parts(form: Form, extents: Extents, gpu: Target) -> Size:
    """For a full cache: a CUDA graph is replayed with any lengths that fit."""
    return _parts(form, _units(form, extents), _visible(form, extents, extents.present_rows), gpu)


def _parts(form: Form, units: Size, keys: Size, gpu: Target) -> Size:
    joinable = _FREE_PARTS + keys // (_KEYS_OF_A_JOIN * min(form.group, form.rows))
    wanted = minimum(minimum(_places(gpu) // units, joinable), ceil_div(keys, form.tile // 2))
    return maximum(less(form.tile, keys) * wanted, 1)


def _names(wanted: Sequence[str], tensors: Mapping[str, int]) -> str:
    return ", ".join(name if name in tensors else "nullptr" for name in wanted)


def _pointers(tensors: Mapping[str, int]) -> list[str]:
    return [f"{'const ' * (n in _READ)}{_OTHER_TYPES.get(n, 'T')}* {n}" for n in tensors]


def _text(form: Form, parameters: Sequence[str], body: str, *headers: str) -> str:
    query_epsilon, key_epsilon = form.epsilons or (0, 0)
    plain = "heads kv_heads head_size rotary window rows tile shared_bytes share_bytes"
    counts = {
        **{name: getattr(form, name) for name in plain.split()},
        **{name: int(getattr(form, name)) for name in ("is_packed", "is_interleaved", "evicts")},
        "is_bf16": int(form.dtype == DataType.BFLOAT16),
        "has_norms": int(form.epsilons is not None),
        "free_parts": _FREE_PARTS,
        "keys_of_a_join": _KEYS_OF_A_JOIN * min(form.group, form.rows),
        "join_batch": _JOIN_BATCH,
    }
    floats = {"scale": form.scale, "softcap": form.softcap}
    floats |= {"query_epsilon": query_epsilon, "key_epsilon": key_epsilon}
    members = [f"unsigned {name} = {value}" for name, value in counts.items()]
    members += [f"float {name} = {spell(x, DataType.FLOAT)}" for name, x in floats.items()]
    bounds = f"__launch_bounds__(block_threads, {_BLOCKS_OF_A_MULTIPROCESSOR})"
    lines = [
        "struct Form {",
        *(f"  static constexpr {member};" for member in members),
        "};",
        prelude("grouped_tokens.cuh", "u32", BLOCK_THREADS),
        *((files(__package__) / header).read_text() for header in headers),
        f'extern "C" __global__ void {bounds} {ENTRY}({", ".join(parameters)}) {{',
        f"  {body}",
        "}\n",
    ]
    return "\n".join(lines)
