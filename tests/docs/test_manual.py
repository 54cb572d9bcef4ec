"""Whatever the manual points to or names exists."""

import pkgutil
import re
from contextlib import suppress
from functools import cache
from pathlib import PurePosixPath
from urllib.parse import unquote, urlsplit

import pytest

from tests.docs.commands import PROGRAMS, commands_of
from tests.docs.manual import FILES, PAGES, ROOT, Page, sources
from tests.docs.service import variables as service_variables

# Those of other programs, which a page names without the program.
FOREIGN_FLAGS = {"--build", "--build-arg"}

_FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
_CODE_SUFFIXES = ".c", ".cuh", ".h", ".js", ".md", ".py"

read = cache(Page)


def dead_links(path):
    for link in read(path).links:
        if not (parts := urlsplit(link)).scheme:
            target = (path.parent / unquote(parts.path)).resolve() if parts.path else path
            if not target.exists() or (
                parts.fragment and parts.fragment not in read(target).anchors
            ):
                yield link


def dead_paths(path):
    """A path may leave out its first folders, as `cost/gpus.py` does."""
    ends = path_ends()
    folders = {end.partition("/")[0] for end in ends if "/" in end}
    suffixes = {PurePosixPath(end).suffix for end in ends}  # Others are the reader's own files.
    for word in (word for span in read(path).spans for word in span.split()):
        first, slash, _ = word.partition("/")
        is_ours = first in folders if slash else word.endswith(_CODE_SUFFIXES)
        is_literal = re.fullmatch(r"\.?[a-z_][a-z\d_./-]*", word)
        is_ours = is_ours and PurePosixPath(word).suffix in suffixes
        if is_ours and is_literal and word.rstrip("/") not in ends:
            yield word


def dead_flags(path):
    """Those after one of our commands must be that command's."""
    page, known = read(path), command_flags()
    for text in (*page.spans, *page.listed):
        for call in re.split(r"[|;&#]\s", text):
            call = re.sub(r"^(\$ |\w+=\S* )*", "", call.strip())
            command = next((name for name in known if f"{call} ".startswith(f"{name} ")), None)
            if command:
                yield from set(_FLAG.findall(call)) - known[command]
            elif re.match(r"python -m (benchmarks|models)|--", call) and (
                text in page.spans or not call.startswith("--")
            ):
                yield from set(_FLAG.findall(call)) - all_flags()


def dead_variables(path):
    page = read(path)
    named = re.findall(r"ONNXWEAVE_[A-Z_]*[A-Z]\b", " ".join([*page.spans, *page.listed]))
    yield from (name for name in named if name not in service_variables() and not in_code(name))


def dead_names(path):
    """Of Python, or a key such as `onnxweave.optional` that the code has as a string."""
    page = read(path)
    text = "\n".join([*page.spans, *page.listed])
    modules = re.findall(r"-m ((?:benchmarks|models|tests)(?:\.\w+)+)", text)
    yield from (name for name in modules if not module_exists(name))
    for name in re.findall(r"(?<![\w/.-])onnxweave(?:_service)?(?:\.\w+)+", text):
        with suppress(AttributeError, ImportError):
            pkgutil.resolve_name(name)
            continue
        if not in_code(f'"{name}"'):
            yield name


CHECKS = dead_links, dead_paths, dead_flags, dead_variables, dead_names


@pytest.mark.parametrize("path", PAGES, ids=lambda path: str(path.relative_to(ROOT)))
def test_a_page_names_only_what_exists(path):
    assert not [name for check in CHECKS for name in check(path)]


@pytest.mark.parametrize(
    ("check", "good", "bad", "found"),
    [
        (dead_links, "[a](page.md)", "![a](gone.png)", "gone.png"),
        (dead_links, "# The `a.b`'s use\n[a](#the-abs-use)", "[a](page.md#use)", "page.md#use"),
        (dead_paths, "`cost/gpus.py`, `tests/`", "`cost/gone.py`", "cost/gone.py"),
        (dead_flags, "`--dim a=1`, `pip --pre`", "`--dims a=1`", "--dims"),
        (dead_flags, "`onnxweave analyze m --json`", "\n    onnxweave optimize m --json", "--json"),
        (dead_variables, "`ONNXWEAVE_LOG_FORMAT`", "`ONNXWEAVE_GONE=1`", "ONNXWEAVE_GONE"),
        (dead_names, "`onnxweave.session()`", "`onnxweave.gone()`", "onnxweave.gone"),
        (dead_names, "`python -m models.fetch`", "`python -m models.gone`", "models.gone"),
    ],
)
def test_a_check_finds_what_is_dead(tmp_path, check, good, bad, found):
    (page := tmp_path / "page.md").write_text(f"{good}\n\n{bad}\n")
    assert list(check(page)) == [found]


def test_the_code_names_only_pages_that_exist():
    named = {
        (source, page)
        for source, text in sources().items()
        for page in re.findall(r"(?<![\w/.-])docs/[a-z][\w/.-]*\w", text, re.ASCII)
    }
    assert len(named) > 20
    assert not [(source, page) for source, page in named if not (ROOT / page).exists()]


def test_the_index_has_every_page():
    index = ROOT / "docs" / "README.md"
    listed = {(index.parent / urlsplit(link).path).resolve() for link in read(index).links}
    assert not {path for path in PAGES if path.is_relative_to(index.parent)} - listed - {index}


@cache
def path_ends():
    files = [PurePosixPath(path.relative_to(ROOT)) for path in FILES]
    paths = {part for file in files for part in (file, *file.parents)}
    return {"/".join(path.parts[n:]) for path in paths for n in range(len(path.parts))}


@cache
def command_flags():
    return {
        name: {"--help", *(flag for p in command.params for flag in (*p.opts, *p.secondary_opts))}
        for program in PROGRAMS
        for name, command in commands_of(program).items()
    }


@cache
def all_flags():
    """With the scripts' own."""
    scripts = (text for name, text in sources().items() if name.startswith(("bench", "models")))
    declared = (flag for text in scripts for flag in re.findall(r'\(\s*"(--[\w-]+)"', text))
    return {"--version", *FOREIGN_FLAGS, *declared}.union(*command_flags().values())


def in_code(text):
    return any(re.search(rf"{re.escape(text)}(?!\w)", code) for code in sources().values())


def module_exists(name):
    path = ROOT.joinpath(*name.split("."))
    return path.with_suffix(".py").exists() or (path / "__main__.py").exists()
