"""The sizes at which a call for GroupQueryAttention takes our kernel."""

from __future__ import annotations

import functools
import itertools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from onnx_ir import DataType

from onnxweave.analysis.case import Case
from onnxweave.analysis.contrib_shapes import GROUPED, TOTAL_LENGTH
from onnxweave.attention.grouped import POSITIONS, RESULTS, Grouped, shapes_of
from onnxweave.cost.gpus import Target
from onnxweave.cost.launch import launch_time
from onnxweave.forecast.operation import Operation, Tensor, settings
from onnxweave.forecast.operators import operation_times
from onnxweave.kernels.matrix.grouped import MOST_QUERIES, Extents, Form, work
from onnxweave.planner.policy import SLACK
from onnxweave.planner.times import MARGIN
from onnxweave.sizes import Size, equal, less, maximum, select

_POWERS = [2**power for power in range(17)]
_SHORT = 128  # A shorter cache takes about as long.
_LENGTHS = (2, 2 * MOST_QUERIES, *(n for n in _POWERS if n >= _SHORT))
_GUARDED = (2, _SHORT, 4096)  # The guard looks at these, whatever the typical sizes are.


@dataclass(frozen=True)
class Limits:
    """Under a CUDA graph the mask is as long as the buffer, and only the GPU knows how full it is.

    So up to `batch`, a token is ours at any length. Other sizes count as if the cache were full.
    """

    batch: int
    keys: int  # Of the whole batch.
    several: int  # The total length up to which it takes more than one query.
    copies: bool  # Whether every token is ours if the cache grows, and so must be copied.

    def hold_for(self, at: Extents) -> Size:
        is_copied = less(at.past_rows, at.present_rows) * int(self.copies)
        is_short = less(_keys(at.batch, at.total), self.keys + 1)
        of_token = maximum(maximum(less(at.batch, self.batch + 1), is_copied), is_short)
        return select(equal(at.queries, 1), of_token, less(at.total, self.several + 1))


def winning_limits(
    found: Grouped, cases: Sequence[Case], gpu: Target, targets: Sequence[Target]
) -> Limits | None:
    """For the kernel that is made for `gpu`. None if it gets none of the `cases`."""
    typical = [Extents(*map(case.size, found.extents)) for case in cases if case.size(found.fits)]
    limits = _limits(_Race(found.form, gpu, tuple(targets)), tuple(typical))
    return limits if any(map(limits.hold_for, typical)) else None


@dataclass(frozen=True)
class _Race:
    form: Form
    gpu: Target
    targets: tuple[Target, ...]

    def gain(self, *sizes: Extents) -> float:
        """How many times as fast ours is in the geometric mean, on the worst target."""
        ratios = ([self.theirs(a, t) / self.ours(a, t) for a in sizes] for t in self.targets)
        return min(map(statistics.geometric_mean, ratios))

    def never_loses(self, sizes: Sequence[Extents]) -> bool:
        return all(self.gain(at) * SLACK >= 1 for at in sizes)

    def filled(self, batch: int, queries: int, length: int) -> Extents:
        rows = self.form.window if self.form.evicts else length
        return Extents(batch, queries, length, rows, rows, length)

    def ours(self, at: Extents, target: Target) -> float:
        return launch_time([work(self.form, at, self.gpu)], target).microseconds

    def theirs(self, at: Extents, target: Target) -> float:
        return sum(t.microseconds for t in operation_times(_operation(self.form, at), target))


@functools.lru_cache(64)
def _limits(race: _Race, typical: tuple[Extents, ...]) -> Limits:
    tokens = [at for at in typical if at.queries == 1]

    def wins_at_any_length(batch: int) -> bool:
        usual = [at._replace(batch=batch) for at in tokens]
        if max(map(race.gain, usual), default=0) < MARGIN or race.gain(*usual) < 1:
            return False
        guarded = (race.filled(batch, 1, length) for length in _GUARDED)
        is_typical = any(less(batch - 1, at.batch) for at in tokens)
        return is_typical or race.never_loses([*usual, *guarded])

    def wins(batch: int, queries: int, length: int) -> bool:
        return race.gain(race.filled(batch, queries, length)) >= MARGIN

    sizes = sorted((n * max(length, _SHORT), n, length) for n in _POWERS for length in _LENGTHS)
    keys = next((keys // 2 for keys, n, length in sizes if not wins(n, 1, length)), sizes[-1][0])
    few = range(2, MOST_QUERIES + 1)
    lengths = (length for length in _LENGTHS if length > MOST_QUERIES)
    several = itertools.takewhile(lambda length: all(wins(1, n, length) for n in few), lengths)
    batches = sorted({*_POWERS, *(at.batch for at in tokens if isinstance(at.batch, int))})
    batch = max(itertools.takewhile(wins_at_any_length, batches), default=0)
    growing = [Extents(n, 1, rows, rows - 1, rows, rows) for _, n, rows in sizes]
    copies = race.gain(*growing) >= MARGIN and race.never_loses(growing)
    return Limits(batch, keys, max(several, default=0), copies)


def _keys(batch: Size, length: Size) -> Size:
    return batch * maximum(length, _SHORT)


def _operation(form: Form, at: Extents) -> Operation:
    """With all that the launches of ORT's operator depend on."""
    tensors = {role: Tensor(form.dtype, shape) for role, shape in shapes_of(form, at).items()}
    roles = ["query", "past_key", "past_value", *["query_norm"] * bool(form.epsilons)]
    inputs = {POSITIONS[role]: tensors[role] for role in roles}
    inputs[TOTAL_LENGTH] = Tensor(DataType.INT32, (), at.total)
    attributes = {
        "num_heads": form.heads,
        "kv_num_heads": form.kv_heads,
        "softcap": form.softcap,
        "local_window_size": form.window or -1,
        "sliding_window_cache": form.evicts,
    }
    given = tuple(map(inputs.get, range(max(inputs) + 1)))
    return Operation(GROUPED, 1, settings(attributes.items()), given, (*map(tensors.get, RESULTS),))
