from dataclasses import replace

from benchmarks import strategies
from onnxweave.cost.gpus import target_named
from onnxweave.cost.work import Unit, Work
from onnxweave.weaver.ranking import Demand


def test_the_table_shows_a_win_and_what_equal_grids_would_add():
    loading = Work(Unit.FP32, 4096, 256, 4096 * 4096, 0, 1)
    computing = replace(loading, bytes=0, operations=4096 * 5 * 10**4)
    equal, unequal = (
        strategies._group(Demand((target_named("H100"),), (works,)), total=100)
        for works in ((loading, computing), (loading, replace(computing, blocks=2**17)))
    )
    assert strategies._wins([equal, unequal]) == f"1 `weave` ({equal.gain:.0%}) of 2"
    assert unequal.gain < 0.05 < 0.3 < unequal.with_equal_grids
