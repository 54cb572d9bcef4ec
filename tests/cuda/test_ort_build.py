"""onnxruntime and onnxruntime-gpu, as small wheels that pip installs into one folder."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import onnxweave

CPU, GPU = "onnxruntime", "onnxruntime-gpu"
ASK = "from onnxweave.cuda import ort_build as o; print(o.cuda_major(), o.ort_damage())"


def write_wheel(folder, package, version, build_info):
    stem = f"{package.replace('-', '_')}-{version}"
    files = {
        "onnxruntime/__init__.py": "InferenceSession = None",
        "onnxruntime/capi/build_and_package_info.py": build_info,
        f"onnxruntime/capi/libonnxruntime.so.{version}": "",
        f"{stem}.dist-info/METADATA": f"Metadata-Version: 2.1\nName: {package}\nVersion: {version}",
        f"{stem}.dist-info/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any",
    }
    if "12." in build_info:
        files[f"{stem}.dist-info/METADATA"] += "\nRequires-Dist: cudnn-cu12; extra == 'cudnn'"
    record = "".join(f"{name},,{len(text)}\n" for name, text in files.items())
    with zipfile.ZipFile(folder / f"{stem}-py3-none-any.whl", "w") as wheel:
        for name, text in {**files, f"{stem}.dist-info/RECORD": record}.items():
            wheel.writestr(name, text)


def test_each_mishap_is_named_and_its_command_mends_it(tmp_path):
    pip = Path(pytest.importorskip("pip").__path__[0])
    write_wheel(tmp_path, CPU, "1.32.0", "package_name = 'onnxruntime'")
    write_wheel(tmp_path, GPU, "1.26.0", "package_name = 'onnxruntime-gpu'\ncuda_version = '12.8'")
    write_wheel(tmp_path, GPU, "1.32.0", "package_name = 'onnxruntime-gpu'\ncuda_version = '13.0'")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv"], check=True)
    (tmp_path / "pip").symlink_to(pip)
    paths = os.pathsep.join([str(tmp_path), str(Path(onnxweave.__file__).parents[1])])
    variables = {"PYTHONPATH": paths, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(tmp_path)}
    python = tmp_path / "venv" / "bin" / "python"

    def run(*command):
        return subprocess.run(command, env=variables, capture_output=True, text=True)

    def state_after(*command):
        assert run(*command).returncode == 0
        return run(python, "-c", ASK).stdout.strip()

    def mended(message):
        return state_after("/bin/sh", "-c", message.partition("run: ")[2])

    assert state_after(python, "-m", "pip", "install", f"{GPU}==1.26.0") == "12"
    told = state_after(python, "-m", "pip", "install", CPU)
    assert told.startswith("12 onnxruntime 1.32.0, which is for the CPU, has overwritten")
    assert mended(told) == "12"
    assert {path.name for path in tmp_path.glob("venv/**/capi/lib*")} == {
        "libonnxruntime.so.1.26.0"
    }
    assert "has lost files" in state_after(python, "-m", "pip", "uninstall", "--yes", CPU)
    told = run(python, "-c", "import onnxweave.runtime.ort").stderr.splitlines()[-1]
    assert "ONNX Runtime does not load: onnxruntime-gpu 1.26.0 has lost files" in told
    assert mended(told) == "12"
