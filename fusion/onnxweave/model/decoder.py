"""The sizes of a language model's inputs, which all follow from the step that it takes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

Axis = tuple[str, int]  # Of an input.
# "past" is a cache that grows, and "buffer" one that may already have room for the new tokens.
Role = Literal["batch", "new", "past", "buffer", "total"]
# "count" is a mask that only says how many tokens each row has.
Content = Literal["count", "positions", "last position", "total", "has past"]

_CACHED = (128, 4096)
_PROMPT = 512
_FAR = ((1, _CACHED[0]), (1, 1), (1, 4095), (4, _CACHED[0]), (16, 0), (_PROMPT, 0), (4095, 0))


@dataclass(frozen=True)
class Step:
    """`new` tokens follow those that are `cached`, in each row of a batch."""

    batch: int
    new: int
    cached: int
    spare: int | None = 0  # A buffer's rows beyond the total. None if it has only the cached.

    @property
    def total(self) -> int:
        return self.cached + self.new

    def size(self, role: Role | int) -> int:
        buffer = self.cached if self.spare is None else self.total + self.spare
        lengths = {"new": self.new, "past": self.cached, "buffer": buffer, "total": self.total}
        return role if isinstance(role, int) else {"batch": self.batch, **lengths}[role]


@dataclass(frozen=True)
class Decoder:
    roles: Mapping[Axis, Role | int]  # A number is the only size that the operators take.
    contents: Mapping[str, Content]  # The inputs whose values follow from the step too.
    limit: int | None  # The positions that its tables and its buffers have.
    caches: tuple[str, ...]
    capacity: int | None  # The length of its buffers, if the model fixes it.

    def sizes(self, step: Step) -> dict[Axis, int]:
        step = replace(step, spare=self.capacity - step.total) if self.capacity else step
        return {axis: step.size(role) for axis, role in self.roles.items()}

    def typical_steps(self, known: Mapping[Axis, int]) -> list[Step]:
        """A token at a short and a long cache, and a prompt, as far as `known` leaves a choice."""
        sizes = self._by_role(known)
        past = sizes.get("past", None if self.capacity else sizes.get("buffer"))
        total = sizes.get("total")
        if total is not None and "past" in sizes:
            sizes.setdefault("new", max(total - sizes["past"], 1))
        steps, limit = [], self.limit or 2**31
        for new, cached in (*((1, cached) for cached in _CACHED), (min(_PROMPT, limit), 0)):
            if "new" in sizes:
                new, cached = sizes["new"], (cached or _CACHED[0]) if sizes["new"] == 1 else 0
            elif past is not None or total is not None:
                new = 1 if past != 0 else total or min(_PROMPT, limit)
            if total is not None:
                cached = total - new
            else:
                cached = min(cached, limit - new) if past is None else past
            steps.append(Step(sizes.get("batch", 1), new, max(cached, 0)))
        return list(dict.fromkeys(steps))

    def step_of(self, shapes: Mapping[str, Sequence[int]]) -> Step:
        """Without a mask, a buffer is taken to be full once it has the new tokens."""
        sizes = self._by_role({axis: shapes[axis[0]][axis[1]] for axis in self.roles})
        new = sizes.get("new", 1)
        total = sizes.get("total", sizes.get("buffer", sizes.get("past", 0) + new))
        spare = sizes.get("buffer", total) - total
        return Step(sizes.get("batch", 1), new, max(total - new, 0), None if spare < 0 else spare)

    def far_steps(self, batches: Sequence[int]) -> Iterator[list[Step]]:
        """Lists with a growing batch."""
        for new, cached in _FAR:
            yield [step for batch in batches if self.takes(step := Step(batch, new, cached))]

    def takes(self, step: Step) -> bool:
        """GroupQueryAttention takes several tokens after a past only in a batch of one."""
        if step.total > (self.limit or step.total) or (step.cached and not self.caches):
            return False
        is_ragged = step.batch > 1 and step.new > 1 and step.cached > 0
        return not (is_ragged and {"count", "last position"} & {*self.contents.values()})

    def _by_role(self, known: Mapping[Axis, int]) -> dict[Role | int, int]:
        sizes: dict[Role | int, int] = {} if self.caches else {"past": 0}
        for axis, role in self.roles.items():
            if axis in known:
                sizes.setdefault(role, known[axis])
        return sizes
