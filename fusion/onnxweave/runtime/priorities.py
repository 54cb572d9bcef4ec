"""Sessions whose runs go through a scheduler. See docs/concepts/preemption.md."""

from __future__ import annotations

import ctypes
import math
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Any

from onnxweave.cuda.driver import SYSTEM_DRIVER
from onnxweave.errors import InvalidInput
from onnxweave.runtime.flags import LEAVE, Card, Flag
from onnxweave.runtime.ort import ort
from onnxweave.runtime.policy import Client, Run
from onnxweave.runtime.scheduler import Scheduler

_MOST_URGENT_STREAM = 5  # GPUs have six levels.


@dataclass(frozen=True)
class Claim:
    """The keywords of `session` that concern the GPU's time."""

    priority: int
    share: float | None
    sms: int | None

    @classmethod
    def of(cls, priority: Any, share: Any, sms: Any) -> Claim | None:
        if priority is None and share is None and sms is None:
            return None
        if not (priority is None or _is_a(Integral, priority)):
            raise InvalidInput(f"priority must be a whole number, not {priority!r}")
        if not (share is None or (_is_a(Real, share) and 0 < share < math.inf)):
            raise InvalidInput(f"share must be a number above 0, not {share!r}")
        if not (sms is None or (_is_a(Integral, sms) and sms > 0)):
            raise InvalidInput(f"sms must be a whole number above 0, not {sms!r}")
        return cls(int(priority or 0), share and float(share), sms and int(sms))


def _is_a(kind: type, value: object) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


class Seat:
    """A session's place with the scheduler of one GPU. It hands on its flag when it is dropped."""

    def __init__(self, claim: Claim, driver: str, ordinal: int = 0) -> None:
        with _lock:
            self._venue = venue = _venue(driver, ordinal)
            self.flag = venue.spare_flags.pop() if venue.spare_flags else venue.new_flag()
        weakref.finalize(self, venue.spare_flags.append, self.flag)
        is_partial = claim.sms and claim.sms < venue.card.multiprocessors
        demand = claim.sms if claim.sms and is_partial else LEAVE
        self.scheduler, self.client = venue.scheduler, Client(claim.priority, claim.share, demand)
        self.scheduler.enrol(self.client, self.flag)

    def urgent_stream(self) -> int | None:
        """Its blocks go first on SMs that come free. None where ORT's own stream will do."""
        if (urgency := min(self.client.priority, _MOST_URGENT_STREAM)) <= 0:
            return None
        with _lock:
            spare = self._venue.spare_streams[urgency]
            stream = spare.pop() if spare else self._venue.card.new_stream(urgency)
        weakref.finalize(self, spare.append, stream)
        return stream


class _Venue:
    def __init__(self, card: Card) -> None:
        self.card, self.scheduler = card, Scheduler()
        self.spare_flags: list[Flag] = []
        self.spare_streams: dict[int, list[int]] = defaultdict(list)

    def new_flag(self) -> Flag:
        return self.card.new_flag().lease()


_lock = threading.Lock()


@cache
def _venue(driver: str, ordinal: int) -> _Venue:
    return _Venue(Card(ctypes.CDLL(driver or SYSTEM_DRIVER), ordinal))


def _in_turn(name: str) -> Callable[..., Any]:
    def method(self: ScheduledSession, *arguments: Any, **keywords: Any) -> Any:
        with self.seat.scheduler.running(self.seat.client):
            return getattr(ort.InferenceSession, name)(self, *arguments, **keywords)

    method.__name__, method.__doc__ = name, getattr(ort.InferenceSession, name).__doc__
    return method


class ScheduledSession(ort.InferenceSession):  # type: ignore[misc]
    seat: Seat

    run = _in_turn("run")
    run_with_iobinding = _in_turn("run_with_iobinding")
    run_with_ort_values = _in_turn("run_with_ort_values")
    run_with_ortvaluevector = _in_turn("run_with_ortvaluevector")

    def run_async(
        self,
        output_names: Any,
        input_feed: Any,
        callback: Callable[[Any, Any, str], None],
        user_data: Any,
        run_options: Any = None,
    ) -> Any:
        """As ORT's. It returns at once, so only its preemptible kernels wait for their turn."""
        scheduler, run = self.seat.scheduler, Run(self.seat.client)

        def finish(results: Any, data: Any, error: str) -> None:
            scheduler.end(run, succeeded=not error)
            callback(results, data, error)

        try:
            scheduler.begin(run)
            return super().run_async(output_names, input_feed, finish, user_data, run_options)
        except BaseException:
            scheduler.end(run, succeeded=False)
            raise
