"""On PYTHONPATH, this replaces the optimizer with one that follows a script inside the model.

The service itself is unchanged. STANDIN_GPU=NAME:ARCH gives a process a GPU, and
STANDIN_INSPECTS keeps the real check of uploads.
"""

import json
import os
import re
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import onnxweave


def optimize(model, output, *, progress, **options):
    content = Path(model).read_bytes()
    found = re.search(rb"SCRIPT(.*)END", content)
    script = json.loads(found[1]) if found else {}
    progress(SimpleNamespace(stage="plan", fraction=0.25))
    pids = [os.getpid()]
    if script.get("spawn"):
        pids.append(subprocess.Popen(["sleep", "600"]).pid)
    if "log" in script:
        with Path(script["log"]).open("a") as log:
            entry = {"name": Path(model).name, "pids": pids, "worker": os.getppid()}
            print(json.dumps(entry | {"variables": sorted(os.environ)}), file=log)
    progress(SimpleNamespace(stage="verify", fraction=0.5))
    while "hold" in script and not Path(script["hold"]).exists():
        time.sleep(0.02)
    time.sleep(script.get("sleep", 0))
    if "allocate" in script:
        hog = "import sys, time; held = b'x' * int(sys.argv[1]); time.sleep(600)"
        subprocess.run([sys.executable, "-S", "-c", hog, str(script["allocate"])], check=False)
    if "signal" in script:
        os.kill(os.getpid(), script["signal"])
    if "errno" in script:
        raise OSError(script["errno"], os.strerror(script["errno"]))
    if "fail" in script:
        raise onnxweave.InvalidInput(script["fail"])
    known = None
    if "records" in script:
        database = onnxweave.tuning.Database(options.get("tuning_db"))
        known = database.export()
        database.merge(script["records"])
    Path(output).write_bytes(content * script.get("repeat", 1))
    return {
        "summary": "Nothing was done.",
        "latency": {"verdict": "The gain is under 3%."},
        "launches": {"before": 2, "after": 2, "basis": "estimated"},
        "files": sorted(
            str(p.relative_to(Path(model).parent)) for p in Path(model).parent.rglob("*.*")
        ),
        "options": {name: value for name, value in options.items() if name != "inputs"},
        "known": known,
        "groups": [],
        "skipped": [],
        "arch": [],
        "versions": {},
        "verification": {"passed": True, "device": "none", "checks": [], "notes": []},
    }


if "onnxweave_service.worker.child" in sys.orig_argv:
    onnxweave.optimize = optimize
if "onnxweave_service.worker.child" in sys.orig_argv or "STANDIN_INSPECTS" not in os.environ:
    onnxweave.check_model = lambda *_, **__: None  # Loading ONNX would take most of a test's time.

_name, _, _arch = os.environ.get("STANDIN_GPU", "").partition(":")
onnxweave.local_gpu = lambda: SimpleNamespace(name=_name, arch=_arch) if _name else None
onnxweave.gpu_obstacle = lambda: "the GPU is too old" if _arch == "sm_70" else ""
