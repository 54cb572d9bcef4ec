"""The scheduler, on a clock that the tests turn."""

import ctypes
from collections import Counter

import pytest

from onnxweave.runtime.flags import LEAVE, LEAVE_WITHOUT_WAITING, RUN, Flag
from onnxweave.runtime.policy import PATIENCE, RELIEF, SLICE, Client, Run
from onnxweave.runtime.scheduler import Scheduler

STEP = 0.001


class Gpu:
    def __init__(self):
        self.now, self.flags, self._memory = 0.0, {}, []
        self.scheduler = Scheduler(lambda: self.now)

    def client(self, usual=(1e6, 1e6), **fields):
        self._memory.append(ctypes.c_uint64())
        client, flag = Client(**fields), Flag(ctypes.addressof(self._memory[-1]))
        client.recent.extend(usual)
        self.scheduler.enrol(client, flag)
        self.flags[client] = flag
        return client

    def begin(self, client):
        self.scheduler.begin(run := Run(client))
        return run

    def end(self, run):
        self.scheduler.end(run, succeeded=True)

    def wait(self, seconds):
        self.now += seconds
        self.scheduler.tick()

    def values(self):
        return [flag.value for flag in self.flags.values()]

    def saturate(self, lengths, steps, gap=0):
        """Each client makes runs of so many steps, back to back. Gives the steps served."""
        runs, served = {client: self.begin(client) for client in lengths}, Counter()
        for step in range(steps):
            running = [client for client in lengths if self.flags[client].value == RUN]
            served.update(running)
            self.now += STEP
            if step % round(SLICE / STEP) == 0:
                self.scheduler.tick()
            for client in (c for c in running if served[c] % lengths[c] == 0):
                self.end(runs[client])
                self.now += gap
                runs[client] = self.begin(client)
        return [served[client] for client in lengths]


@pytest.fixture
def gpu():
    return Gpu()


def test_the_highest_priority_runs_and_the_next_follows(gpu):
    low, middle, high = (gpu.begin(gpu.client(priority=p)) for p in (-1, 0, 7))
    assert gpu.values() == [LEAVE, LEAVE, RUN]
    gpu.end(high)
    assert gpu.values() == [LEAVE, RUN, RUN]
    gpu.end(middle)
    gpu.end(middle)
    assert gpu.values() == [RUN] * 3
    gpu.end(low)


def test_sms_that_the_winner_leaves_go_to_the_next_in_line(gpu):
    for priority, demand in enumerate((LEAVE, LEAVE, 20, 8)):
        gpu.begin(gpu.client(priority=priority, demand=demand))
    assert gpu.values() == [LEAVE, 20, 8, RUN]


def test_the_flag_stays_up_until_the_last_urgent_run_ends(gpu):
    gpu.begin(gpu.client())
    urgent = gpu.client(priority=1, demand=12)
    first, second = gpu.begin(urgent), gpu.begin(urgent)
    gpu.end(first)
    assert gpu.values() == [12, RUN]
    gpu.end(second)
    assert gpu.values() == [RUN, RUN]


@pytest.mark.parametrize(("head_start", "values"), [(0.01, [LEAVE, RUN]), (0.04, [RUN, LEAVE])])
def test_among_equals_the_shortest_remaining_time_wins(gpu, head_start, values):
    long, short = gpu.client(), gpu.client()
    for client, seconds in ((long, 0.05), (short, 0.02)):
        run = gpu.begin(client)
        gpu.wait(seconds)
        gpu.end(run)
    gpu.begin(long)
    gpu.wait(head_start)
    gpu.begin(short)
    assert gpu.values() == values


def test_neither_time_held_nor_a_failure_counts_as_a_duration(gpu):
    client = gpu.client()
    run, urgent = gpu.begin(client), gpu.begin(gpu.client(priority=1))
    gpu.wait(0.05)
    gpu.end(urgent)
    gpu.wait(0.01)
    gpu.end(run)
    gpu.scheduler.end(gpu.begin(client), succeeded=False)
    assert client.expected == pytest.approx(0.01)


@pytest.mark.parametrize("lengths", [(1, 1, 1), (2, 700, 31), (900, 900, 1)])
def test_time_is_shared_by_weight_however_long_the_runs_are(gpu, lengths):
    clients = [gpu.client(share=share) for share in (None, 2, 5)]
    served = gpu.saturate(dict(zip(clients, lengths, strict=True)), 4000)
    assert served == pytest.approx([500, 1000, 2500], rel=0.05)


def test_running_alone_is_not_held_against_a_session(gpu):
    early, late = gpu.client(share=1), gpu.client(share=1)
    run = gpu.begin(early)
    gpu.wait(1000)
    gpu.end(run)
    assert gpu.saturate({late: 50, early: 50}, 400) == pytest.approx([200, 200], rel=0.05)


@pytest.mark.parametrize("priority", [0, 1])
def test_an_endless_stream_of_short_runs_starves_no_one(gpu, priority):
    background, urgent = gpu.client(expected=1e6), gpu.client(priority=priority)
    slow, fast = gpu.saturate({background: 10**6, urgent: 2}, 4000, gap=1e-6)
    assert fast == 4000
    assert slow / 4000 == pytest.approx(RELIEF / (PATIENCE + RELIEF), rel=0.25)


def test_no_stream_waits_for_a_run_that_may_be_loading_kernels(gpu):
    gpu.begin(gpu.client())
    urgent = gpu.client(usual=(), priority=1)
    for seconds in (0.05, 0.004):
        run = gpu.begin(urgent)
        assert gpu.values() == [LEAVE_WITHOUT_WAITING, RUN]
        gpu.wait(seconds)
        gpu.end(run)
    run = gpu.begin(urgent)
    gpu.wait(0.007)
    assert gpu.values() == [LEAVE, RUN]
    gpu.wait(0.002)
    assert gpu.values() == [LEAVE_WITHOUT_WAITING, RUN]
    gpu.end(run)
    gpu.begin(urgent)
    assert gpu.values() == [LEAVE, RUN]
    with gpu.scheduler.loading():
        assert gpu.values() == [LEAVE_WITHOUT_WAITING, RUN]
    assert gpu.values() == [LEAVE, RUN]


def test_a_run_that_went_on_beside_a_loading_one_does_not_count_as_short(gpu):
    background = gpu.client(usual=())
    gpu.begin(gpu.client(usual=(), priority=1))
    run = gpu.begin(background)
    gpu.wait(0.05)
    gpu.end(run)
    assert list(background.recent) == [0.05]


def test_closing_lowers_every_flag_for_good(gpu):
    background = gpu.client()
    gpu.begin(gpu.client(priority=1))
    gpu.begin(background)
    gpu.scheduler.close()
    with gpu.scheduler.running(background):
        assert gpu.values() == [RUN, RUN]
