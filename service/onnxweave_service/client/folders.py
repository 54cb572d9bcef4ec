"""A folder for onnxruntime-genai: its files on the way out, and the folder that comes back."""

from __future__ import annotations

import contextlib
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnxweave
from onnxweave import Error
from onnxweave_service.client import files
from onnxweave_service.client.connection import Part
from onnxweave_service.intake import archives
from onnxweave_service.names import GENAI_CONFIG


@contextlib.contextmanager
def unpacked(model: Path) -> Iterator[Path]:
    """A zip of such a folder becomes the folder for a while. Anything else stays as it is."""
    if not any(Path(name.replace("\\", "/")).name == GENAI_CONFIG for name in _names_in(model)):
        yield model
        return
    with tempfile.TemporaryDirectory(prefix="onnxweave-") as scratch:
        folder = Path(scratch, model.stem.strip(".") or "model")
        try:
            with model.open("rb") as file:
                found = archives.unpack_model(file, str(model), folder, sys.maxsize)
            yield found
        except Error as error:
            raise type(error)(str(error).replace(str(folder), str(model))) from None


@dataclass(frozen=True)
class Exchange:
    """`others` are the files that the command reads, apart from the folder's."""

    source: onnxweave.ModelFolder
    output: Path
    report: Path | None
    others: list[Path]

    def parts(self) -> list[Part]:
        source, top = self.source, self.source.path.resolve().name or "model"
        paths = (p for p in source.files(self.output) if p != source.model)
        fields = [("model", source.model), *(("data", path) for path in paths)]
        return [Part(field, f"{top}/{p.relative_to(source.path)}", p) for field, p in fields]

    def check(self) -> None:
        """As `onnxweave optimize` does, except that the result may be a zip."""
        source, output, report, others = self.source.path, self.output, self.report, self.others
        if not self._wants_zip():
            onnxweave.check_outputs(source, output, report=report, others=others)
        elif self._is_earlier_zip():
            with unpacked(output) as earlier:
                onnxweave.check_outputs(source, earlier, report=report, others=[*others, output])
        else:
            onnxweave.check_outputs(self.source.model, output, report=report, others=others)

    def install(self, download: Path) -> None:
        if GENAI_CONFIG not in _names_in(download):
            raise Error("the service gave a model without its folder: it needs an upgrade")
        if self._wants_zip():
            download.replace(self.output)
        else:
            with (
                self.source.replacing(self.output, self.others) as new,
                download.open("rb") as file,
            ):
                archives.unpack_model(file, download.name, new, sys.maxsize)

    def _wants_zip(self) -> bool:
        return files.is_named_zip(self.output) and not self.output.is_dir()

    def _is_earlier_zip(self) -> bool:
        """Whether it is laid out as one, and no input. Its files decide the rest."""
        return GENAI_CONFIG in _names_in(self.output) and not any(
            self.output.samefile(path) for path in self.others
        )


def _names_in(path: Path) -> list[str]:
    """What is no zip has none. It is for the service to say what is wrong with a damaged one."""
    if path.is_file():
        with contextlib.suppress(zipfile.BadZipFile, ValueError), zipfile.ZipFile(path) as archive:
            return archive.namelist()
    return []
