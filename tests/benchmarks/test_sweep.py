"""One model of the sweep, which also keeps the published estimates true."""

import re
from pathlib import Path

import pytest

from benchmarks.sweep import GOAL, sweep
from tests.helpers import published_model

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def row():
    published_model("minilm")
    return sweep("minilm")


def test_no_point_is_slower(row):
    assert {(p.batch, p.length) for p in row.points} >= {(1, 1), (64, 4096)}
    assert max(point.ratio for point in row.points) <= GOAL


@pytest.mark.parametrize("page", ["README.md", "docs/reference/benchmarks.md"])
def test_the_published_estimates_are_todays(row, page):
    found = re.search(
        r"^\| MiniLM \| (0\.\d+) \| 0\.\d+ \| (0\.\d+) \| (0\.\d+) \|",
        (ROOT / page).read_text(),
        re.M,
    )
    published = [float(text) * 1000 for text in found.groups()]
    assert published == pytest.approx([row.before, row.after, row.floor], rel=0.02, abs=1)
