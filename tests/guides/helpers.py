"""Runs a page's own commands and code, and holds the output that it quotes to the real one."""

import contextlib
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxweave.cuda.driver import gpu_obstacle, usable_gpu
from tests.helpers import spoiled

ROOT = Path(__file__).parents[2]
GUIDES = ROOT / "docs/guides"
TOOLS = ROOT / "build/frameworks"  # The environments that .ci/frameworks makes.
ADDRESS = "http://127.0.0.1:8000"
# Makes the emulator this process's CUDA driver, so that a guide finds a GPU.
EMULATOR = "from onnxweave.emulator import driver_library; driver_library()\n"
# These depend on how the processor rounds.
_VARYING = r"\d\.\de-\d\d|\d+(?= checks)"

without_gpu = pytest.mark.skipif(
    bool(usable_gpu() or gpu_obstacle()), reason="the pages quote a machine with no GPU"
)


def steps(guide, changes=()):
    """Each block's language and code, with the output that a `text` block after it quotes.

    Each of the `changes` is made first. What pip would install is installed already.
    """
    text = (GUIDES / guide).read_text()
    for old, new in dict(changes).items():
        assert old in text, f"{guide} no longer has {old}"
        text = text.replace(old, new)
    found = []
    for language, code in re.findall(r"^```(\w*)\n(.*?)^```", text, re.S | re.M):
        if language == "text":
            assert not found[-1][2], f"{guide} quotes one block's output twice"
            found[-1] = (*found[-1][:2], code)
        elif code := re.sub(r"^pip install.*\n", "", code, flags=re.M):
            found.append((language, code, ""))
    return found


def blocks(guide, language, changes=()):
    return [code for kind, code, _ in steps(guide, changes) if kind == language]


def assert_quotes(quoted, output):
    """A page may break lines where it likes, and `...` stands for what it leaves out."""
    quoted, output = (re.sub(_VARYING, "#", " ".join(text.split())) for text in (quoted, output))
    pattern = ".*".join(re.escape(part.strip()) for part in quoted.split("..."))
    assert re.search(pattern, output), f"the page has\n{quoted}\nbut the output is\n{output}"


class Machine:
    """A folder and a shell. In an `environment`, onnxweave is the installed wheel."""

    def __init__(self, environment, folder):
        self.folder = folder
        programs = [Path(sys.executable).parent]
        if environment:
            programs = [TOOLS / environment / "bin", TOOLS / "optimum/bin"]
        # The caller's own settings could point a guide at a real service or job store.
        self.variables = {
            name: value
            for name, value in os.environ.items()
            if not re.match(r"PYTHONPATH|ONNXWEAVE_(?!CACHE_DIR|TUNING_DB)", name, re.I)
        }
        self.variables["PATH"] = ":".join([*map(str, programs), os.environ["PATH"]])
        self.variables["no_proxy"] = f"127.0.0.1,{os.environ.get('no_proxy', '')}"

    def shell(self, commands, status=0, **variables):
        """All that they print."""
        done = subprocess.run(
            ["bash", "-euo", "pipefail", "-c", commands],
            cwd=self.folder,
            env=self.variables | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        assert done.returncode == status, done.stdout[-6000:]
        return done.stdout

    def follow(self, steps):
        """Takes them in turn, as in one terminal. Gives what each printed, by its code."""
        said = {}
        for language, code, quoted in steps:
            if language == "python":
                (self.folder / "guide.py").write_text(code)
            commands = {"sh": code, "python": "python guide.py\n"}[language]
            names = re.findall(r"^(\w+)=", commands, re.M)
            keep = "".join(f'printf %s "${name}" >.{name}\n' for name in names)
            said[code] = self.shell(commands + keep)
            self.variables |= {name: (self.folder / f".{name}").read_text() for name in names}
            assert_quotes(quoted, said[code])
        return said

    @contextlib.contextmanager
    def serving(self, commands):
        """The last of them starts the service. It gets a free port, and this gives its line."""
        *first, last = commands.splitlines()
        script = "\n".join(["set -e", *first, f"exec {last}"])
        with subprocess.Popen(
            ["bash", "-c", script],
            cwd=self.folder,
            env=self.variables | {"ONNXWEAVE_PORT": "0"},
            stdout=subprocess.PIPE,
            text=True,
        ) as server:
            try:
                line = server.stdout.readline()
                self.variables["ONNXWEAVE_URL"] = line.split()[-1]
                yield line
            finally:
                server.terminate()

    def python(self, code, result, with_gpu=False, quoted=""):
        """The value of the expression `result` after `code`."""
        keep = f"\nimport numpy; numpy.save('result.npy', {result})"
        (self.folder / "guide.py").write_text(EMULATOR * with_gpu + code + keep)
        variables = {"LD_LIBRARY_PATH": self._driver()} if with_gpu else {}
        assert_quotes(quoted, self.shell("python guide.py", **variables))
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
