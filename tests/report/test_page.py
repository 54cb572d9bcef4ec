"""The reference names every field of the report."""

import re
import typing
from pathlib import Path

from onnxweave.report.schema import Precision, Report

PAGES = Path(__file__).parents[2] / "docs" / "reference"


def fields(kind, seen):
    if typing.is_typeddict(kind) and kind not in seen:
        seen.add(kind)
        for name, inner in typing.get_type_hints(kind).items():
            yield name
            yield from fields(inner, seen)
    for inner in typing.get_args(kind):
        yield from fields(inner, seen)


def named_in(page):
    return set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", (PAGES / page).read_text()))))


def test_the_page_names_every_field():
    names = set(fields(Report, seen={Precision}))
    assert {"on_cpu", "p99_ms", "noise_floor"} <= names <= named_in("report.md")


def test_the_page_of_fp16_names_its_fields():
    assert set(fields(Precision, seen=set())) <= named_in("fp16.md")
