"""The pages of the manual, and the files that they may speak of."""

import re
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
_FOLDERS = ".ci", "benchmarks", "docs", "fusion", "models", "service", "tests"
_BUILD_FILES = "CMakeLists.txt", "Dockerfile", "Makefile", "docker-compose.yml", "pyproject.toml"
_SOURCE_SUFFIXES = "", ".c", ".cc", ".css", ".cu", ".cuh", ".h", ".html", ".js", ".py", ".txt"

FILES = sorted(
    path
    for found in (ROOT.glob("*"), *((ROOT / folder).rglob("*") for folder in _FOLDERS))
    for path in found
    if path.is_file() and "__pycache__" not in path.parts
)
PAGES = [path for path in FILES if path.suffix == ".md"]


@cache
def sources():
    """The text of each file of code, by its path in the repository. These tests are left out."""
    inner = (p for p in FILES if p.parent != ROOT and p.suffix in _SOURCE_SUFFIXES)
    return {
        path.relative_to(ROOT).as_posix(): path.read_text(encoding="utf-8")
        for path in (*inner, *(ROOT / name for name in _BUILD_FILES))
        if path.parent != Path(__file__).parent
    }


class Page:
    def __init__(self, path):
        blocks = MarkdownIt("commonmark").enable("table").parse(path.read_text(encoding="utf-8"))
        inline = [token for block in blocks for token in block.children or ()]
        html = "".join(t.content for t in (*blocks, *inline) if t.type.startswith("html"))
        targets = (token.attrs.get("href") or token.attrs.get("src") for token in inline)
        self.links = [*filter(None, targets), *re.findall(r'(?:href|src|srcset)="(.*?)"', html)]
        self.spans = [token.content for token in inline if token.type == "code_inline"]
        fenced = "".join(b.content for b in blocks if b.type in ("fence", "code_block"))
        self.listed = fenced.replace("\\\n", " ").splitlines()
        titles = (b for a, b in pairwise(blocks) if a.type == "heading_open")
        slugs = Counter(_slug("".join(t.content for t in title.children)) for title in titles)
        self.anchors = {slug + f"-{n}" * bool(n) for slug in slugs for n in range(slugs[slug])}


def _slug(title):
    """As GitHub makes it."""
    return re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-")
