"""The reference says what the code does, and leaves nothing public out."""

import re

import pytest

import onnxweave
from tests.docs import service
from tests.docs.generate import PAGES, PART, regenerated
from tests.docs.manual import ROOT, sources

TEXTS = {page.name: page.read_text(encoding="utf-8") for page in PAGES}


@pytest.mark.parametrize("name", [name for name, text in TEXTS.items() if "<!-- gen" in text])
def test_a_generated_page_is_current(name):
    text = TEXTS[name]
    assert len(PART.findall(text)) == text.count("<!-- gen"), "a part's markers are damaged"
    assert text == regenerated(text), f"{name} is stale: run `python -m tests.docs.generate`"


def test_the_python_page_has_every_public_name():
    public = {*onnxweave.__all__, *(f"tuning.{name}" for name in onnxweave.tuning.__all__)}
    assert public - set(re.findall(r"^### `(.*)`", TEXTS["python.md"], re.M)) == {"tuning"}


def test_the_settings_page_has_every_variable():
    code = (text for name, text in sources().items() if re.match(r"(fusion|service)/", name))
    read = {name for text in code for name in re.findall(r'"(ONNXWEAVE_\w+)"', text)}
    listed = set(re.findall(r"ONNXWEAVE_\w+", TEXTS["settings.md"]))
    assert listed == read | service.variables()


def test_the_runtimes_page_has_every_config_entry():
    code = "".join(path.read_text() for path in (ROOT / "fusion" / "runtime").glob("*.c"))
    listed = re.findall(r"^\| `(onnxweave\.\w+)`", TEXTS["runtime.md"], re.M)
    assert set(listed) == set(re.findall(r'"(onnxweave\.\w+)"', code))
