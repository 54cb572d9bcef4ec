import os
import threading
import time

import pytest

from onnxweave.cache import cached
from onnxweave.parallel import in_parallel
from onnxweave.progress import Stages


@pytest.fixture(autouse=True)
def two_cores(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 1})


def test_results_keep_their_order_while_the_work_overlaps():
    both = threading.Barrier(2, timeout=30)

    def work(number):
        both.wait()
        time.sleep(0.02 * (number == 0))
        return number

    assert list(in_parallel(work, range(2))) == [0, 1]


def test_work_that_must_not_overlap_stays_on_the_callers_thread():
    threads = in_parallel(lambda _: threading.current_thread(), range(3), is_allowed=False)
    assert set(threads) == {threading.current_thread()}


def test_a_listener_that_cancels_leaves_no_thread_at_work():
    def cancel(progress):
        if progress.fraction:
            raise KeyboardInterrupt

    started, before, stage = [], set(threading.enumerate()), Stages(["verify"], cancel)
    work = in_parallel(lambda number: started.append(number) or time.sleep(0.02), range(500))
    with pytest.raises(KeyboardInterrupt), stage("verify"):
        list(stage.each(work, 500))
    assert set(threading.enumerate()) <= before and len(started) < 500


def test_threads_that_want_one_entry_of_the_cache_build_it_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ONNXWEAVE_CACHE_DIR", str(tmp_path))
    builds = []

    def build():
        builds.append(time.sleep(0.05))
        return b"made"

    assert list(in_parallel(lambda _: cached("kind", ["key"], build), range(3))) == [b"made"] * 3
    assert len(builds) == 1
