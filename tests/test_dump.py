"""--dump writes each stage's result, and replaces nothing but an earlier dump."""

import pytest

import onnxweave
from tests.helpers import EXAMPLE, fuse


def texts(folder):
    return {path.name: path.read_text() for path in sorted(folder.iterdir())}


def test_each_stage_has_a_numbered_file(tmp_path):
    fuse(EXAMPLE, tmp_path, dump=tmp_path / "a" / "b")
    files = texts(tmp_path / "a" / "b")
    assert [int(name[:2]) for name in files] == list(range(1, len(files) + 1))
    by_stage = {name[3:-4]: text for name, text in files.items()}
    assert list(by_stage)[:2] == ["load", "simplify"]
    assert list(by_stage)[-4:] == ["plan", "build", "verify-groups", "verify-model"]
    assert by_stage["merge"].count("= MatMul(") < by_stage["simplify"].count("= MatMul(")
    assert "__global__" in by_stage["build"] and "onnxweave_group_0" in by_stage["plan"]


def test_a_second_job_gives_the_same_files_and_keeps_others(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    onnxweave.analyze(EXAMPLE, dump=tmp_path)
    first = texts(tmp_path)
    (tmp_path / "99-plan.txt").write_text(first["01-load.txt"])
    onnxweave.analyze(EXAMPLE, dump=tmp_path)
    assert texts(tmp_path) == first and first["notes.txt"] == "mine"


@pytest.mark.parametrize("folder", [".", "01-load.txt"])
def test_a_file_in_the_way_is_named_and_kept(folder, tmp_path):
    (tmp_path / "01-load.txt").write_text("mine")
    with pytest.raises(onnxweave.InvalidInput, match=r"01-load\.txt"):
        onnxweave.analyze(EXAMPLE, dump=tmp_path / folder)
    assert texts(tmp_path) == {"01-load.txt": "mine"}
