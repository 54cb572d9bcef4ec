"""Which graphs in a model's folder make up the model, and which are alternatives to those."""

from __future__ import annotations

import mmap
import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from pathlib import Path, PurePosixPath

from onnxweave.errors import InvalidInput
from onnxweave.genai import CONFIG, LIBRARY, Config
from onnxweave.outputs import STAGING
from onnxweave.wording import option

_MOST_GRAPHS = 16
_MOST_LISTED = 6
# These describe the original's files, and may hold a second copy of its weights.
_RECORDS = (".git", ".cache/huggingface")
# The words by which exporters name another form of the same graph.
_VARIANT = re.compile(
    r"quant(i[sz]ed)?|q\d[a-z\d]*|q?u?int\d[a-z\d]*|[iu]8|\d+bits?|w\d+a\d+|bnb4|qdq|awq|gptq"
    r"|b?f(p|loat)?(4|8|16|32)|half|o[1-4]|opt|optimi[sz]ed|sim|simplified|slim|fused"
    r"|static|dynamic|cpu|gpu|cuda|avx\d*|vnni|arm64"
)
_FULL_PRECISION = {"fp32", "f32", "float32"}
# As protobuf stores our opset's domain, and the mark of a result that has no fused call.
_SIGNS = (b"\x0a\x09onnxweave\x10", b"\x0a\x0awritten_by\x12\x09onnxweave")


def source_file(path: Path, wanted: Sequence[str] = ()) -> Path:
    """The one graph to optimise, of a file or a folder. For genai, that is the decoder."""
    if not path.is_dir():
        if wanted:
            raise InvalidInput(
                f"{option('file_name')} chooses among a folder's files, and {path} is none",
                field="file_name",
            )
        return path
    graphs = graphs_of(path, wanted)
    return _only(path, graphs if wanted or not (path / CONFIG).is_file() else graphs[:1])


def model_file(path: Path, wanted: Sequence[str] = ()) -> Path:
    """The one graph to run. In a folder with our library, that is the one that was fused."""
    if not wanted and (path / LIBRARY).is_file() and not (path / CONFIG).is_file():
        graphs = onnx_files(name_in(path, file) for file in files_in(path))
        if fused := [name for name in graphs if _looks_fused(path / name)]:
            return _only(path, fused)
    return source_file(path, wanted)


def counterparts(original: Path, fused: Path, wanted: Sequence[str]) -> tuple[Path, Path]:
    """The graph that was fused, after the one that it came from."""
    if not fused.is_dir():
        return source_file(original, wanted), fused
    found = model_file(fused, wanted)
    same = original / found.relative_to(fused)
    return (same if same.is_file() and not _looks_fused(same) else source_file(original)), found


def graphs_of(folder: Path, wanted: Sequence[str] = ()) -> list[PurePosixPath]:
    """Those to optimise. An earlier result that lies beside its original is not among them."""
    if not wanted and (folder / CONFIG).is_file():
        return Config.read(folder).graphs
    chosen = choose([name_in(folder, path) for path in files_in(folder)], wanted, str(folder))
    if wanted or len(chosen) == 1:
        return chosen
    return [name for name in chosen if not _looks_fused(folder / name)] or chosen


def choose(names: Sequence[PurePosixPath], wanted: Sequence[str], top: str) -> list[PurePosixPath]:
    """By the names of the files in `top` alone: the plain form of each graph, or the `wanted`."""
    inner = sorted({n.parent for n in names if n.name == CONFIG and n.parent.parts})
    graphs = [name for name in onnx_files(names) if not any(map(name.is_relative_to, inner))]
    if inner and not graphs:
        raise InvalidInput(
            f"{top} keeps its models for onnxruntime-genai in other folders ({_listed(inner)}):"
            f" give one of those, such as {top}/{inner[0]}"
        )
    if not graphs:
        has_weights = any(name.suffix in (".safetensors", ".bin", ".pt", ".pth") for name in names)
        advice = ", only weights: export it first, as with `optimum-cli export onnx`"
        raise InvalidInput(f"{top} has no .onnx file{advice * has_weights}")
    if wanted:
        return [*dict.fromkeys(name for each in wanted for name in _named(each, graphs, top))]
    forms = defaultdict(list)
    for name in graphs:
        forms[_split(name)[0]].append(name)
    chosen = sorted(name for alternatives in forms.values() for name in _plain(alternatives, top))
    if len(chosen) > _MOST_GRAPHS:
        raise InvalidInput(
            f"{top} has {len(chosen)} graphs ({_listed(chosen)}), and a model has at most"
            f" {_MOST_GRAPHS}: give one model's folder, or name its graphs with"
            f" {option('file_name')}"
        )
    return chosen


def onnx_files(names: Iterable[PurePosixPath]) -> list[PurePosixPath]:
    """Hidden ones, such as the `._model.onnx` that macOS leaves, are no graphs."""
    shown = (name for name in names if not any(part.startswith(".") for part in name.parts))
    return sorted(name for name in shown if name.suffix.lower() == ".onnx")


def files_in(folder: Path, left_out: Iterable[Path] = ()) -> list[Path]:
    """All but folders, with links followed. Its own earlier results that lie in it do not count."""
    skipped = {*map(real, left_out), *(real(folder / name) for name in _RECORDS)}
    try:
        files = sorted(_walk(folder, skipped, frozenset()))
    except OSError as error:
        raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None
    for inner in [path.parent for path in files if path.name == LIBRARY and path.parent != folder]:
        names = [path.relative_to(inner) for path in files if inner in path.parents]
        if _is_result_of(folder, inner, names):
            files = [path for path in files if inner not in path.parents]
    return files


def entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(STAGING))


def name_in(folder: Path, path: Path) -> PurePosixPath:
    return PurePosixPath(path.relative_to(folder))


def real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a link to itself.


def _walk(folder: Path, skipped: Collection[Path], above: frozenset[Path]) -> Iterator[Path]:
    if real(folder) in above:
        raise InvalidInput(f"{folder} is a link to a folder that holds it")
    for path in entries(folder):
        if real(path) in skipped:
            continue
        if path.is_dir():
            yield from _walk(path, skipped, above | {real(folder)})
        else:
            yield path


def _is_result_of(source: Path, inner: Path, names: list[Path]) -> bool:
    """Whether `inner` has a fused graph, and besides what we add only names that `source` has."""
    own = (name for name in names if not (name.name == LIBRARY or name.match("*.onnx.data")))
    graphs = (inner / name for name in names if name.suffix.lower() == ".onnx")
    return all((source / name).exists() for name in own) and any(map(_looks_fused, graphs))


def _only(folder: Path, graphs: list[PurePosixPath]) -> Path:
    if len(graphs) > 1:
        raise InvalidInput(
            f"{folder} has {len(graphs)} graphs ({_listed(graphs)}), and this takes one:"
            f" give its file, or name it with {option('file_name')}"
        )
    return folder / graphs[0]


def _looks_fused(path: Path) -> bool:
    with suppress(OSError, ValueError):
        if path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                return any(data.rfind(sign) >= 0 for sign in _SIGNS)
    return False


def _split(name: PurePosixPath) -> tuple[tuple[str, ...], set[str]]:
    """The words that say which graph it is, and those that say which form of it."""
    words = re.split(r"[-_./ ]+", str(name.with_suffix("")).lower())
    form = {word for word in words if _VARIANT.fullmatch(word)}
    return tuple(word for word in words if word not in {*form, "onnx"}), form


def _plain(alternatives: list[PurePosixPath], top: str) -> list[PurePosixPath]:
    """Those that every other one adds a word to. Otherwise those in full precision."""
    forms = {name: _split(name)[1] for name in alternatives}
    common = set.intersection(*forms.values())
    for allowed in (common, common | _FULL_PRECISION):
        if plain := [name for name, form in forms.items() if form <= allowed]:
            return plain
    raise InvalidInput(
        f"{top} has several forms of one graph ({_listed(alternatives)}), and no plain one:"
        f" name the graphs that you use with {option('file_name')}",
        field="file_name",
    )


def _named(wanted: str, graphs: list[PurePosixPath], top: str) -> list[PurePosixPath]:
    """A path within the folder, or else a file's own name, or else a pattern for either."""
    path = PurePosixPath(wanted.replace("\\", "/"))
    if path in graphs:
        return [path]
    found = [name for name in graphs if name.name == str(path)]
    if len(found) > 1:
        raise InvalidInput(
            f"{top} has several files named {wanted!r}: give {_listed(found)}", field="file_name"
        )
    found = found or [n for n in graphs if any(fnmatchcase(t, str(path)) for t in (str(n), n.name))]
    if not found:
        raise InvalidInput(
            f"{top} has no graph named {wanted!r}: it has {_listed(graphs)}", field="file_name"
        )
    return found


def _listed(names: Sequence[PurePosixPath]) -> str:
    some = ", ".join(repr(str(name)) for name in names[:_MOST_LISTED])
    return some + ", ..." * (len(names) > _MOST_LISTED)
