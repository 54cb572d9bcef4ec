"""A model's folder, and the folder that takes its fused form in place of nothing but a result."""

from __future__ import annotations

import filecmp
import os
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath

from onnxweave.errors import InvalidInput
from onnxweave.genai import CONFIG, LIBRARY, Config
from onnxweave.layout import entries, files_in, graphs_of, name_in, onnx_files, real, source_file
from onnxweave.model.save import (
    FilePath,
    check_model_output,
    check_report,
    is_report,
    is_result,
    weights_of,
)
from onnxweave.outputs import staging
from onnxweave.runtime.library import library_path


class ModelFolder:
    """A model's folder. Its `graphs` make up the model, or are those that `file_name` names."""

    def __init__(self, path: FilePath, file_name: Sequence[str] = ()) -> None:
        self.path, self._wanted = Path(path), file_name
        self.config = Config.read(self.path) if (self.path / CONFIG).is_file() else None
        self.graphs = [self.path / name for name in graphs_of(self.path, file_name)]

    @classmethod
    def given(
        cls, model: FilePath, output: FilePath, file_name: Sequence[str] = ()
    ) -> ModelFolder | None:
        """None unless a folder is to give a folder. For `OUT.onnx`, it gives the model alone."""
        is_wanted = Path(model).is_dir() and Path(output).suffix.lower() != ".onnx"
        return cls(model, file_name) if is_wanted else None

    @property
    def model(self) -> Path:
        """Its one graph, or genai's decoder. Raises if it has several."""
        return source_file(self.path, self._wanted)

    @cached_property
    def weights(self) -> set[Path]:
        return {path for graph in self.graphs for path in weights_of(graph)}

    def files(self, output: FilePath) -> list[Path]:
        """Its files, with links followed, except `output` and earlier results that lie in it."""
        for path in (found := files_in(self.path, [Path(output)])):
            if not path.is_file():
                what = "a device or a pipe" if path.exists() else "a link to nothing"
                raise InvalidInput(f"cannot copy {path}: it is {what}")
            if not os.access(path, os.R_OK):
                raise InvalidInput(f"cannot read {path}: Permission denied")
        return found

    def unchanged(self, output: FilePath) -> list[Path]:
        """The `files` that the result has as they are. They include weights that others read."""
        files = {name_in(self.path, path): path for path in self.files(output)}
        left = {files[name] for name in onnx_files(files)}.difference(self.graphs)
        # Reading a graph that holds its own weights is slow, so only if it could share some.
        spent = self.weights.difference(*map(weights_of, left if self.weights else ()))
        spent |= {*self.graphs, self.path / CONFIG, self.path / LIBRARY}
        return [path for path in files.values() if path not in spent]

    def replacing(
        self, output: FilePath, others: Iterable[FilePath] = ()
    ) -> AbstractContextManager[Path]:
        """An empty folder for the result. It becomes `output` if the block succeeds."""
        return FusedFolder(self, Path(output)).replacing([*map(Path, others)])


def check_outputs(
    model: FilePath,
    output: FilePath,
    *,
    report: FilePath | None = None,
    others: Iterable[FilePath] = (),
    file_name: Sequence[str] = (),
) -> None:
    """Raises if the fused form of `model`, or its report, would replace a file that it must not.

    That is `model` and its weights, the `others` that the job uses, and any file that is neither
    empty nor an earlier result.
    """
    target, needed, reports = Path(output), [*map(Path, others)], [Path(report)] if report else []
    if folder := ModelFolder.given(model, output, file_name):
        FusedFolder(folder, target).check([*needed, *reports])
        taken = [*folder.graphs, *folder.weights, *needed]
    else:
        taken = check_model_output(source_file(Path(model), file_name), target, needed)
    for path in reports:
        check_report(path, taken)


class FusedFolder:
    """What the fused form of a folder holds. `left` names the graphs that are only copied."""

    def __init__(self, source: ModelFolder, output: Path) -> None:
        self._source, self._output, top = source, output, source.path
        self._check_apart([top, *source.graphs, *source.weights])
        self._check_apart(files := source.files(output))
        self._files = {name_in(top, path): path for path in files}
        self.graphs = [name_in(top, path) for path in source.graphs]
        self._kept = {name_in(top, path): path for path in source.unchanged(output)}
        self.left = onnx_files(self._kept)
        self._config = source.config.fused(self.graphs) if source.config else None

    @contextmanager
    def replacing(self, others: list[Path]) -> Iterator[Path]:
        """An empty folder, which becomes the output if the block succeeds."""
        target = self._output
        self.check(others)
        if target.is_dir():  # It may be a mount point, or a shell's working folder.
            key = CONFIG if self._config else LIBRARY  # It goes first, and comes last.
            obsolete: list[Path] = []  # It is read when the block ends.
            with staging(target / key, obsolete) as folder:
                yield folder
                self.check(others)  # Minutes have passed.
                obsolete += sorted(entries(target), key=lambda entry: entry.name != key)
        else:
            target = real(target) if target.is_symlink() else target
            with staging(target) as parent:
                (parent / target.name).mkdir()
                yield parent / target.name
                if target.exists():
                    raise InvalidInput(f"cannot write {self._output}: it appeared during the job")

    def fill(self, folder: Path) -> None:
        """With everything but the fused graphs."""
        for name, path in self._kept.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(path, folder / name)
        shutil.copy(library_path(), folder / LIBRARY)
        if self._config:
            (folder / CONFIG).write_bytes(self._config)

    @contextmanager
    def placing(self, folder: Path, name: PurePosixPath) -> Iterator[Path]:
        """Where to write a graph. It keeps its name, even if that of its weights is taken."""
        (place := folder / name).parent.mkdir(parents=True, exist_ok=True)
        while place.exists() or place.with_name(f"{place.name}.data").exists():
            place = place.with_suffix(f".fused{place.suffix}")
        yield place
        place.rename(folder / name)

    def check(self, others: list[Path]) -> None:
        output = self._output
        self._check_apart(others)
        place = output if output.is_dir() else real(output).parent
        try:
            if output.exists() and not output.is_dir():
                problem = "it is a file, and the result is a folder"
            elif output.suffix.lower() == ".zip" and not output.exists():
                problem = "the result is a folder, not a zip"
            elif not place.is_dir():
                problem = f"there is no folder {output.parent}"
            elif not os.access(place, os.W_OK):
                problem = f"{place} is read-only"
            elif output.is_dir() and (found := self._in_the_way()):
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
            if real(path).is_relative_to(real(self._output)):
                raise InvalidInput(
                    f"cannot write {self._output}: that would overwrite {path}, an input or another"
                    " output of this job"
                )

    def _in_the_way(self) -> Path | None:
        """A file may go if onnxweave made it, or if it is a copy of the source's in a result."""
        output = self._output
        fused = [*filter(is_result, (output / name for name in (*self.graphs, *self.left)))]
        made = {output / LIBRARY, *fused, *(path for each in fused for path in weights_of(each))}
        copies = self._files if fused else self._kept

        def may_go(path: Path) -> bool:
            if path.is_symlink() or not path.is_file():
                return path.is_dir() and not path.is_symlink()
            if path == output / CONFIG and (config := self._config):
                return path.stat().st_size == len(config) and path.read_bytes() == config
            original = copies.get(name_in(output, path))
            if original and (filecmp.cmp(path, original, shallow=False) or is_report(path)):
                return True  # Each job renews a report that it leaves in the source.
            return path in made

        found = (path for entry in entries(output) for path in (entry, *entry.rglob("*")))
        return next((path for path in found if not may_go(path)), None)
