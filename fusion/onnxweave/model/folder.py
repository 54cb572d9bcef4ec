"""A model's folder, and the folder that takes its fused form in place of nothing but a result."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from onnxweave.errors import InvalidInput
from onnxweave.genai import CONFIG, LIBRARY, Config, model_file
from onnxweave.model.save import FilePath, check_model_output, check_report, is_result, weights_of
from onnxweave.outputs import STAGING, staging
from onnxweave.runtime.library import library_path

# These describe the original's files, and may hold a second copy of its weights.
_RECORDS = (".git", ".cache/huggingface")


class ModelFolder:
    """A folder as onnxruntime-genai's builder writes it. `model` is its decoder."""

    def __init__(self, path: FilePath) -> None:
        self.path = Path(path)
        self.config = Config.read(self.path)
        self.model = self.path / self.config.decoder

    @cached_property
    def weights(self) -> set[Path]:
        return weights_of(self.model)

    @classmethod
    def given(cls, model: FilePath, output: FilePath) -> ModelFolder | None:
        """None unless a folder is to give a folder. For `OUT.onnx`, it gives the model alone."""
        is_wanted = Path(model).is_dir() and Path(output).suffix.lower() != ".onnx"
        return cls(model) if is_wanted else None

    def files(self, output: FilePath) -> list[Path]:
        """Links are followed. Left out are `output` and earlier results that lie in this folder."""
        skipped = {_real(Path(output)), *(_real(self.path / name) for name in _RECORDS)}
        try:
            return sorted(_files_in(self.path, skipped, frozenset()))
        except OSError as error:
            raise InvalidInput(f"cannot read {error.filename}: {error.strerror}") from None

    @contextmanager
    def replacing(self, output: FilePath, others: Iterable[FilePath] = ()) -> Iterator[Path]:
        """An empty folder for the result. It becomes `output` if the block succeeds."""
        target, others = Path(output), [*map(Path, others)]
        result = _Result(self, target)
        result.check(others)
        if target.is_dir():  # It may be a mount point, or a shell's working folder.
            obsolete: list[Path] = []  # It is read when the block ends.
            with staging(target / CONFIG, obsolete) as folder:
                yield folder
                result.check(others)  # Minutes have passed.
                obsolete += sorted(_entries(target), key=lambda entry: entry.name != CONFIG)
        else:
            target = _real(target) if target.is_symlink() else target
            with staging(target) as parent:
                (parent / target.name).mkdir()
                yield parent / target.name
                if target.exists():
                    raise InvalidInput(f"cannot write {output}: it appeared during the job")


def check_outputs(
    model: FilePath,
    output: FilePath,
    *,
    report: FilePath | None = None,
    others: Iterable[FilePath] = (),
) -> None:
    """Raises if the fused form of `model`, or its report, would replace a file that it must not.

    That is `model` and its weights, the `others` that the job uses, and any file that is neither
    empty nor an earlier result.
    """
    target, needed, reports = Path(output), [*map(Path, others)], [Path(report)] if report else []
    if folder := ModelFolder.given(model, output):
        _Result(folder, target).check([*needed, *reports])
        taken = [folder.model, *folder.weights, *needed]
    else:
        taken = check_model_output(model_file(Path(model)), target, needed)
    for path in reports:
        check_report(path, taken)


@contextmanager
def fused_folder(source: ModelFolder, output: Path, others: Iterable[FilePath]) -> Iterator[Path]:
    """The place for the fused model, in a folder that has everything else."""
    result = _Result(source, output)
    with source.replacing(output, others) as folder:
        for name, path in result.kept.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / name)
        shutil.copy(library_path(), folder / LIBRARY)
        (folder / CONFIG).write_bytes(result.config)
        (folder / result.model).parent.mkdir(parents=True, exist_ok=True)
        yield folder / result.model


class _Result:
    """What the fused form of a folder holds."""

    def __init__(self, source: ModelFolder, output: Path) -> None:
        self._source, self._output = source, output
        self._check_apart([source.path, source.model, *source.weights])
        self._check_apart(files := source.files(output))
        graphs = (path for path in files if path.suffix == ".onnx" and path != source.model)
        spent = source.weights.difference(*map(weights_of, graphs))
        spent |= {source.model, source.path / CONFIG, source.path / LIBRARY}
        self.kept = {_name(path, source.path): path for path in files if path not in spent}

    @cached_property
    def model(self) -> PurePosixPath:
        """Another name than the decoder's only if a file that is kept has that of its weights."""
        name = _name(self._source.model, self._source.path)
        while name in self.kept or name.with_name(f"{name.name}.data") in self.kept:
            name = name.with_suffix(f".fused{name.suffix}")
        return name

    @cached_property
    def config(self) -> bytes:
        return self._source.config.fused(self.model)

    def check(self, others: list[Path]) -> None:
        output, config = self._output, self.config
        self._check_apart(others)
        place = output if output.is_dir() else _real(output).parent
        try:
            if output.exists() and not output.is_dir():
                problem = "it is a file, and the result is a folder"
            elif output.suffix.lower() == ".zip" and not output.exists():
                problem = "the result is a folder, not a zip"
            elif not place.is_dir():
                problem = f"there is no folder {output.parent}"
            elif not os.access(place, os.W_OK):
                problem = f"{place} is read-only"
            elif output.is_dir() and (found := self._in_the_way(config)):
                problem = (
                    f"that would lose {found}, which is not an earlier result's or has been"
                    " changed. Remove it or use another name"
                )
            else:
                return
        except OSError as error:
            problem = str(error.strerror)
        raise InvalidInput(f"cannot write {output}: {problem}")

    def _check_apart(self, paths: list[Path]) -> None:
        for path in paths:
            if _real(path).is_relative_to(_real(self._output)):
                raise InvalidInput(
                    f"cannot write {self._output}: that would overwrite {path}, an input or another"
                    " output of this job"
                )

    def _in_the_way(self, config: bytes) -> Path | None:
        """A file may go if onnxweave made it, or if the new folder has the same."""
        output, model = self._output, self._output / self.model
        made = {output / LIBRARY, *([model, *weights_of(model)] if is_result(model) else [])}

        def may_go(path: Path) -> bool:
            if path.is_symlink() or not path.is_file():
                return path.is_dir() and not path.is_symlink()
            if path == output / CONFIG:
                return path.stat().st_size == len(config) and path.read_bytes() == config
            original = self.kept.get(_name(path, output))
            return path in made or bool(original and filecmp.cmp(path, original, shallow=False))

        found = (path for entry in _entries(output) for path in (entry, *entry.rglob("*")))
        return next((path for path in found if not may_go(path)), None)


def _files_in(folder: Path, skipped: set[Path], above: frozenset[Path]) -> Iterator[Path]:
    if (real := _real(folder)) in above:
        raise InvalidInput(f"{folder} is a link to a folder that holds it")
    for path in _entries(folder):
        if _real(path) in skipped or all((path / name).is_file() for name in (CONFIG, LIBRARY)):
            continue
        if path.is_dir():
            yield from _files_in(path, skipped, above | {real})
        elif path.is_file():
            path.open("rb").close()
            yield path
        else:
            what = "a device or a pipe" if path.exists() else "a link to nothing"
            raise InvalidInput(f"cannot copy {path}: it is {what}")


def _entries(folder: Path) -> list[Path]:
    return sorted(path for path in folder.iterdir() if not path.name.startswith(STAGING))


def _name(path: Path, folder: Path) -> PurePosixPath:
    return PurePosixPath(path.relative_to(folder))


def _real(path: Path) -> Path:
    return Path(os.path.realpath(path))  # `Path.resolve` raises on a link to itself.
