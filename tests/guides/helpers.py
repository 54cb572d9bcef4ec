"""Runs a guide's own commands and code in the environments that .ci/frameworks makes."""

import os
import re
import subprocess
from pathlib import Path

import numpy as np
import onnx

from tests.helpers import spoiled

GUIDES = Path(__file__).parents[2] / "docs/guides"
TOOLS = Path(__file__).parents[2] / "build/frameworks"
# Makes the emulator this process's CUDA driver, so that a guide finds a GPU.
EMULATOR = "from onnxweave.emulator import driver_library; driver_library()\n"


def blocks(guide, language, changes=()):
    """Its code, with each of the `changes` made. What pip would install is installed already."""
    text = (GUIDES / guide).read_text()
    for old, new in dict(changes).items():
        assert old in text, f"{guide} no longer has {old}"
        text = text.replace(old, new)
    found = re.findall(rf"^```{language}\n(.*?)^```", text, re.S | re.M)
    return [block for block in found if not block.startswith("pip install")]


class Machine:
    """A folder, and a shell in which onnxweave is the installed wheel."""

    def __init__(self, environment, folder):
        self.folder = folder
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        path = f"{TOOLS / environment}/bin:{TOOLS}/optimum/bin:{os.environ['PATH']}"
        self._variables = inherited | {"PATH": path}

    def shell(self, commands, **variables):
        done = subprocess.run(
            ["bash", "-euc", commands],
            cwd=self.folder,
            env=self._variables | variables,
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
        return done.stdout

    def python(self, code, result, with_gpu=False):
        """The value of the expression `result` after `code`."""
        keep = f"\nimport numpy; numpy.save('result.npy', {result})"
        (self.folder / "guide.py").write_text(EMULATOR * with_gpu + code + keep)
        self.shell("python guide.py", **({"LD_LIBRARY_PATH": self._driver()} if with_gpu else {}))
        return np.load(self.folder / "result.npy")

    def spoil(self, folder):
        """From now on, only our kernels give the right numbers."""
        for path in (self.folder / folder).rglob("*.onnx"):
            onnx.save(spoiled(onnx.load(path, load_external_data=False)), path)

    def _driver(self):
        if not (folder := self.folder / "driver").exists():
            folder.mkdir()
            (library,) = TOOLS.glob("optimum/lib/*/site-packages/onnxweave/lib/*emulator.so")
            (folder / "libcuda.so.1").symlink_to(library)
        return str(folder)
