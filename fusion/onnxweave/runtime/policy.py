"""Which session has the GPU, and what the others' flags should be. It reads no clock.

The highest priority wins. Among equals, the run with the shortest remaining time wins, unless one
of them has a share: then the session that has had the least time for its share does. SMs that the
winner does not need go to the next in the same order.

Loading a kernel may wait for all that is queued on the GPU (CUDA programming guide, "Lazy
Loading"), and ORT, cuBLAS and cuDNN load theirs at the first launch. A stream that waits for the
loading run to end would then hold that run. So none waits while a run may be loading: during a
session's first runs, and from when a run is overdue.
"""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from statistics import median_low

from onnxweave.runtime.flags import LEAVE, RUN

SLICE = 0.005  # Seconds between decisions while sessions compete.
PATIENCE = 0.1  # A session that has been held this long runs too, whatever its priority,
RELIEF = 0.01  # and for this long.
_NEWEST_WEIGHT = 0.25  # Of the latest run, in the expected duration.
_OVERDUE = 2  # Times a session's usual run,
_RECENT_RUNS = 9  # which is the median of so many.


@dataclass(eq=False)
class Client:
    """A session."""

    priority: int = 0
    share: float | None = None
    demand: int = LEAVE  # The flag that it raises in others.
    expected: float | None = None  # Seconds for a run, as measured while it was not held.
    used: float = 0  # Seconds as the winner, over its share.
    owed: float = 0  # Seconds held, less what it has been repaid.
    is_relieved: bool = False
    flag: int = RUN
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_RUNS))  # Unblocked.

    @property
    def weight(self) -> float:
        return self.share or 1


@dataclass(eq=False)
class Run:
    client: Client
    served: float = 0
    unblocked: float = 0  # Seconds in which its stream was not made to wait.

    @property
    def remaining(self) -> float:
        """A session's first run counts as short, so that it gets measured."""
        return max((self.client.expected or 0) - self.served, 0)

    @property
    def may_be_loading(self) -> bool:
        """A first run is slow, so it takes a second one to know what is usual."""
        recent = self.client.recent
        return len(recent) < 2 or self.unblocked > max(_OVERDUE * median_low(recent), SLICE)


@dataclass
class Policy:
    runs: list[Run] = field(default_factory=list)  # Oldest first, which settles ties.
    _winner: Client | None = None
    _now: float = 0

    @property
    def clients(self) -> list[Client]:
        return list(dict.fromkeys(run.client for run in self.runs))

    @property
    def may_be_loading(self) -> bool:
        return any(run.may_be_loading for run in self.runs if run.client.flag != LEAVE)

    def begin(self, run: Run, now: float) -> None:
        self._account(now)
        client, present = run.client, self.clients
        peers = [other for other in present if other.priority == client.priority]
        if peers and client not in present:  # Time apart earns neither credit nor debt.
            least = min(peer.used - SLICE / peer.weight for peer in peers)
            most = max(peer.used for peer in peers) + SLICE / client.weight
            client.used = min(max(client.used, least), most)
        self.runs.append(run)
        self._decide()

    def end(self, run: Run, now: float, succeeded: bool = True) -> None:
        self._account(now)
        self.runs.remove(run)
        client = run.client
        if succeeded:
            before = run.served if client.expected is None else client.expected
            client.expected = before + _NEWEST_WEIGHT * (run.served - before)
            client.recent.append(run.unblocked)
        client.flag = RUN
        self._decide()

    def advance(self, now: float) -> None:
        self._account(now)
        self._decide()

    def _account(self, now: float) -> None:
        elapsed, self._now = now - self._now, now
        none_waits = self.may_be_loading
        for run in self.runs:
            run.served += elapsed * (run.client.flag != LEAVE)
            run.unblocked += elapsed * (run.client.flag != LEAVE or none_waits)
        if self._winner:
            self._winner.used += elapsed / self._winner.weight
        for client in self.clients:
            # A debt, not a timer: the short gaps between urgent runs would keep resetting one.
            change = elapsed if client.flag == LEAVE else -elapsed * PATIENCE / RELIEF
            client.owed = min(max(client.owed + change, 0), PATIENCE)
            if client.owed in (0, PATIENCE):
                client.is_relieved = client.owed > 0

    def _decide(self) -> None:
        ranked, wanted = self._ranked(), RUN
        self._winner = ranked[0] if ranked else None
        for client in ranked:
            client.flag = RUN if client.is_relieved else wanted
            wanted = max(wanted, client.demand)

    def _ranked(self) -> list[Client]:
        sharing = {run.client.priority for run in self.runs if run.client.share}

        def rank(run: Run) -> tuple[int, float]:
            client = run.client
            return -client.priority, client.used if client.priority in sharing else run.remaining

        return list(dict.fromkeys(run.client for run in sorted(self.runs, key=rank)))
