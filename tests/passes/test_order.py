from dataclasses import replace

from onnxweave.passes import run
from tests.passes.exported_layers import encoder
from tests.passes.rewriting import rewritten


def test_a_pass_that_wins_at_its_second_try_is_listed_there(tmp_path, monkeypatch):
    passes = {one.name: one for one in run.PASSES}
    tries = iter([lambda *_: "nothing", passes["merge"].apply])
    merge = replace(passes["merge"], apply=lambda *given: next(tries)(*given))
    monkeypatch.setattr(run, "PASSES", (merge, passes["join heads"], merge))
    result = rewritten(encoder(), tmp_path, static=True)
    assert list(result.rewrites) == ["join heads", "merge"] and len(result.kept) == 2
